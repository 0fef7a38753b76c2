"""Turns text, as people and spreadsheets save it, into lines of cells and cells into numbers."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.limits import check_shape

# Latin-1 takes any bytes, so a title in another code page spoils no number.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_DASHES = "\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FULLWIDTH HYPHEN-MINUS}"
_INVISIBLE = "\ufeff\u200b\u200e\u200f\x1a"
_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_SPELLINGS = str.maketrans(_DASHES + _QUOTES, "-" * len(_DASHES) + '"' * len(_QUOTES), _INVISIBLE)
_SEPARATORS = str.maketrans(dict.fromkeys(',;|"[]{}', " "))

# A spreadsheet's #N/A or #VALUE! is a bad cell, and no comment.
_COMMENT = re.compile(r"/(?<!\w/)\*(?s:.*?)(?:\*/|\Z)|//.*|#(?!N/A|[A-Z/0]+[!?]).*|%(?<!.%).*")
_RULE = re.compile(r"\n[ |+:]*[-=]{3}[-=|+: ]*(?=\n)")
_GAP = re.compile(r'[,;|](?<=[\w."][,;|])[ "]*[,;|][,;| "]*(?=[-+\w])')
_SPACED_GROUP = re.compile(r"(?<=\d)[\u00a0\u202f\u2009](?=\d{3}\b)")
_PIECE = 1 << 16


def to_text(data: bytes) -> str:
    """The text of a file, with plain line ends."""
    # The library's default threshold is made for prose, and rejects dense digits and separators.
    found = charset_normalizer.from_bytes(
        data, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(found.best()).replace("\r\n", "\n").replace("\r", "\n")


def decode(data: bytes) -> str:
    """The text of a table, with plain quotes and minus signs too."""
    text = to_text(data)
    if "\0" in text:
        raise ValueError(
            "this is no text, nor a NumPy, torch or safetensors file; name a file of raw products "
            ".bin, and export a spreadsheet as CSV"
        )
    return text.translate(_SPELLINGS)


def without_comments(text: str) -> str:
    """Every line keeps its number."""
    if not any(mark in text for mark in "/#%"):
        return text
    return _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)


def split(line: str) -> list[str]:
    return line.translate(_SEPARATORS).split()


class Cells:
    """The cells of a text without comments. Lines and columns count from 0, except in messages."""

    def __init__(self, text: str, first_line: int = 0) -> None:
        check_shape([text.count("\n")], "the text")
        self.text = _plain_numbers(_RULE.sub("\n", text))
        self.first_line = first_line
        self.spaced = self.text.translate(_SEPARATORS)
        self.widths = np.concatenate([_widths(piece) for piece in _pieces(self.spaced)])
        """The number of cells in each line."""
        check_shape([int(self.widths.sum())], "the text")
        self.bare_hex = _is_bare_hex(self.spaced)

    def lines(self, start: int = 0) -> Iterator[list[str]]:
        return map(str.split, _lines(self.spaced[self._offset(start) :]))

    def number(self, cell: str) -> float | None:
        try:
            if self.bare_hex:
                return float(int(cell, 16))
            if cell.lstrip("+-")[:2].lower() in ("0x", "0b", "0o") or cell[-1] in "uUlL":
                return float(int(cell.rstrip("uUlL"), 0))
            return float(cell)
        except (ValueError, OverflowError):
            return None

    def numbers(self, start: int, stop: int) -> NDArray[np.float64]:
        """The cells of these lines in one list. All must be finite numbers."""
        self._check_no_gap(start, stop)

        begin, end = self._offset(start), self._offset(stop)
        values = np.concatenate([self._convert(piece) for piece in _pieces(self.spaced[begin:end])])
        self.require(np.isfinite(values), start, "is no number; write one such as -12 or 0x1F")
        return values

    def require(self, valid: NDArray[np.bool_], start: int, complaint: str) -> None:
        """Complains of the first cell that is not valid, counting from the line `start`."""
        if not valid.all():
            line, column = self.locate(start, int(valid.argmin()))
            cell = next(self.lines(line))[column]
            raise self.error(line, column, f"{cell[:40]!r} {complaint}")

    def locate(self, start: int, index: int) -> tuple[int, int]:
        """The line and the column of the cell that lies `index` cells on from the line `start`."""
        ends = np.cumsum(self.widths[start:])
        line = int(np.searchsorted(ends, index, side="right"))
        return start + line, index - int(ends[line] - self.widths[start + line])

    def error(self, line: int, column: int, problem: str) -> ValueError:
        return ValueError(f"line {self.first_line + line + 1}, column {column + 1}: {problem}")

    def ragged(self, line: int, width: int) -> ValueError:
        """The error for a line that should have `width` cells, at its empty cell if it has one."""
        found = int(self.widths[line])
        column = min(found, width)
        if found < width:
            written = next(islice(_lines(self.text), line, None)).strip("|")
            fields = re.split(r"[,;|\t]", written)[:width]
            column = next((i for i, field in enumerate(fields) if not split(field)), column)
        problem = "a cell is missing" if found < width else "a cell is extra"
        return self.error(
            line, column, f"{problem}: this row has {found} cells; give it {width} like the rest"
        )

    def _offset(self, line: int) -> int:
        """Where a line begins in the text."""
        offset = 0
        for piece in _pieces(self.spaced):
            lines = piece.count("\n") + 1
            if line < lines:
                return offset + len(piece) - len(piece.split("\n", line)[-1])
            line, offset = line - lines, offset + len(piece) + 1
        return offset

    def _convert(self, piece: str) -> NDArray[np.float64]:
        """NaN stands for a cell that is no number. The fastest way that fits comes first."""
        if not self.bare_hex:
            if piece.strip() and _has_only_integers(piece):
                return np.fromstring(piece, np.int64, sep=" ").astype(np.float64)
            with suppress(ValueError):
                return np.fromiter(map(float, piece.split()), np.float64)
        return np.fromiter(map(self.number, piece.split()), np.float64)

    def _check_no_gap(self, start: int, stop: int) -> None:
        if not any(mark in self.text for mark in ",;|"):
            return
        line, seen = 0, 0
        for gap in _GAP.finditer(self.text):
            line += self.text.count("\n", seen, gap.start())
            seen = gap.start()
            if start <= line < stop:
                before = self.text[self.text.rfind("\n", 0, seen) + 1 : seen]
                raise self.error(line, len(split(before)), "a cell is missing; fill it in")


def _pieces(text: str) -> Iterator[str]:
    """Runs of whole lines, since a list of all cells would take many times the text's size."""
    start = 0
    while (end := text.find("\n", start + _PIECE)) >= 0:
        yield text[start:end]
        start = end + 1
    yield text[start:]


