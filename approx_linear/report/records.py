"""What a report is made from: the figures of a study, as frozen dataclasses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from approx_linear.analysis.synthesis import Cost
from approx_linear.arithmetic import Arithmetic
from approx_linear.models.assignment import Assignment
from approx_linear.multipliers import Multiplier


class EnergyMeasure(Protocol):
    """The unit of a study's energies."""

    @property
    def label(self) -> str: ...

    @property
    def is_proxy(self) -> bool: ...

    def of(
        self, value: Arithmetic | Multiplier | None, layer: str | None = None, /
    ) -> float | None:
        """The energy of a product in that layer, or else over the whole model."""

    def cost(self, value: Arithmetic | Multiplier | None, /) -> Cost | None:
        """None unless the study synthesised it."""


@dataclass(frozen=True)
class Setup:
    """What all the scores of one study share."""

    layers: tuple[str, ...]
    """The products that were given multipliers, in module order. The others ran in float."""
    macs: dict[str, int]
    """For each of `layers`, in one pass over the example. Empty if there was no example."""
    energy: EnergyMeasure
    """What the energies are relative to, and whether they are a proxy. Show its `label`."""
    float_score: float
    higher_is_better: bool
    model_macs: int | None = None
    """Those of the whole model in the same pass, whether they got multipliers or not."""
    weightless: frozenset[str] = frozenset()
    """The products of two activations."""
    uncounted: tuple[str, ...] = ()
    """Operators that may multiply, and are missing from `model_macs`."""

    def mac_share(self, layer: str | None = None) -> float | None:
        """The share of the model's MACs that `layers` hold, or one of them. None if not known."""
        if not self.model_macs:
            return None
        return (sum(self.macs.values()) if layer is None else self.macs[layer]) / self.model_macs

    def formats(self, arithmetics: Mapping[str, Arithmetic]) -> str:
        """Each pair of formats that these layers multiply, in full and once."""
        used = {(id(a), layer in self.weightless): a for layer, a in arithmetics.items()}
        pairs = [(a._between_activations() if two else a).formats for (_, two), a in used.items()]
        texts = ("float" if pair is None else f"{pair[0]} x {pair[1]}" for pair in pairs)
        return " | ".join(dict.fromkeys(texts))

    def drop(self, score: float) -> float:
        """How much worse than the float model's a score is. A better one gives less than 0."""
        return self.float_score - score if self.higher_is_better else score - self.float_score


@dataclass(frozen=True)
class SweepRow:
    """The model with one multiplier in every layer."""

    name: str
    """Unique within the sweep."""
    multiplier: Multiplier | None
    """None if it could not be loaded, or a layer refused it. Then `error` says why."""
    score: float | None = None
    drop: float | None = None
    energy: float | None = None
    """Relative to the reference circuit, or None if it is not known."""
    error: str | None = None
    is_baseline: bool = False
    arithmetics: tuple[Arithmetic, ...] = ()
    """What each of the setup's `layers` computed."""
    formats: str = ""
    """Those of input and weight, as `Setup.formats` gives them."""
    cost: Cost | None = None
    """What synthesis found, if the study asked for it."""

    @property
    def arithmetic(self) -> Arithmetic | None:
        """That of every layer. None if the layers' own formats differ, or there is an error."""
        return self.arithmetics[0] if len(set(self.arithmetics)) == 1 else None


@dataclass(frozen=True)
class SweepRecord:
    setup: Setup
    rows: tuple[SweepRow, ...]
    """The float model, the exact-quantised baselines, then the multipliers in the order given."""


@dataclass(frozen=True)
class SensitivityRow:
    """The model with one multiplier in one layer, and float products everywhere else."""

    layer: str
    name: str
    multiplier: Multiplier | None
    """None if it could not be loaded, or a layer refused it. Then `error` says why."""
    score: float | None = None
    drop: float | None = None
    energy: float | None = None
    """Of this layer's products, relative to the reference circuit, or None if it is not known."""
    error: str | None = None
    arithmetic: Arithmetic | None = None
    """What the layer computed. None for a search's block of layers that differ in it."""
    formats: str = ""
    """Those of input and weight, as `Setup.formats` gives them."""


@dataclass(frozen=True)
class SensitivityRecord:
    setup: Setup
    rows: tuple[SensitivityRow, ...]
    """For each multiplier in the order given, one row for each layer."""

    def by_name(self) -> dict[str, list[SensitivityRow]]:
        """Each multiplier's rows, in the order of the layers."""
        groups: dict[str, list[SensitivityRow]] = {}
        for row in self.rows:
            groups.setdefault(row.name, []).append(row)
        return groups


@dataclass(frozen=True)
class Point:
    """One assignment that a search scored."""

    assignment: Assignment
    """Every product's multiplier or Arithmetic, or None for float, as `convert` takes them."""
    score: float
    drop: float
    energy: float
    confirmed_drop: float | None = None
    """The drop under the search's `confirm`, if that was called on this assignment."""
    names: tuple[str, ...] = ()
    """Of the candidate in each of the setup's `layers`."""
    arithmetics: tuple[Arithmetic, ...] = ()
    """What each of those layers computed."""
    formats: str = ""
    """Those of input and weight, as `Setup.formats` gives them."""


@dataclass(frozen=True)
class SearchRecord:
    setup: Setup
    max_drop: float
    best: Point | None
    """The least energy within `max_drop`, or None if no assignment kept within it."""
    front: tuple[Point, ...]
    """The points that no other beats in both energy and drop, from the least energy up."""
    points: tuple[Point, ...]
    """Every assignment that was scored, in that order."""
    sweep: SweepRecord
    """The uniform assignments that the search started from. It has rows for those left out, too."""
    sensitivity: SensitivityRecord
    """Of as many multipliers as the budget allowed. Its layers may be blocks of layers."""
    evaluations: int
    """The scores that counted against the budget, whether computed or found in the store."""

    @property
    def is_confirmed(self) -> bool:
        """Whether `confirm` was called on any assignment."""
        return any(point.confirmed_drop is not None for point in self.points)

    def shortlist(self) -> list[Point]:
        """The front, and any assignment off it that `confirm` was called on, by rising energy."""
        confirmed = [point for point in self.points if point.confirmed_drop is not None]
        listed = {id(point): point for point in (*self.front, *confirmed)}
        return sorted(listed.values(), key=lambda point: point.energy)

    def names(self, point: Point) -> dict[str, str]:
        """What each studied layer took: the point's names, or else its multipliers' own."""
        layers = self.setup.layers
        names = point.names or [getattr(point.assignment[layer], "name", "") for layer in layers]
        return dict(zip(layers, names, strict=True))


Record: TypeAlias = SweepRecord | SensitivityRecord | SearchRecord
