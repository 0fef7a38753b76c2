"""Runs Yosys in a child process: the one in pyosys, or else an installed one."""

import importlib.util
import json
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from approx_linear.toolchain import cache, child

Module = dict[str, Any]
"""A module as Yosys's `write_json` gives it."""

BUFFER = "al_buffer"
"""The type of the cells that keep apart the drivers of one wire."""
WORD_CELLS = ("$div", "$mod", "$pow")
"""The types of the cells that are not turned into gates."""

_CONFLICT = "multiple conflicting drivers"
# With a buffer for each assignment, `check` sees every wire that has several drivers.
_FLATTEN = "proc -noopt; delete t:$print t:$check t:$assert t:$assume t:$cover; insbuf; flatten"
_ONE_DRIVER = f'logger -werror "{_CONFLICT}"; check'
_SEVERAL_DRIVERS = f"chtype -map $_BUF_ {BUFFER}"
# alumacc makes a chain of sums one carry-save tree, as any synthesis would, which costs far less.
# Without -keepdc, an undefined bit would get whichever value suits the optimiser.
_TO_GATES = f"""
opt_clean; memory_collect; memory_map; opt -keepdc -noff; wreduce -keepdc; opt_clean; alumacc
dffunmap; {"; ".join(f"chtype -map {cell} al_{cell}" for cell in WORD_CELLS)}
techmap; {"; ".join(f"chtype -map al_{cell} {cell}" for cell in WORD_CELLS)}
opt_expr -keepdc; opt_clean
write_json result
"""
_SLANG = (
    "read_slang -j 1 --single-unit --compat vcs --ignore-timing --ignore-assertions "
    "--unroll-limit 16384 -Wno-duplicate-definition"
)

# pyosys is a library, which ends its process on an error.
_PYOSYS = (
    "import sys; sys.path.insert(0, sys.argv[1]); from pyosys import libyosys as ys; "
    "ys.run_pass('script ' + sys.argv[2], ys.Design())"
)


class Yosys(NamedTuple):
    command: list[str]
    """Takes a script's name as one more argument."""
    binary: Path
    share: Path
    """The folder that scripts call `+/`."""
    has_slang: bool


def find() -> Yosys:
    if (package := importlib.util.find_spec("pyosys")) and package.origin:
        folder = Path(package.origin).parent
        command = [sys.executable, "-I", "-S", "-c", _PYOSYS, str(folder.parent)]
        return Yosys(command, folder / "libyosys.so", folder / "share", True)
    if program := shutil.which("yosys"):
        binary = Path(program).resolve()
        return Yosys([program, "-q", "-q", "-s"], binary, binary.parents[1] / "share/yosys", False)
    raise RuntimeError(
        "this needs Yosys; run `pip install 'approx_linear[hdl]'`, or put one on PATH with "
        "`apt install yosys` or `conda install -c conda-forge yosys`"
    )


def run(script: str, files: Mapping[str, str | bytes], what: str, timeout: float) -> str:
    """The text that a script writes to the file `result`. It is cached.

    The script runs in a folder of its own that holds `files`, by their names. `what` is the subject
    of an error's sentence, as in "reading mul.v with Yosys".
    """
    yosys = find()

    def build(entry: Path) -> None:
        work = entry.parent
        for name, data in {**files, "script.ys": script}.items():
            (work / name).write_bytes(data.encode() if isinstance(data, str) else data)
        child.run([*yosys.command, "script.ys"], what, timeout, work)
        (work / "result").rename(entry)

    key = [f"{yosys.binary} {yosys.binary.stat().st_mtime_ns}", script, *files, *files.values()]
    return cache.cached(key, ".txt", build).read_text("utf-8", "replace")


class Sources(NamedTuple):
    """A design's files, under plain names."""

    contents: Mapping[str, str | bytes]
    read: Sequence[str]
    """Those to read, in order. The others are included by these, or are cell libraries."""
    libraries: Sequence[str]
    names: Mapping[str, str]
    """What the user calls each."""


def from_verilog(sources: Sources, top: str, label: str, timeout: float) -> Module:
    """The module `top`, flattened into gates by the first front end that takes it.

    Plain Verilog may use SystemVerilog's keywords as names, so each is tried for both languages.
    """
    own, names = "read_verilog -defer -overwrite -noblackbox", " ".join(sources.read)
    readers = [f"{own} -sv", own]
    if find().has_slang:
        readers += [f"{_SLANG} --top {top}", f"{_SLANG} --top {top} --std 1364-2005"]
    errors = []
    for reader in readers:
        try:
            return _to_gates(f"{reader} {names}", sources, top, label, timeout)
        except ValueError as error:
            errors.append(str(error))
    message = errors[0]
    if missing := re.search(r"Module `\\?(\S+)' referenced in", message):
        message += (
            f"\nNo file nearby defines {missing[1]}; pass a list of the design's file and the "
            "files, folders or Liberty libraries that it needs."
        )
    elif find().has_slang:
        message += "\nWith its slang front end, it " + errors[2].partition(" with Yosys ")[2]
    else:
        message += "\n`pip install 'approx_linear[hdl]'` adds a front end for all of SystemVerilog."
    raise ValueError(message)


def from_netlist(sources: Sources, top: str, label: str, timeout: float) -> Module:
    """The same for one BLIF or AIGER file."""
    (name,) = sources.read
    if name.endswith(".blif"):
        return _to_gates(f"read_blif -sop {name}", sources, top, label, timeout)
    reader = f"read_aiger -module_name aiger -clk_name clock {name}"
    return _to_gates(reader, sources, "aiger", label, timeout)


def _to_gates(reader: str, sources: Sources, top: str, label: str, timeout: float) -> Module:
    if not re.fullmatch(r"[\w$][\w$./+-]*", top):
        raise ValueError(f"the top module of {label} is named {top!r}; give it a plain identifier")
    cells = "".join(f"read_liberty -overwrite -ignore_miss_func {n}\n" for n in sources.libraries)

    def attempt(drivers: str) -> str:
        script = f"{cells}{reader}\nhierarchy -check -top {top}\n{_FLATTEN}\n{drivers}{_TO_GATES}"
        try:
            return run(script, sources.contents, f"reading {label} with Yosys", timeout)
        except ValueError as error:
            if _CONFLICT in str(error) and drivers == _ONE_DRIVER:
                return attempt(_SEVERAL_DRIVERS)
            raise child.with_names(error, sources.names) from None

    modules: dict[str, Module] = json.loads(attempt(_ONE_DRIVER), strict=False)["modules"]
    return next(module for module in modules.values() if "top" in module["attributes"])
