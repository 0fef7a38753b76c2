"""A model under many multipliers: in every layer at once, or in one layer at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from approx_linear.analysis.synthesis import Liberty
from approx_linear.arithmetic import Arithmetic, ArithmeticLike, resolve
from approx_linear.multipliers import Multiplier
from approx_linear.report.records import SensitivityRow, Setup, SweepRow
from approx_linear.study.baselines import FLOAT, baselines_for, warn_of_lossy_baselines
from approx_linear.study.candidates import Candidate, Multipliers, gather, usable
from approx_linear.study.costing import Costing
from approx_linear.study.energy import Energy, choose_energy, circuit_of, warn_of_mixed_costs
from approx_linear.study.mappings import UnsignedMapping, mapped
from approx_linear.study.results import Sensitivity, Sweep
from approx_linear.study.scope import find_scope, fit
from approx_linear.study.scoring import Evaluate, Scorer, Settings, StorePath, arithmetics_of
from approx_linear.study.seeds import Block
from approx_linear.study.stage import Stage, staged


def sweep(
    model: nn.Module,
    multipliers: Multipliers,
    evaluate: Evaluate,
    *,
    example: Any = None,
    layers: str | Iterable[str] = "*",
    attention: bool = False,
    matmul: bool = False,
    higher_is_better: bool = True,
    reference: ArithmeticLike | None = None,
    mapping: UnsignedMapping = "zero_point",
    synthesize: bool | Liberty = False,
    workload: Iterable[Any] | None = None,
    store: StorePath = True,
    data: str | None = None,
    progress: bool = True,
    distributed: bool = True,
    fuse: bool = False,
) -> Sweep:
    """Scores the model with each multiplier in every layer, beside float and exact baselines.

    `multipliers` are names, Multipliers, Arithmetics, files or folders. A multiplier alone runs
    with each layer's own formats, and an Arithmetic brings its own. One that cannot be loaded, or
    that a layer refuses, gets a row with its error.

    `evaluate(model)` returns a score; it is called in eval mode, without gradients. The model keeps
    its calibrated ranges throughout, and is left as it was found. With `fuse` it runs as
    `approx_linear.fuse` would make it, and is traced only once.

    `layers` are globs for the layers to use. `attention` adds the products of attention, and
    `matmul` all others of two activations. An `example` input shows the products in the model's own
    code, and gives the result each layer's MACs and their share of the model's.

    Energy is relative to `reference`, by default an exact circuit among the multipliers. `mapping`
    runs an unsigned circuit with a "zero_point", as "sign_magnitude", or in "both" ways.

    `synthesize` costs every circuit in one flow, in place of the figures that it came with: True
    for generic cells, or a Liberty file. Narrower exact multipliers then join the baselines.
    `workload` holds batches of inputs, under whose operands the switching is counted.

    Each score goes at once to `store`: a file, True for the cache, or False for nowhere. A study
    that was interrupted resumes from there. The scores of a finished one are used again only if
    `data` names what `evaluate` measures; change the name when that changes.

    Under torch.distributed, all ranks must call it. They share the work, and all get the result.
    """
    settings = Settings("sweep", evaluate, store, data, progress, distributed, fuse)
    costing = Costing.of(synthesize, workload, progress)
    given = mapped(gather(multipliers, [FLOAT]), mapping, [FLOAT])

    def run(stage: Stage) -> Sweep:
        scope = find_scope(model, layers, attention, matmul, example)
        candidates = fit(model, scope.layers, given)
        baselines = baselines_for(model, scope.layers, candidates, narrower=bool(costing))
        synthesised = costing and costing.energy(model, scope, [*baselines, *candidates], reference)
        energy = synthesised or energy_for(candidates, reference)
        scorer = Scorer(stage, settings)
        setup = scope.setup(energy, scorer.float_score, higher_is_better)
        result = run_sweep(scorer, setup, baselines, candidates)
        scorer.finish()
        return result

    return staged(model, example, run)


def sensitivity(
    model: nn.Module,
    multipliers: Multipliers,
    evaluate: Evaluate,
    *,
    example: Any = None,
    layers: str | Iterable[str] = "*",
    attention: bool = False,
    matmul: bool = False,
    higher_is_better: bool = True,
    reference: ArithmeticLike | None = None,
    mapping: UnsignedMapping = "zero_point",
    synthesize: bool | Liberty = False,
    workload: Iterable[Any] | None = None,
    store: StorePath = True,
    data: str | None = None,
    progress: bool = True,
    distributed: bool = True,
    fuse: bool = False,
) -> Sensitivity:
    """Scores the model with each multiplier in one layer at a time, and the others in float.

    The arguments are those of `sweep`.
    """
    settings = Settings("sensitivity", evaluate, store, data, progress, distributed, fuse)
    costing = Costing.of(synthesize, workload, progress)
    given = mapped(gather(multipliers), mapping, [])

    def run(stage: Stage) -> Sensitivity:
        scope = find_scope(model, layers, attention, matmul, example)
        candidates = fit(model, scope.layers, given)
        synthesised = costing and costing.energy(model, scope, candidates, reference)
        energy = synthesised or energy_for(candidates, reference)
        scorer = Scorer(stage, settings)
        setup = scope.setup(energy, scorer.float_score, higher_is_better)
        result = run_sensitivity(scorer, setup, candidates, [(name,) for name in scope.layers])
        scorer.finish()
        return result

    return staged(model, example, run)


def circuits(candidates: Iterable[Candidate]) -> list[Multiplier]:
    return [circuit_of(c.value) for c in candidates if c.value is not None]


def energy_for(candidates: Sequence[Candidate], reference: ArithmeticLike | None) -> Energy:
    unit = None if reference is None else resolve(reference)
    circuit = None if unit is None else circuit_of(unit)
    adders = [getattr(each, "accumulator", None) for each in (*(c.value for c in candidates), unit)]
    warn_of_mixed_costs([*circuits(candidates), *filter(None, [circuit, *adders])])
    energy = choose_energy(circuits(candidates), circuit)
    return energy.with_adders([c.value for c in candidates if c.value is not None], unit)


def run_sweep(
    scorer: Scorer, setup: Setup, baselines: Sequence[Candidate], candidates: Sequence[Candidate]
) -> Sweep:
    entries = [*baselines, *candidates]
    trials = [dict.fromkeys(setup.layers, candidate) for candidate in usable(entries)]
    scores = iter(scorer.scores(trials, "Sweep"))
    exact = Arithmetic("exact")
    in_float = SweepRow(FLOAT, exact.multiplier, setup.float_score, 0.0, is_baseline=True)
    rows = [replace(in_float, arithmetics=(exact,) * len(setup.layers), formats=FLOAT)]
    for index, entry in enumerate(entries):
        if entry.value is None:
            rows.append(SweepRow(entry.name, None, error=entry.error))
            continue
        score, formats = next(scores), setup.formats(entry.arithmetics)
        figures = score, setup.drop(score), setup.energy.of(entry.value)
        row = SweepRow(entry.name, entry.multiplier, *figures, is_baseline=index < len(baselines))
        row = replace(row, arithmetics=tuple(entry.arithmetics.values()), formats=formats)
        rows.append(replace(row, cost=setup.energy.cost(entry.value)))
    result = Sweep(setup, tuple(rows))
    warn_of_lossy_baselines(result)
    return result


def run_sensitivity(
    scorer: Scorer, setup: Setup, candidates: Sequence[Candidate], blocks: Sequence[Block]
) -> Sensitivity:
    """In the result, each block stands for a layer."""
    named = {b[0] if len(b) == 1 else f"{b[0]} to {b[-1]}": b for b in blocks}
    # Block by block, since trials on the same layers follow each other most quickly.
    trials = {
        (c.name, n): dict.fromkeys(b, c) for n, b in named.items() for c in usable(candidates)
    }
    scores = dict(zip(trials, scorer.scores(list(trials.values()), "Sensitivity"), strict=True))
    rows = []
    for candidate in candidates:
        name, m, energy = candidate.name, candidate.multiplier, setup.energy.of(candidate.value)
        for block in named:
            if m is None:
                rows.append(SensitivityRow(block, name, None, error=candidate.error))
                continue
            score, arithmetics = scores[name, block], arithmetics_of(trials[name, block])
            first, *others = set(arithmetics.values())
            row = SensitivityRow(block, name, m, score, setup.drop(score), energy)
            formats = setup.formats(arithmetics)
            rows.append(replace(row, arithmetic=None if others else first, formats=formats))
    macs = {n: sum(map(setup.macs.__getitem__, b)) for n, b in named.items() if setup.macs}
    return Sensitivity(replace(setup, layers=tuple(named), macs=macs), tuple(rows))
