"""Names, figures and tables as plain text."""

from collections.abc import Sequence

from tabulate import tabulate

UNKNOWN = "unknown"
UNCONFIRMED = "The best was not confirmed on other data, where it is likely to drop more."


def printable(text: str) -> str:
    """With escapes for control characters, and for bytes of a file's name that are not UTF-8."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def fixed(value: float | None, missing: str = "") -> str:
    """A score, a drop or an energy, to the four decimals that every table shows."""
    return missing if value is None else f"{value:.4f}"


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Aligned columns: the first `left` of them flush left, and the rest flush right."""
    return tabulate(
        rows,
        tablefmt="plain",
        missingval="-",
        disable_numparse=True,
        preserve_whitespace=True,
        colglobalalign="right",
        colalign=["left"] * left,
    )
