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
from approx_linear.formats.rtl import Rtl
from approx_linear.multipliers import Multiplier, MultiplierLike, multiplier
from approx_linear.multipliers.builtin import builtin_name
from approx_linear.multipliers.operands import as_operands
from approx_linear.multipliers.saving import no_rtl
from approx_linear.toolchain.child import DEFAULT_TIMEOUT, check_timeout
from approx_linear.toolchain.mapping import TOP, map_to_cells

Liberty: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, repr=False)
class Cost:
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
    """The area, delay and energy of an integer built-in, or of a multiplier or adder design.

    Yosys and ABC map it for least area to the cells of `liberty`, a Liberty file or a list of them,
    or else to a small generic library in relative units. The netlist is cached.

    The energy is that of the switching between successive operands. They are uniform, or else from
    `workload`: a `Workload`, one of its layers, or a tuple of two sequences of codes.
    """
    m = circuit if isinstance(circuit, Adder) else multiplier(circuit)
    flow = Flow(liberty, timeout)
    rtl = rtl_of(m)
    operands = running_sums if isinstance(m, Adder) else stimulus
    return flow.cost(m, operands(workload, rtl.bits, rtl.signs))


class Flow:
    """One library, to which each circuit is mapped once."""

    def __init__(self, liberty: Liberty | None, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.library = _read_library(liberty)
        self._timeout = check_timeout(timeout)
        self._mapped = functools.cache(self._map)

    def netlist(self, m: Multiplier | Adder) -> tuple[Mapped, str]:
        """With the version of Yosys."""
        return self._mapped(rtl_of(m), m.name)

    def cost(self, m: Multiplier | Adder, operands: Stimulus) -> Cost:
        netlist, version = self.netlist(m)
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
        raise ValueError(no_rtl(m.name, m.is_float))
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
    else:
        expected = m(operands.x, operands.w).numpy()
    if (differ := np.flatnonzero(found != expected)).size:
        at = differ[0]
        raise RuntimeError(
            f"the netlist of {m.name} gives {found[at]} for {operands.x[at]} and {operands.w[at]}, "
            f"and the circuit gives {expected[at]}; try another version of Yosys"
        )
