"""The folders of the C++ sources include one another in one direction."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[1] / "csrc"
# A folder includes from itself and from lower levels. The two devices never include each other.
LEVELS = {
    "ops": 6,
    "plan": 5,
    "cuda": 4,
    "cpu": 4,
    "accumulator": 3,
    "multiplier": 2,
    "factor": 1,
    "core": 0,
}


def test_every_folder_has_a_level():
    assert {path.name for path in SOURCES.iterdir() if path.is_dir()} == LEVELS.keys()


@pytest.mark.parametrize("folder", LEVELS)
def test_a_folder_includes_only_from_lower_levels(folder):
    allowed = {folder} | {name for name, level in LEVELS.items() if level < LEVELS[folder]}
    includes = [
        (path.name, header)
        for path in (SOURCES / folder).iterdir()
        for header in re.findall(r'#include "(.+)"', path.read_text(encoding="utf-8"))
    ]
    assert includes
    assert not [(name, header) for name, header in includes if header.split("/")[0] not in allowed]