def _lines(text: str) -> Iterator[str]:
    return chain.from_iterable(piece.split("\n") for piece in _pieces(text))


def _widths(piece: str) -> NDArray[np.int32]:
    if not _has_only_integers(piece):
        return np.fromiter(map(len, map(str.split, piece.split("\n"))), np.int32)
    codes = np.frombuffer(f"\n{piece}\n".encode(), np.uint8)
    starts = np.flatnonzero((codes[:-1] <= ord(" ")) & (codes[1:] > ord(" ")))
    return np.diff(np.searchsorted(starts, np.flatnonzero(codes == ord("\n")))).astype(np.int32)


def _has_only_integers(piece: str) -> bool:
    data = f" {piece} ".encode()
    if data.translate(None, b"0123456789- \t\n"):
        return False
    codes = np.frombuffer(data, np.uint8)
    minus = np.flatnonzero(codes == ord("-"))
    return bool((codes[minus - 1] <= ord(" ")).all() and (codes[minus + 1] >= ord("0")).all())


def _plain_numbers(text: str) -> str:
    """Rewrites decimal commas and grouped thousands, where something else separates the cells."""
    if not text.isascii() and any(mark in text for mark in ",;\t"):
        text = _SPACED_GROUP.sub("", text)
    if "," not in text:
        return text
    middle = text[len(text) // 3 :][:4096]
    if re.search(r'\d"? *[;\t] *"?-?\d', middle):
        inside = r"(?<![^\s;\"])[-+]?\d+(?:,\d+)+"
    elif '"' in text:
        inside = r'(?<=")[-+]?\d+(?:,\d+|(?:,\d{3})+)(?=(?:[eE][-+]?\d+|\.\d+)?")'
    else:
        return text
    # Products are whole, so 16,384 is grouped. 12,000 is grouped only if another number is.
    grouped = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+")
    numbers = (number[0] for number in re.finditer(inside, text))
    groups = any(grouped.fullmatch(number) and number[-3:] != "000" for number in numbers)
    return re.sub(
        inside,
        lambda number: number[0].replace(
            ",", "" if groups and grouped.fullmatch(number[0]) else "."
        ),
        text,
    )


def _is_bare_hex(spaced: str) -> bool:
    """Whether the numbers are hexadecimal without a prefix, as Verilog's $readmemh takes them."""
    sample = spaced[len(spaced) // 3 :][:_PIECE]
    if not any(letter in sample for letter in "abcdfABCDF"):
        return False
    cells = sample.split()
    lettered = sum(
        bool(re.fullmatch(r"(?!0b[01]+$)[0-9e]*[a-df][0-9a-f]*", cell, re.IGNORECASE))
        for cell in cells
    )
    return lettered >= max(4, len(cells) // 20)
