"""One self-contained HTML page of results. It runs no script and fetches nothing."""

import base64
import html
import importlib.util
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from approx_linear._version import __version__
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.base import COSTS
from approx_linear.study.energy import is_exact
from approx_linear.study.results import UNCONFIRMED, Result, Search, Sensitivity, Setup, Sweep
from approx_linear.study.tables import METRICS, UNKNOWN, facts, printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_NO_FIGURES = "The figures need matplotlib; run `pip install 'approx_linear[report]'`"
_FACT_HEADINGS = ("MAE", "WCE", "EP", "MRE", "MSE", "Bias", "Power, mW", "Area, µm²", "Delay, ns")
_PIXELS_PER_INCH = 130
_COARSE_SIDE = 128  # A map of fewer codes is enlarged, and keeps sharp edges.


def write_html(
    results: Sequence[Result], path: str | os.PathLike[str], title: str, metric: str
) -> None:
    for result in results:
        if not isinstance(result, Sweep | Sensitivity | Search):
            raise TypeError(
                f"to_html was given a {type(result).__name__}; pass results of sweep, "
                "sensitivity or search"
            )
    searches = [r for r in results if isinstance(r, Search)]
    own_sweeps = [r for r in results if isinstance(r, Sweep)]
    sweeps = own_sweeps or [search.sweep for search in searches]
    sensitivities = [r for r in results if isinstance(r, Sensitivity)]
    sensitivities = sensitivities or [s.sensitivity for s in searches if s.sensitivity.rows]

    page = _Page(metric)
    sections = [("Search", page.search(search)) for search in searches]
    sections += [("Sensitivity", page.sensitivity(each)) for each in sensitivities]
    sections += [("Sweep", page.sweep(sweep)) for sweep in sweeps]
    if own_sweeps and not searches:  # The front comes first.
        sections.sort(key=lambda section: section[0] != "Sweep")
    studies: list[Sweep | Sensitivity] = [*sweeps, *sensitivities]
    pairs = {(row.name, row.multiplier): None for study in studies for row in study.rows}
    approximate = [(name, m) for name, m in pairs if m is not None and not is_exact(m)]
    if not page.can_draw:
        warnings.warn(f"{_NO_FIGURES}. The page has only its tables", stacklevel=3)
    elif approximate:
        sections.append(("Error maps", _error_maps(approximate)))

    links = (f'<a href="#s{index}">{name}</a>' for index, (name, _) in enumerate(sections))
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        _tag("title", title),
        f"<style>\n{Path(__file__).with_suffix('.css').read_text()}</style>\n</head>\n<body>",
        _tag("h1", title),
        f"<nav>{' '.join(links)}</nav>",
        "" if page.can_draw else _tag("p", f"{_NO_FIGURES}."),
    ]
    for index, (name, parts) in enumerate(sections):
        lines += [f'<h2 id="s{index}">{name}</h2>', *parts]
    lines += [_tag("footer", f"approx_linear {__version__}"), "</body>\n</html>\n"]
    Path(path).expanduser().write_text("\n".join(lines), encoding="utf-8")


