"""Costs every circuit of a study in one flow of synthesis."""

import dataclasses
import functools
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import nn

from approx_linear.analysis.histograms import Histogram
from approx_linear.analysis.stimuli import Stimulus, stimulus
from approx_linear.analysis.synthesis import Cost, Flow, Liberty
from approx_linear.analysis.workloads import Workload, workload
from approx_linear.arithmetic import Arithmetic, ArithmeticLike, resolve
from approx_linear.formats.rtl import Rtl
from approx_linear.models.progress import progress
from approx_linear.multipliers import Multiplier, multiplier
from approx_linear.study.baselines import exact_candidate, users_level
from approx_linear.study.candidates import Candidate
from approx_linear.study.energy import Energy, circuit_of, exact_twin
from approx_linear.study.scope import Scope, fit
from approx_linear.study.stage import Stage, staged

Value: TypeAlias = Arithmetic | Multiplier
Key: TypeAlias = tuple[Value, Rtl | None]
"""Circuits with equal products are equal, however they are built."""

_STEPS_IN_A_LAYER = 1 << 14


@dataclass(frozen=True)
class Synthesised(Energy):
    """The energy of switching, which differs by layer if the operands were the model's."""

    description: str = ""
    unit: float = 1.0
    """The reference's energy for a product, over the whole model."""
    costs: Mapping[Key, Cost] = field(default_factory=dict)
    by_layer: Mapping[tuple[Key, str | None], float] = field(default_factory=dict)

    @property
    def is_proxy(self) -> bool:
        return False

    @property
    def label(self) -> str:
        return self.description + "; adders are not counted" * self.omits_adders

    def of(self, value: Value | None, layer: str | None = None) -> float | None:
        if value is None or (cost := self.cost(value)) is None:
            return None
        return self.by_layer.get((_key(value), layer), cost.energy) / self.unit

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
        costs: dict[Key, Cost] = {}
        by_layer: dict[tuple[Key, str | None], float] = {}
        failures = []
        for entry in progress([reference, *entries], "Synthesis", show=self.show_progress):
            if entry.value is None:
                continue
            m = circuit_of(entry.value)
            try:
                self.flow.netlist(m)
            except (ValueError, TimeoutError) as error:
                if entry is reference:
                    raise ValueError(f"the reference has no cost: {error}") from None
                failures.append((entry.name, error))
                continue
            exact = exact_twin(m)
            twins = tuple(a.replace(multiplier=exact) for a in entry.arithmetics.values())
            stimuli, weights = operands(twins)
            found = {layer: self.flow.cost(m, each) for layer, each in stimuli.items()}
            mean = statistics.fmean([cost.energy * weights[n] for n, cost in found.items()])
            whole = next(iter(found.values()))
            whole = dataclasses.replace(whole, energy=mean / statistics.fmean(weights.values()))
            costs[_key(entry.value)] = whole
            for layer, arithmetic in entry.arithmetics.items():
                costs.setdefault(_key(arithmetic), whole)
                for value in entry.value, arithmetic:
                    by_layer[_key(value), layer] = found.get(layer, whole).energy
        if failures:
            names = ", ".join(name for name, _ in failures)
            warnings.warn(
                f"the energy of {names} is unknown: {failures[0][1]}", stacklevel=users_level()
            )

        assert reference.value is not None
        if not (unit := costs[_key(reference.value)].energy):
            raise ValueError(f"the reference {reference.name} never switches; pass another")
        operands_label = "uniform" if self.batches is None else "the model's"
        description = (
            f"synthesised on {self.flow.library.name}, under "
            f"{operands_label} operands, relative to "
            f"{reference.name}"
        )
        return Synthesised(
            circuit_of(reference.value),
            omits_adders=any(getattr(entry.value, "accumulator", None) for entry in entries),
            description=description,
            unit=unit,
            costs=costs,
            by_layer=by_layer,
        )

    def _operands(
        self, stage: Stage, scope: Scope, exact: tuple[Arithmetic, ...]
    ) -> tuple[dict[str | None, Stimulus], dict[str | None, int]]:
        """Each layer's operands and MACs with exact multipliers, or one stimulus for all."""
        m = circuit_of(exact[0])
        if self.batches is None:
            return {None: stimulus(None, m.bits, m.signs)}, {None: 1}
        stage.put(dict(zip(scope.layers, exact, strict=True)))
        seen = workload(stage.model, self.batches, progress=False, distributed=False, sums=False)
        return (
            {n: stimulus(each, m.bits, m.signs, _STEPS_IN_A_LAYER) for n, each in seen.items()},
            {n: scope.macs.get(n, each.macs) for n, each in seen.items()},
        )


def _key(value: Value) -> Key:
    return value, circuit_of(value)._rtl
