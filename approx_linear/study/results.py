"""What the studies return: plain data, which holds the multipliers themselves."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, cast

from approx_linear.models.assignment import Assignment
from approx_linear.multipliers import Multiplier
from approx_linear.report.text import table
from approx_linear.study.energy import Energy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Result: TypeAlias = "Sweep | Sensitivity | Search"

UNCONFIRMED = "The best was not confirmed on other data, where it is likely to drop more."


class _Reported:
    """What every result can write and draw. Those modules import this one, and matplotlib."""

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a line for each row, or for each assignment that a search scored."""
        from approx_linear.study.tables import write_csv

        write_csv(cast(Result, self), path)

    def to_html(
        self,
        path: str | os.PathLike[str],
        *others: Result,
        title: str = "Approximate multipliers",
        metric: str = "Score",
    ) -> None:
        """Writes one self-contained page of this result and `others`. `metric` names the score.

        A search brings its sweep and its sensitivities, unless `others` has those.
        """
        from approx_linear.study.page import write_html

        write_html([cast(Result, self), *others], path, title, metric)

    def plot(self, ax: "Axes | None" = None, *, metric: str = "Score") -> "Figure":
        """Score against energy, or a sensitivity's heat map, on `ax` or in a new figure."""
        from approx_linear.study.figures import plot

        return plot(cast(Result, self), ax, metric)


@dataclass(frozen=True)
class Setup:
    """What all the scores of one study share."""

    layers: tuple[str, ...]
    """The products that were given multipliers, in module order. The others ran in float."""
    macs: dict[str, int]
    """For each of `layers`, in one pass over the example. Empty if there was no example."""
    energy: Energy
    """What the energies are relative to, and whether they are a proxy. Show its `label`."""
    float_score: float
    higher_is_better: bool

    def drop(self, score: float) -> float:
        """How much worse than the float model's a score is. A better one gives less than 0."""
        return self.float_score - score if self.higher_is_better else score - self.float_score


@dataclass(frozen=True)
class SweepRow:
    """The model with one multiplier in every layer."""

    name: str
    """Unique within the sweep."""
    multiplier: Multiplier | None
    """None if it could not be loaded. Then `error` says why, and there are no figures."""
    score: float | None = None
    drop: float | None = None
    energy: float | None = None
    """Relative to the reference circuit, or None if it is not known."""
    error: str | None = None
    is_baseline: bool = False


@dataclass(frozen=True, repr=False)
class Sweep(_Reported):
    """It prints as a table."""

    setup: Setup
    rows: tuple[SweepRow, ...]
    """The float model, the exact-quantised baselines, then the multipliers in the order given."""

    def plot_errors(self) -> "Figure":
        """The error map of each approximate multiplier."""
        from approx_linear.study.figures import error_maps

        return error_maps({r.name: r.multiplier for r in self.rows if r.multiplier is not None})

    def __repr__(self) -> str:
        lines = [("Multiplier", "Score", "Drop", "Energy")]
        lines += [(r.name, *_figures(r.score, r.drop, r.energy)) for r in self.rows]
        errors = [f"{row.name}: {row.error}" for row in self.rows if row.error]
        return "\n".join([table(lines), f"Energy: {self.setup.energy.label}", *errors])


@dataclass(frozen=True)
class SensitivityRow:
    """The model with one multiplier in one layer, and float products everywhere else."""

    layer: str
    name: str
    multiplier: Multiplier | None
    """None if it could not be loaded. Then `error` says why, and there are no figures."""
    score: float | None = None
    drop: float | None = None
    energy: float | None = None
    """Of this layer's products, relative to the reference circuit, or None if it is not known."""
    error: str | None = None


@dataclass(frozen=True, repr=False)
class Sensitivity(_Reported):
    """It prints as a table of drops."""

    setup: Setup
    rows: tuple[SensitivityRow, ...]
    """For each multiplier in the order given, one row for each layer."""

    def __repr__(self) -> str:
        drops: dict[str, list[str]] = {"Drop": list(self.setup.layers)}
        for row in self.rows:
            drops.setdefault(f"{row.name} ", []).append(_number(row.drop, "error"))
        errors = {f"{row.name}: {row.error}": None for row in self.rows if row.error}
        lines = [(name, *cells) for name, cells in drops.items()]
        return "\n".join([table(lines), *errors])


@dataclass(frozen=True)
class Point:
    """One assignment that a search scored."""

    assignment: Assignment
    """Every product's multiplier, or None for float. `convert` takes it, and it can `save`."""
    score: float
    drop: float
    energy: float
    confirmed_drop: float | None = None
    """The drop under the search's `confirm`, if that was called on this assignment."""


@dataclass(frozen=True, repr=False)
class Search(_Reported):
    """It prints as a table of the front."""

    setup: Setup
    max_drop: float
    best: Point | None
    """The least energy within `max_drop`, or None if no assignment kept within it."""
    front: tuple[Point, ...]
    """The points that no other beats in both energy and drop, from the least energy up."""
    points: tuple[Point, ...]
    """Every assignment that was scored, in that order."""
    sweep: Sweep
    """The uniform assignments that the search started from. It has rows for those left out, too."""
    sensitivity: Sensitivity
    """Of as many multipliers as the budget allowed."""
    evaluations: int
    """The scores that counted against the budget, whether computed or found in the store."""

    def _listed(self) -> list[Point]:
        """The front, and any assignment off it that `confirm` was called on."""
        confirmed = [point for point in self.points if point.confirmed_drop is not None]
        listed = {id(point): point for point in (*self.front, *confirmed)}
        return sorted(listed.values(), key=lambda point: point.energy)

    def __repr__(self) -> str:
        is_confirmed = any(point.confirmed_drop is not None for point in self.points)
        lines = [("", "Score", "Drop", "Energy", *["Confirmed"] * is_confirmed, *self.setup.layers)]
        for point in self._listed():
            names = [getattr(point.assignment[layer], "name", "") for layer in self.setup.layers]
            figures = _figures(point.score, point.drop, point.energy)
            confirmed = [_number(point.confirmed_drop, "-")] * is_confirmed
            lines.append(("best" if point is self.best else "", *figures, *confirmed, *names))
        notes = [UNCONFIRMED] if self.best and not is_confirmed else []
        return "\n".join([table(lines), f"Energy: {self.setup.energy.label}", *notes])


def _number(value: float | None, missing: str) -> str:
    return missing if value is None else f"{value:.4f}"


def _figures(score: float | None, drop: float | None, energy: float | None) -> tuple[str, str, str]:
    return _number(score, "error"), _number(drop, "-"), _number(energy, "unknown")
