"""The studies as matplotlib figures. They use no pyplot, and so leave its state alone."""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("figures need matplotlib; run `pip install 'approx_linear[report]'`")

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from approx_linear.report.figures.errors import error_maps
from approx_linear.report.figures.front import search_front, sweep_front
from approx_linear.report.figures.heat import heat_map
from approx_linear.report.records import Record, SearchRecord, SweepRecord
from approx_linear.report.views import View

__all__ = ["error_maps", "plot"]


def plot(record: Record, ax: Axes | None, view: View) -> Figure:
    if not isinstance(ax, Axes | None):
        raise TypeError(f"ax is a {type(ax).__name__}; pass matplotlib Axes, or None")
    if isinstance(record, SearchRecord):
        drawn = search_front(record, ax, view)
    elif isinstance(record, SweepRecord):
        drawn = sweep_front(record, ax, view)
    else:
        drawn = heat_map(record, ax, view)
    figure = drawn.figure.figure  # The axes may be in a subfigure.
    assert isinstance(figure, Figure)
    return figure
