"""Costs every circuit of a study in one flow of synthesis."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from torch import nn

from approx_linear.analysis.additions import addition_energy, has_gates
from approx_linear.analysis.histograms import Histogram
from approx_linear.analysis.passes import Passes
from approx_linear.analysis.stimuli import WorkloadLike, sampled_floats, stimulus
from approx_linear.analysis.synthesis import Cost, Flow, Liberty, rtl_of
from approx_linear.analysis.workloads import Workload, workload
from approx_linear.arithmetic import Accumulator, Arithmetic, ArithmeticLike, resolve
from approx_linear.formats.rtl import Rtl
from approx_linear.models.progress import progress
from approx_linear.multipliers import Multiplier, multiplier
from approx_linear.study.baselines import exact_candidate, users_level
from approx_linear.study.candidates import Candidate, usable
from approx_linear.study.energy import Energy, circuit_of, exact_twin
from approx_linear.study.scope import Scope, fit
from approx_linear.study.stage import Stage, staged

Value: TypeAlias = Arithmetic | Multiplier
Key: TypeAlias = tuple[Value, Rtl | None, Rtl | None]
"""With the gates of multiplier and adder, since circuits with equal results are equal."""

_STEPS = 1 << 14  # In each layer.


@dataclass(frozen=True)
class Synthesised(Energy):
    """The energy of switching, which differs by layer if the operands were the model's."""

    description: str = ""
    unit: float = 1.0
    """The reference's energy for a product, over the whole model."""
    costs: Mapping[Key, Cost] = field(default_factory=dict)
    """Of the multipliers alone."""
    energies: Mapping[tuple[Key, str | None], float] = field(default_factory=dict)
    """Of a product in each layer and, at None, in the whole model."""

    @property
    def is_proxy(self) -> bool:
        return False

    @property
    def label(self) -> str:
        return self.description + "; adders are not counted" * self.omits_adders

    def of(self, value: Value | None, layer: str | None = None) -> float | None:
        if value is None or (whole := self.energies.get((_key(value), None))) is None:
            return None
        return self.energies.get((_key(value), layer), whole) / self.unit

    def cost(self, value: Value | None) -> Cost | None:
        return None if value is None else self.costs.get(_key(value))


