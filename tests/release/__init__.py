"""Programs written against release 0.1. They run unchanged under it and under today's package."""

from pathlib import Path

DATA = Path(__file__).parents[1] / "data" / "release_0_1"
