"""The base of every approximate layer, through which each of its products passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from approx_linear.arithmetic import Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional import training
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
from approx_linear.nn.frozen import (
    Held,
    Replay,
    is_capturing,
    is_stale,
    keep_for_graph,
)
from approx_linear.nn.holder import StateHolder
from approx_linear.nn.intercept import current_interceptor, unintercepted
from approx_linear.nn.observers import Observation
from approx_linear.nn.ranges import scales_of_ranges, uses_ranges
from approx_linear.nn.ranks import shares_ranges
from approx_linear.nn.recomputation import is_checkpointed

_NO_SCALES = (None, None)
_count_modes = torch._C._len_torch_function_stack


class ApproxModule(StateHolder):
    """A module with one approximate product. It comes first among a layer's base classes.

    It has no constructor: `_init_approx` adds its state to a module that is otherwise complete.
    So a float module becomes a layer, and keeps its parameters and hooks, when its `__class__` is
    replaced and that method called.
    """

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

        is_bare = is_eager and not (observers or state.is_frozen) and state.adjustment is None
        if is_bare and held is None and (short := self._by_shortcut(contraction)) is not None:
            return short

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

    def _by_shortcut(self, contraction: Contraction) -> Tensor | None:
        if self.activations == 2 or not torch.is_grad_enabled():
            return None
        state, ranges = self._approx, self._stored_ranges()
        momentum = state.range_momentum if self.training and ranges is not None else 0
        if momentum and (is_checkpointed() or shares_ranges()):  # `MovingAverage` has more to do.
            return None
        return training.multiply(contraction, state.effective, ranges, momentum)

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
            operands, share = (x, contraction.w)[: self.activations], self._buffers["_ranges_share"]
            return state.average.step(ranges, share, operands, state.range_momentum, arithmetic)
        return scales_of_ranges(ranges, arithmetic)

    def _moves_ranges(self) -> bool:
        state = self._approx
        moves = self.training and not state.is_frozen and state.range_momentum > 0
        return moves and any(uses_ranges(state.effective.arithmetic, self.activations))
