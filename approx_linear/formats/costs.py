"""Costs in a circuit's comments, and in sheets with a row for each multiplier."""

import difflib
import re
import warnings
from collections.abc import Collection, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from approx_linear.formats import text
from approx_linear.formats.codes import Signs
from approx_linear.formats.limits import COST_SHEET
from approx_linear.formats.tables import named_rows, reading

# The words for each cost, and each of its units as a power of ten of ours.
_COSTS = {
    "power_mw": ("power|pwr", {"w": 3, "mw": 0, "uw": -3, "nw": -6}),
    "area_um2": ("area", {"um2": 0, "squm": 0, "mm2": 6, "nm2": -6}),
    "delay_ns": ("delay|latency|critical ?path", {"s": 9, "us": 3, "ns": 0, "ps": -3}),
}
_SPELLINGS = str.maketrans("\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}\N{SUPERSCRIPT TWO}", "uu2", "^")
_NAMES = ("name", "design", "circuit", "multiplier", "module", "file")
_TECHNOLOGIES = ("technology", "tech", "node", "process", "pdk", "flow")
_FILLERS = r"total|cell|max|avg|average|in|pdk\d+"
_TECHNOLOGY = r"[A-Z]*\d\d+[A-Z]*"
_EMPTY = ("", "-", "n/a", "na", "nan", "unknown")
_SIGNED: dict[str, bool | Signs] = {
    **dict.fromkeys(("true", "yes", "1", "signed"), True),
    **dict.fromkeys(("false", "no", "0", "unsigned"), False),
    **{f"{x},{w}".lower(): (x, w) for x in (False, True) for w in (False, True)},
}
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_HEAD_BYTES = 1 << 13
_FIGURE = re.compile(r"([\d.,\s]*\d(?:e[-+]?\d{1,2})?)\s*(.*)", re.IGNORECASE)
_GROUPED = r"[1-9]\d{{0,2}}(?:\{}\d{{3}})+"

Row = dict[str, str | float]
"""By "name", "signed", "technology" and each cost, which is in our unit or is the bad cell."""


def is_sheet(file: Path) -> bool:
    """Whether a file has a header with a name and a cost. One that cannot be read has none."""
    if file.suffix.lower() not in _SUFFIXES or not file.is_file():
        return False
    try:
        with file.open("rb") as stream:
            head = stream.read(
                COST_SHEET.mib << 20 if file.suffix.lower() == ".xlsx" else _HEAD_BYTES
            )
        return any(next(named_rows.rows(page, _is_header), None) for page in _pages(head))
    except (OSError, ValueError, RuntimeError):
        return False


def read(file: Path) -> list[Row]:
    found = []
    for page in _pages(COST_SHEET.read(file, "it")):
        if table := [cells for _, cells in named_rows.rows(page, _is_header)]:
            found += _rows(table[0], table[1:], file)
    return found


def row_of(rows: list[Row], *names: str) -> Row:
    """All that the sheets say of one multiplier."""
    merged: Row = {}
    for row in (row for row in rows if row["name"] in names):
        for column in row.keys() - {"name"}:
            if (first := merged.setdefault(column, row[column])) != row[column]:
                raise ValueError(
                    f"{column} of {names[0]} is given as both {first} and {row[column]}; keep one"
                )
    return merged


def warn_of_unmatched(rows: list[Row], names: Collection[str], without: Sequence[str]) -> None:
    """A row for none of `names`, beside a multiplier `without` costs, is likely a slip."""
    unmatched = [*dict.fromkeys(str(row["name"]) for row in rows if row["name"] not in names)]
    for name in without:
        if near := difflib.get_close_matches(name.lower(), [n.lower() for n in unmatched], 1, 0.8):
            spelled = next(n for n in unmatched if n.lower() == near[0])
            warnings.warn(
                f"{name} has no costs, and the cost sheet's row {spelled!r} names no multiplier; "
                "give the row the name of its file or module",
                stacklevel=2,
            )


def signed_in(row: Row) -> bool | Signs | None:
    return _SIGNED.get("".join(str(row.get("signed", "")).lower().split()).strip("()"))


def costs_in(row: Row, name: str) -> dict[str, Any]:
    """In our units and with any technology, by the names of `Multiplier`'s fields."""
    found: dict[str, Any] = {"technology": row["technology"]} if "technology" in row else {}
    for cost in row.keys() & _COSTS:
        if isinstance(value := row[cost], str):
            raise ValueError(
                f"a cost of {name} is no number with a known unit ({row[cost]!r}); write it with a "
                "decimal point and no separators of thousands, or leave it empty"
            )
        found[cost] = value
    return found


def in_comments(source: str) -> dict[str, Any]:
    """The costs in comments such as `// PDK45_PWR = 0.311 mW`, and their technology."""
    found: dict[str, Any] = {}
    prefixes = []
    for cost, (words, _) in _COSTS.items():
        pattern = (
            rf"(?im)^[ \t]*(?://|--|#|/?\*)[ \t*]*(?:(\w+)_)?(?:{words})[ \t]*[=:][ \t]*"
            r"(\d+\.?\d*(?:e[-+]?\d\d?)?[ \t]*[\w^]+)"
        )
        for prefix, figure in re.findall(pattern, source):
            if (value := _converted(figure, cost)) is not None:
                found[cost] = value
                prefixes.append(prefix)
                break
    return found | ({"technology": label} if (label := _technology(prefixes)) else {})


