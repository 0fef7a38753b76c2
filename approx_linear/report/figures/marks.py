"""Where a study's multipliers and assignments lie in a plot of score against cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from approx_linear.analysis.synthesis import UNITS
from approx_linear.arithmetic import Arithmetic
from approx_linear.formats.codes import Signs
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.builtin import builtin_name
from approx_linear.report.pareto import pareto
from approx_linear.report.records import SearchRecord, Setup, SweepRecord
from approx_linear.report.text import covered
from approx_linear.report.views import Axis, View

_STATED = {"area": ("area_um2", "µm²"), "delay": ("delay_ns", "ns")}


class Mark(NamedTuple):
    cost: float
    """NaN if it is not known."""
    score: float
    name: str = ""
    label: str = ""
    is_highlighted: bool = False
    exact: Signs | None = None
    """Of an exact built-in among synthesised circuits."""
    beyond: float = math.nan
    """The true score, if `score` is only the edge of the plot."""

    @property
    def spot(self) -> tuple[float, float]:
        return self.cost, self.score

    @property
    def has_cost(self) -> bool:
        return not math.isnan(self.cost)

    @property
    def is_pinned(self) -> bool:
        return not math.isnan(self.beyond)


def singles(sweep: SweepRecord, view: View) -> list[Mark]:
    """One for each row with a score. The float model is a line instead."""
    marks = []
    for row in sweep.rows[1:]:
        if (m := row.multiplier) is None or row.score is None or not math.isfinite(row.score):
            continue
        cost = row.energy if view.axis == "energy" else _size(sweep, row.arithmetic or m, view.axis)
        mark = Mark(math.nan if cost is None else cost, row.score, row.name, row.name)
        if row.cost and row.name.startswith("exact") and row.name == builtin_name(m):
            mark = mark._replace(exact=m.signs, label=f"{m.bits[0]}×{m.bits[1]}")  # noqa: RUF001
        marks.append(mark._replace(is_highlighted=row.name in view.highlighted))
    return marks


def points(search: SearchRecord, view: View) -> list[Mark]:
    """An assignment has its slowest circuit's delay, and the mean area, weighted by MACs."""
    if view.axis == "energy":
        return [Mark(point.energy, point.score) for point in search.points]
    macs, marks = search.setup.macs, []
    for point in search.points:
        sizes = {n: _size(search.sweep, point.assignment[n], view.axis) for n in macs}
        known = {layer: size for layer, size in sizes.items() if size is not None}
        if len(known) < len(sizes):
            cost = math.nan
        elif view.axis == "delay":
            cost = max(known.values())
        else:
            cost = sum(macs[layer] * area for layer, area in known.items()) / sum(macs.values())
        marks.append(Mark(cost, point.score))
    return marks


def front(setup: Setup, marks: Sequence[Mark]) -> list[Mark]:
    indices = pareto([mark.cost for mark in marks], [setup.drop(mark.score) for mark in marks])
    return [marks[index] for index in indices]


def axis_label(sweep: SweepRecord, axis: Axis) -> str:
    if axis == "energy":
        return f"Multiplier energy of {covered(sweep.setup)}: {sweep.setup.energy.label}"
    if cost := next((row.cost for row in sweep.rows if row.cost), None):
        unit, flow = cost.units[axis], cost.method.partition(", switching")[0]
        return f"Multiplier {axis}, {UNITS.get(unit, unit)}: {flow}"
    return f"Multiplier {axis}, {_STATED[axis][1]}"


def _size(sweep: SweepRecord, value: Arithmetic | Multiplier | None, axis: Axis) -> float | None:
    """The area or the delay, from the study's one flow."""
    if any(row.cost for row in sweep.rows):
        return getattr(sweep.setup.energy.cost(value), axis, None)
    m = value.effective_multiplier if isinstance(value, Arithmetic) else value
    return getattr(m, _STATED[axis][0], None)
