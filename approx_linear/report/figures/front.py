"""Score against energy, area or delay."""

import math
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from approx_linear.formats.names import printable
from approx_linear.report.figures import style
from approx_linear.report.figures.labels import Labeller
from approx_linear.report.figures.marks import Mark, axis_label, front, points, singles
from approx_linear.report.figures.style import (
    BLUE,
    DARK,
    GREEN,
    LABEL,
    LIGHT,
    LITERAL,
    ORANGE,
    PURPLE,
    SMALL,
)
from approx_linear.report.records import SearchRecord, Setup, SweepRecord
from approx_linear.report.text import UNKNOWN, covered
from approx_linear.report.views import View

_SIZE = 6.4, 4.4
_LEGEND_GAP = 0.3  # In inches, for the ticks above it. Each line of the label takes half as much.
_DEPTH = 5  # In `max_drop`s, or in median drops: how far from the float score a plot reaches.
_LEAST_DEPTH = 0.05  # Of the float score.
_MOST_NAMED = 15  # Of more multipliers than this, only the front is named.


def sweep_front(sweep: SweepRecord, ax: Axes | None, view: View) -> Axes:
    setup, marks = sweep.setup, singles(sweep, view)
    known = [mark for mark in marks if mark.has_cost]
    if not known:
        return _ranking(setup, marks, ax, view)
    ax = _frame(sweep, ax, view)
    usual = statistics.median_low(abs(setup.drop(mark.score)) for mark in marks)
    reach = max(_DEPTH * usual, _LEAST_DEPTH * abs(setup.float_score)) or math.inf
    shown = _pinned(setup, marks, [], reach)
    best = front(setup, [mark for mark in shown if mark.has_cost and not mark.is_pinned])
    _draw_singles(ax, shown)
    _staircase(ax, best, "Pareto front", color=ORANGE, linewidth=1)
    _finish(ax, view.axis, shown, [], [*best, *shown] if len(known) <= _MOST_NAMED else best)
    return ax


def search_front(search: SearchRecord, ax: Axes | None, view: View) -> Axes:
    setup, marks = search.setup, points(search, view)
    ax = _frame(search.sweep, ax, view)
    worse = -1 if setup.higher_is_better else 1
    limit = setup.float_score + worse * search.max_drop
    ax.axhline(limit, color=GREEN, linestyle=":", label=f"Allowed drop of {search.max_drop:g}")

    least = min((p.drop for p in search.points if math.isfinite(p.drop)), default=0)
    reach = _DEPTH * max(search.max_drop, least) or math.inf
    tried = [
        m for m in marks if m.has_cost and math.isfinite(m.score) and setup.drop(m.score) <= reach
    ]
    baselines = {row.name for row in search.sweep.rows if row.is_baseline}
    uniform = [m for m in singles(search.sweep, view) if m.has_cost or m.name not in baselines]
    shown, best = _pinned(setup, uniform, tried, reach), front(setup, tried)
    _scatter(ax, tried, "Assignments tried", color=LIGHT, s=9)
    _draw_singles(ax, shown)
    _staircase(ax, best, "Pareto front", color=BLUE, linewidth=1.3, marker="o", markersize=3)
    for point, mark in zip(search.points, marks, strict=True):
        if point is search.best and mark.has_cost:
            label = f"Best, at energy {point.energy:.3g}"
            _scatter(ax, [mark], label, color=GREEN, edgecolor=DARK, marker="*", s=150, zorder=4)
    if hidden := len(search.points) - len(tried):
        why = "drop further" + (
            "" if all(m.has_cost for m in marks) else f" or have no {view.axis}"
        )
        note = f"Not shown: {hidden} of {len(search.points)} assignments, which {why}"
        ax.set_title(note, loc="right", fontsize=SMALL, color=DARK)
    _finish(
        ax,
        view.axis,
        shown,
        best,
        front(setup, [m for m in shown if m.has_cost and not m.is_pinned]),
    )
    return ax


def _pinned(
    setup: Setup, marks: Sequence[Mark], others: Sequence[Mark], reach: float
) -> list[Mark]:
    """A ruinous circuit would flatten all the rest, so it stands just beyond the worst of them."""
    drops = [d for mark in (*marks, *others) if (d := setup.drop(mark.score)) <= reach]
    edge = 1.12 * (max([0, *drops]) or reach) - 0.12 * min([0, *drops])
    score = setup.float_score + (-edge if setup.higher_is_better else edge)
    return [
        mark if setup.drop(mark.score) <= reach else mark._replace(score=score, beyond=mark.score)
        for mark in marks
    ]


def _frame(sweep: SweepRecord, given: Axes | None, view: View) -> Axes:
    setup, ax = sweep.setup, style.axes(given, *_SIZE)
    label = printable(axis_label(sweep, view.axis))
    ax.set_xlabel(textwrap.fill(label, 80), fontsize=LABEL, **LITERAL)
    better = "" if setup.higher_is_better else " (lower is better)"
    ax.set_ylabel(printable(view.metric) + better, fontsize=LABEL, **LITERAL)
    ax.grid(linewidth=0.4, alpha=0.4)
    ax.set_axisbelow(True)
    ax.axhline(setup.float_score, color=DARK, linestyle="--", linewidth=0.8, label="Float model")
    return ax