def _technology(labels: list[str]) -> str:
    """Such as "PDK45", from the words around the costs' names."""
    return " and ".join(sorted({*re.findall(_TECHNOLOGY, " ".join(labels).upper())}))


def _converted(cell: str, cost: str) -> float | None:
    figure = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d{1,2})?|\d+\.)\s*(.*)", cell, re.IGNORECASE)
    power = _COSTS[cost][1].get(_plain(figure[2])) if figure else None
    return float(Decimal(figure[1]).scaleb(power)) if figure and power is not None else None


def _pages(data: bytes) -> list[str]:
    sheets = reading.worksheets(data)
    return [text.to_text(data)] if sheets is None else [page() for page in sheets.values()]


def _plain(heading: str) -> str:
    return " ".join(re.findall(r"[a-z0-9%]+", heading.translate(_SPELLINGS).lower()))


def _is_header(cells: list[str]) -> bool:
    words = "|".join(words for words, _ in _COSTS.values())
    headings = [_plain(cell) for cell in cells]
    return _name_column(headings) is not None and any(re.search(words, h) for h in headings)


def _name_column(headings: list[str]) -> int | None:
    plain = [heading.removesuffix(" name") for heading in headings]
    if known := [name for name in _NAMES if name in plain]:
        return plain.index(known[0])
    costs = [
        index
        for index, heading in enumerate(headings)
        for words, units in _COSTS.values()
        if re.search(words, heading) and _stated_unit(heading, words) in units
    ]
    return 0 if costs and min(costs) > 0 else None


def _stated_unit(heading: str, words: str) -> str:
    return re.sub(rf"{words}|\b(?:{_FILLERS})\b| ", "", heading)


def _rows(header: list[str], body: list[list[str]], file: Path) -> list[Row]:
    headings = [_plain(cell) for cell in header]
    columns = [[(row[i:] or [""])[0] for row in body] for i in range(len(header))]
    named = {"signed": columns[headings.index("signed")]} if "signed" in headings else {}
    if label := _technology([heading for heading in headings if heading.startswith("pdk")]):
        named["technology"] = [label] * len(body)
    if heading := next((h for h in _TECHNOLOGIES if h in headings), None):
        named["technology"] = columns[headings.index(heading)]
    for cost, (words, units) in _COSTS.items():
        meant = [i for i, heading in enumerate(headings) if re.search(words, heading)]
        stated = {i: _stated_unit(headings[i], words) for i in meant}
        known = [i for i in meant if stated[i] in units or _has_units(stated[i], columns[i])]
        if len(known) == 1:
            named[cost] = [_with_unit(cell, stated[known[0]]) for cell in columns[known[0]]]
        elif meant:
            warnings.warn(
                f"the column {' and '.join(repr(header[i]) for i in known or meant)} of {file} is "
                f"not understood, and is left out; keep one, named {cost} or with one of the units "
                f"{', '.join(units)}",
                stacklevel=2,
            )
    figures = [cell for cost in named.keys() & _COSTS for cell in named[cost]]
    separator = _thousands_separator(figures)

    def value(column: str, cell: str) -> str | float:
        found = _converted(_with_point(cell, separator), column) if column in _COSTS else None
        return cell if found is None else found

    return [
        {"name": name}
        | {c: value(c, cells[i]) for c, cells in named.items() if cells[i].lower() not in _EMPTY}
        for i, name in enumerate(columns[_name_column(headings) or 0])
        if name
    ]


def _unit(cell: str) -> str:
    figure = _FIGURE.fullmatch(cell)
    return figure[2] if figure else ""


def _with_unit(cell: str, unit: str) -> str:
    return f"{cell} {unit}" if _FIGURE.fullmatch(cell) and not _unit(cell) else cell


def _has_units(stated: str, cells: list[str]) -> bool:
    return not stated and any(map(_unit, cells))


def _thousands_separator(cells: list[str]) -> str | None:
    """Only a figure such as 0,21 or 1.5 shows what 1,234 means."""
    numbers = [figure[1] for cell in cells if (figure := _FIGURE.fullmatch(cell))]
    for point, separator in ",.", ".,":
        shown = (n for n in numbers if re.search(rf"\{point}[^.,]*$", n))
        if any(not re.fullmatch(_GROUPED.format(point), number) for number in shown):
            return separator
    return None


def _with_point(cell: str, separator: str | None) -> str:
    if not (figure := _FIGURE.fullmatch(cell)):
        return cell
    number = "".join(figure[1].split())
    if separator and re.match(_GROUPED.format(separator) + r"(?!\d)", number):
        number = number.replace(separator, "")
    return f"{number.replace(',', '.') if separator == '.' else number} {figure[2]}".strip()
