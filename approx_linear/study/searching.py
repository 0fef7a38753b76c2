"""The assignment of multipliers to layers that uses the least energy within a drop."""

import importlib.util
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from approx_linear.analysis.synthesis import Liberty
from approx_linear.arithmetic import AccumulatorLike, ArithmeticLike, resolve
from approx_linear.report.pareto import pareto
from approx_linear.report.records import Point, Setup
from approx_linear.study.baselines import FLOAT, baselines_for, users_level
from approx_linear.study.candidates import (
    Candidate,
    Multipliers,
    gather,
    named_apart,
    usable,
    with_accumulators,
)
from approx_linear.study.costing import Costing
from approx_linear.study.energy import Energy
from approx_linear.study.explorer import Explorer
from approx_linear.study.keys import ArithmeticKeys
from approx_linear.study.mappings import UnsignedMapping, mapped
from approx_linear.study.results import Search
from approx_linear.study.scope import find_scope, fit
from approx_linear.study.scoring import Evaluate, Scorer, Settings, StorePath, Trial
from approx_linear.study.stage import Stage, staged
from approx_linear.study.sweeps import circuits, energy_for, run_sweep


def search(
    model: nn.Module,
    multipliers: Multipliers,
    evaluate: Evaluate,
    *,
    example: Any,
    max_drop: float = 0.01,
    budget: int = 300,
    seed: int = 0,
    confirm: Evaluate | None = None,
    accumulators: Iterable[AccumulatorLike] | None = None,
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
) -> Search:
    """Finds the multiplier for each layer that gives the least energy within `max_drop`.

    The drop is from the float model's score, in its units. `example` is an input of the model, to
    count MACs on. `evaluate` is called at most `budget` times: for the uniform assignments, for
    sensitivities, by NSGA-II, and around the best point. The same `seed` takes the same path, so a
    search that was killed resumes from its store.

    With `accumulators`, each layer also gets one of those: every multiplier is tried with each. An
    adder saves energy only if it and the multipliers have a `power_mw`.

    The best of many scores on one set of data is partly luck. `confirm` scores on other data: it
    is called along the front, then for the uniform assignments, and the best is the first to keep
    within `max_drop` there too. Without it, expect a larger drop on new data than `max_drop`. The
    other arguments are those of `sweep`.
    """
    _check(example, max_drop, budget, seed, confirm)
    settings = Settings("search", evaluate, store, data, progress, distributed, fuse)
    costing = Costing.of(synthesize, workload, progress)
    given = mapped(gather(multipliers, [FLOAT]), mapping, [FLOAT])
    if accumulators is not None:
        given = named_apart(with_accumulators(given, accumulators), [FLOAT])

    def run(stage: Stage) -> Search:
        scope = find_scope(model, layers, attention, matmul, example)
        candidates = fit(model, scope.layers, given)
        if not any(scope.macs.values()):
            raise ValueError(
                f"the example reaches none of the layers {scope.layers}; pass one that does"
            )
        baselines = baselines_for(model, scope.layers, candidates, narrower=bool(costing))
        synthesised = costing and costing.energy(model, scope, [*baselines, *candidates], reference)
        energy = synthesised or _energy_for(candidates, reference)
        baselines = _with_reference(model, scope.layers, baselines, candidates, energy, reference)
        options = _options(baselines, candidates, energy)
        least = _least_budget([*baselines, *candidates], budget)

        scorer = Scorer(stage, settings)
        setup = scope.setup(energy, scorer.float_score, higher_is_better)
        sweep = run_sweep(scorer, setup, baselines, candidates)
        explorer = Explorer(scorer, setup, options, budget - least)
        sensitivity = explorer.explore(max_drop, seed)

        points, trials = list(explorer.points.values()), list(map(explorer.trial, explorer.points))
        front = pareto([p.energy for p in points], [p.drop for p in points])
        within = [index for index in front if points[index].drop <= max_drop]
        if confirm is not None and within:
            other = None if data is None else f"{data}, to confirm"
            judge = Scorer(stage, replace(settings, study="confirm", evaluate=confirm, data=other))
            # One lucky score ends the front early, and hides the safer assignments behind it.
            uniform = [i for i in range(len(options)) if points[i].drop <= max_drop]
            within = list(dict.fromkeys(within + uniform))
            within = _confirm(judge, setup, points, trials, within, max_drop)
            judge.finish()
        scorer.finish()
        best, spent = points[within[0]] if within else None, budget - explorer.left
        on_front = tuple(points[index] for index in front)
        return Search(setup, max_drop, best, on_front, tuple(points), sweep, sensitivity, spent)

    result = staged(model, example, run)
    if accumulators is not None and result.setup.energy.omits_adders:  # type: ignore[attr-defined]
        warnings.warn(
            "the energy leaves the adders out, so no accumulator saves any; give the multipliers "
            "and the accumulators a power_mw, as in 'saturate:bits=16,power_mw=0.07', or "
            "synthesise integer accumulators",
            stacklevel=2,
        )
    if result.best is None:
        where = "" if confirm is None else " under both evaluate and confirm"
        warnings.warn(
            f"no assignment keeps within max_drop={max_drop}{where}, so best is None",
            stacklevel=2,
        )
    return result


