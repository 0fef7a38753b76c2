"""One self-contained HTML page of results. It runs no script and fetches nothing."""

import base64
import importlib.util
import io
import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jinja2

from approx_linear._version import __version__
from approx_linear.formats.files import write_file
from approx_linear.formats.names import printable
from approx_linear.report.facts import cost_columns, fact, facts, metric_columns
from approx_linear.report.records import (
    Record,
    SearchRecord,
    SensitivityRecord,
    SweepRecord,
    SweepRow,
)
from approx_linear.report.text import UNCONFIRMED, UNKNOWN, covered, fixed, joined, unsaid
from approx_linear.report.views import Highlight, View

_NO_FIGURES = "The figures need matplotlib; run `pip install 'approx_linear[report]'`"
_PIXELS_PER_INCH = 130


class _Section(NamedTuple):
    heading: str
    record: Record


def write_html(
    records: Sequence[Record],
    path: str | os.PathLike[str],
    title: str,
    metric: str,
    highlight: Highlight,
) -> None:
    sections = _sections(records)
    view = View.of(records, metric, "energy", highlight)
    can_draw = importlib.util.find_spec("matplotlib") is not None
    if not can_draw:
        warnings.warn(f"{_NO_FIGURES}. The page has only its tables", stacklevel=3)
    page = _template().render(
        title=title,
        metric=metric,
        sections=sections,
        error_maps=_error_maps(sections) if can_draw else [],
        draw=partial(_draw, view=view) if can_draw else None,
    )
    write_file(path, page.encode())


def _sections(records: Sequence[Record]) -> list[_Section]:
    for record in records:
        if not isinstance(record, Record):
            raise TypeError(
                f"to_html was given a {type(record).__name__}; pass results of sweep, "
                "sensitivity or search"
            )
    searches = [r for r in records if isinstance(r, SearchRecord)]
    sweeps = [r for r in records if isinstance(r, SweepRecord)] or [s.sweep for s in searches]
    sensitivities = [r for r in records if isinstance(r, SensitivityRecord)]
    sensitivities = sensitivities or [s.sensitivity for s in searches if s.sensitivity.rows]

    by_layer = [_Section("Sensitivity", each) for each in sensitivities]
    uniform = [_Section("Sweep", each) for each in sweeps]
    if not searches:  # The page opens with a Pareto front, which is then the sweep's.
        return [*uniform, *by_layer]
    return [*(_Section("Search", each) for each in searches), *by_layer, *uniform]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("approx_linear.report"),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"fixed": fixed, "fact": fact, "data_url": _data_url, "joined": joined}
    environment.globals |= {
        "covered": covered,
        "facts": facts,
        "fact_columns": _fact_columns,
        "in_page_order": _in_page_order,
        "thriftiest_single": _thriftiest_single,
        "unsaid": unsaid,
        "NO_FIGURES": _NO_FIGURES,
        "UNCONFIRMED": UNCONFIRMED,
        "UNKNOWN": UNKNOWN,
        "VERSION": __version__,
    }
    return environment.get_template("page.html")


def _draw(record: Record, view: View) -> dict[str, Any]:
    import matplotlib

    from approx_linear.report.figures import plot

    file, figure = io.BytesIO(), plot(record, None, view)
    with matplotlib.rc_context({"svg.hashsalt": "approx_linear"}):  # The same bytes each time.
        figure.savefig(file, format="svg", metadata={"Date": None})
    return {"svg": file.getvalue(), "width": round(_PIXELS_PER_INCH * figure.get_figwidth())}


def _error_maps(sections: Sequence[_Section]) -> list[tuple[str, Any]]:
    """Of each multiplier that errs, once, under its name."""
    from approx_linear.report.figures.errors import ErrorMap

    studies = [record for _, record in sections if not isinstance(record, SearchRecord)]
    studies.sort(key=lambda study: not isinstance(study, SweepRecord))  # It has the order given.
    named = {(row.name, row.multiplier): None for study in studies for row in study.rows}
    maps = [(name, ErrorMap.of(m)) for name, m in named if m is not None]
    return [(name, found) for name, found in maps if not found.is_blank]


def _fact_columns(sweep: SweepRecord) -> dict[str, str]:
    """The heading of every error metric, and of each cost that some multiplier has."""
    stated = (facts(row.multiplier) for row in sweep.rows)
    return metric_columns() | cost_columns(stated, (row.cost for row in sweep.rows))


def _in_page_order(sweep: SweepRecord) -> list[SweepRow]:
    """The baselines, then the others from the most energy down."""
    baselines = [row for row in sweep.rows if row.is_baseline]
    others = [row for row in sweep.rows if not row.is_baseline]
    return baselines + sorted(others, key=lambda row: (row.energy is None, -(row.energy or 0)))


def _thriftiest_single(search: SearchRecord) -> SweepRow | None:
    """The uniform assignment of least energy within the drop."""
    within = [
        row
        for row in search.sweep.rows
        if row.energy is not None and row.drop is not None and row.drop <= search.max_drop
    ]
    return min(within, key=lambda row: (row.energy, row.name), default=None)


def _data_url(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