class _Page:
    """Each section is a run of HTML, in which any text has gone through `_text`."""

    def __init__(self, metric: str) -> None:
        self._metric, self._stated = metric, ""
        self.can_draw = importlib.util.find_spec("matplotlib") is not None

    def search(self, search: Search) -> Iterator[str]:
        setup, best = search.setup, search.best
        yield _tag(
            "p",
            f"A multiplier for each layer, for the least energy within a drop of "
            f"{search.max_drop:g}, from {search.evaluations} evaluations. {self._terms(setup)}",
        )
        yield self._headline(search)
        if best is not None and best.confirmed_drop is None:
            yield _tag("p", UNCONFIRMED)
        yield self._plot(search, "Score against energy for the assignments of the search")
        if best is not None:
            total = sum(setup.macs.values())
            rows = []
            for layer, macs in setup.macs.items():
                m = best.assignment[layer]
                figures = f"{macs:,}", f"{macs / total:.1%}", _fixed(setup.energy.of(m), UNKNOWN)
                rows.append(_row([layer, getattr(m, "name", "float")], figures))
            yield _tag("h3", "The best assignment")
            yield _table(["Layer", "Multiplier"], ["MACs", "Share", "Energy"], rows)

        is_confirmed = any(point.confirmed_drop is not None for point in search.points)
        headings = ["Energy", self._metric, "Drop", *["Confirmed drop"] * is_confirmed]
        rows = []
        for point in search._listed():
            numbers = point.energy, point.score, point.drop, point.confirmed_drop
            names = [getattr(point.assignment[layer], "name", "float") for layer in setup.layers]
            cells = [_fixed(number) for number in numbers[: len(headings)]]
            rows.append(_row([], [*cells, *names], "best" if point is best else ""))
        yield f"<details><summary>The {len(search.front)} assignments of the Pareto front</summary>"
        yield _table([], [*headings, *setup.layers], rows) + "</details>"

    def sensitivity(self, sensitivity: Sensitivity) -> Iterator[str]:
        setup = sensitivity.setup
        lead = "The drop with a multiplier in one layer, and float products in the others."
        yield _tag("p", f"{lead} {self._terms(setup)}")
        drops: dict[str, list[str]] = {}
        errors = {row.name: row.error for row in sensitivity.rows if row.error}
        for row in sensitivity.rows:
            if not row.error:
                drops.setdefault(row.name, [_fixed(row.energy, UNKNOWN)]).append(_fixed(row.drop))
        if drops:
            yield self._plot(sensitivity, "Heat map of the drop by multiplier and layer")
        rows = [_row([name], cells) for name, cells in drops.items()]
        rows += [_failure(name, error, 1 + len(setup.layers)) for name, error in errors.items()]
        is_open = errors or not self.can_draw
        yield f"<details{' open' if is_open else ''}><summary>The drops as a table</summary>"
        yield _table(["Multiplier"], ["Energy", *setup.layers], rows) + "</details>"

    def sweep(self, sweep: Sweep) -> Iterator[str]:
        yield _tag("p", f"One multiplier in every layer. {self._terms(sweep.setup)}")
        yield self._plot(sweep, "Score against energy for each multiplier")
        costs = [c for c in COSTS if any(getattr(r.multiplier, c, None) for r in sweep.rows)]
        titles = dict(zip((*METRICS, *COSTS), _FACT_HEADINGS, strict=True))
        headings = [self._metric, "Drop", "Energy", *(titles[key] for key in (*METRICS, *costs))]
        rows = []
        baselines = [row for row in sweep.rows if row.is_baseline]
        others = [row for row in sweep.rows if not row.is_baseline]
        for row in baselines + sorted(others, key=lambda r: (r.energy is None, -(r.energy or 0))):
            if row.error:
                rows.append(_failure(row.name, row.error, len(headings)))
                continue
            known = facts(row.multiplier)
            cells = [_fixed(row.score), _fixed(row.drop), _fixed(row.energy, UNKNOWN)]
            cells += [_fact(key, known[key]) for key in (*METRICS, *costs)]
            rows.append(_row([row.name], cells, "baseline" if row.is_baseline else ""))
        yield _table(["Multiplier"], headings, rows)
        yield _tag(
            "p",
            "Shaded rows are baselines. MAE, WCE, EP, MRE and MSE are the mean absolute error, "
            "worst-case error, error probability, mean relative error and mean squared error of a "
            "product, with every pair of operands equally likely. Bias is the mean error.",
        )

    def _terms(self, setup: Setup) -> str:
        """What the figures mean, unless the section before has said the same."""
        better = "higher" if setup.higher_is_better else "lower"
        terms = (
            f"A drop is from the float model's {_fixed(setup.float_score)}, and {better} scores "
            f"are better. Energy is that of the multipliers alone: {setup.energy.label}."
        )
        is_new, self._stated = terms != self._stated, terms
        return terms if is_new else ""

    def _headline(self, search: Search) -> str:
        if search.best is None:
            return _tag("p", "No assignment kept within the drop.", "error")
        energy = "Energy (proxy)" if search.setup.energy.is_proxy else "Energy"
        figures = {
            f"{self._metric}, float model": search.setup.float_score,
            f"{self._metric}, best assignment": search.best.score,
            f"{energy}, best assignment": search.best.energy,
        }
        singles = [
            (row.energy, row.name)
            for row in search.sweep.rows
            if row.energy is not None and row.drop is not None and row.drop <= search.max_drop
        ]
        if singles:
            least, name = min(singles)
            figures[f"{energy}, best single: {name}"] = least
        boxes = (f"<div>{_tag('dt', k)}{_tag('dd', _fixed(v))}</div>" for k, v in figures.items())
        return f'<dl class="figures">{"".join(boxes)}</dl>'

    def _plot(self, result: Result, description: str) -> str:
        if not self.can_draw:
            return ""
        import matplotlib

        file, figure = io.BytesIO(), result.plot(metric=self._metric)
        with matplotlib.rc_context({"svg.hashsalt": "approx_linear"}):  # The same bytes each time.
            figure.savefig(file, format="svg", metadata={"Date": None})
        source = _data("svg+xml", file.getvalue())
        width = round(_PIXELS_PER_INCH * figure.get_figwidth())
        return f'<img class="plot" width="{width}" alt="{description}" src="{source}">'


