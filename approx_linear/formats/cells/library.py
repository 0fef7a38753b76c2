"""A library of combinational cells, reduced to what mapping and costing need."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from approx_linear.formats.cells.logic import sum_of_minterms

WIRE = "_wire_"
"""The buffer that ABC puts between two ports of one value. It is no cell."""
CONSTANTS = {"_const0_": "0", "_const1_": "1"}


class Lookup(NamedTuple):
    """A figure over the input's transition time and the output's load."""

    slews: Sequence[float]
    loads: Sequence[float]
    values: Sequence[Sequence[float]]
    """As [slew, load]."""

    def __call__(self, slew: float, load: float) -> float:
        """Bilinear, also beyond the table's ends."""
        rows, columns = _weights(self.slews, slew), _weights(self.loads, load)
        return sum(a * b * self.values[i][j] for i, a in rows for j, b in columns)


class Arc(NamedTuple):
    """How long an input takes to move the output in one direction."""

    pin: str
    rises: bool
    delay: Lookup
    slew: Lookup


@dataclass(frozen=True)
class Cell:
    name: str
    area: float
    inputs: Mapping[str, float]
    """Each pin's capacitance."""
    table: int
    """Bit i is the output when the inputs, the first one lowest, spell i."""
    arcs: Sequence[Arc]
    energies: Sequence[Lookup]
    """What a transition of the output takes inside the cell, for each cause and direction."""


@dataclass(frozen=True)
class Library:
    name: str
    cells: Mapping[str, Cell]
    units: Mapping[str, str]
    """Of area, delay and energy. A capacitance times the squared voltage is an energy."""
    voltage: float

    @property
    def inverter(self) -> Cell:
        """The smallest one."""
        inverters = (c for c in self.cells.values() if len(c.inputs) == 1 and c.table == 0b01)
        return min(inverters, key=lambda cell: (cell.area, sum(cell.inputs.values())))

    def genlib(self) -> str:
        """The smallest cell of each function, in ABC's own format."""
        smallest: dict[tuple[int, int], Cell] = {}
        for cell in sorted(self.cells.values(), key=lambda c: (c.area, sum(c.inputs.values()))):
            smallest.setdefault((len(cell.inputs), cell.table), cell)
        smallest.pop((1, 0b10), None)
        unit = self.inverter.area
        lines = [f"GATE {name} 0 out=CONST{value};" for name, value in CONSTANTS.items()]
        lines.append(f"GATE {WIRE} 1 out=i0; PIN * NONINV 1 999 1 0 1 0")
        for cell in smallest.values():
            function = sum_of_minterms(cell.table, [f"i{i}" for i in range(len(cell.inputs))])
            pins = " ".join(f"PIN i{i} UNKNOWN 1 999 1 0 1 0" for i in range(len(cell.inputs)))
            lines.append(f"GATE {cell.name} {cell.area / unit:.4f} out={function}; {pins}")
        return "\n".join([*lines, ""])


def _weights(axis: Sequence[float], at: float) -> list[tuple[int, float]]:
    if len(axis) == 1:
        return [(0, 1.0)]
    high = bisect.bisect(axis, at, 1, len(axis) - 1)
    share = (at - axis[high - 1]) / (axis[high] - axis[high - 1])
    return [(high - 1, 1 - share), (high, share)]
