"""The tables that a study's results print as."""

from collections.abc import Sequence

from approx_linear.formats.names import printable
from approx_linear.report.records import SearchRecord, SensitivityRecord, Setup, SweepRecord
from approx_linear.report.text import UNCONFIRMED, UNKNOWN, covered, fixed, joined, table, unsaid


def sweep_text(sweep: SweepRecord) -> str:
    lines = [("Multiplier", "Score", "Drop", "Energy", "Formats")]
    lines += [(r.name, *_figures(r.score, r.drop, r.energy), r.formats) for r in sweep.rows]
    errors = [_error(row.name, row.error) for row in sweep.rows if row.error]
    texts = [unsaid(row.name, sweep.setup.layers, row.arithmetics) for row in sweep.rows]
    return "\n".join([_with_arithmetic(lines, texts), _energy(sweep.setup), *errors])


def sensitivity_text(sensitivity: SensitivityRecord) -> str:
    layers = sensitivity.setup.layers
    lines, texts = [("Drop", *layers, "Formats")], []
    for name, rows in sensitivity.by_name().items():
        formats = joined(row.formats for row in rows)
        lines.append((name, *(fixed(row.drop, "error") for row in rows), formats))
        texts.append(unsaid(name, layers, [row.arithmetic for row in rows]))
    errors = {_error(row.name, row.error): None for row in sensitivity.rows if row.error}
    share = f"These layers hold {covered(sensitivity.setup)}"
    return "\n".join([_with_arithmetic(lines, texts), share, *errors])


def search_text(search: SearchRecord) -> str:
    setup, is_confirmed = search.setup, search.is_confirmed
    headings = ["Score", "Drop", "Energy", *["Confirmed"] * is_confirmed]
    lines = [("", *headings, *setup.layers, "Formats")]
    for point in search.shortlist():
        mark = "best" if point is search.best else ""
        figures = _figures(point.score, point.drop, point.energy)
        confirmed = [fixed(point.confirmed_drop, "-")] * is_confirmed
        lines.append((mark, *figures, *confirmed, *search.names(point).values(), point.formats))
    notes = [UNCONFIRMED] if search.best and not is_confirmed else []
    return "\n".join([table(lines, last=1), _energy(setup), *notes])


def _energy(setup: Setup) -> str:
    return printable(f"Energy of {covered(setup)}: {setup.energy.label}")


def _error(name: str, error: str) -> str:
    return "\n".join(map(printable, f"{printable(name)}: {error}".split("\n")))


def _with_arithmetic(lines: Sequence[Sequence[str]], texts: Sequence[str]) -> str:
    """The table, with the rows' arithmetic at their ends if any name leaves something unsaid."""
    if not any(texts):
        return table(lines, last=1)
    column = ["Arithmetic", *texts]
    return table([(*line, text) for line, text in zip(lines, column, strict=True)], last=2)


def _figures(score: float | None, drop: float | None, energy: float | None) -> tuple[str, str, str]:
    return fixed(score, "error"), fixed(drop, "-"), fixed(energy, UNKNOWN)
