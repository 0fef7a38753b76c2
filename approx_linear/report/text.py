"""Names, figures and tables as plain text."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

from approx_linear.arithmetic import Arithmetic
from approx_linear.formats.names import printable

UNKNOWN = "unknown"
UNCONFIRMED = "The best was not confirmed on other data, where it is likely to drop more."


def fixed(value: float | None, missing: str = "") -> str:
    """A score, a drop or an energy, to the four decimals that every table shows."""
    return missing if value is None else f"{value:.4f}"


def spell(layers: Sequence[str], arithmetics: Sequence[Arithmetic]) -> str:
    """The text of the layers' arithmetic: once if they share it, and else layer by layer."""
    texts = [str(arithmetic) for arithmetic in arithmetics]
    if len(set(texts)) <= 1:
        return "".join(texts[:1])
    return " | ".join(f"{layer}: {text}" for layer, text in zip(layers, texts, strict=True))


def unsaid(name: str, layers: Sequence[str], arithmetics: Iterable[Arithmetic | None]) -> str:
    """The same text if a row's name leaves some field out, and else nothing."""
    known = [a for a in arithmetics if a is not None]
    text = spell(layers, known)
    return text if text != name and any(a != Arithmetic(a.multiplier) for a in known) else ""


def table(rows: Sequence[Sequence[object]], left: int = 1, last: str = "right") -> str:
    """Aligned columns: the first `left` of them flush left, and the rest flush right.

    `last` is the side of the last of the rest.
    """
    rest = len(rows[0]) - left
    return tabulate(
        [[printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows],
        tablefmt="plain",
        missingval="-",
        disable_numparse=True,
        preserve_whitespace=True,
        colalign=["left"] * left + ["right"] * (rest - 1) + [last] * (rest > 0),
    )
