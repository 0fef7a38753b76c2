"""A result's table, as LaTeX for the package booktabs or as plain text."""

import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tabulate import tabulate

from approx_linear.formats.files import write_file
from approx_linear.formats.names import printable

MISSING = "-"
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
}


class Table(NamedTuple):
    headings: Sequence[str]
    groups: Sequence[Sequence[Sequence[str]]]
    """Of rows. A rule parts them."""
    words: Collection[int] = (0,)
    """The columns of text, which are flush left. The others hold numbers."""
    notes: Sequence[str] = ()

    def text(self) -> str:
        rows = [self.headings, *(row for group in self.groups for row in group)]
        cells = [[printable(cell) for cell in row] for row in rows]
        sides = self._sides("left", "right")
        table = tabulate(cells, tablefmt="plain", disable_numparse=True, colalign=sides)
        return "\n".join([table, *self.notes])

    def latex(self, path: str | os.PathLike[str] | None = None) -> str:
        """The notes become comments. It is also written to `path`."""
        notes = ["Needs booktabs.", *self.notes]
        lines = [f"% {printable(' '.join(note.split()))}" for note in notes]
        lines += [rf"\begin{{tabular}}{{{''.join(self._sides('l', 'r'))}}}", r"\toprule"]
        lines.append(" & ".join(map(_text, self.headings)) + r" \\")
        for rows in filter(None, self.groups):
            lines.append(r"\midrule")
            for row in rows:
                cells = ((_text if i in self.words else _number)(c) for i, c in enumerate(row))
                lines.append(" & ".join(cells) + r" \\")
        text = "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
        if path is not None:
            write_file(path, text.encode())
        return text

    def _sides(self, left: str, right: str) -> list[str]:
        return [left if index in self.words else right for index in range(len(self.headings))]


class Tabular:
    """A result that is a table."""

    def _table(self) -> Table:
        raise NotImplementedError

    def to_latex(self, path: str | os.PathLike[str] | None = None) -> str:
        """The table as a `tabular` for booktabs, which is also written to `path`."""
        return self._table().latex(path)


def figure(value: float | None, key: str = "", missing: str = MISSING) -> str:
    """An error metric, by its name, or any other figure."""
    if value is None:
        return missing
    if key in ("ep", "mre"):
        return f"{value:.2%}"
    if key == "nmed":
        return f"{value:.2e}" if value else "0"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _text(text: str) -> str:
    """Also parts the pairs of characters that TeX would join, such as two hyphens."""
    parts = re.split(r"(?<=-)(?=-)|(?<=')(?=')|(?<=,)(?=,)", printable(text))
    return "{}".join(part.translate(str.maketrans(_ESCAPES)) for part in parts)


def _number(text: str) -> str:
    if text == MISSING:
        return "--"
    if match := re.fullmatch(r"(.+)e([-+]\d+)", text):
        return rf"${match[1]} \times 10^{{{int(match[2])}}}$"
    return f"$-${_text(text[1:])}" if text.startswith("-") else _text(text)
