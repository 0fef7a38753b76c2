"""Stored activation ranges, and the moving average by which they follow training."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic
from approx_linear.functional import operators
from approx_linear.nn.ranks import widest_across_ranks
from approx_linear.nn.recomputation import Calls, CompiledCalls, Fitted, is_recomputing


def check_ranges(ranges: Any, count: int, device: torch.device) -> Tensor:
    """A float32 copy of shape [count, 2], which training may change in place."""
    with torch.inference_mode(False):
        pairs = torch.as_tensor(ranges, device=device).detach().to(torch.float32, copy=True)
        if pairs.numel() != 2 * count or pairs.shape[-1] != 2:
            raise ValueError(
                f"the ranges have shape {list(pairs.shape)}; give one (low, high) pair for each "
                f"activation operand, [{count}, 2]"
            )
        pairs = pairs.reshape(count, 2).contiguous()
    if not (pairs.isfinite().all() & (pairs[:, 0] <= pairs[:, 1]).all()):
        raise ValueError(f"the ranges are {pairs.tolist()}; give finite pairs with low <= high")
    return pairs


def uses_ranges(arithmetic: Arithmetic, activations: int) -> list[bool]:
    """For each operand, whether a stored range decides its scale."""
    formats = arithmetic._formats
    if formats is None:
        return [False, False]
    return [formats[0]._follows_range, activations == 2 and formats[1]._follows_range]


def scales_of_ranges(ranges: Tensor, arithmetic: Arithmetic) -> Fitted:
    formats, count = arithmetic._formats, ranges.shape[0]
    found: Fitted = [None, None]
    for index, format in enumerate((formats or ())[:count]):
        if format._follows_range:
            found[index] = operators.scales(ranges if count == 1 else ranges[index], 0, format)
    return found


def check_momentum(momentum: object) -> float:
    if not isinstance(momentum, numbers.Real) or not 0 <= float(momentum) <= 1:
        raise ValueError(f"range_momentum is {momentum!r}; pass a number from 0 to 1")
    return float(momentum)


class MovingAverage:
    """Moves a layer's ranges once for each call in training, without waiting for the device."""

    def __init__(self) -> None:
        self._calls = Calls()

    def step(
        self,
        stored: Tensor,
        share: Tensor,
        operands: Sequence[Tensor],
        momentum: float,
        arithmetic: Arithmetic,
    ) -> Fitted:
        """Moves `stored` towards the operands' ranges, and returns the scales for this call.

        `share` is the layer's other buffer, which identifies it in a compiled graph.
        """
        is_eager = not torch.compiler.is_compiling()
        each = [operators.ranges(operand) for operand in operands]
        seen = each[0] if len(each) == 1 else torch.cat(each)
        if is_eager and is_recomputing():
            return self._recall(seen, scales_of_ranges(stored, arithmetic))
        target = widest_across_ranks(seen)
        if target is seen and operands[0].numel() == 0:
            return scales_of_ranges(stored, arithmetic)
        if not is_eager:
            used = _moved(stored, share, target, momentum)
            stored.copy_(used)
            return scales_of_ranges(used, arithmetic)
        fitted = scales_of_ranges(_move(stored, target, momentum), arithmetic)
        self._calls.remember(seen, fitted)
        return fitted

    def hold(self, stored: Tensor, key: Tensor, arithmetic: Arithmetic) -> Fitted:
        """The scales for operands that are yet to come. A recomputation finds them by `key`."""
        if torch.compiler.is_compiling():
            return scales_of_ranges(_held(stored), arithmetic)
        fitted = scales_of_ranges(stored, arithmetic)
        if is_recomputing():
            return self._recall(operators.ranges(key), fitted)
        self._calls.remember(operators.ranges(key), fitted)
        return fitted

    def follow(self, stored: Tensor, operand: Tensor, momentum: float) -> None:
        """Moves `stored` towards the range of all that has used the scales of `hold`."""
        if torch.compiler.is_compiling() or not is_recomputing():
            target = widest_across_ranks(operators.ranges(operand))
            stored.copy_(_moved(stored, None, target, momentum))

    def _recall(self, seen: Tensor, present: Fitted) -> Fitted:
        """Selective checkpointing refuses any operator that the first call did not run."""
        with operators.uncounted():
            return self._calls.recall(seen, present)

    def __getstate__(self) -> bool:
        """A copy awaits no backward pass. Pickle calls `__setstate__` only for a true state."""
        return True

    def __setstate__(self, state: object) -> None:
        self._calls = Calls()


def _move(stored: Tensor, target: Tensor, momentum: float) -> Tensor:
    if torch._C._functorch.is_batchedtensor(target):
        raise NotImplementedError(
            "a calibrated layer in training moves its ranges, which vmap cannot do; call eval(), "
            "or set range_momentum=0"
        )
    for row, pair in enumerate(target):
        operators.follow_range(stored, row, pair, momentum)
    return stored


@torch.library.custom_op("approx_linear::moved_ranges", mutates_args=())
def _moved(stored: Tensor, share: Tensor | None, target: Tensor, momentum: float) -> Tensor:
    """`_move` for a compiled graph, whose recomputation finds `stored` moved already."""
    calls = CompiledCalls() if share is None else CompiledCalls.of(share)
    if not is_recomputing():
        calls.remember()
        return _move(stored.clone(), target, momentum)
    if not calls.repeats_last():
        raise _lost_ranges("a compiled layer ran more than once before this backward pass")
    return stored.clone()


@torch.library.custom_op("approx_linear::held_ranges", mutates_args=())
def _held(stored: Tensor) -> Tensor:
    """The ranges for a compiled graph that moves them only after it has used them."""
    if is_recomputing():
        raise _lost_ranges("a compiled recurrent layer moves its ranges after its last step")
    return stored.clone()


def _lost_ranges(cause: str) -> RuntimeError:
    return RuntimeError(
        f"{cause}, so activation checkpointing cannot repeat a call with the ranges that it had; "
        "set range_momentum=0, or leave the layer uncompiled"
    )


_moved.register_fake(lambda stored, share, target, momentum: torch.empty_like(stored))
_held.register_fake(lambda stored: torch.empty_like(stored))
