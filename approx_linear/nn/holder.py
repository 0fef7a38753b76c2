"""A layer's options, ranges and frozen weight, as they are set, moved, saved and loaded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from approx_linear.arithmetic.spec import check_keywords
from approx_linear.multipliers.circuit import ExactFloat
from approx_linear.nn import checkpoint, loading
from approx_linear.nn.adjustment import Adjustment, check_offset
from approx_linear.nn.brought import BROUGHT, brought_to
from approx_linear.nn.frozen import (
    RangeScales,
    freeze_weight,
    is_elsewhere,
    is_stale,
    suits,
)
from approx_linear.nn.observers import Observer
from approx_linear.nn.options import OPTIONS, Configurable
from approx_linear.nn.ranges import scales_of_ranges
from approx_linear.nn.state import LayerState
from approx_linear.nn.stored import BUFFERS, RangeHolder


class StateHolder(Configurable, RangeHolder):
    """All of `ApproxModule` but its calls."""

    def _init_approx(self, **options: Any) -> None:
        self._approx = LayerState(self.activations)
        self._observers: tuple[Observer, ...] = ()
        self._replace_ranges(None, self._device() or torch.device("cpu"))
        self.configure(**options)

    def configure(self, **options: Any) -> None:
        """Sets any of the keyword arguments at once. Stored ranges stay, and so does freezing.

        A multiplier keeps the layer's formats, and an Arithmetic replaces them. An adjustment stays
        unless either is given.
        """
        self._adopt(self._configured(options))

    @property
    def adjustment(self) -> Adjustment | None:
        """The operand order, weight map and offset that `recover` chose for this multiplier."""
        return self._approx.adjustment

    @adjustment.setter
    def adjustment(self, adjustment: Adjustment | None) -> None:
        if not isinstance(adjustment, Adjustment | None):
            raise TypeError(
                f"the adjustment is a {type(adjustment).__name__}; pass an Adjustment or None"
            )
        if adjustment is not None and adjustment.offset is not None:
            if self.activations == 2:
                raise ValueError("a product of two activations has no bias; pass no offset")
            check_offset(adjustment.offset, weight_rows(self))
        own = adjustment.to(self._device()) if adjustment and adjustment.steps() else None
        self._adopt(self._approx.adjusted(own))

    @property
    def ranges(self) -> Tensor | None:
        """The stored (low, high) of each activation operand, or None to take them from each input.

        It is float32 of shape [activations, 2], and can be set from anything with as many numbers.
        """
        return self._stored_ranges()

    @ranges.setter
    def ranges(self, ranges: Any) -> None:
        self._store_ranges(ranges, self._device())
        self._adopt(self._approx)

    @property
    def frozen(self) -> bool:
        return self._approx.is_frozen

    def freeze(self) -> None:
        """Quantises the weight once, and holds the ranges still, until `unfreeze`.

        `train()` and `load_state_dict` unfreeze too. A frozen weight gets no gradient, and is
        quantised again if something writes to it, unless through `.data`.
        """
        self._adopt(replace(self._approx, is_frozen=True, weight_codes=None))

    def unfreeze(self) -> None:
        if self.frozen:
            thawed = replace(self._approx, is_frozen=False, weight_codes=None, range_scales=None)
            self._approx = thawed

    def train(self, mode: bool = True) -> Any:
        if mode:
            self.unfreeze()
        self._catch_up()
        return super().train(mode)

    def _catch_up(self) -> None:
        """Takes in any write to the weight or the ranges. A compiled call cannot see one."""
        if not is_compiling():
            self._stored_ranges()
            if (frozen := self._approx.weight_codes) is not None and is_stale(frozen):
                self._adopt(self._approx)

    def extra_repr(self) -> str:
        stated = {"multiplier": self.multiplier.name, **self.arithmetic._stated()}
        own = [f"{name}={str(value)!r}" for name, value in stated.items()]
        steps = () if self.adjustment is None else self.adjustment.steps()
        return ", ".join(filter(None, (super().extra_repr(), *own, *steps)))

    def _option(self, name: str) -> Any:
        return self._approx.option(name)

    def _configured(self, options: dict[str, Any]) -> LayerState:
        """The state that `configure` would give. It raises all that `configure` would."""
        check_keywords(type(self).__name__, options, OPTIONS)
        if (brought := brought_to(self)) is not None:
            options = brought.filled(options, self.arithmetic)
        return self._approx.configured(options, weight_rows(self))

    def _adopt(self, state: LayerState) -> None:
        """Takes a new state, with whatever it lacks of what a frozen layer works out beforehand."""
        if state.is_frozen:
            arithmetic, weight = state.effective.arithmetic, self._own_weight()
            codes, ranges, scales = state.weight_codes, self._stored_ranges(), None
            if weight is None or is_elsewhere(weight):
                codes = None
            elif codes is None or is_stale(codes) or not suits(codes, arithmetic):
                old = self._approx.weight_codes
                if old is not None and old.codes.is_cuda and not weight.is_cuda:
                    torch.cuda.synchronize(old.codes.device)  # The move may be non-blocking.
                codes = freeze_weight(weight, self._arrange(weight), arithmetic)
            if ranges is not None and not ranges.is_inference():
                with torch.inference_mode(False):
                    fitted = scales_of_ranges(ranges, arithmetic)
                scales = RangeScales(ranges, ranges._version, fitted)
            state = replace(state, weight_codes=codes, range_scales=scales)
        self._approx = state

    def _make_exact(self) -> None:
        """Multiplies in float from now on, as the torch layer that it extends would."""
        self.configure(multiplier=self.arithmetic._in_float(), gradient=None, kernel=None)

    def _is_exact(self) -> bool:
        """Whether it multiplies as after `_make_exact`."""
        a = self.arithmetic
        return isinstance(a.effective_multiplier._circuit, ExactFloat) and a.formats is None

    def _own_weight(self) -> Tensor | None:
        """The parameter that `freeze` prepares. A parametrised weight is not one."""
        return self._parameters.get("weight")

    def _device(self) -> torch.device | None:
        """Where ranges and offsets belong. On "meta" they would lose their values."""
        weight = self._own_weight()
        place = next(self.parameters(), self._approx.place) if weight is None else weight
        return None if place.is_meta else place.device

    def _arrange(self, weight: Tensor) -> Tensor:
        """The view of a weight, as the layer stores it, that has one row for each output."""
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """An offset changes device but not dtype. A frozen weight follows its parameter."""
        state, adjustment = self._approx, self._approx.adjustment
        super()._apply(fn, recurse)
        if adjustment is not None and adjustment.offset is not None:
            device = fn(adjustment.offset).device
            adjustment = adjustment.to(None if device.type == "meta" else device)
        place = fn(torch.empty(0) if state.place.is_meta else state.place)
        self._adopt(replace(state, place=place, adjustment=adjustment, weight_codes=None))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        ranges, share = (self._buffers[name] for name in BUFFERS)
        for key, tensor in checkpoint.write(self._approx, ranges, share).items():
            name = checkpoint.KEY_PREFIX + key
            destination[prefix + name] = tensor
            if not hasattr(StateHolder, name):  # torch.distributed.checkpoint looks up each key.
                setattr(StateHolder, name, None)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """A float checkpoint has none of this layer's own keys, and changes only its parameters."""
        self.unfreeze()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        # Only now, since the hooks that have just run are to see the whole checkpoint.
        own = prefix + checkpoint.KEY_PREFIX
        saved = checkpoint.take(state_dict, own)
        for key in saved:
            if own + key in unexpected_keys:
                unexpected_keys.remove(own + key)
        device = self._device()  # With `assign=True` it may have changed.
        if not saved:
            self._store_ranges(self.ranges, device)
            if next(self.parameters(), None) is not None and checkpoint.has(state_dict, prefix):
                loading.note_float(error_msgs, self)
            return
        loading.note_approximate(error_msgs)
        try:
            options, ranges, adjustment = checkpoint.read(saved)
            self._store_ranges(ranges, device)
            if (brought := brought_to(self)) is not None:
                vars(self)[BROUGHT] = brought.resumed(self.arithmetic, options["multiplier"])
            self.configure(**options)
            self.adjustment = adjustment
        except (TypeError, ValueError) as error:
            error_msgs.append(f'in the keys "{prefix}{checkpoint.KEY_PREFIX}*", {error}')

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_approx" not in state:  # Format 1, whose options _legacy.py has unpickled.
            state = state["_options"].migrate(state, self.activations)
        super().__setstate__(state)


def weight_rows(module: nn.Module) -> int | None:
    """The outputs of a layer, converted or not. Reading a parametrised weight would compute it."""
    counts = (
        vars(module).get(name) for name in ("out_features", "out_channels", "nf", "embed_dim")
    )
    return next((count for count in counts if isinstance(count, int)), None)
