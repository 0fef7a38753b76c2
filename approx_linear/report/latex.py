"""Results as LaTeX tables, for the package booktabs."""

import re
from collections.abc import Collection, Sequence

from approx_linear.analysis.synthesis import Cost
from approx_linear.formats.names import printable
from approx_linear.report.facts import Row, cost_columns, fact, facts, metric_columns
from approx_linear.report.records import Record, SearchRecord, SensitivityRecord, SweepRecord
from approx_linear.report.text import UNCONFIRMED, covered, fixed, unsaid

_METRICS = ("nmed", "mre", "ep", "wce")
_MISSING = "–"  # noqa: RUF001
_ESCAPES = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    # These are commands at the start of a row, or active characters in some languages.
    **{char: f"{{{char}}}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "µ": r"$\mu$",
    "²": r"\textsuperscript{2}",
    _MISSING: "--",
}


def latex(record: Record, metric: str) -> str:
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


def comparison(rows: Sequence[Row], costs: Sequence[Cost | None], notes: Sequence[str]) -> str:
    """The errors and costs of some circuits. Each row has its `facts`, `name` and `operands`."""
    columns = metric_columns(_METRICS) | cost_columns(rows, costs)
    lines = [[row["name"], row["operands"], *_facts(row, columns)] for row in rows]
    return _tabular(["Multiplier", "Operands", *columns.values()], [lines], {0, 1}, notes)


def _sweep(sweep: SweepRecord, metric: str, notes: list[str]) -> str:
    rows = [row for row in sweep.rows if not row.error]
    known = [facts(row.multiplier, row.cost) for row in rows]
    columns = metric_columns(_METRICS) | cost_columns(known, (row.cost for row in rows))
    baselines: list[list[str]] = []
    others: list[list[str]] = []
    for row, own in zip(rows, known, strict=True):
        figures = [fixed(value, _MISSING) for value in (row.score, row.drop, row.energy)]
        (baselines if row.is_baseline else others).append(
            [row.name, *figures, *_facts(own, columns)]
        )
        if text := unsaid(row.name, sweep.setup.layers, row.arithmetics):
            notes.append(f"{row.name} ran as {text}.")
    headings = ["Multiplier", metric, "Drop", "Energy", *columns.values()]
    return _tabular(headings, [baselines, others], {0}, notes)


def _sensitivity(sensitivity: SensitivityRecord, notes: list[str]) -> str:
    lines = [
        [name, fixed(rows[0].energy, _MISSING), *(fixed(row.drop) for row in rows)]
        for name, rows in sensitivity.by_name().items()
        if not rows[0].error
    ]
    notes = ["The drop with a multiplier in one layer, and float products in the others.", *notes]
    return _tabular(["Multiplier", "Energy", *sensitivity.setup.layers], [lines], {0}, notes)


def _search(search: SearchRecord, metric: str, notes: list[str]) -> str:
    headings = ["", metric, "Drop", "Energy", *["Confirmed drop"] * search.is_confirmed]
    lines = []
    for point in search.shortlist():
        figures = [point.score, point.drop, point.energy, point.confirmed_drop][: len(headings) - 1]
        cells = [*(fixed(figure, _MISSING) for figure in figures), *search.names(point).values()]
        lines.append(["best" if point is search.best else "", *cells])
    notes += [UNCONFIRMED] if search.best and not search.is_confirmed else []
    names = range(len(headings), len(headings) + len(search.setup.layers))
    return _tabular([*headings, *search.setup.layers], [lines], {0, *names}, notes)


def _facts(row: Row, columns: Collection[str]) -> list[str]:
    return [fact(row[key], key, _MISSING) for key in columns]


def _tabular(
    headings: Sequence[str],
    groups: Sequence[Sequence[Sequence[str]]],
    names: Collection[int],
    notes: Sequence[str],
) -> str:
    """`names` are the columns of text, which are flush left. The notes become comments."""
    lines = [f"% {printable(' '.join(note.split()))}" for note in ["Needs booktabs.", *notes]]
    alignment = "".join("l" if index in names else "r" for index in range(len(headings)))
    lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    lines.append(" & ".join(map(_text, headings)) + r" \\")
    for rows in filter(None, groups):
        lines.append(r"\midrule")
        for row in rows:
            cells = (_text(cell) if i in names else _number(cell) for i, cell in enumerate(row))
            lines.append(" & ".join(cells) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _text(text: str) -> str:
    """Also parts the pairs of characters that TeX would join, such as two hyphens."""
    parts = re.split(r"(?<=-)(?=-)|(?<=')(?=')|(?<=,)(?=,)", printable(text))
    return "{}".join(part.translate(str.maketrans(_ESCAPES)) for part in parts)


def _number(text: str) -> str:
    if match := re.fullmatch(r"(.+)e([-+]\d+)", text):
        return rf"${match[1]} \times 10^{{{int(match[2])}}}$"
    return f"$-${_text(text[1:])}" if text.startswith("-") else _text(text)
