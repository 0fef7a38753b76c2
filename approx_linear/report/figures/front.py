"""Score against energy."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.transforms import Bbox, offset_copy

from approx_linear.formats.names import printable
from approx_linear.report.figures import style
from approx_linear.report.figures.style import (
    BLUE,
    DARK,
    GREEN,
    LABEL,
    LIGHT,
    LITERAL,
    ORANGE,
    SMALL,
)
from approx_linear.report.pareto import pareto
from approx_linear.report.records import SearchRecord, Setup, SweepRecord
from approx_linear.report.text import UNKNOWN, covered

_SIZE = 6.4, 4.2
_LEGEND_GAP = 0.46  # In inches, for the ticks and the label above it.
_DEPTH = 5  # In `max_drop`s: how far below the float score a search's plot reaches.
_OFFSETS = [(x * far, y * far) for far in (1, 2) for x, y in [(-6, 8), (6, -8), (6, 8), (-6, -8)]]
"""Of a name from its mark, in points, in order of preference."""
_MOST_NAMED = 15  # Of more multipliers than this, only the front is named.


class _Mark(NamedTuple):
    energy: float
    score: float
    name: str = ""


def sweep_front(sweep: SweepRecord, ax: Axes | None, metric: str) -> Axes:
    known, unknown = _singles(sweep)
    if not known:
        return _ranking(sweep.setup, unknown, ax, metric)
    ax = _frame(sweep.setup, ax, metric)
    front = _front(sweep.setup, known)
    _scatter(ax, known, "One multiplier in every layer", color=ORANGE, marker="s", s=16)
    _staircase(ax, front, "Pareto front", color=ORANGE, linewidth=1)
    _finish(ax, known, unknown, [*front, *known] if len(known) <= _MOST_NAMED else front)
    return ax


def search_front(search: SearchRecord, ax: Axes | None, metric: str) -> Axes:
    setup = search.setup
    ax = _frame(setup, ax, metric)
    worse = -1 if setup.higher_is_better else 1
    limit = setup.float_score + worse * search.max_drop
    ax.axhline(limit, color=GREEN, linestyle=":", label=f"Allowed drop of {search.max_drop:g}")

    # A few ruinous circuits would squeeze all that matters into the top of the plot.
    least = min((p.drop for p in search.points if math.isfinite(p.drop)), default=0)
    reach = _DEPTH * max(search.max_drop, least) or math.inf

    def near(marks: Sequence[_Mark]) -> list[_Mark]:
        return [m for m in marks if math.isfinite(m.score) and setup.drop(m.score) <= reach]

    singles, unknown = _singles(search.sweep)
    baselines = {row.name for row in search.sweep.rows if row.is_baseline}
    unknown = [mark for mark in unknown if mark.name not in baselines]
    tried = near([_Mark(p.energy, p.score) for p in search.points])
    front = near([_Mark(p.energy, p.score) for p in search.front])
    _scatter(ax, tried, "Assignments tried", color=LIGHT, s=9)
    _scatter(ax, near(singles), "One multiplier in every layer", color=ORANGE, marker="s", s=16)
    _staircase(ax, front, "Pareto front", color=BLUE, linewidth=1.3, marker="o", markersize=3)
    if search.best is not None:
        label = f"Best, at energy {search.best.energy:.3g}"
        best = [_Mark(search.best.energy, search.best.score)]
        _scatter(ax, best, label, color=GREEN, edgecolor=DARK, marker="*", s=150, zorder=4)
    if hidden := len(search.points) - len(tried):
        note = f"Not shown: {hidden} of {len(search.points)} assignments, which drop further"
        ax.set_title(note, loc="right", fontsize=SMALL, color=DARK)
    _finish(ax, [*near(singles), *front], near(unknown), _front(setup, near(singles)))
    return ax


def _singles(sweep: SweepRecord) -> tuple[list[_Mark], list[_Mark]]:
    """The rows of known energy, and the others. The float model is a line instead."""
    marks = [
        _Mark(math.nan if row.energy is None else row.energy, row.score, row.name)
        for row in sweep.rows[1:]
        if row.score is not None and math.isfinite(row.score)
    ]
    known = [mark for mark in marks if not math.isnan(mark.energy)]
    return known, [mark for mark in marks if math.isnan(mark.energy)]


def _front(setup: Setup, marks: Sequence[_Mark]) -> list[_Mark]:
    indices = pareto([m.energy for m in marks], [setup.drop(m.score) for m in marks])
    return [marks[index] for index in indices]


def _frame(setup: Setup, given: Axes | None, metric: str) -> Axes:
    ax = style.axes(given, *_SIZE)
    label = printable(f"Multiplier energy of {covered(setup)}: {setup.energy.label}")
    ax.set_xlabel(textwrap.fill(label, 95), fontsize=LABEL, **LITERAL)
    better = "" if setup.higher_is_better else " (lower is better)"
    ax.set_ylabel(printable(metric) + better, fontsize=LABEL, **LITERAL)
    ax.grid(linewidth=0.4, alpha=0.4)
    ax.set_axisbelow(True)
    ax.axhline(setup.float_score, color=DARK, linestyle="--", linewidth=0.8, label="Float model")
    return ax


def _scatter(ax: Axes, marks: Sequence[_Mark], label: str, **look: Any) -> None:
    if marks:
        x, y = [mark.energy for mark in marks], [mark.score for mark in marks]
        ax.scatter(x, y, label=label, **{"linewidth": 0.5, "zorder": 2, **look})


def _staircase(ax: Axes, marks: Sequence[_Mark], label: str, **look: Any) -> None:
    x, y = [mark.energy for mark in marks], [mark.score for mark in marks]
    ax.plot(x, y, drawstyle="steps-post", label=label, zorder=3, **look)


def _finish(
    ax: Axes, known: Sequence[_Mark], unknown: Sequence[_Mark], named: Sequence[_Mark]
) -> None:
    """Adds a strip beside the axis for unknown energies, the legend, and names."""
    ax.margins(0.06, 0.08)
    if unknown:
        left, right = ax.get_xlim()
        ticks = [float(tick) for tick in ax.get_xticks() if left <= tick <= right]
        strip = 0.2 * (right - left)
        unknown = [mark._replace(energy=right + strip / 2) for mark in unknown]
        ax.axvspan(right, right + strip, color=LIGHT, alpha=0.3, linewidth=0)
        _scatter(ax, unknown, "Energy unknown", edgecolor=DARK, facecolor="white", s=20)
        ax.set_xticks([*ticks, right + strip / 2], [*(f"{tick:g}" for tick in ticks), UNKNOWN])
        ax.set_xlim(left, right + strip)
    below = offset_copy(ax.transAxes, ax.figure.figure, y=-_LEGEND_GAP)
    legend = ax.legend(fontsize=SMALL + 0.5, frameon=False, ncols=3, loc="upper center")
    legend.set_bbox_to_anchor((0.5, 0), below)
    ax.figure.figure.draw_without_rendering()  # Settles the layout, so that text can be measured.
    spots = ax.transData.transform([mark[:2] for mark in (*known, *unknown)] or [(0, 0)])
    taken = [Bbox.from_bounds(x - 3, y - 3, 6, 6) for x, y in spots]
    for mark in dict.fromkeys([*named, *unknown]):
        _name(ax, mark, taken)


def _name(ax: Axes, mark: _Mark, taken: list[Bbox]) -> None:
    """Writes the name on a free side of its mark, or not at all."""
    for offset in _OFFSETS:
        side = "left" if offset[0] > 0 else "right"
        text = ax.annotate(style.short(mark.name), mark[:2], offset, textcoords="offset points")
        text.set(ha=side, va="center", fontsize=SMALL, color=DARK, in_layout=False, **LITERAL)
        text.set_bbox({"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.4})
        box = text.get_window_extent()
        if (
            ax.bbox.contains(*box.min)
            and ax.bbox.contains(*box.max)
            and not box.count_overlaps(taken)
        ):
            taken.append(box)
            line = {"arrowstyle": "-", "color": DARK, "linewidth": 0.4, "shrinkA": 1, "shrinkB": 2}
            ax.annotate("", mark[:2], offset, textcoords="offset points", arrowprops=line)
            return
        text.remove()


def _ranking(setup: Setup, marks: Sequence[_Mark], given: Axes | None, metric: str) -> Axes:
    """With no energy to plot against, the scores go in order."""
    marks = sorted(marks, key=lambda mark: -setup.drop(mark.score))
    ax = style.axes(given, _SIZE[0], 1.2 + 0.18 * len(marks))
    ax.axvline(setup.float_score, color=DARK, linestyle="--", linewidth=0.8, label="Float model")
    ax.scatter([mark.score for mark in marks], range(len(marks)), color=ORANGE, marker="s", s=16)
    ax.set_yticks(range(len(marks)), [style.short(mark.name) for mark in marks], **LITERAL)
    ax.set_xlabel(printable(metric), fontsize=LABEL, **LITERAL)
    ax.set_title(f"Multipliers in {covered(setup)}", loc="left", fontsize=SMALL, color=DARK)
    ax.set_title(f"Energy is {UNKNOWN}", loc="right", fontsize=SMALL, color=DARK)
    ax.grid(linewidth=0.4, alpha=0.4)
    ax.set_axisbelow(True)
    ax.legend(fontsize=SMALL + 0.5, edgecolor=LIGHT)
    return ax
