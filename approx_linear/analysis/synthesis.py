"""A circuit's area, delay and energy, from a mapping to standard cells."""

import functools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from approx_linear.analysis.stimuli import Stimulus, WorkloadLike, running_sums, stimulus
from approx_linear.arithmetic import Adder
from approx_linear.formats.cells import liberty as liberty_files
from approx_linear.formats.cells.generic import GENERIC
from approx_linear.formats.cells.library import Library
from approx_linear.formats.cells.mapped import Mapped, Patterns
from approx_linear.formats.float_patterns import FloatPatterns
from approx_linear.formats.latex import Table, Tabular, figure
from approx_linear.formats.rtl import Rtl
from approx_linear.multipliers import Multiplier, MultiplierLike, multiplier
from approx_linear.multipliers.builtin import builtin_name
from approx_linear.multipliers.operands import as_operands
from approx_linear.multipliers.saving import no_rtl
from approx_linear.toolchain.child import DEFAULT_TIMEOUT, check_timeout
from approx_linear.toolchain.mapping import TOP, map_to_cells

Liberty: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

UNITS = {"um2": "µm²", "CV2": "CV²"}
"""As they are set in tables and plots."""


@dataclass(frozen=True, repr=False)
class Cost(Tabular):
    """What `synthesize` found. Only costs with the same `method` compare."""

    area: float
    delay: float
    """Of the longest path."""
    energy: float
    """Of one operation. It is also the power-delay product, at one operation in each `delay`."""
    units: dict[str, str]
    """Of "area", "delay" and "energy"."""
    method: str
    cells: dict[str, int]
    """How many the netlist has of each."""

    def _table(self) -> Table:
        headings = [f"{name.title()}, {UNITS.get(unit, unit)}" for name, unit in self.units.items()]
        row = [figure(getattr(self, name)) for name in self.units]
        return Table(headings, [[row]], words=(), notes=[f"{self.method}."])

    def __repr__(self) -> str:
        figures = (f"{name}={getattr(self, name):.4g} {unit}" for name, unit in self.units.items())
        return f"Cost({', '.join(figures)}; {self.method})"


def synthesize(
    circuit: MultiplierLike | Adder,
    liberty: Liberty | None = None,
    workload: WorkloadLike | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
) -> Cost:
    """The area, delay and energy of a built-in, or of a multiplier or adder design.

    Yosys and ABC map it for least area to the cells of `liberty`, a Liberty file or a list of them,
    or else to a small generic library in relative units. The netlist is cached.

    The energy is that of the switching between successive operands. They are uniform codes or
    normal floats, or else from `workload`: a `Workload`, one of its layers, or a tuple of two
    sequences.
    """
    m = circuit if isinstance(circuit, Adder) else multiplier(circuit)
    return Flow(liberty, timeout).cost(m, workload)


class Flow:
    """One library, to which each circuit is mapped once."""

    def __init__(self, liberty: Liberty | None, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.library = _read_library(liberty)
        self._timeout = check_timeout(timeout)
        self._mapped = functools.cache(self._map)

    def netlist(self, rtl: Rtl, name: str) -> Mapped:
        return self._mapped(rtl, name)[0]

    def cost(self, m: Multiplier | Adder, workload: WorkloadLike | None = None) -> Cost:
        rtl = rtl_of(m)
        return self.cost_under(
            m, (running_sums if isinstance(m, Adder) else stimulus)(workload, rtl)
        )

    def cost_under(self, m: Multiplier | Adder, operands: Stimulus) -> Cost:
        netlist, version = self._mapped(rtl_of(m), m.name)
        outputs, energy = netlist.run(operands.x, operands.w)
        _check_outputs(outputs, rtl_of(m), m, operands)
        return Cost(
            netlist.area,
            netlist.delay,
            energy,
            dict(self.library.units),
            f"{version} and ABC for least area on {self.library.name}, switching under "
            f"{operands.label}",
            dict(Counter(gate.cell.name for gate in netlist.gates.values()).most_common()),
        )

    def _map(self, rtl: Rtl, name: str) -> tuple[Mapped, str]:
        genlib = self.library.genlib()
        module, version = map_to_cells(rtl.verilog(TOP), genlib, name, self._timeout)
        return Mapped(module, self.library), version


def rtl_of(m: Multiplier | Adder) -> Rtl:
    """A checkpoint holds no structure, but the name of a built-in leads back to it."""
    if isinstance(m, Adder):
        if m._rtl is None:
            raise ValueError(f"the adder {m.name!r} has no gates; load it from its Verilog design")
        return m._rtl
    rtl = m._rtl or (multiplier(name)._rtl if (name := builtin_name(m)) else None)
    if rtl is None:
        raise ValueError(no_rtl(m.name, m._circuit))
    return rtl


def _read_library(liberty: Liberty | None) -> Library:
    if liberty is None:
        return GENERIC
    files: Sequence[Any] = liberty if isinstance(liberty, list | tuple) else [liberty]
    if not files or not all(isinstance(file, str | os.PathLike) for file in files):
        raise TypeError(f"liberty is {liberty!r:.80}; pass a Liberty file, or a list of them")
    return liberty_files.read([Path(file).expanduser() for file in files])


def _check_outputs(outputs: Patterns, rtl: Rtl, m: Multiplier | Adder, operands: Stimulus) -> None:
    unused = 64 - rtl.output_bits if any(rtl.signs) else 0
    found = outputs << unused >> unused
    if isinstance(m, Adder):
        a, b = (codes % (1 << m.bits) for codes in (operands.x, operands.w))
        found, expected = m._output.sums(a, b, found), m._step(*as_operands(a, b)).numpy()
    elif rtl.format:
        patterns = FloatPatterns(rtl.format)
        x, w = patterns.decode(operands.x), patterns.decode(operands.w)
        output = FloatPatterns("float32") if rtl.output_bits == 32 else patterns
        found, expected = output.decode(found).numpy(), m(x, w).numpy()
    else:
        expected = m(operands.x, operands.w).numpy()
    if (
        differ := np.flatnonzero((found != expected) & ~(np.isnan(found) & np.isnan(expected)))
    ).size:
        at = differ[0]
        raise RuntimeError(
            f"the netlist of {m.name} gives {found[at]} for {operands.x[at]} and {operands.w[at]}, "
            f"and the circuit gives {expected[at]}; try another version of Yosys"
        )
