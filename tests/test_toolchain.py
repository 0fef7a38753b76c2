"""The build cache, the child process, the reading of C and NVRTC."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import approx_linear as al
from approx_linear.toolchain import c_source, c_syntax, cache, child, nvrtc

MODEL = '#include "mask.h"\nint mul8s(int x, int w) { return (x & MASK) * w; }'


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("APPROX_LINEAR_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def model(tmp_path):
    (tmp_path / "mask.h").write_text("#define MASK ~3\n")
    (tmp_path / "model.c").write_text(MODEL)
    return tmp_path / "model.c"


def entries():
    return {path.name: path.stat().st_ino for path in cache.folder().iterdir()}


def test_a_build_is_reused_until_the_model_or_its_header_changes(model):
    assert al.load(model)(7, 5) == 20
    built = entries()
    assert al.load(model)(7, 5) == 20
    assert entries() == built
    model.with_name("mask.h").write_text("#define MASK ~1\n")
    assert al.load(model)(7, 5) == 30
    model.write_text(MODEL.replace("* w", "* w + 1"))
    assert al.load(model)(7, 5) == 31


def test_concurrent_loads_agree(model):
    with ThreadPoolExecutor(4) as pool:
        assert [int(m(7, 5)) for m in pool.map(al.load, [model] * 4)] == [20] * 4
    assert len(entries()) == 1


def test_a_killed_build_leaves_nothing_that_the_next_one_meets():
    script = f"""
import os, runpy
def build(path):
    path.write_text("half")
    os.kill(os.getpid(), 9)
runpy.run_path({cache.__file__!r})["cached"](["key"], ".txt", build)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    (abandoned,) = cache.folder().iterdir()
    os.utime(abandoned, (0, 0))
    assert cache.cached(["key"], ".txt", lambda p: p.write_text("whole")).read_text() == "whole"
    assert not abandoned.exists()


@pytest.mark.parametrize("folder", ["model.c/under a file", "/proc"])
def test_a_cache_that_cannot_be_written_is_explained(folder, model, monkeypatch):
    monkeypatch.setenv("APPROX_LINEAR_CACHE", str(model.parent / folder))
    with pytest.raises(RuntimeError, match=f"{folder}.*cannot be written.*set APPROX_LINEAR_CACHE"):
        al.load(model)


def test_the_cache_is_the_users_unless_another_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("APPROX_LINEAR_CACHE", "~/named")
    assert cache.folder() == tmp_path / "named/v1"
    monkeypatch.delenv("APPROX_LINEAR_CACHE")
    assert cache.folder() == tmp_path / "xdg/approx_linear/v1"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.folder() == tmp_path / ".cache/approx_linear/v1"


def test_the_time_limit_also_ends_what_the_child_started(tmp_path):
    with pytest.raises(TimeoutError, match="waiting did not finish in 0.5 s"):
        child.run(["sh", "-c", "sleep 60 & echo $! > pid; wait"], "waiting", 0.5, tmp_path)
    status = Path("/proc", (tmp_path / "pid").read_text().strip(), "status")

    def is_asleep():
        try:
            return "(sleeping)" in status.read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while is_asleep() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_asleep()


@pytest.mark.parametrize(
    "statement",
    [
        "switch (a) { case '(' ... '}': return 1; }",
        "void* next = &&end; goto *next; end:;",
        "typeof(a) c = ({ int d = a; d; }); a = c ?: b;",
        "int new = 1, class = 2, xor = new ^ class, not = 0; if (not) { return xor; }",
        "puts(\"} unused \\\" /* \N{MICRO SIGN}\"); putchar('\"'); putchar('\\'');",
        'int t[4] = {[0 ... 3] = 1}; _Static_assert(1, "unused :)");',
        "int nested(int c) { return c; }",
    ],
)
@pytest.mark.parametrize("heading", ["int", "static", '__attribute__((optimize("O2"))) typeof(1)'])
def test_gnu_c_hides_no_function(heading, statement):
    kept = f"{heading} part(int a, const int b) {{ {statement} }}"
    top = "\nint top(int x, int w) { return part(x, w); }"
    text = f"{kept}\nint unused(int a, int b) {{ {statement} }}{top}"
    defined = c_source.functions(text)
    assert list(defined) == ["part", "unused", "top"]
    assert defined["part"].parameter_types == ("int", "int")
    assert c_source.without_unreached(text, "top") == kept + top


def test_a_function_that_an_initialiser_names_is_kept():
    kept = "int a(void) { return 1; } int (*table[])(void) = {a}; int f(void) { return 2; }"
    assert c_source.without_unreached(kept + " int b(void) { return 3; }", "f") == kept


def test_the_size_counts_words_and_marks_with_calls_inlined():
    text = 'int g(int a) { return a >> 1; } int f(int a) { puts("a b c"); return g(a); }'
    defined = c_source.functions(text)
    assert [c_source.inlined_size(name, defined) for name in "gf"] == [8, 20]


def test_words_in_literals_are_not_replaced():
    replaced = c_syntax.replace_words("int new = f(\"\N{MICRO SIGN} new\", 'n', new);", str.upper)
    assert replaced == "INT NEW = F(\"\N{MICRO SIGN} new\", 'n', NEW);"


# Release e0fd744 wrote these into checkpoints.
@pytest.mark.parametrize(
    ("preamble", "digest"),
    [
        ("", "64e1c74a452e1b78"),
        ('int unused(int a) { return a; } const char* note = "unused }";', "95adae49299aa8cd"),
        (
            "int old(a, b) int a; int b; { return a; } static unused(int a) { return a; }",
            "e5f76fa56f727b23",
        ),
        ("typedef struct __attribute__((packed)) { char a; int b; } pair;", "abed687c700fbe56"),
    ],
)
def test_the_digest_of_a_compiled_model_is_the_releases(preamble, digest):
    m = al.load(f"{preamble}\nfloat f(float x, float w) {{ return x * w; }}")
    assert m._circuit.model.digest[:16] == digest


def test_missing_bindings_are_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(RuntimeError, match=r'pip install "cuda-bindings\[all\]==12\.\*"'):
        nvrtc.build("", [], 90, "nothing")


def test_a_missing_nvrtc_is_explained(monkeypatch):
    def fail():
        raise RuntimeError("no libnvrtc")

    monkeypatch.setattr(pytest.importorskip("cuda.bindings.nvrtc"), "nvrtcVersion", fail)
    with pytest.raises(RuntimeError, match="needs NVRTC.*no libnvrtc.*pip install"):
        nvrtc.build("", [], 90, "nothing")
