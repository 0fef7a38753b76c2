"""Scores on disk: a file with one JSON object on each line, to which lines are only added."""

import json
from collections.abc import Iterable
from pathlib import Path

from approx_linear.formats.limits import SCORES

_FORMAT = "approx_linear.scores"
_VERSION = 2  # Format 2 adds the lines that withdraw scores.
_START = json.dumps({"format": _FORMAT}).removesuffix("}").encode()


class Store:
    """Any number of processes may share one. A line that a kill cut short is passed over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            raise ValueError(f"store is the folder {path}; pass a file, such as 'scores.jsonl'")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def read(self) -> dict[str, float]:
        """The scores that were not withdrawn, the oldest first."""
        try:
            lines = SCORES.read(self.path).strip().splitlines()
        except FileNotFoundError:  # Another process has finished with it.
            return {}
        if lines and not (lines[0].startswith(_START) or _START.startswith(lines[0])):
            raise ValueError(f"{self.path} is not a store of scores; pass another file as store")
        scores: dict[str, float] = {}
        for line in lines:
            try:
                entry = json.loads(line)
                if entry["version"] <= _VERSION:
                    for key in entry.get("withdrawn", ()):
                        scores.pop(key, None)
                    scores[str(entry["key"])] = float(entry["score"])
                    continue
            except (KeyError, RecursionError, TypeError, ValueError):
                continue
            raise ValueError(
                f"{self.path} is in format {entry['version']}, and this release reads up to "
                f"format {_VERSION}; upgrade approx_linear, or pass another file as store"
            )
        return scores

    def add(self, key: str, score: float) -> None:
        # As a string, the score may be NaN or Inf, which JSON has no number for.
        self._append(key=key, score=repr(score))

    def withdraw(self, keys: Iterable[str]) -> None:
        if withdrawn := list(keys):
            self._append(withdrawn=withdrawn)

    def _append(self, **fields: object) -> None:
        entry = {"format": _FORMAT, "version": _VERSION, **fields}
        # One write to the end cannot mingle with another's. The newline ends any line cut short.
        with self.path.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps(entry)}".encode())
