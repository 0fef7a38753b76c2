"""Tells C models and Verilog designs from table files, and passes each to its reader."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from approx_linear.formats.c import reading as c_reading
from approx_linear.formats.hdl import verilog
from approx_linear.formats.inference import Hints
from approx_linear.formats.records import NamedCircuit
from approx_linear.toolchain.child import check_timeout

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A file, the text of a C model or of a Verilog design, or the files of a Verilog design."""

_VERILOG_TEXT = r"(?s)\A(?=.*;).*\bendmodule\b"
_VERILOG_SUFFIXES = (".v", ".sv")
_C_SUFFIXES = (".c", ".h")
_OTHER_LANGUAGES = {".vhd": "VHDL", ".vhdl": "VHDL", ".py": "Python"}
_C_TEXT = r"\A(?=[^\n]*\n)[^(#;]*[(#;]|\)\s*\{.*;"  # Several lines of code, or a function on one.
_MAX_MODEL_BYTES = 1 << 24  # A larger C file is taken for an array.


def read_circuit(
    source: Source,
    hints: Hints,
    format: str | None,
    function: str | None,
    top: str | None,
    ports: Sequence[str] | None,
    timeout: float,
) -> NamedCircuit | Path:
    """The circuit in a source, or the path of a file that holds none and may hold a table."""
    timeout = check_timeout(timeout)
    _check_names(function, top, ports)
    if design := _as_verilog(source):
        _refuse("a Verilog design", function=function, format=format)
        return verilog.read(design, hints, top, ports, timeout)
    model = source if isinstance(source, str) and _is_text(source, _C_TEXT) else _as_path(source)
    if isinstance(model, str) or _is_c_file(model, function):
        _refuse("a C model", top=top, ports=ports)
        return c_reading.read(model, hints, function, format, timeout)
    if language := _OTHER_LANGUAGES.get(model.suffix.lower()):
        raise ValueError(
            f"{model} is {language}, and a circuit must be C or Verilog; convert it, and name it "
            ".c or .v"
        )
    _refuse("a table file", function=function, top=top, ports=ports)
    return model


def _as_path(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"load was given {source!r:.80}; pass a path, C or Verilog source, or a list of "
            "Verilog files"
        )
    return Path(source).expanduser()


def _as_verilog(source: Source) -> list[Path] | str | None:
    if isinstance(source, list | tuple):
        return [_as_path(file) for file in source]
    if isinstance(source, str) and _is_text(source, _VERILOG_TEXT):
        return source
    file = _as_path(source)
    return [file] if file.suffix.lower() in _VERILOG_SUFFIXES else None


def _is_text(source: str, pattern: str) -> bool:
    """A file's name may hold anything, so one that exists wins. `Path` raises on a long name."""
    is_file = os.path.lexists(os.path.expanduser(source))  # noqa: PTH111
    return not is_file and re.search(pattern, source.strip()) is not None


def _is_c_file(file: Path, function: str | None) -> bool:
    if file.suffix.lower() not in _C_SUFFIXES or not file.is_file():
        return False
    return file.stat().st_size <= _MAX_MODEL_BYTES and bool(function or c_reading.is_model(file))


def _check_names(function: object, top: object, ports: object) -> None:
    for argument, name in {"function": function, "top": top}.items():
        if not isinstance(name, str | None):
            raise TypeError(f"{argument} is {name!r}; pass its name as a string")
    if ports is not None and not (
        isinstance(ports, list | tuple) and all(isinstance(name, str) for name in ports)
    ):
        raise TypeError(f"ports is {ports!r}; pass the names of (activation, weight, product)")


def _refuse(kind: str, **arguments: object) -> None:
    for argument, value in arguments.items():
        if value is not None:
            raise ValueError(f"{argument} is {value!r}, but {kind} has none; leave it out")
