"""Keeps the outcome of a search for limbs in the build cache, since its proof is slow."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from approx_linear.multipliers.limbs import Limbs
from approx_linear.toolchain import cache

# Raise the number when the search finds more, or Limbs mean something else.
_KIND, _SUFFIX = "limbs 1", ".npz"


def exists(identity: str) -> bool:
    return cache.find((_KIND, identity), _SUFFIX) is not None


def cached(identity: str, search: Callable[[], Limbs | None]) -> Limbs | None:
    """What `search` finds for the circuit with this identity. An empty entry stands for None."""

    def build(path: Path) -> None:
        limbs = search()
        np.savez_compressed(path, **(limbs._asdict() if limbs else {}))

    with np.load(cache.cached((_KIND, identity), _SUFFIX, build)) as arrays:
        return Limbs(**arrays) if arrays else None
