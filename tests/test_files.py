"""Every file that we write or read: failed writes, limits, odd names and a damaged cache."""

import base64
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from toy_studies import Closeness, inputs, masking, network

import approx_linear as al
from approx_linear.cli import main
from approx_linear.formats import limits
from approx_linear.multipliers.table import Table
from approx_linear.toolchain import cache

VERILOG = "module m(input [3:0] a, input [3:0] b, output [7:0] p); assign p = a * b; endmodule"
C = "uint8_t mul(uint8_t x, uint8_t w) { return x * w; }"
WIDE_C = "uint32_t mul(uint16_t x, uint16_t w) { return (uint32_t)(x & ~3) * w; }"


@contextmanager
def full_disk(free=100):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (free, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def converted():
    return al.convert(network(), "drum")


WRITERS = {
    "m.npz": lambda: al.multiplier("drum").save,
    "best.json": lambda: al.Assignment({"0": masking(2)}).save,
    "workload.npz": lambda: al.workload(converted(), [inputs()]).save,
    "sweep.csv": lambda: al.sweep(network(), "drum", Closeness(), store=False).to_csv,
    "page.html": lambda: al.sensitivity(network(), "missing", Closeness(), store=False).to_html,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_leaves_the_old_file(name, tmp_path):
    save = WRITERS[name]()
    save(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(OSError, match=name), full_disk():
        save(tmp_path / name)
    assert contents(tmp_path) == before


def test_test_vectors_are_replaced_all_together(tmp_path):
    al.export_vectors(converted(), "0", inputs(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(OSError, match="w.hex"), full_disk():  # One row of x fits.
        al.export_vectors(converted(), "3", inputs(), tmp_path, max_rows=1)
    assert contents(tmp_path) == before


def test_a_link_and_the_permissions_stay(tmp_path):
    (tmp_path / "real.json").touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    al.Assignment({"0": "drum"}).save(tmp_path / "link.json")
    assert al.Assignment.load(tmp_path / "real.json") == {"0": al.multiplier("drum")}
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    al.Assignment({"0": None}).save(pipe)
    assert json.loads(os.read(reader, 4096))["layers"] == {"0": None}
    os.close(reader)


@pytest.mark.parametrize(
    ("name", "limit", "read"),
    [
        ("big.csv", limits.TABLE, al.load),
        ("big.v", limits.DESIGN, al.load),
        ("big.json", limits.ASSIGNMENT, al.Assignment.load),
        ("big.npz", limits.WORKLOAD, al.Workload.load),
        ("big.jsonl", limits.SCORES, lambda f: al.sweep(network(), "drum", Closeness(), store=f)),
    ],
)
def test_a_file_past_its_limit_is_refused_unread(name, limit, read, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate((limit.mib << 20) + 1)
    with pytest.raises(ValueError, match=f"the limit is {limit.mib} MiB"):
        read(tmp_path / name)


def test_what_would_unpack_past_its_limit_is_refused(tmp_path):
    packed = base64.b64encode(zlib.compress(bytes(1 << 20))).decode()
    array = {"dtype": "|i1", "shape": [1 << 20], "zlib_base64": packed}
    entry = {"header": {"version": 1}, "arrays": {str(i): array for i in range(1025)}}
    with pytest.raises(ValueError, match="once unpacked.*the limit is 1024 MiB"):
        al.Assignment.load(al.Assignment().to_json() | {"multipliers": {"a": entry}})
    np.savez_compressed(tmp_path / "w.npz", header="{}", x_0=np.zeros(1 << 18, np.int64))
    with pytest.raises(ValueError, match="x_0.npy.*the limit is 1 MiB"):
        al.Workload.load(tmp_path / "w.npz")


@pytest.mark.parametrize("stem", ["a\nb", "\udcff", 'a "b" \\[c]*', "f() {;\n endmodule"])
def test_a_file_may_have_any_name(stem, tmp_path):
    exact = al.multiplier("exact_uint4")
    exact.save(tmp_path / f"{stem}.csv")
    (tmp_path / f"{stem}.v").write_text(VERILOG)
    (tmp_path / f"{stem}.c").write_text(C)
    for suffix in ("csv", "v", "c"):
        assert al.load(f"{tmp_path}/{stem}.{suffix}", bits=4) == exact


def test_a_missing_file_with_a_newline_is_not_compiled():
    with pytest.raises(FileNotFoundError):
        al.load("a\nb.csv")


def test_no_name_reaches_the_terminal_as_an_escape(tmp_path, capsys):
    model = torch.nn.Sequential()
    model.add_module("a\x1b[31m", torch.nn.Linear(8, 4))
    al.convert(model, masking(2).replace(name="b\x1b[31m"))
    candidates = [masking(2).replace(name="b\x1b[31m"), "c\x1b.csv"]
    for result in (
        al.coverage(model, inputs()),
        al.workload(model, [inputs()]),
        al.recover(model, [inputs()]),
        al.sweep(model, candidates, lambda model: 1, store=False),
        al.sensitivity(model, candidates, lambda model: 1, store=False),
    ):
        assert "\\x1b[31m" in str(result)
        assert "\x1b" not in str(result)
    assert main(["inspect", str(tmp_path / "c\x1b.csv")]) == 1
    assert "c\\x1b.csv" in capsys.readouterr().err


def test_output_that_cannot_be_written_is_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "approx_linear", "list"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.stderr == "approx-linear: error: cannot write the output (Broken pipe)\n"
    assert done.returncode == 1


@pytest.mark.parametrize("source", [WIDE_C, VERILOG])
def test_a_damaged_cache_entry_is_rebuilt(source, tmp_path, monkeypatch):
    monkeypatch.setenv("APPROX_LINEAR_CACHE", str(tmp_path))
    first = al.load(source)
    whole = contents(cache.folder())
    for name, data in whole.items():  # New files, since this process has the library mapped.
        (cache.folder() / name).unlink()
        (cache.folder() / name).write_bytes(data[: len(data) // 2])
    assert al.load(source) == first
    assert sorted(map(len, contents(cache.folder()).values())) == sorted(map(len, whole.values()))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_while_a_table_is_prepared_can_prepare_its_own():
    entered, leave = threading.Event(), threading.Event()

    class Slow(Table):
        def prepare(self):
            entered.set()
            leave.wait()

    table = al.multiplier("exact_int2").table()
    thread = threading.Thread(target=getattr, args=(Slow(table, True), "prepared"))
    thread.start()
    entered.wait()
    circuit = Table(table, True)
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(0 if circuit.prepared else 1)
    leave.set()
    thread.join()
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("style", ["({})", "{}-", '" ({:,})"', '"{:,}-"'])
@pytest.mark.parametrize("zero", ["0", " -  "])
def test_accounting_negatives_are_read(style, separator, zero, tmp_path):
    m = al.multiplier("drum:bits=7x6")
    positive = '"{:,} "' if '"' in style else "{}"

    def cell(value):
        return (style if value < 0 else positive).format(abs(value)) if value else zero

    lines = [separator.join(map(cell, row)) for row in m.table().tolist()]
    (tmp_path / "m.csv").write_text("\n".join(["Table (1)", *lines]))
    assert al.load(tmp_path / "m.csv") == m
