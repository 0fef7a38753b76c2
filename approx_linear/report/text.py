"""Names, figures and tables as plain text."""

from collections.abc import Sequence

from tabulate import tabulate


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
