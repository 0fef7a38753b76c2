"""A design in any of the languages that we read, as one flat module of gates."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from approx_linear.formats.hdl import cgp, files, verilog
from approx_linear.formats.hdl.project import Project
from approx_linear.formats.hdl.vhdl import VhdlProject
from approx_linear.formats.limits import DESIGN, LIBERTY
from approx_linear.formats.options import check_parameters
from approx_linear.toolchain import yosys


class Design(NamedTuple):
    name: str
    label: str
    """Names it in messages."""
    module: yosys.Module
    text: str
    """Of the top module's file, for the costs in its comments."""
    parameters: dict[str, str]
    """What the user may set, with the values in the source."""


def is_design(path: Path) -> bool:
    """Whether a file is in one of the languages, or a folder holds such a file."""
    if path.is_dir():
        return any(files.nearby([path], files.VERILOG + files.VHDL))
    return path.suffix.lower() in files.VERILOG + files.VHDL + files.NETLISTS


def parts_of_others(paths: Sequence[Path]) -> set[Path]:
    """Those of a folder's files that only serve a design: helpers, testbenches, headers, cells."""
    found = {path for path in paths if path.suffix.lower() in (".vh", ".svh", ".mem")}
    found |= {path for path in paths if path.name.lower().endswith((".lib", ".lib.gz"))}
    units = {}
    for path in (path for path in paths if path.suffix.lower() in files.VERILOG):
        with contextlib.suppress(OSError, ValueError):
            units[path] = verilog.units(verilog.plain(files.read(path)))
    used = {name for each in units.values() for unit in each if unit.inputs for name in unit.uses}
    for path, each in units.items():
        own = {name for unit in each for name in unit.uses}
        is_top = (unit.name not in used and unit.input_buses > 1 for unit in each)
        is_helper = any(unit.name in used - own for unit in each) and not any(is_top)
        if is_helper or (each and not any(unit.inputs for unit in each)):
            found.add(path)
    return found


def elaborate(
    source: Sequence[Path] | str,
    top: str | None,
    parameters: Mapping[str, int | str],
    timeout: float,
) -> Design:
    label = "the Verilog source" if isinstance(source, str) else str(source[0])
    if not isinstance(source, str):
        if source[0].suffix.lower() in files.NETLISTS:
            return _netlist(source, top, parameters, timeout)
        if _is_vhdl(source):
            vhdl = VhdlProject(source, top, label)
            text = verilog.plain(vhdl.verilog(parameters, label, timeout))
            name = next(unit.name for unit in verilog.units(text) if unit.name.lower() == vhdl.top)
            module = _from_text(text, name, label, timeout)
            comments = files.read(vhdl.top_file)
            return Design(name, f"{name} in {label}", module, comments, vhdl.parameters)
    project = Project(source, top, label)
    module = yosys.from_verilog(project.sources(parameters), project.top, label, timeout)
    text = source if isinstance(source, str) else files.read(project.top_file)
    return Design(project.top, f"{project.top} in {label}", module, text, project.parameters)


def _is_vhdl(paths: Sequence[Path]) -> bool:
    suffixes = {path.suffix.lower() for path in paths if not path.is_dir()}
    if not suffixes:
        return not any(files.nearby(paths, files.VERILOG))
    if suffixes & {*files.VHDL} and suffixes - {*files.VHDL}:
        raise ValueError(
            f"the files of {paths[0]} mix VHDL with another language; turn the VHDL into Verilog "
            "with `ghdl --synth --out=verilog`, and list that"
        )
    return suffixes <= {*files.VHDL}


def _from_text(text: str, top: str, label: str, timeout: float) -> yosys.Module:
    sources = yosys.Sources({"made.v": text}, ["made.v"], [], {"made.v": f"{label} as Verilog"})
    return yosys.from_verilog(sources, top, label, timeout)


def _netlist(
    paths: Sequence[Path], top: str | None, parameters: Mapping[str, int | str], timeout: float
) -> Design:
    file, *libraries = paths
    suffix, label = file.suffix.lower(), str(file)
    check_parameters(parameters, {}, label)
    text = "" if suffix == ".aig" else files.read(file)
    if suffix == ".aag":  # Yosys takes neither a blank line nor a space at a line's end.
        text = "".join(f"{' '.join(line.split())}\n" for line in text.splitlines() if line.strip())
    models = re.findall(r"^\s*\.model\s+(\S+)", text, re.MULTILINE) or [file.stem]
    if top is not None:
        files.check_top(top, models, label)
    name = top or models[0]
    if suffix == ".cgp":
        try:
            made = cgp.to_verilog(text)
        except ValueError as error:
            raise ValueError(f"cannot load {label}: {error}") from None
        return Design(name, label, _from_text(made, "cgp", label, timeout), text, {})

    alias = f"netlist{suffix}"
    cells = {f"cells{index}.lib": path for index, path in enumerate(libraries)}
    unpacked = {name: LIBERTY.read_unpacked(path) for name, path in cells.items()}
    contents = {alias: text or DESIGN.read(file), **unpacked}
    names = {name: str(path) for name, path in {alias: file, **cells}.items()}
    sources = yosys.Sources(contents, [alias], [*cells], names)
    module = yosys.from_netlist(sources, name, label, timeout)

    # Yosys sorts these ports by name, and the first operand is the first in the file.
    words = DESIGN.read(file).decode("latin_1").split()
    order = {word: index for index, word in enumerate(dict.fromkeys(words))}
    module["ports"] = dict(sorted(module["ports"].items(), key=lambda port: order.get(port[0], 0)))
    return Design(name, label, module, text, {})
