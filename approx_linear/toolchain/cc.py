"""The system's C and C++ compilers."""

import functools
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from approx_linear.toolchain import cache, child

# Overflow wraps, `char` is signed and float operations are never fused, on every machine.
_ARITHMETIC = (
    "-fwrapv",
    "-fsigned-char",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-w",
)


class Language(NamedTuple):
    name: str
    variable: str
    compilers: tuple[str, str, str]
    options: tuple[str, ...]
    preprocessed: str
    """The suffix of such a file."""


# A function that is `inline` without `static` still gets a body.
C = Language("C", "CC", ("cc", "gcc", "clang"), ("-std=gnu11", "-fgnu89-inline", *_ARITHMETIC), "i")
CPP = Language("C++", "CXX", ("c++", "g++", "clang++"), ("-std=gnu++17", *_ARITHMETIC), "ii")

MAIN = "approx_linear_main_of_model"
"""What a model's own `main` is renamed to."""

OUR_TEXT = '\n# 1 "<approx_linear>"\n'
"""Ends a model's text, so that the compiler's messages do not blame it for what follows."""


def own_file(name: str) -> str:
    """One of this package's C or CUDA files, without the comments that preprocessing removes."""
    return re.sub(r"//.*", "", Path(__file__).with_name(name).read_text(encoding="utf-8"))


def preprocess(
    source: Path | str, language: Language, label: str, timeout: float, *options: str
) -> str:
    """A file or a source string with its includes and macros expanded."""
    with cache.scratch() as work:
        if isinstance(source, str):
            (work / "model.c").write_text(f'#line 1 "<source>"\n{source}\n', encoding="utf-8")
        file = work / "model.c" if isinstance(source, str) else source.absolute()
        command = [*_compiler(language), *language.options, *options, "-iquote", "."]
        command += [f"-Dmain={MAIN}", "-E", "-x", language.name.lower()]
        child.run([*command, file, "-o", work / "out"], f"reading {label}", timeout)
        text = (work / "out").read_text(encoding="utf-8", errors="surrogateescape")
        return text.replace(str(work), ".")


def build(
    text: str, language: Language, options: Sequence[str], suffix: str, label: str, timeout: float
) -> Path:
    """The program or the shared library of preprocessed source, tuned for this processor."""
    compiler, identity = _native_compiler(_compiler(language))
    command = [*compiler, *language.options, *options]

    def compile_to(target: Path) -> None:
        source = target.with_name(f"model.{language.preprocessed}")
        source.write_text(text, encoding="utf-8", errors="surrogateescape")
        child.run([*command, str(source), "-o", str(target), "-lm"], f"compiling {label}", timeout)

    return cache.cached([identity, *command, text], suffix, compile_to)


def _compiler(language: Language) -> tuple[str, ...]:
    name, variable, usual = language[:3]
    stated = tuple(shlex.split(os.environ.get(variable, "")))
    for command in [stated] if stated else [(program,) for program in usual]:
        if shutil.which(command[0]):
            return command
    missing = f"{variable} is {stated[0]!r}, which" if stated else "{}, {} or {}".format(*usual)
    raise RuntimeError(
        f"a {name} model needs a {name} compiler, and {missing} is not on PATH; install one with "
        f"`apt install {usual[1]}` or `conda install -c conda-forge compilers`, or name one in "
        f"{variable}"
    )


@functools.cache
def _native_compiler(compiler: tuple[str, ...]) -> tuple[tuple[str, ...], bytes]:
    """The command, and its predefined macros.

    These name the compiler's version and the instruction sets that it may use, so machines that
    share a home folder never run each other's builds unless they can.
    """

    def with_macros(*command: str) -> tuple[tuple[str, ...], bytes]:
        with cache.scratch() as work:
            arguments = [*command, "-dM", "-E", "-x", "c", os.devnull, "-o", str(work / "out")]
            child.run(arguments, f"running {compiler[0]}", child.DEFAULT_TIMEOUT)
            return command, b"".join(sorted((work / "out").read_bytes().splitlines()))

    try:
        return with_macros(*compiler, "-march=native")
    except ValueError:
        return with_macros(*compiler)
