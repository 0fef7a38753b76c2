"""What the studies return: their records, with the methods that print, write and draw them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from approx_linear.report.export import write_csv
from approx_linear.report.latex import table_of
from approx_linear.report.page import write_html
from approx_linear.report.printing import search_text, sensitivity_text, sweep_text
from approx_linear.report.records import Record, SearchRecord, SensitivityRecord, SweepRecord
from approx_linear.report.verilog import write_verilog
from approx_linear.report.views import Axis, Highlight, View

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Result: TypeAlias = "Sweep | Sensitivity | Search"


class _Reported:
    """What every result can write and draw. Only drawing imports matplotlib."""

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a line for each row, or for each assignment that a search scored."""
        write_csv(cast(Record, self), path)

    def to_html(
        self,
        path: str | os.PathLike[str],
        *others: Result,
        title: str = "Approximate multipliers",
        metric: str = "Score",
        highlight: Highlight = (),
    ) -> None:
        """Writes one self-contained page of this result and `others`. `metric` names the score.

        A search brings its sweep and its sensitivities, unless `others` has those.
        """
        write_html([cast(Record, self), *others], path, title, metric, highlight)

    def to_latex(self, path: str | os.PathLike[str] | None = None, *, metric: str = "Score") -> str:
        """The table as a `tabular` for booktabs, which is also written to `path`."""
        return table_of(cast(Record, self), metric).latex(path)

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        metric: str = "Score",
        axis: Axis = "energy",
        highlight: Highlight = (),
    ) -> "Figure":
        """Score against the cost `axis`, or a sensitivity's heat map, on `ax` or in a new figure.

        `highlight` holds the multipliers to set apart, or their names, or globs.
        """
        from approx_linear.report.figures import plot

        record = cast(Record, self)
        return plot(record, ax, View.of([record], metric, axis, highlight))


@dataclass(frozen=True, repr=False)
class Sweep(SweepRecord, _Reported):
    """It prints as a table."""

    def plot_errors(self) -> "Figure":
        """The error map of each approximate multiplier."""
        from approx_linear.report.figures import error_maps

        return error_maps({r.name: r.multiplier for r in self.rows if r.multiplier is not None})

    def to_verilog(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes a file for each circuit on the Pareto front."""
        return write_verilog(self, folder)

    def __repr__(self) -> str:
        return sweep_text(self)


@dataclass(frozen=True, repr=False)
class Sensitivity(SensitivityRecord, _Reported):
    """It prints as a table of drops."""

    def __repr__(self) -> str:
        return sensitivity_text(self)


@dataclass(frozen=True, repr=False)
class Search(SearchRecord, _Reported):
    """It prints as a table of the front."""

    sweep: Sweep
    sensitivity: Sensitivity

    def to_verilog(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes a file for each circuit of the best assignment, which names its layers."""
        return write_verilog(self, folder)

    def __repr__(self) -> str:
        return search_text(self)
