"""Rows whose values have names: a testbench's log, or a sheet with columns of text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from approx_linear.formats import names
from approx_linear.formats.tables.sheet import Sheet, find
from approx_linear.formats.text import Cells

_NAMED = re.compile(r"([A-Za-z_]\w*)[ \t]*[=:][ \t]*([-+]?\w[\w.]*)")
_EQUATION = re.compile(
    r"(-?\d+)[ \t]*(?:\*|\sx\s|\N{MULTIPLICATION SIGN})[ \t]*(-?\d+)[ \t]*=[ \t]*(-?\d+)"
)
_NUMBER = re.compile(r"[-+(]?\d[\w.,\s)+-]*")
_HEAD_LINES = 64


def rows(text: str, is_header: Callable[[list[str]], bool]) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it with their lines' numbers, or nothing if there is none."""
    lines = text.split("\n", _HEAD_LINES)[:_HEAD_LINES]
    for start, line in enumerate(lines):
        for separator in "\t;,|":
            if separator in line and is_header(next(_split([line], separator))):
                yield from enumerate(_split(text.split("\n")[start:], separator), start + 1)
                return


def _split(lines: list[str], separator: str) -> Iterator[list[str]]:
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            yield [cell.strip() for cell in row]
    except csv.Error as error:
        raise ValueError(f"a row cannot be read ({error}); close every quote") from None


def triples(text: str) -> Sheet | None:
    """The numbers alone under a header, if the text has words among them."""
    return _from_log(text) or _without_notes(text)


def _from_log(text: str) -> Sheet | None:
    """Lines such as `a = 3, b = 4, p = 12` or `3 * 4 = 12`, among a simulator's own."""
    head = text.split("\n", _HEAD_LINES)[:_HEAD_LINES]
    shapes = Counter(tuple(found) for line in head if len(found := _values(line)) > 2)
    if not shapes or max(shapes.values()) < min(len(head) // 4, 8) + 2:
        return None
    header = shapes.most_common(1)[0][0]
    lines = [found if tuple(found := _values(line)) == header else {} for line in text.split("\n")]
    columns = {name: [line[name] for line in lines if line] for name in header}
    kept = [name for name, cells in columns.items() if any(map(_NUMBER.fullmatch, cells))]
    is_binary = {name: _is_binary(cells) for name, cells in columns.items()}
    body = (" ".join("0b" * is_binary[n] + line[n] for n in kept if line) for line in lines)
    return find(Cells("\n".join([" ".join(kept), *body]), first_line=-1))


def _values(line: str) -> dict[str, str]:
    if equation := _EQUATION.search(line):
        return dict(zip(("x", "w", "product"), equation.groups(), strict=True))
    return dict(_NAMED.findall(line))


def _is_binary(cells: list[str]) -> bool:
    """As `%b` prints them, all with the same number of digits."""
    return len({*map(len, cells)}) == 1 and {*"".join(cells)} == {"0", "1"}


def _without_notes(text: str) -> Sheet | None:
    def is_header(cells: list[str]) -> bool:
        words = {cell.lower() for cell in cells}
        return not words.isdisjoint(names.ACTIVATION) and not words.isdisjoint(names.WEIGHT)

    head = [row for _, row in islice(rows(text[: 1 << 16], is_header), _HEAD_LINES) if any(row)]
    if len(head) < 2 or len(head[0]) <= 3:
        return None
    counts = Counter(i for row in head[1:] for i, cell in enumerate(row) if _NUMBER.fullmatch(cell))
    kept = [i for i in range(len(head[0])) if 2 * counts[i] > len(head)]
    if not 3 <= len(kept) < len(head[0]):
        return None
    numbered = list(rows(text, is_header))
    lines = ("\t".join(row[i].replace(" ", "_") for i in kept if row[i:]) for _, row in numbered)
    return find(Cells("\n".join(lines), first_line=numbered[0][0] - 1))
