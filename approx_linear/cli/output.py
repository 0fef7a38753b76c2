"""What a command returns, and the figures that it writes."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from approx_linear.formats.files import write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]
    """What `--json` prints."""
    text: str
    failure: str | None = None
    """A reason to exit with a non-zero status after printing."""


def write_figure(figure: "Figure", path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower() or "png", dpi=200)
    write_file(path if path.suffix else path.with_suffix(".png"), image.getvalue())
