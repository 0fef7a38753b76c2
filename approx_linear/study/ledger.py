"""Which stored scores a study may use.

Scores are stored by run. Those of an earlier run count only once one of them has been computed
again, and has come out the same. The study then continues that run.
"""

import contextlib
import math
import uuid
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from approx_linear.analysis.ranks import Ranks
from approx_linear.study.store import Store
from approx_linear.toolchain import cache

_TOLERANCE = 1e-6  # A GPU may add floats in another order from one run to the next.


class Ledger:
    """The scores of one `context`, in a file or else in the cache. All ranks hold the same ones."""

    def __init__(self, path: Path | None, context: str, ranks: Ranks) -> None:
        self._context, self._is_cached = context, path is None
        self._runs: dict[str, dict[str, float]] = {}
        self._trusted: set[str] = set()

        def start() -> tuple[str, dict[str, float]]:
            self._store = Store(path or cache.folder() / "scores" / f"{context}.jsonl")
            own = {k: score for k, score in self._store.read().items() if k.startswith(context)}
            return uuid.uuid4().hex[:12], own

        starts = ranks.gather(start)
        self._run = starts[0][0]
        for _, stored in starts:
            for name, score in stored.items():
                run, _, key = name.removeprefix(f"{context}/").partition("/")
                self._runs.setdefault(run, {})[key] = score

    def recall(
        self, keys: Collection[str], float_score: float, compute: Callable[[str], float]
    ) -> dict[str, float]:
        """The scores that can be trusted among those of `keys`, and any that it had to compute."""
        known: dict[str, float] = {}
        computed: dict[str, float] = {}
        for run, scores in reversed(list(self._runs.items())):
            found = {key: scores[key] for key in keys if key in scores and key not in known}
            if found and run not in self._trusted:
                witness = _witness(found, float_score)
                if witness not in computed:
                    computed[witness] = compute(witness)
                if not _agree(computed[witness], found[witness]):
                    self._withdraw(run, self._runs.pop(run))
                    continue
                self._run = self._run if self._trusted else run
                self._trusted.add(run)
            known |= found
        for key in computed.keys() - known.keys():
            self.add(key, computed[key])
        return computed | known

    def add(self, key: str, score: float) -> None:
        self._trusted.add(self._run)
        self._store.add(f"{self._context}/{self._run}/{key}", score)

    def withdraw(self, keys: Collection[str]) -> None:
        """So that no later study finds these scores."""
        for run in {self._run, *self._runs}:
            self._withdraw(run, [k for k in keys if run == self._run or k in self._runs[run]])
        if self._is_cached and not self._store.read():
            with contextlib.suppress(FileNotFoundError):
                self._store.path.unlink()

    def _withdraw(self, run: str, keys: Collection[str]) -> None:
        self._store.withdraw(f"{self._context}/{run}/{key}" for key in keys)


def _witness(scores: Mapping[str, float], float_score: float) -> str:
    """One of middling drop: a harmless multiplier and a ruinous one score alike on any data."""
    telling = [k for k, score in scores.items() if math.isfinite(score) and score != float_score]
    ranked = sorted(telling, key=lambda key: abs(scores[key] - float_score)) or list(scores)
    return ranked[len(ranked) // 2]


def _agree(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_TOLERANCE) or all(map(math.isnan, (first, second)))
