"""All that a layer holds beside its parameters and its ranges, as one value that never changes."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic
from approx_linear.arithmetic.format import check_pickle_version
from approx_linear.functional.settings import Settings
from approx_linear.nn.adjustment import Adjustment
from approx_linear.nn.frozen import RangeScales, Replay, WeightCodes, is_stale, version_of
from approx_linear.nn.ranges import MovingAverage, check_momentum

_PICKLE_VERSION = 2
_OWN_OPTIONS = ("gradient", "kernel", "range_momentum")
_EXACT = Settings(Arithmetic("exact"))


@dataclass(frozen=True, eq=False)
class LayerState:
    activations: int
    """How many of the two operands are activations."""
    settings: Settings = _EXACT
    """As the user gave them."""
    effective: Settings = _EXACT
    """As the products use them: adjusted, and with the granularity of a second activation."""
    adjustment: Adjustment | None = None
    range_momentum: float = 0.01
    average: MovingAverage = field(default_factory=MovingAverage)
    is_frozen: bool = False
    weight_codes: WeightCodes | None = None
    range_scales: RangeScales | None = None
    replay: list[Replay] = field(default_factory=list, init=False)
    """At most one, from the first call of this very state."""
    place: Tensor = field(default_factory=lambda: torch.empty(0))
    """It follows `to`, for a layer that has no weight to ask for its device."""

    def option(self, name: str) -> Any:
        if name == "range_momentum":
            return self.range_momentum
        if name == "per_channel":
            return self.effective.arithmetic.per_channel
        return getattr(
            self.settings if name in vars(self.settings) else self.settings.arithmetic, name
        )

    def configured(self, options: dict[str, Any], rows: int | None) -> "LayerState":
        """With some options changed, for a weight of so many rows if that is known."""
        fields, old = dict(options), self.settings
        momentum = check_momentum(fields.pop("range_momentum", self.range_momentum))
        gradient, kernel = fields.pop("gradient", old.gradient), fields.pop("kernel", old.kernel)
        if self.activations == 2:  # It has no channels.
            fields.pop("per_channel", None)
        arithmetic = old.arithmetic.replace(**fields) if fields else old.arithmetic
        if rows is not None and arithmetic.formats is not None:
            arithmetic.formats[1]._check_rows(rows, "the weight")
        adjustment = None if "multiplier" in fields else self.adjustment
        settings = Settings(arithmetic, gradient, kernel)
        return replace(self, settings=settings, range_momentum=momentum).adjusted(adjustment)

    def adjusted(self, adjustment: Adjustment | None) -> "LayerState":
        arithmetic = self.settings.arithmetic
        if adjustment is not None:
            m = adjustment.applied_to(arithmetic.effective_multiplier)
            arithmetic = arithmetic.replace(multiplier=m)
        if self.activations == 2:
            arithmetic = arithmetic._between_activations()
        effective = replace(self.settings, arithmetic=arithmetic)
        return replace(self, effective=effective, adjustment=adjustment)

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        """Public values and tensors. `torch.load` may fill those in only after unpickling."""
        adjustment, codes, scales = self.adjustment, self.weight_codes, self.range_scales
        state = {
            "activations": self.activations,
            "options": {name: self.option(name) for name in ("arithmetic", *_OWN_OPTIONS)},
            "is_frozen": self.is_frozen,
            "place": self.place,
        }
        if adjustment is not None:
            weight_map = None if adjustment.weight_map is None else adjustment.weight_map.tolist()
            state["adjustment"] = (adjustment.swapped, weight_map, adjustment.offset)
        if codes is not None:
            state["weight_codes"] = (codes.source, codes.format, tuple(codes.scales), codes.codes)
            state["is_stale"] = is_stale(codes)
        if scales is not None and scales.are_of(scales.ranges):
            state["range_scales"] = (scales.ranges, scales.scales)
        return _PICKLE_VERSION, state

    def __setstate__(self, pickled: tuple[int, dict[str, Any]]) -> None:
        version, state = pickled
        check_pickle_version("layer", version, _PICKLE_VERSION)
        options = dict(state["options"])
        options["multiplier"] = options.pop("arithmetic")
        found = LayerState(state["activations"], is_frozen=state["is_frozen"], place=state["place"])
        found = found.configured(options, None)
        if "adjustment" in state:
            swapped, codes, offset = state["adjustment"]
            weight_map = None if codes is None else torch.tensor(codes, device="cpu")
            found = found.adjusted(Adjustment(swapped, weight_map, offset))
        if "weight_codes" in state:
            source, format, fitted, held = state["weight_codes"]
            written = -1 if state.get("is_stale") else version_of(source)
            found = replace(found, weight_codes=WeightCodes(source, format, fitted, held, written))
        if "range_scales" in state and not state["range_scales"][0].is_inference():
            ranges, scales = state["range_scales"]
            found = replace(found, range_scales=RangeScales(ranges, ranges._version, scales))
        vars(self).update(vars(found))
