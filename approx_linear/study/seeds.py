"""Which multipliers to measure layer by layer, and which assignments that makes worth a try."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Genes: TypeAlias = tuple[int, ...]
"""For each block, the index of its multiplier. Multipliers are sorted from the least energy up."""
Floats: TypeAlias = NDArray[np.float64]
Block: TypeAlias = tuple[str, ...]
"""Consecutive layers that get one multiplier. It is a single layer if the budget allows."""

_LEAST_BLOCKS = 8
_MEASURED_IN_BLOCKS = 4


def blocks_for(layers: Sequence[str], multipliers: int, evaluations: int) -> list[Block]:
    """As many blocks as so many evaluations can measure several multipliers in."""
    count = len(layers)
    if evaluations < count * min(multipliers, 2):
        affordable = evaluations // min(multipliers, _MEASURED_IN_BLOCKS)
        count = min(count, max(_LEAST_BLOCKS, affordable))
    ends = [len(layers) * index // count for index in range(count + 1)]
    return [tuple(layers[start:stop]) for start, stop in pairwise(ends)]


def rank_candidates(energies: Floats, drops: Floats, max_drop: float) -> list[int]:
    """The multipliers, the likeliest to be of use in some layer first, from their uniform drops.

    The best single one leads. Others gain by saving energy over it, by lying close to it, and by
    having few rivals that are better in both ways.
    """
    within = np.flatnonzero(drops <= max_drop)
    anchor = int(within[0] if len(within) else drops.argmin())
    rivals = ((energies <= energies[:, None]) & (drops < drops[:, None])).sum(1)
    steps = np.arange(len(drops)) - anchor
    distance = np.where(steps > 0, 3 * steps, -steps) + 2 * rivals * (steps != 0)
    return [int(index) for index in distance.argsort(kind="stable")]


def predicted_front(energies: Floats, drops: Floats) -> list[tuple[Genes, float]]:
    """The best trades if the drops of single layers add up, each with its predicted drop.

    Both arguments are [layer, multiplier]. From the least drops, each step makes the one change
    that saves the most energy for the drop that it adds. An infinite drop bars a choice.
    """
    layers = np.arange(len(drops))
    drops = drops.clip(min=0)  # A gain is noise, and would not add up.
    genes = drops.argmin(1)
    if not np.isfinite(drops[layers, genes]).all():
        return []
    path = []
    while True:
        path.append((tuple(map(int, genes)), float(drops[layers, genes].sum())))
        saved = energies[layers, genes][:, None] - energies
        added = drops - drops[layers, genes][:, None]
        price = np.divide(added, saved, out=np.full_like(added, np.inf), where=saved > 0)
        layer, choice = np.unravel_index(price.argmin(), price.shape)
        if not np.isfinite(price[layer, choice]):
            return path
        genes[layer] = choice


def thriftier_neighbours(genes: Genes, energies: Floats, drops: Floats) -> Iterator[Genes]:
    """What saves energy by changing one or two layers, from the least predicted drop up.

    Both arrays are [layer, multiplier], as for `predicted_front`.
    """
    own = np.arange(len(genes)), list(genes)
    layers, choices = np.nonzero(np.isfinite(drops))
    costs = (energies - energies[own][:, None])[layers, choices]
    added = drops[layers, choices] - np.nan_to_num(drops[own], posinf=0)[layers]
    # A change that changes nothing is among these, so the pairs include the single changes.
    saving = np.flatnonzero(costs < 0)
    first, second = np.nonzero(costs[saving, None] + costs < 0)
    first = saving[first]
    for pair in (added[first] + added[second]).argsort(kind="stable"):
        changes = {int(layers[i]): int(choices[i]) for i in (first[pair], second[pair])}
        if len(changes) == 2:
            yield tuple(changes.get(layer, gene) for layer, gene in enumerate(genes))
