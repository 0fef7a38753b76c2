"""The tables that studies and `approx-linear list` write for a paper."""

from collections.abc import Collection, Sequence

from approx_linear.analysis.synthesis import Cost
from approx_linear.formats.latex import MISSING, Table, figure
from approx_linear.report.facts import Row, cost_columns, facts, metric_columns
from approx_linear.report.records import Record, SearchRecord, SensitivityRecord, SweepRecord
from approx_linear.report.text import UNCONFIRMED, covered, fixed, unsaid

_METRICS = ("nmed", "mre", "ep", "wce")


def table_of(record: Record, metric: str) -> Table:
    setup = record.setup
    notes = [
        f"A drop is from the float model's {fixed(setup.float_score)}.",
        f"Energy of {covered(setup)}: {setup.energy.label}.",
    ]
    if isinstance(record, SearchRecord):
        return _search(record, metric, notes)
    notes += {f"Left out: {row.name}: {row.error}": 0 for row in record.rows if row.error}
    if isinstance(record, SweepRecord):
        return _sweep(record, metric, notes)
    return _sensitivity(record, notes)


def comparison(rows: Sequence[Row], costs: Sequence[Cost | None], notes: Sequence[str]) -> Table:
    """The errors and costs of some circuits. Each row has its `facts`, `name` and `operands`."""
    columns = metric_columns(_METRICS) | cost_columns(rows, costs)
    lines = [[row["name"], row["operands"], *_facts(row, columns)] for row in rows]
    return Table(["Multiplier", "Operands", *columns.values()], [lines], {0, 1}, notes)


def _sweep(sweep: SweepRecord, metric: str, notes: list[str]) -> Table:
    rows = [row for row in sweep.rows if not row.error]
    known = [facts(row.multiplier, row.cost) for row in rows]
    columns = metric_columns(_METRICS) | cost_columns(known, (row.cost for row in rows))
    baselines: list[list[str]] = []
    others: list[list[str]] = []
    for row, own in zip(rows, known, strict=True):
        figures = [fixed(value, MISSING) for value in (row.score, row.drop, row.energy)]
        (baselines if row.is_baseline else others).append(
            [row.name, *figures, *_facts(own, columns)]
        )
        if text := unsaid(row.name, sweep.setup.layers, row.arithmetics):
            notes.append(f"{row.name} ran as {text}.")
    headings = ["Multiplier", metric, "Drop", "Energy", *columns.values()]
    return Table(headings, [baselines, others], {0}, notes)


def _sensitivity(sensitivity: SensitivityRecord, notes: list[str]) -> Table:
    lines = [
        [name, fixed(rows[0].energy, MISSING), *(fixed(row.drop) for row in rows)]
        for name, rows in sensitivity.by_name().items()
        if not rows[0].error
    ]
    notes = ["The drop with a multiplier in one layer, and float products in the others.", *notes]
    return Table(["Multiplier", "Energy", *sensitivity.setup.layers], [lines], {0}, notes)


def _search(search: SearchRecord, metric: str, notes: list[str]) -> Table:
    headings = ["", metric, "Drop", "Energy", *["Confirmed drop"] * search.is_confirmed]
    lines = []
    for point in search.shortlist():
        figures = [point.score, point.drop, point.energy, point.confirmed_drop][: len(headings) - 1]
        cells = [*(fixed(value, MISSING) for value in figures), *search.names(point).values()]
        lines.append(["best" if point is search.best else "", *cells])
    notes += [UNCONFIRMED] if search.best and not search.is_confirmed else []
    names = range(len(headings), len(headings) + len(search.setup.layers))
    return Table([*headings, *search.setup.layers], [lines], {0, *names}, notes)


def _facts(row: Row, columns: Collection[str]) -> list[str]:
    return [figure(row[key], key) for key in columns]
