"""A circuit's errors and costs as the columns of a table."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeAlias

from approx_linear.analysis.synthesis import UNITS, Cost
from approx_linear.formats.latex import figure
from approx_linear.multipliers import Metrics, Multiplier
from approx_linear.multipliers.metrics import heading
from approx_linear.multipliers.parts import COSTS
from approx_linear.report.text import UNKNOWN

Row: TypeAlias = dict[str, Any]
"""One row, by column. A figure that is missing is None."""

METRICS = tuple(field.name for field in dataclasses.fields(Metrics))

_STATED = {
    "power_mw": "Power, mW",
    "area_um2": "Area, µm²",
    "delay_ns": "Delay, ns",
    "pdp_pj": "PDP, pJ",
}
_SYNTHESISED = {
    "synth_area": ("Area", "area"),
    "synth_delay": ("Delay", "delay"),
    "synth_pdp": ("PDP", "energy"),
}


def facts(m: Multiplier | None, cost: Cost | None = None) -> Row:
    """A multiplier's error metrics, the costs that it came with, and those of its synthesis."""
    row = dict.fromkeys(METRICS) if m is None else dataclasses.asdict(m.metrics())
    row |= {key: getattr(m, key, None) for key in COSTS}
    power, delay = row["power_mw"], row["delay_ns"]
    row["pdp_pj"] = None if power is None or delay is None else power * delay
    row |= {key: getattr(cost, field, None) for key, (_, field) in _SYNTHESISED.items()}
    return row | {"synth_units": cost and ", ".join(cost.units.values())}


def metric_columns(keys: Iterable[str] = METRICS) -> dict[str, str]:
    return {key: heading(key) for key in keys}


def cost_columns(rows: Iterable[Row], costs: Iterable[Cost | None]) -> dict[str, str]:
    """The headings of one flow's costs: the synthesised ones, or else those that some row has."""
    if cost := next(filter(None, costs), None):
        units = {field: UNITS.get(unit, unit) for field, unit in cost.units.items()}
        return {key: f"{name}, {units[field]}" for key, (name, field) in _SYNTHESISED.items()}
    known = {key for row in rows for key in _STATED if row[key] is not None}
    return {key: text for key, text in _STATED.items() if key in known}


def fact(value: float | None, key: str = "", missing: str = UNKNOWN) -> str:
    return figure(value, key, missing)
