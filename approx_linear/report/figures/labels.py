"""Names beside a plot's marks, where they cover nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.transforms import Bbox

from approx_linear.report.figures.style import DARK, LITERAL, SMALL

Spot = tuple[float, float]

_SIDES = [(-6, 8), (6, -8), (6, 8), (-6, -8), (8, 0), (-8, 0), (1, 11), (1, -11), (-1, -11)]
_OFFSETS = [(x * far, y * far) for far in (1, 2, 3.5, 5) for x, y in _SIDES]
"""Of a name from its mark, in points, in order of preference."""
_MARK_RADIUS = 3  # In points.


class Labeller:
    """Make it once the axes have their final limits."""

    def __init__(self, ax: Axes, marks: Iterable[Spot]) -> None:
        ax.figure.figure.draw_without_rendering()  # Settles the layout, so text can be measured.
        self._ax, self._pixels = ax, ax.figure.figure.dpi / 72
        radius = _MARK_RADIUS * self._pixels
        spots = (ax.transData.transform(mark) for mark in marks)
        self._marks = [Bbox([spot - radius, spot + radius]) for spot in spots]
        self._lines = [line.get_transform().transform_path(line.get_path()) for line in ax.lines]
        self._leaders: list[Path] = []
        self._names: list[Bbox] = []

    def add(self, name: str, spot: Spot, **look: Any) -> None:
        """Writes the name on a free side of its mark, over a line if need be, or not at all."""
        text = self._ax.annotate(name, spot, (0, 0), textcoords="offset points")
        text.set(va="center", fontsize=SMALL, in_layout=False, **{"color": DARK, **look}, **LITERAL)
        text.set_bbox({"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.4})
        from_mark = text.get_window_extent()
        start = self._ax.transData.transform(spot)
        for lines in self._lines, []:
            for offset in _OFFSETS:
                x, y = (each * self._pixels for each in offset)
                box = from_mark.translated(x - (from_mark.width if x < 0 else 0), y).padded(1)
                leader = Path([start, start + (x, y)])  # noqa: RUF005  An array.
                if self._is_free(box, leader, lines):
                    text.set(ha="right" if x < 0 else "left", position=offset)
                    self._names.append(box)
                    self._leaders.append(leader)
                    line = {"arrowstyle": "-", "color": DARK, "linewidth": 0.4, "shrinkA": 1}
                    self._ax.annotate("", spot, offset, textcoords="offset points", arrowprops=line)
                    return
        text.remove()

    def _is_free(self, box: Bbox, leader: Path, lines: Sequence[Path]) -> bool:
        return (
            self._ax.bbox.contains(*box.min)
            and self._ax.bbox.contains(*box.max)
            and not box.count_overlaps([*self._marks, *self._names])
            and not any(
                path.intersects_bbox(box, filled=False) for path in (*lines, *self._leaders)
            )
            and not any(leader.intersects_bbox(name, filled=False) for name in self._names)
        )
