"""A netlist of standard cells: its area, its longest path and the energy of its switching."""

import graphlib
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.cells.library import CONSTANTS, WIRE, Cell, Library
from approx_linear.formats.cells.logic import edges_that_raise, evaluate
from approx_linear.formats.hdl.netlist import Net
from approx_linear.toolchain.yosys import Module

Patterns = NDArray[np.int64]
_EDGES = (False, True)


class _Gate(NamedTuple):
    cell: Cell
    inputs: list[Net]


class Mapped:
    """A module with the ports `x`, `w` and `p`, as ABC maps it to `library.genlib()`.

    Wires have no capacitance. Each output drives one smallest inverter, and each input switches
    like such an inverter with a fan-out of four.
    """

    def __init__(self, module: Module, library: Library) -> None:
        self.x: list[Net] = module["ports"]["x"]["bits"]
        self.w: list[Net] = module["ports"]["w"]["bits"]
        self.gates, self.p = _gates(module, library)
        """Each gate by its output, in an order of evaluation."""
        self.area = sum(gate.cell.area for gate in self.gates.values())

        unit = sum(library.inverter.inputs.values())
        loads: defaultdict[Net, float] = defaultdict(float)
        for net in self.p:
            loads[net] += unit
        for cell, inputs in self.gates.values():
            for net, capacitance in zip(inputs, cell.inputs.values(), strict=True):
                loads[net] += capacitance
        first_slew = statistics.fmean(arc.slew(0, 4 * unit) for arc in library.inverter.arcs)
        arrivals, slews = self._time(loads, first_slew)
        self.delay = max(arrivals[net, edge] for net in self.p for edge in _EDGES)

        self._toggle_energy = {net: load * library.voltage**2 / 2 for net, load in loads.items()}
        for net, (cell, inputs) in self.gates.items():
            slew = statistics.fmean(slews[source, edge] for source in inputs for edge in _EDGES)
            inside = [energy(slew, loads[net]) for energy in cell.energies]
            self._toggle_energy[net] += max(0.0, statistics.fmean(inside or [0.0]))

    def run(self, x: Patterns, w: Patterns) -> tuple[Patterns, float]:
        """The output's bit patterns for a sequence of operands, and the mean energy of a step.

        Gates have no delay here, so a net toggles at most once in a step.
        """
        ones = (1 << len(x)) - 1
        values: dict[Net, int] = {"0": 0, "1": ones}
        for nets, operand in (self.x, x), (self.w, w):
            for bit, net in enumerate(nets):
                packed = np.packbits((operand >> bit & 1).astype(bool), bitorder="little")
                values[net] = int.from_bytes(packed.tobytes(), "little")
        for net, (cell, inputs) in self.gates.items():
            values[net] = evaluate(cell.table, [values[source] for source in inputs], ones)
        energy = sum(
            each * ((values[net] ^ values[net] >> 1) & ones >> 1).bit_count()
            for net, each in self._toggle_energy.items()
        )
        outputs = np.zeros(len(x), np.int64)
        for bit, net in enumerate(self.p):
            packed = np.frombuffer(values[net].to_bytes(len(x) // 8 + 1, "little"), np.uint8)
            outputs |= (
                np.unpackbits(packed, count=len(x), bitorder="little").astype(np.int64) << bit
            )
        return outputs, energy / (len(x) - 1)

    def _time(
        self, loads: dict[Net, float], first_slew: float
    ) -> tuple[dict[tuple[Net, bool], float], dict[tuple[Net, bool], float]]:
        """The latest arrival and the longest transition of each net's fall and rise."""
        arrivals: defaultdict[tuple[Net, bool], float] = defaultdict(float)
        slews: defaultdict[tuple[Net, bool], float] = defaultdict(float)
        slews.update({(net, edge): first_slew for net in self.x + self.w for edge in _EDGES})
        for net, (cell, inputs) in self.gates.items():
            for index, (pin, source) in enumerate(zip(cell.inputs, inputs, strict=True)):
                raising = edges_that_raise(cell.table, len(inputs), index)
                for arc in (arc for arc in cell.arcs if arc.pin == pin):
                    end = net, arc.rises
                    for start in ((source, edge == arc.rises) for edge in raising):
                        delay = arc.delay(slews[start], loads[net])
                        arrivals[end] = max(arrivals[end], arrivals[start] + delay)
                        slews[end] = max(slews[end], arc.slew(slews[start], loads[net]))
        return arrivals, slews


def _gates(module: Module, library: Library) -> tuple[dict[Net, _Gate], list[Net]]:
    """The gates, and the nets of the output, with buffers and constant cells made into wires."""
    drivers = {cell["connections"]["out"][0]: cell for cell in module["cells"].values()}
    sources = {
        net: [nets[0] for pin, nets in sorted(cell["connections"].items()) if pin != "out"]
        for net, cell in drivers.items()
    }
    same: dict[Net, Net] = {}
    gates = {}
    for net in filter(drivers.__contains__, graphlib.TopologicalSorter(sources).static_order()):
        kind, inputs = drivers[net]["type"], [same.get(source, source) for source in sources[net]]
        if kind == WIRE or kind in CONSTANTS:
            same[net] = inputs[0] if inputs else CONSTANTS[kind]
        else:
            gates[net] = _Gate(library.cells[kind], inputs)
    return gates, [same.get(net, net) for net in module["ports"]["p"]["bits"]]