@dataclass(frozen=True)
class Costing:
    flow: Flow
    batches: Iterable[Any] | None
    show_progress: bool

    @staticmethod
    def of(synthesize: bool | Liberty, batches: Any, show_progress: bool) -> "Costing | None":
        """From a study's arguments `synthesize`, `workload` and `progress`."""
        if synthesize is False or synthesize is None:
            if batches is not None:
                raise ValueError("workload is for counting switching; pass synthesize=True too")
            return None
        if isinstance(batches, Workload | Histogram):
            raise TypeError(
                "workload holds the codes of one format; pass batches of the model's inputs, "
                "which the study runs in every format"
            )
        flow = Flow(None if synthesize is True else synthesize)
        return Costing(
            flow, list(batches) if isinstance(batches, Iterator) else batches, show_progress
        )

    def energy(
        self,
        model: nn.Module,
        scope: Scope,
        entries: Sequence[Candidate],
        reference: ArithmeticLike | None,
    ) -> Synthesised:
        """A circuit that cannot be synthesised has no energy, whatever figures it came with."""
        if reference is not None:
            (unit,) = fit(model, scope.layers, [Candidate.of(resolve(reference))])
        else:
            circuits = [circuit_of(entry.value) for entry in entries if entry.value is not None]
            integer = (m for m in circuits if not m.is_float)
            widest = max(integer, key=lambda m: sum(m.bits), default=multiplier("exact_int8"))
            unit = exact_candidate(model, scope.layers, exact_twin(widest))
        if unit.error:
            raise ValueError(f"the reference {unit.name} does not fit the model: {unit.error}")
        return staged(model, None, functools.partial(self._energy, scope, entries, unit))

    def _energy(
        self, scope: Scope, entries: Sequence[Candidate], reference: Candidate, stage: Stage
    ) -> Synthesised:
        operands = functools.cache(functools.partial(self._operands, stage, scope))
        entries = [reference, *usable(entries)]
        adders = [a.accumulator for e in entries for a in e.arithmetics.values() if a.accumulator]
        counts_adders = any(map(has_gates, adders))
        costs: dict[Key, Cost] = {}
        energies: dict[tuple[Key, str | None], float] = {}
        failures = []
        for entry in progress(entries, "Synthesis", show=self.show_progress):
            assert entry.value is not None
            m = circuit_of(entry.value)
            try:
                gates = rtl_of(m)
                workloads, macs = operands(_exact_arithmetics(entry))
                whole, by_layer = self._costs(entry, m, gates, workloads, macs, counts_adders)
            except (ValueError, TimeoutError) as error:
                if entry is reference:
                    raise ValueError(f"the reference has no cost: {error}") from None
                failures.append((entry.name, error))
                continue
            costs[_key(entry.value)] = whole
            energies |= {(_key(entry.value), layer): each for layer, each in by_layer.items()}
            for layer, arithmetic in entry.arithmetics.items():
                costs.setdefault(_key(arithmetic), whole)
                energies.setdefault((_key(arithmetic), None), by_layer[None])
                energies[_key(arithmetic), layer] = by_layer.get(layer, by_layer[None])
        if failures:
            names = ", ".join(name for name, _ in failures)
            warnings.warn(
                f"the energy of {names} is unknown: {failures[0][1]}", stacklevel=users_level()
            )

        assert reference.value is not None
        if not (unit := energies[_key(reference.value), None]):
            raise ValueError(f"the reference {reference.name} never switches; pass another")
        has_floats = any(circuit_of(value).is_float for value, *_ in costs)
        drawn = "uniform codes and normal floats" if has_floats else "uniform operands"
        under = drawn if self.batches is None else "the model's operands"
        return Synthesised(
            circuit_of(reference.value),
            omits_adders=bool(adders) and not counts_adders,
            description=f"{'multiplier and adder ' * counts_adders}synthesised on "
            f"{self.flow.library.name}, under {under}, relative to {reference.name}",
            unit=unit,
            costs=costs,
            energies=energies,
        )

    def _costs(
        self,
        entry: Candidate,
        m: Multiplier,
        gates: Rtl,
        workloads: Mapping[str, WorkloadLike | None],
        macs: Mapping[str, int],
        counts_adders: bool,
    ) -> tuple[Cost, dict[str | None, float]]:
        """The multiplier's own, and the energy of a product in each layer and, at None, in all."""
        found: dict[tuple[int, Accumulator | None], tuple[Cost, float]] = {}
        by_layer = {}
        for layer, seen in workloads.items():
            adder = entry.arithmetics[layer].accumulator
            if (id(seen), adder) not in found:
                drawn = stimulus(None, gates) if seen is None else stimulus(seen, gates, _STEPS)
                addition = addition_energy(self.flow, adder, m, drawn) if counts_adders else 0.0
                found[id(seen), adder] = self.flow.cost_under(m, drawn), addition
            by_layer[layer] = found[id(seen), adder]

        def mean(energies: list[float]) -> float:
            if len(found) == 1:
                return energies[0]
            return float(np.average(energies, weights=[macs[layer] for layer in by_layer]))

        own = [cost for cost, _ in by_layer.values()]
        totals = {layer: cost.energy + addition for layer, (cost, addition) in by_layer.items()}
        whole = dataclasses.replace(own[0], energy=mean([cost.energy for cost in own]))
        return whole, dict([*totals.items(), (None, mean([*totals.values()]))])

    def _operands(
        self, stage: Stage, scope: Scope, exact: tuple[Arithmetic, ...]
    ) -> tuple[Mapping[str, WorkloadLike | None], dict[str, int]]:
        """Each layer's operands and MACs with exact multipliers."""
        if self.batches is None:
            return dict.fromkeys(scope.layers), {n: scope.macs.get(n) or 1 for n in scope.layers}
        stage.put(dict(zip(scope.layers, exact, strict=True)))
        seen: Mapping[str, WorkloadLike]
        if circuit_of(exact[0]).is_float:
            seen, macs = sampled_floats(Passes(stage.model, self.batches), scope.layers, _STEPS)
        else:
            seen = workload(
                stage.model, self.batches, progress=False, distributed=False, sums=False
            )
            macs = {name: each.macs for name, each in seen.items()}
        return seen, {name: scope.macs.get(name) or count for name, count in macs.items()}


def _exact_arithmetics(entry: Candidate) -> tuple[Arithmetic, ...]:
    """Those of its layers, with exact products and sums."""
    assert entry.value is not None
    if (m := circuit_of(entry.value)).is_float:
        return (Arithmetic("exact"),) * len(entry.arithmetics)
    exact = exact_twin(m)
    return tuple(a.replace(multiplier=exact, accumulator=None) for a in entry.arithmetics.values())


def _key(value: Value) -> Key:
    adder = getattr(value, "accumulator", None)
    return value, circuit_of(value)._rtl, getattr(adder, "_rtl", None)