def _error_maps(multipliers: Iterable[tuple[str, Multiplier]]) -> Iterator[str]:
    from approx_linear.study.figures.errors import ErrorMap

    yield _tag(
        "p",
        "The product minus the exact product: red is too high and blue too low, on each map's own "
        "scale. The weight w rises to the right, and the activation x upwards.",
    )
    yield '<div class="maps">'
    for name, m in multipliers:
        found = ErrorMap.of(m)
        x, w = (f"{first:g} to {round(last, 2):g}" for first, last in (found.x, found.w))
        notes = f"x, w: {x}" if x == w else f"x: {x}, w: {w}", f"scale: ±{_fact('', found.limit)}"
        look = ' class="coarse"' if min(found.errors.shape) < _COARSE_SIDE else ""
        source = _data("png", found.png())
        yield f'<figure><img{look} alt="Error map of {_text(name)}" src="{source}"><figcaption>'
        yield _tag("b", name) + "".join(_tag("small", note) for note in notes)
        yield "</figcaption></figure>"
    yield "</div>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _tag(name: str, text: str, kind: str = "") -> str:
    opening = f'{name} class="{kind}"' if kind else name
    return f"<{opening}>{_text(text)}</{name}>"


def _data(kind: str, image: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _row(names: Iterable[str], figures: Iterable[str], kind: str = "", cell: str = "td") -> str:
    cells = [*(_tag(cell, name, "text") for name in names), *(_tag(cell, f) for f in figures)]
    opening = f'<tr class="{kind}">' if kind else "<tr>"
    return f"{opening}{''.join(cells)}</tr>"


def _failure(name: str, error: str, columns: int) -> str:
    message = f'<td class="error" colspan="{columns}">{_text(" ".join(error.split()))}</td>'
    return f"<tr>{_tag('td', name, 'text')}{message}</tr>"


def _table(names: Iterable[str], figures: Iterable[str], rows: Iterable[str]) -> str:
    head, body = _row(names, figures, cell="th"), "\n".join(rows)
    return (
        f'<div class="scroll"><table><thead>{head}</thead><tbody>\n{body}\n</tbody></table></div>'
    )


def _fixed(value: float | None, missing: str = "") -> str:
    return missing if value is None else f"{value:.4f}"


def _fact(key: str, value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if key in ("ep", "mre"):
        return f"{value:.2%}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
