"""The stages in which a search spends its budget."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from approx_linear.arithmetic import Arithmetic
from approx_linear.multipliers import Multiplier
from approx_linear.report.records import Point, Setup
from approx_linear.study import seeds
from approx_linear.study.candidates import Candidate
from approx_linear.study.results import Sensitivity
from approx_linear.study.scoring import Scorer, Trial, arithmetics_of
from approx_linear.study.seeds import Floats, Genes
from approx_linear.study.sweeps import run_sensitivity

_HORIZON = 2  # In `max_drop`s: how far beyond the limit an assignment is still worth breeding.
_REFINED_AT_ONCE = 4


class Explorer:
    """Spends what the uniform assignments left of the budget."""

    def __init__(
        self, scorer: Scorer, setup: Setup, options: Sequence[Candidate], left: int
    ) -> None:
        self._scorer, self._setup, self._options = scorer, setup, options
        self._has_formats = not all(map(_is_multiplier_enough, options))
        self._energies = np.array([setup.energy.of(c.value) for c in options], dtype=float)
        self._blocks = seeds.blocks_for(setup.layers, len(options), left // 2)
        self._macs = np.array([sum(setup.macs[n] for n in b) for b in self._blocks], dtype=float)
        self._by_block = np.array([[self._spent(b, c) for c in options] for b in self._blocks])
        self._bar: Iterator[int] = iter(())
        self.points: dict[Genes, Point] = {}
        self.left = left + len(options)  # Measuring the uniform ones again takes these back.

    def explore(self, max_drop: float, seed: int) -> Sensitivity:
        from approx_linear.study.evolution import POPULATION, evolve

        count, depth = len(self._options), len(self._macs)
        uniform = self._measure([(index,) * depth for index in range(count)])[:, 1]
        promising = seeds.rank_candidates(self._energies, uniform, max_drop)
        measured = sorted(promising[: self.left // 2 // depth])
        sensitivity = run_sensitivity(
            self._scorer, self._setup, [self._options[index] for index in measured], self._blocks
        )
        self.left -= len(sensitivity.rows)
        drops = np.full((depth, count), np.inf)
        found = np.array([row.drop for row in sensitivity.rows], dtype=float).reshape(-1, depth)
        drops[:, measured] = np.where(np.isfinite(found), found, np.inf).T

        self._bar = self._scorer.progress(range(self.left), "Search")
        next(self._bar, None)
        path = seeds.predicted_front(self._by_block, drops)
        path.sort(key=lambda step: abs(step[1] - max_drop))
        self._measure([genes for genes, _ in path[:POPULATION]])

        # A layer is not offered what ruins it alone, nor what looked too poor to measure.
        is_ruinous = np.isfinite(drops) & (drops > max(_HORIZON * max_drop, uniform[promising[0]]))
        offered = set(promising[: max(POPULATION, 2 * len(measured))]) | {int(uniform.argmin())}
        choices = [sorted(offered - set(np.flatnonzero(row)) or offered) for row in is_ruinous]
        horizon, kept = _HORIZON * max_drop, self.left // 3
        self.left -= kept
        evolve(list(self.points), choices, self._measure, lambda: self.left, horizon, seed)
        self.left += kept

        estimates = np.where(np.isfinite(drops), drops, uniform / depth).clip(min=0)
        self._refine(estimates, max_drop)
        self._bar = iter(())  # Closes it, if a small space left some of the budget.
        return sensitivity

    def trial(self, genes: Genes) -> Trial:
        pairs = zip(self._blocks, genes, strict=True)
        return {layer: self._options[index] for block, index in pairs for layer in block}

    def _refine(self, drops: Floats, max_drop: float) -> None:
        """NSGA-II spreads its effort along the front. This spends the rest on the best point."""
        energies = self._by_block
        while self.left and (within := [g for g, p in self.points.items() if p.drop <= max_drop]):
            neighbours = seeds.thriftier_neighbours(min(within, key=self._energy), energies, drops)
            batch = list(islice((g for g in neighbours if g not in self.points), _REFINED_AT_ONCE))
            if not batch:
                return
            self._measure(batch)

    def _measure(self, batch: Sequence[Genes]) -> Floats:
        """[assignment, (energy, drop)]. The drop is Inf for NaN, and beyond the budget."""
        new = [genes for genes in dict.fromkeys(batch) if genes not in self.points][: self.left]
        trials = [self.trial(genes) for genes in new]
        scores = self._scorer.scores(trials)
        self.left -= len(new)
        for genes, trial, score in zip(new, trials, scores, strict=True):
            next(self._bar, None)
            self.points[genes] = self._point(trial, score, self._energy(genes))
        drops = [self.points[genes].drop if genes in self.points else math.inf for genes in batch]
        worst = [drop if math.isfinite(drop) else math.inf for drop in drops]
        return np.array([list(map(self._energy, batch)), worst]).T

    def _point(self, trial: Trial, score: float, energy: float) -> Point:
        arithmetics = arithmetics_of(trial)
        # Once formats are in play, a multiplier alone would take whichever a layer had last.
        values = arithmetics if self._has_formats else {k: c.value for k, c in trial.items()}
        names = [
            c.value.name if isinstance(c.value, Multiplier) else c.name for c in trial.values()
        ]
        return Point(
            self._scorer.assignment(values),
            score,
            self._setup.drop(score),
            energy,
            names=tuple(names),
            arithmetics=tuple(arithmetics.values()),
            formats=self._setup.formats(arithmetics),
        )

    def _energy(self, genes: Genes) -> float:
        return float(self._by_block[range(len(genes)), genes].sum() / self._macs.sum())

    def _spent(self, block: seeds.Block, option: Candidate) -> float:
        """The energy of all the block's products."""
        macs, energy = self._setup.macs, self._setup.energy
        return sum(macs[layer] * (energy.of(option.value, layer) or 0) for layer in block)


def _is_multiplier_enough(option: Candidate) -> bool:
    """Whether it is a multiplier alone, in layers that state no more than their granularity."""
    return isinstance(option.value, Multiplier) and all(
        a == Arithmetic(a.multiplier, per_token=a.per_token, per_channel=a.per_channel)
        for a in option.arithmetics.values()
    )
