"""What a command returns, and the layout of its text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from approx_linear._columns import align


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]
    """What `--json` prints."""
    text: str
    failure: str | None = None
    """A reason to exit with a non-zero status after printing."""


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Aligned columns: the first `left` of them flush left, and the rest flush right."""
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    return "\n".join(map(str.rstrip, align(cells, "<" * left)))