def _draw_singles(ax: Axes, marks: Sequence[Mark]) -> None:
    known = [mark for mark in marks if mark.has_cost]
    placed = [mark for mark in known if not mark.is_pinned]
    others = [mark for mark in placed if not mark.is_highlighted and mark.exact is None]
    _scatter(ax, others, "One multiplier in every layer", color=ORANGE, marker="s", s=16)
    for signs in dict.fromkeys(mark.exact for mark in placed if mark.exact):
        x, y = zip(*sorted(mark.spot for mark in placed if mark.exact == signs), strict=True)
        look: dict[str, Any] = {"markerfacecolor": DARK if any(signs) else "white", "markersize": 4}
        label = f"Exact, {'signed' if any(signs) else 'unsigned'}, by width"
        ax.plot(x, y, "o-", color=DARK, linewidth=0.6, label=label, zorder=3.5, **look)
    own = [mark for mark in placed if mark.is_highlighted]
    _scatter(ax, own, "Highlighted", color=PURPLE, edgecolor=DARK, marker="D", s=34, zorder=3.8)
    if beyond := [mark for mark in known if mark.is_pinned]:
        colours = [PURPLE if m.is_highlighted else DARK if m.exact else ORANGE for m in beyond]
        arrow = "v" if beyond[0].beyond < beyond[0].score else "^"
        _scatter(
            ax,
            beyond,
            "Off the scale",
            edgecolor=colours,
            facecolor=[PURPLE if mark.is_highlighted else "none" for mark in beyond],
            marker=arrow,
            s=18,
        )


def _scatter(ax: Axes, marks: Sequence[Mark], label: str, **look: Any) -> None:
    if marks:
        x, y = [mark.cost for mark in marks], [mark.score for mark in marks]
        ax.scatter(x, y, label=label, **{"linewidth": 0.6, "zorder": 2, **look})


def _staircase(ax: Axes, marks: Sequence[Mark], label: str, **look: Any) -> None:
    x, y = [mark.cost for mark in marks], [mark.score for mark in marks]
    ax.plot(x, y, drawstyle="steps-post", label=label, zorder=3, **look)


def _finish(
    ax: Axes, axis: str, shown: Sequence[Mark], others: Sequence[Mark], named: Sequence[Mark]
) -> None:
    """Adds a strip beside the axis for unknown costs, the legend, and names."""
    ax.margins(0.06, 0.08)
    known = [mark for mark in shown if mark.has_cost]
    if unknown := [mark for mark in shown if not mark.has_cost]:
        left, right = ax.get_xlim()
        ticks = [float(tick) for tick in ax.get_xticks() if left <= tick <= right]
        strip = 0.2 * (right - left)
        unknown = [mark._replace(cost=right + strip / 2) for mark in unknown]
        ax.axvspan(right, right + strip, color=LIGHT, alpha=0.3, linewidth=0)
        _scatter(ax, unknown, f"{axis.title()} unknown", edgecolor=DARK, facecolor="white", s=20)
        ax.set_xticks([*ticks, right + strip / 2], [*(f"{tick:g}" for tick in ticks), UNKNOWN])
        ax.set_xlim(left, right + strip)
    gap = _LEGEND_GAP * (1 + len(ax.get_xlabel().splitlines()) / 2)
    legend = ax.legend(fontsize=SMALL + 0.5, frameon=False, ncols=3, loc="upper center")
    legend.set_bbox_to_anchor((0.5, 0), offset_copy(ax.transAxes, ax.figure.figure, y=-gap))

    labeller = Labeller(ax, [mark.spot for mark in (*known, *unknown, *others)])
    own = [mark for mark in (*known, *unknown) if mark.is_highlighted]
    exact = [mark for mark in known if mark.exact and not mark.is_pinned]
    named = [mark for mark in named if mark.has_cost]
    for mark in {mark.name: mark for mark in (*own, *exact, *named, *unknown)}.values():
        name = style.short(mark.label) + (f" ({mark.beyond:.3g})" if mark.is_pinned else "")
        labeller.add(name, mark.spot, weight="bold" if mark.is_highlighted else "normal")


def _ranking(setup: Setup, marks: Sequence[Mark], given: Axes | None, view: View) -> Axes:
    """With no cost to plot against, the scores go in order."""
    marks = sorted(marks, key=lambda mark: -setup.drop(mark.score))
    ax = style.axes(given, _SIZE[0], 1.2 + 0.18 * len(marks))
    ax.axvline(setup.float_score, color=DARK, linestyle="--", linewidth=0.8, label="Float model")
    colours = [PURPLE if mark.is_highlighted else ORANGE for mark in marks]
    ax.scatter([mark.score for mark in marks], range(len(marks)), c=colours, marker="s", s=16)
    ax.set_yticks(range(len(marks)), [style.short(mark.name) for mark in marks], **LITERAL)
    ax.set_xlabel(printable(view.metric), fontsize=LABEL, **LITERAL)
    ax.set_title(f"Multipliers in {covered(setup)}", loc="left", fontsize=SMALL, color=DARK)
    ax.set_title(f"{view.axis.title()} is {UNKNOWN}", loc="right", fontsize=SMALL, color=DARK)
    ax.grid(linewidth=0.4, alpha=0.4)
    ax.set_axisbelow(True)
    ax.legend(fontsize=SMALL + 0.5, edgecolor=LIGHT)
    return ax
