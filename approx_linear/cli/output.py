"""What a command returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]
    """What `--json` prints."""
    text: str
    failure: str | None = None
    """A reason to exit with a non-zero status after printing."""
