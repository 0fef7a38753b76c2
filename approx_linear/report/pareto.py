"""The Pareto front of energy against drop."""

import math
from collections.abc import Sequence


def pareto(energies: Sequence[float], drops: Sequence[float]) -> list[int]:
    """The indices that no other beats in both, from the least energy up. NaN is never one."""
    front: list[int] = []
    finite = [index for index, drop in enumerate(drops) if math.isfinite(drop)]
    for index in sorted(finite, key=lambda i: (energies[i], drops[i])):
        if not front or drops[index] < drops[front[-1]]:
            front.append(index)
    return front
