"""What every approximate layer shares: its options, its stored ranges and its frozen weight."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from approx_linear.arithmetic import Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.arithmetic.spec import check_keywords
from approx_linear.functional.contraction import (
    Contraction,
    bind,
    check_whole,
    multiply,
    multiply_exactly,
    operands_of,
    output_dtype,
)
from approx_linear.functional.geometry import arrange_conv, arrange_conv_transpose
from approx_linear.functional.linear import arrange_linear
from approx_linear.functional.window import AnyWindow, is_planar
from approx_linear.multipliers.circuit import ExactFloat
from approx_linear.nn import checkpoint, loading
from approx_linear.nn.adjustment import Adjustment, check_offset
from approx_linear.nn.brought import BROUGHT, brought_to
from approx_linear.nn.frozen import (
    Held,
    RangeScales,
    Replay,
    freeze_weight,
    is_capturing,
    is_elsewhere,
    is_stale,
    keep_for_graph,
    suits,
)
from approx_linear.nn.intercept import current_interceptor, unintercepted
from approx_linear.nn.observers import Observation, Observer
from approx_linear.nn.options import OPTIONS, Configurable
from approx_linear.nn.ranges import scales_of_ranges, uses_ranges
from approx_linear.nn.state import LayerState
from approx_linear.nn.stored import BUFFERS, RangeHolder

_NO_SCALES = (None, None)
_count_modes = torch._C._len_torch_function_stack


class ApproxModule(Configurable, RangeHolder):
    """A module with one approximate product. It comes first among a layer's base classes.

    It has no constructor: `_init_approx` adds its state to a module that is otherwise complete.
    So a float module becomes a layer, and keeps its parameters and hooks, when its `__class__` is
    replaced and that method called.
    """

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

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear` of `_arrange(weight)`, as this layer's product."""
        if (mode := current_interceptor()) is not None:  # It would see each look at a shape.
            out = unintercepted(self._linear, input, weight, bias)
            mode.carry(input, out)
            return out
        return self._contract(arrange_linear(input, self._arrange(weight), bias), weight)

    def _conv(self, axes: int, input: Tensor, weight: Tensor, *rest: Any, **named: Any) -> Tensor:
        """`F.conv1d`, `F.conv2d` or `F.conv3d`, as this layer's product."""
        return self._contract(arrange_conv(axes, input, weight, *rest, **named), weight)

    def _conv_transpose(
        self, axes: int, input: Tensor, weight: Tensor, *rest: Any, **named: Any
    ) -> Tensor:
        """`F.conv_transpose1d` or one of its siblings, as this layer's product."""
        return self._contract(arrange_conv_transpose(axes, input, weight, *rest, **named), weight)

    def _contract(
        self, contraction: Contraction, weight: Tensor | None, held: Held | None = None
    ) -> Tensor:
        """Every product of every layer passes through here. `weight` is as the caller had it."""
        if _count_modes() and (mode := current_interceptor()) is not None:
            result = unintercepted(self._contract, contraction, weight, held)
            mode.carry(contraction.x, result)
            return result
        state, observers = self._approx, self._observers
        values, _, bias, window, restore = contraction
        is_eager = not is_compiling()
        is_captured = is_eager and values.is_cuda and is_capturing()
        if is_captured:
            keep_for_graph(self, state, self._buffers["_ranges"])
        is_plain = is_eager and not (
            observers or torch.is_grad_enabled() or forward_ad._current_level >= 0
        )
        if (
            is_plain
            and state.replay
            and (window is None or is_planar(window))
            and state.replay[0].serves(values, weight, self._buffers["_ranges"])
        ):
            dtype = output_dtype(values, contraction.w)
            if dtype is not torch.float64:
                out = state.replay[0].bound.run(values, bias, window, dtype)
                return out if restore is None else restore(out)

        check_whole(contraction)
        frozen = state.weight_codes
        if frozen is not None and frozen.source is not weight:  # Its codes serve no other tensor.
            frozen = None
        if frozen is not None and is_eager and is_stale(frozen):
            if not is_captured:  # A capture runs nothing, so it could make no codes.
                self._adopt(state)
            frozen = None if is_captured else self._approx.weight_codes
        in_float = bool(observers) and any(observer.in_float for observer in observers)
        if held is None:
            (x_scales, w_scales), codes = self._stored_scales(contraction, not in_float), None
        else:
            x_scales, w_scales, codes = held
        if frozen is not None:
            w_scales, codes = frozen.scales, frozen.codes
            if not in_float:
                contraction = contraction._replace(w=contraction.w.detach())
        x, w = operands_of(contraction, state.effective.arithmetic, x_scales, w_scales, codes)

        if in_float:
            out = multiply_exactly(x.values, w.values, bias, window)
        else:
            shift = bias if state.adjustment is None else state.adjustment.shift(bias, x.values)
            out = multiply(x, w, shift, window, state.effective)
            is_one_call = window is None or is_planar(window)
            if is_plain and frozen is not None and shift is bias and is_one_call:
                self._prepare_replay(x, w, window is None)
        if observers:
            self._report(x, w, out, bias, window)
        return out if restore is None else restore(out)

    def _report(
        self,
        x: Operand,
        w: Operand,
        out: Tensor,
        bias: Tensor | None = None,
        window: AnyWindow | None = None,
    ) -> None:
        m = self._approx.effective.arithmetic.effective_multiplier
        for observer in self._observers:
            observer.callback(self, Observation(x, w, bias, window, m, out))

    def _prepare_replay(self, x: Operand, w: Operand, is_linear: bool) -> None:
        """Keeps the operator's arguments, if they do not depend on the input's values."""
        state, format = self._approx, x.format
        frozen, known = state.weight_codes, state.range_scales
        assert frozen is not None
        assert format is not None
        is_fitted = (
            known is not None and known.scales[0] is not None and known.scales[0][0] is x.scale
        )
        is_fixed = is_fitted or (format._given is not None and format.per == "tensor")
        is_per_token = is_linear and format._given is None and format.per == "row"
        if (is_fixed or is_per_token) and not state.effective.arithmetic._is_blocked:
            bound = bind(x, w, state.effective)
            bound = bound.per_token(format) if is_per_token else bound
            fitted = known if is_fitted else None
            replay = Replay(bound, frozen.source, frozen.version, fitted, x.values.device)
            # A replayed call is not counted towards the proof that would speed it up.
            if not state.effective.arithmetic._effective._circuit.products_before_proof:
                state.replay[:] = [replay]

    def _stored_scales(self, contraction: Contraction, may_move: bool) -> Sequence[Scales | None]:
        """For each operand, the scales that the stored ranges give this call, if they give any."""
        ranges, state = self._stored_ranges(), self._approx
        if ranges is None:
            return _NO_SCALES
        x, known, arithmetic = contraction.x, state.range_scales, state.effective.arithmetic
        if ranges.device != x.device:  # The layer never learnt its device, as after `assign=True`.
            ranges = self._move_ranges(ranges, x.device)
        # A compiled graph cannot see a write to the ranges, so it fits the scales itself.
        if known is not None and not is_compiling() and known.are_of(ranges):
            return known.scales
        if may_move and self._moves_ranges():
            operands = (x, contraction.w)[: self.activations]
            return state.average.step(ranges, operands, state.range_momentum, arithmetic)
        return scales_of_ranges(ranges, arithmetic)

    def _moves_ranges(self) -> bool:
        state = self._approx
        moves = self.training and not state.is_frozen and state.range_momentum > 0
        return moves and any(uses_ranges(state.effective.arithmetic, self.activations))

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
        for key, tensor in checkpoint.write(
            self._approx, *map(self._buffers.__getitem__, BUFFERS)
        ).items():
            name = checkpoint.KEY_PREFIX + key
            destination[prefix + name] = tensor
            if not hasattr(ApproxModule, name):  # torch.distributed.checkpoint looks up each key.
                setattr(ApproxModule, name, None)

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
