"""Tells models and hardware designs from table files, and passes each to its reader."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from approx_linear.formats import foreign
from approx_linear.formats.c import reading as c_reading
from approx_linear.formats.hdl import reading as hdl_reading
from approx_linear.formats.hdl.design import is_design
from approx_linear.formats.inference import Hints
from approx_linear.formats.options import Options
from approx_linear.formats.records import NamedCircuit

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A file, the text of a model or of a Verilog design, or the files and folders of a design."""

_VERILOG_TEXT = r"(?s)\A(?=.*;).*\bendmodule\b"
_C_SUFFIXES = (".c", ".h", *c_reading.CPP_SUFFIXES)
_C_TEXT = r"\A(?=[^\n]*\n)[^(#;]*[(#;]|\)\s*\{.*;"  # Several lines of code, or a function on one.
_MAX_MODEL_BYTES = 1 << 24  # A larger C file is taken for an array.


def read_circuit(source: Source, hints: Hints, options: Options) -> NamedCircuit | Path:
    """The circuit in a source, or the path of a file that holds none and may hold a table."""
    if design := as_design(source):
        options.refuse("a hardware design", "function")
        return hdl_reading.read(design, hints, options)
    if model := as_model(source, options.function):
        options.refuse("a C model", "top", "ports", "tie")
        return c_reading.read(model, hints, options)
    file = _as_path(source)
    if not hints.is_adder:  # No table holds an adder, so these remedies would mislead.
        foreign.refuse(file)
        options.refuse("a table file", "function", "top", "ports", "parameters", "tie", "wiring")
    return file


def as_design(source: Source) -> list[Path] | str | None:
    """The source for `hdl.design.elaborate`, if it is a hardware design."""
    if isinstance(source, list | tuple):
        return [_as_path(file) for file in source]
    if isinstance(source, str) and _is_text(source, _VERILOG_TEXT):
        return source
    if isinstance(source, str) and _is_text(source, _C_TEXT):
        return None
    return [path] if is_design(path := _as_path(source)) else None


def as_model(source: Source, function: str | None) -> Path | str | None:
    """The source for `c.reading.open_model`, if it is a C or C++ model."""
    if isinstance(source, str) and _is_text(source, _C_TEXT):
        return source
    return file if _is_c_file(file := _as_path(source), function) else None


def _as_path(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"load was given {source!r:.80}; pass a path, C or Verilog source, or a list of "
            "Verilog files"
        )
    return Path(source).expanduser()


def _is_text(source: str, pattern: str) -> bool:
    """A file's name may hold anything, so one that exists wins. `Path` raises on a long name."""
    is_file = os.path.lexists(os.path.expanduser(source))  # noqa: PTH111
    return not is_file and re.search(pattern, source.strip()) is not None


def _is_c_file(file: Path, function: str | None) -> bool:
    if file.suffix.lower() not in _C_SUFFIXES or not file.is_file():
        return False
    return file.stat().st_size <= _MAX_MODEL_BYTES and bool(function or c_reading.is_model(file))
