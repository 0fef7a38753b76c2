"""A model under many multipliers: in every layer at once, or in one layer at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from approx_linear.multipliers import Multiplier, MultiplierLike, multiplier
from approx_linear.report.records import SensitivityRow, Setup, SweepRow
from approx_linear.study.candidates import Candidate, Multipliers, gather
from approx_linear.study.energy import Energy, choose_energy, exact_twin
from approx_linear.study.results import Sensitivity, Sweep
from approx_linear.study.scope import choose_layers, count_macs
from approx_linear.study.scoring import Evaluate, Scorer, Settings, StorePath, scoring

FLOAT = "float"
"""The name of the float model's row."""


def sweep(
    model: nn.Module,
    multipliers: Multipliers,
    evaluate: Evaluate,
    *,
    example: Any = None,
    layers: str | Iterable[str] = "*",
    attention: bool = False,
    higher_is_better: bool = True,
    reference: MultiplierLike | None = None,
    store: StorePath = True,
    data: str | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> Sweep:
    """Scores the model with each multiplier in every layer, beside float and exact baselines.

    `multipliers` are names, Multipliers, files or folders. One that cannot be loaded gets a row
    with its error. `evaluate(model)` returns a score; it is called in eval mode, without gradients.
    The model keeps its calibrated ranges and options throughout, and is left as it was found.

    `layers` are globs for the layers to use, and `attention` adds the products of attention. An
    `example` input gives the result each layer's MACs. Energy is relative to `reference`, by
    default an exact circuit among the multipliers.

    Each score goes at once to `store`: a file, True for the cache, or False for nowhere. It is
    used again while the model, the multiplier and `evaluate` are the same. `data` names what
    `evaluate` reads, in place of a digest of its variables; change the name when the data changes.

    Under torch.distributed, all ranks must call it. They share the work, and all get the result.
    """
    settings = Settings(store, data, progress, distributed)
    candidates, names = gather(multipliers, [FLOAT]), choose_layers(model, layers, attention)
    macs, energy = count_macs(model, names, example), energy_for(candidates, reference)
    with scoring(model, evaluate, settings) as scorer:
        setup = Setup(names, macs, energy, scorer.float_score, higher_is_better)
        return run_sweep(scorer, setup, baselines_for(candidates), candidates)


def sensitivity(
    model: nn.Module,
    multipliers: Multipliers,
    evaluate: Evaluate,
    *,
    example: Any = None,
    layers: str | Iterable[str] = "*",
    attention: bool = False,
    higher_is_better: bool = True,
    reference: MultiplierLike | None = None,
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
    macs, energy = count_macs(model, names, example), energy_for(candidates, reference)
    with scoring(model, evaluate, settings) as scorer:
        setup = Setup(names, macs, energy, scorer.float_score, higher_is_better)
        return run_sensitivity(scorer, setup, candidates)


def loaded(candidates: Iterable[Candidate]) -> list[Multiplier]:
    return [m for _, m, _ in candidates if m is not None]


def energy_for(candidates: Sequence[Candidate], reference: MultiplierLike | None) -> Energy:
    return choose_energy(loaded(candidates), None if reference is None else multiplier(reference))


def baselines_for(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The exact built-in for each kind of codes, unless it is a candidate itself."""
    twins = [exact_twin(m) for m in loaded(candidates) if not m.is_float]
    by_name = {m.name: m for m in twins or [multiplier("exact_int8")]}
    taken = {candidate.name for candidate in candidates}
    return [Candidate(name, m) for name, m in by_name.items() if name not in taken]


def run_sweep(
    scorer: Scorer, setup: Setup, baselines: Sequence[Candidate], candidates: Sequence[Candidate]
) -> Sweep:
    entries = [*baselines, *candidates]
    trials = [dict.fromkeys(setup.layers, m) for m in loaded(entries)]
    scores = iter(scorer.scores(trials, "Sweep"))
    rows = [SweepRow(FLOAT, multiplier("exact"), setup.float_score, 0.0, is_baseline=True)]
    for index, (name, m, error) in enumerate(entries):
        if m is None:
            rows.append(SweepRow(name, None, error=error))
        else:
            score = next(scores)
            figures = score, setup.drop(score), setup.energy.of(m)
            rows.append(SweepRow(name, m, *figures, is_baseline=index < len(baselines)))
    return Sweep(setup, tuple(rows))


def run_sensitivity(scorer: Scorer, setup: Setup, candidates: Sequence[Candidate]) -> Sensitivity:
    trials = [{layer: m} for m in loaded(candidates) for layer in setup.layers]
    scores = iter(scorer.scores(trials, "Sensitivity"))
    rows = []
    for name, m, error in candidates:
        energy = setup.energy.of(m)
        for layer in setup.layers:
            if m is None:
                rows.append(SensitivityRow(layer, name, None, error=error))
            else:
                score = next(scores)
                rows.append(SensitivityRow(layer, name, m, score, setup.drop(score), energy))
    return Sensitivity(setup, tuple(rows))
