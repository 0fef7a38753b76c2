"""A model under many multipliers: in every layer at once, or in one layer at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from approx_linear.arithmetic import Arithmetic, ArithmeticLike, resolve
from approx_linear.multipliers import Multiplier
from approx_linear.report.records import SensitivityRow, Setup, SweepRow
from approx_linear.study.baselines import FLOAT, baselines_for
from approx_linear.study.candidates import Candidate, Multipliers, gather, usable
from approx_linear.study.energy import Energy, choose_energy, circuit_of
from approx_linear.study.results import Sensitivity, Sweep
from approx_linear.study.scope import choose_layers, count_macs, fit
from approx_linear.study.scoring import Evaluate, Scorer, Settings, StorePath, scoring


def sweep(
    model: nn.Module,
    multipliers: Multipliers,
    evaluate: Evaluate,
    *,
    example: Any = None,
    layers: str | Iterable[str] = "*",
    attention: bool = False,
    higher_is_better: bool = True,
    reference: ArithmeticLike | None = None,
    store: StorePath = True,
    data: str | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> Sweep:
    """Scores the model with each multiplier in every layer, beside float and exact baselines.

    `multipliers` are names, Multipliers, Arithmetics, files or folders. A multiplier alone runs
    with each layer's own formats, and an Arithmetic brings its own. One that cannot be loaded, or
    that a layer refuses, gets a row with its error.

    `evaluate(model)` returns a score; it is called in eval mode, without gradients. The model keeps
    its calibrated ranges throughout, and is left as it was found.

    `layers` are globs for the layers to use, and `attention` adds the products of attention. An
    `example` input gives the result each layer's MACs. Energy is relative to `reference`, by
    default an exact circuit among the multipliers.

    Each score goes at once to `store`: a file, True for the cache, or False for nowhere. It is
    used again while the model, the arithmetic and `evaluate` are the same. `data` names what
    `evaluate` reads, in place of a digest of its variables; change the name when the data changes.

    Under torch.distributed, all ranks must call it. They share the work, and all get the result.
    """
    settings = Settings(store, data, progress, distributed)
    candidates, names = gather(multipliers, [FLOAT]), choose_layers(model, layers, attention)
    candidates = fit(model, names, candidates)
    macs, energy = count_macs(model, names, example), energy_for(candidates, reference)
    baselines = baselines_for(model, names, candidates)
    with scoring(model, evaluate, settings) as scorer:
        setup = Setup(names, macs, energy, scorer.float_score, higher_is_better)
        return run_sweep(scorer, setup, baselines, candidates)


def sensitivity(
    model: nn.Module,
    multipliers: Multipliers,
    evaluate: Evaluate,
    *,
    example: Any = None,
    layers: str | Iterable[str] = "*",
    attention: bool = False,
    higher_is_better: bool = True,
    reference: ArithmeticLike | None = None,
    store: StorePath = True,
    data: str | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> Sensitivity:
    """Scores the model with each multiplier in one layer at a time, and the others in float.

    The arguments are those of `sweep`.
    """
    settings = Settings(store, data, progress, distributed)
    candidates, names = gather(multipliers), choose_layers(model, layers, attention)
    candidates = fit(model, names, candidates)
    macs, energy = count_macs(model, names, example), energy_for(candidates, reference)
    with scoring(model, evaluate, settings) as scorer:
        setup = Setup(names, macs, energy, scorer.float_score, higher_is_better)
        return run_sensitivity(scorer, setup, candidates)


def circuits(candidates: Iterable[Candidate]) -> list[Multiplier]:
    return [circuit_of(c.value) for c in candidates if c.value is not None]


def energy_for(candidates: Sequence[Candidate], reference: ArithmeticLike | None) -> Energy:
    unit = None if reference is None else circuit_of(resolve(reference))
    return choose_energy(circuits(candidates), unit)


def run_sweep(
    scorer: Scorer, setup: Setup, baselines: Sequence[Candidate], candidates: Sequence[Candidate]
) -> Sweep:
    entries = [*baselines, *candidates]
    trials = [dict.fromkeys(setup.layers, candidate) for candidate in usable(entries)]
    scores = iter(scorer.scores(trials, "Sweep"))
    exact = Arithmetic("exact")
    in_float = SweepRow(FLOAT, exact.multiplier, setup.float_score, 0.0, is_baseline=True)
    rows = [replace(in_float, arithmetics=(exact,) * len(setup.layers))]
    for index, entry in enumerate(entries):
        if entry.value is None:
            rows.append(SweepRow(entry.name, None, error=entry.error))
            continue
        score = next(scores)
        figures = score, setup.drop(score), setup.energy.of(entry.value)
        row = SweepRow(entry.name, entry.multiplier, *figures, is_baseline=index < len(baselines))
        rows.append(replace(row, arithmetics=tuple(entry.arithmetics.values())))
    return Sweep(setup, tuple(rows))


def run_sensitivity(scorer: Scorer, setup: Setup, candidates: Sequence[Candidate]) -> Sensitivity:
    trials = [{layer: candidate} for candidate in usable(candidates) for layer in setup.layers]
    scores = iter(scorer.scores(trials, "Sensitivity"))
    rows = []
    for candidate in candidates:
        name, m, energy = candidate.name, candidate.multiplier, setup.energy.of(candidate.value)
        for layer in setup.layers:
            if m is None:
                rows.append(SensitivityRow(layer, name, None, error=candidate.error))
                continue
            score, arithmetic = next(scores), candidate.arithmetics[layer]
            figures = score, setup.drop(score), energy
            rows.append(SensitivityRow(layer, name, m, *figures, arithmetic=arithmetic))
    return Sensitivity(setup, tuple(rows))
