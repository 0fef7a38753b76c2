"""Finds the rectangle of numbers in a text, between its title and any closing remarks."""

import re
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.text import Cells

_MAX_FOOTER_LINES = 100
_LONGEST_NUMERIC_TITLE = 8  # As in "8 x 8".


@dataclass(frozen=True)
class Sheet:
    cells: Cells
    start: int
    """The line of the first row."""
    values: NDArray[np.float64]
    header: list[str]
    """The cells of the line above the first row."""

    def require(self, valid: NDArray[np.bool_], complaint: str) -> None:
        self.cells.require(valid, self.start, complaint)

    def error(self, row: int, column: int, problem: str) -> ValueError:
        return self.cells.error(self.line(row), column, problem)

    def line(self, row: int) -> int:
        return self.cells.locate(self.start, row * self.values.shape[1])[0]


def find(cells: Cells) -> Sheet:
    lines = np.flatnonzero(cells.widths)
    first = next((i for i, line in enumerate(cells.lines()) if _mostly_numbers(cells, line)), None)
    if first is None:
        raise ValueError(
            "there are no rows of numbers; give a grid of products, one product a line, or lines "
            "of 'x w product'"
        )
    tail = int(lines[lines >= first][-_MAX_FOOTER_LINES:][0])
    rows = (i for i, line in enumerate(cells.lines(tail), tail) if _mostly_numbers(cells, line))
    stop = max(rows, default=tail) + 1
    width = _usual(cells.widths[first:stop])

    start = first
    header: list[str] = []
    for index, line in enumerate(islice(cells.lines(), stop)):
        if line and index >= first and not _is_heading(cells, line, width):
            start = index
            break
        header = line or header

    if re.fullmatch(r"[^\W\d]+\\\w+", next(cells.lines(start))[0]):
        raise cells.error(
            start, 1, f"the header row is incomplete; list each of {width - 1} operand values once"
        )
    values = cells.numbers(start, stop)
    widths = cells.widths[start:stop]
    ragged = (widths != width) & (widths > 0)
    if ragged.any():
        raise cells.ragged(start + int(ragged.argmax()), width)
    return Sheet(cells, start, values.reshape(-1, width), header)


def are_operands(labels: NDArray[np.float64]) -> bool:
    """Whether these are all the codes of some width in any order, or row numbers from 1."""
    count = len(labels)
    if count < 4 or count & (count - 1) or labels.min() not in (0, 1, -count // 2):
        return False
    return bool(np.array_equal(np.sort(labels), labels.min() + np.arange(count)))


def last_numbers(cells: Cells, line: list[str], count: int) -> NDArray[np.float64]:
    """The last cells of a line, with NaN for a word."""
    return np.array([cells.number(cell) for cell in line[-count:]], dtype=np.float64)


def _usual(widths: NDArray[np.int32]) -> int:
    """The commonest width of a line that is not blank; the widest of several."""
    found, counts = np.unique(widths[widths > 0], return_counts=True)
    return int(found[counts == counts.max()][-1])


def _mostly_numbers(cells: Cells, line: list[str]) -> bool:
    return 2 * sum(cells.number(cell) is not None for cell in line[:16]) > len(line[:16])


def _is_heading(cells: Cells, line: list[str], width: int) -> bool:
    """A title or a header. A first row with a bad or a missing cell is neither."""
    has_words = any(cells.number(cell) is None for cell in line)
    is_short = len(line) != width and len(line) <= _LONGEST_NUMERIC_TITLE
    if has_words and (is_short or not _mostly_numbers(cells, line)):
        return True
    lacks_corner = len(line) == width - 1
    return (has_words or lacks_corner) and are_operands(last_numbers(cells, line, width - 1))