def _check(example: Any, max_drop: Any, budget: Any, seed: Any, confirm: Any) -> None:
    if example is None:
        raise TypeError("example is None; pass an input of the model, to count its MACs on")
    if not isinstance(max_drop, int | float) or not 0 <= max_drop < math.inf:
        raise ValueError(f"max_drop is {max_drop!r}; pass at least 0, in the units of the score")
    for name, value in (("budget", budget), ("seed", seed)):
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} is {value!r}; pass a whole number of at least 0")
    if confirm is not None and not callable(confirm):
        raise TypeError(f"confirm is {confirm!r:.80}; pass a function like evaluate, on other data")
    if importlib.util.find_spec("pymoo") is None:
        raise ImportError("search needs pymoo; run `pip install 'approx_linear[search]'`")


def _energy_for(candidates: Sequence[Candidate], reference: ArithmeticLike | None) -> Energy:
    """Any unit gives the same search, so the costliest circuit stands in for an exact one."""
    energy = energy_for(candidates, reference)
    powered = [m for m in circuits(candidates) if m.power_mw]
    if energy.reference is None and powered:
        values = [c.value for c in candidates if c.value is not None]
        return Energy(max(powered, key=lambda m: m.power_mw or 0)).with_adders(values, None)
    return energy


def _with_reference(
    model: nn.Module,
    names: Sequence[str],
    baselines: list[Candidate],
    candidates: Sequence[Candidate],
    energy: Energy,
    reference: ArithmeticLike | None,
) -> list[Candidate]:
    """The baselines, and the reference circuit, which a layer may fall back on."""
    taken = [entry.name for entry in (*baselines, *candidates)]
    offered = {*taken, *(m.name for m in circuits([*baselines, *candidates]))}
    if energy.reference is not None and energy.reference.name not in offered:
        unit = Candidate.of(energy.reference if reference is None else resolve(reference))
        baselines += named_apart(usable(fit(model, names, [unit])), taken)
    return baselines


def _least_budget(uniform: Sequence[Candidate], budget: int) -> int:
    key = ArithmeticKeys()
    least = 1 + len({key(c.arithmetics) for c in usable(uniform)})
    if budget < least:
        raise ValueError(
            f"budget is {budget}, and the baselines and uniform assignments alone take {least} "
            "evaluations; raise it, or pass fewer multipliers"
        )
    return least


def _options(
    baselines: Sequence[Candidate], candidates: Sequence[Candidate], energy: Energy
) -> list[Candidate]:
    """Those of known energy, from the least up. Of equal arithmetics, only the thriftiest stays."""
    unknown = [c.name for c in candidates if energy.of(c.value) is None]
    if len(unknown) == len(candidates):
        reason = next((f" ({c.error})" for c in candidates if c.error), "")
        raise ValueError(
            f"no multiplier has a known energy{reason}; give them power_mw, pass built-ins, or "
            "pass designs with synthesize=True"
        )
    if unknown:
        has_gates = any(m._rtl for m in circuits(c for c in candidates if c.name in unknown))
        advice = "; synthesize=True costs designs and built-ins alike" * has_gates
        warnings.warn(
            f"the search leaves out {', '.join(unknown)}: not usable, or of unknown energy by the "
            f"measure '{energy.label}'{advice}",
            stacklevel=users_level(),
        )
    known = [c for c in (*baselines, *candidates) if energy.of(c.value) is not None]
    options: dict[str, Candidate] = {}
    key = ArithmeticKeys()
    for candidate in sorted(known, key=lambda c: energy.of(c.value) or 0):
        options.setdefault(key(candidate.arithmetics), candidate)
    return list(options.values())


def _confirm(
    scorer: Scorer,
    setup: Setup,
    points: list[Point],
    trials: Sequence[Trial],
    within: list[int],
    max_drop: float,
) -> list[int]:
    """Notes each drop in `points`, and returns `within` from the first that holds."""
    setup = replace(setup, float_score=scorer.float_score)
    for place, index in enumerate(within):
        drop = setup.drop(*scorer.scores([trials[index]], "Confirm"))
        points[index] = replace(points[index], confirmed_drop=drop)
        if drop <= max_drop:
            return within[place:]
    return []
