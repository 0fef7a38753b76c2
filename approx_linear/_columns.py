"""Tables as plain text."""

from collections.abc import Sequence


def align(lines: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Pads each cell to its column's width. `sides` has < or > for each, and > is the default."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    columns = zip(sides.ljust(len(widths), ">"), widths, strict=False)
    form = "  ".join(f"{{:{side}{width or ''}}}" for side, width in columns)
    return [form.format(*line) for line in lines]
