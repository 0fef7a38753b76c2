"""Reads the combinational cells of Liberty files, with their tables of delay and energy."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from approx_linear.formats.cells.library import Arc, Cell, Library, Lookup
from approx_linear.formats.cells.logic import edges_that_raise, truth_table
from approx_linear.formats.limits import LIBERTY

_MOST_INPUTS = 6  # ABC matches no wider cell.
_PREFIXES = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15}
_COMMENT = re.compile(r'("[^"]*")|/\*.*?\*/|//[^\n]*', re.DOTALL)
_STATEMENT = re.compile(r'(\w+)\s*(?::\s*("[^"]*"|[^;\n}]*)|\(((?:"[^"]*"|[^")])*)\)\s*(\{)?)|\}')
_SPECIAL = ("dont_use", "is_isolation_cell", "is_level_shifter", "pad_cell", "always_on")


@dataclass
class _Group:
    kind: str
    name: str
    attributes: dict[str, str] = field(default_factory=dict)
    groups: list["_Group"] = field(default_factory=list)

    def __getitem__(self, attribute: str) -> str:
        if attribute not in self.attributes:
            raise ValueError(f"{self.kind} ({self.name}) has no {attribute}")
        return self.attributes[attribute]

    def each(self, *kinds: str) -> Iterator["_Group"]:
        return (group for group in self.groups if group.kind in kinds)


def read(files: Sequence[Path]) -> Library:
    """One library from one file, or from several that each hold some of its cells."""
    parts = []
    for file in files:
        data = LIBERTY.read_unpacked(file)
        try:
            parts.append(_library(data))
        except ValueError as error:
            raise ValueError(
                f"cannot read {file}: {error}; pass a Liberty text file with tables of delays"
            ) from None
    if len(voltages := {part.voltage for part in parts}) > 1:
        raise ValueError(f"the libraries are for {sorted(voltages)} V; pass those of one corner")
    cells = {name: cell for part in parts for name, cell in part.cells.items()}
    functions = {(len(cell.inputs), cell.table) for cell in cells.values()}
    if (1, 0b01) not in functions or not functions & {(2, t) for t in (1, 7, 8, 14)}:
        raise ValueError(
            f"{', '.join(map(str, files))} lacks a usable inverter or a two-input AND, OR, NAND or "
            "NOR; pass a list of all the library's files"
        )
    name = " + ".join(part.name for part in parts)
    return Library(name, cells, parts[0].units, parts[0].voltage)


@functools.lru_cache(maxsize=8)
def _library(data: bytes) -> Library:
    library = _parse(data)
    reader = _Reader(library)
    cells = {cell.name: cell for cell in map(reader.cell, library.each("cell")) if cell}
    units = {"area": "um2", "delay": "ns", "energy": "fJ"}
    return Library(library.name, cells, units, float(library["nom_voltage"]) * reader.volts)


def _parse(data: bytes) -> _Group:
    if b"\0" in data:
        raise ValueError("it is binary, like a compiled .db")
    text = re.sub(r"\\\s*\n", "", _COMMENT.sub(r"\1", data.decode("latin-1").replace("\r", "\n")))
    stack = [_Group("", "")]
    for name, value, arguments, opens in _STATEMENT.findall(text):
        if opens:
            stack.append(_Group(name, arguments.replace('"', "").strip()))
            stack[-2].groups.append(stack[-1])
        elif name:
            stack[-1].attributes[name] = (value or arguments).replace('"', "").strip()
        elif len(stack) > 1:
            stack.pop()
    if (library := next(stack[0].each("library"), None)) is None:
        raise ValueError("it has no library group")
    if len(stack) > 1:
        raise ValueError(f"it ends inside {stack[-1].kind} ({stack[-1].name})")
    return library


def _unit(text: str, symbol: str) -> float:
    """Such as "10ps" or "1, pf", in SI units."""
    match = re.fullmatch(rf"([\d.]+)[\s,]*([munpf]?){symbol}", text.lower())
    if match is None:
        raise ValueError(f"{text!r} is no unit")
    return float(match[1]) * _PREFIXES[match[2]]


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.replace(",", " ").split()]


class _Reader:
    """Converts one library's figures to ns, fF and fJ."""

    def __init__(self, library: _Group) -> None:
        self.library = library
        self.nanoseconds = _unit(library.attributes.get("time_unit", "1ns"), "s") * 1e9
        self.volts = _unit(library.attributes.get("voltage_unit", "1V"), "v")
        self.femtofarads = _unit(library["capacitive_load_unit"], "f") * 1e15
        self.templates = {
            (group.kind, group.name): group.attributes
            for group in library.each("lu_table_template", "power_lut_template")
        }

    def cell(self, cell: _Group) -> Cell | None:
        """None unless it is an ordinary gate with one output."""
        pins = {n.strip(): pin for pin in cell.each("pin") for n in pin.name.split(",")}
        inputs = {n: pin for n, pin in pins.items() if pin.attributes.get("direction") == "input"}
        outputs = [pin for pin in pins.values() if pin.attributes.get("direction") == "output"]
        if (
            any(cell.attributes.get(flag) == "true" for flag in _SPECIAL)
            or any(cell.each("ff", "latch", "statetable", "bus", "bundle"))
            or not 0 < len(inputs) <= _MOST_INPUTS
            or len(outputs) != 1
            or "function" not in outputs[0].attributes
            or "three_state" in outputs[0].attributes
        ):
            return None
        try:
            return self._gate(cell, inputs, outputs[0])
        except ValueError as error:
            raise ValueError(f"in the cell {cell.name}, {error}") from None

    def _gate(self, cell: _Group, inputs: dict[str, _Group], output: _Group) -> Cell | None:
        table = truth_table(output["function"], list(inputs))
        if not all(edges_that_raise(table, len(inputs), i) for i in range(len(inputs))):
            return None  # An input that is not in the function, such as a sleep signal.
        arcs = [
            Arc(pin, edge == "rise", self._time(delay), self._time(slew))
            for timing in output.each("timing")
            for edge in ("rise", "fall")
            for delay in timing.each(f"cell_{edge}")
            for slew in timing.each(f"{edge}_transition")
            for pin in timing["related_pin"].split()
        ]
        if untimed := inputs.keys() - {arc.pin for arc in arcs}:
            raise ValueError(f"the pin {min(untimed)} has no tables of delay and transition time")
        energies = [
            self._lookup(edge, "power_lut_template", self.femtofarads * self.volts**2)
            for power in output.each("internal_power")
            if not self._is_ground(cell, power.attributes.get("related_pg_pin"))
            for edge in power.each("rise_power", "fall_power", "power")
        ]
        default = self.library.attributes.get("default_input_pin_cap")
        loads = {
            name: float(pin.attributes.get("capacitance") or default or pin["capacitance"])
            * self.femtofarads
            for name, pin in inputs.items()
        }
        if (area := float(cell["area"])) <= 0:
            raise ValueError(f"the area is {area:g}")
        return Cell(cell.name, area, loads, table, arcs, energies)

    @staticmethod
    def _is_ground(cell: _Group, rail: str | None) -> bool:
        """A library with a table for each rail counts the same charge twice."""
        return any(p.name == rail and "ground" in p["pg_type"] for p in cell.each("pg_pin"))

    def _time(self, table: _Group) -> Lookup:
        return self._lookup(table, "lu_table_template", self.nanoseconds)

    def _lookup(self, table: _Group, template: str, unit: float) -> Lookup:
        known = self.templates.get((template, table.name), {}) | table.attributes
        whole = _Group(table.kind, table.name, known)
        axes = {
            "load" if "capacitance" in known[f"variable_{i}"] else "slew": _numbers(
                whole[f"index_{i}"]
            )
            for i in (1, 2)
            if f"variable_{i}" in known
        }
        slews, loads = axes.get("slew", [0.0]), axes.get("load", [0.0])
        values = np.array(_numbers(whole["values"])) * unit
        if len(values) != len(slews) * len(loads):
            raise ValueError(f"the values of {table.kind} do not fit its indices")
        order = "F" if next(iter(axes), None) == "load" else "C"
        return Lookup(
            [slew * self.nanoseconds for slew in slews],
            [load * self.femtofarads for load in loads],
            values.reshape((len(slews), len(loads)), order=order).tolist(),
        )
