"""Stored activation ranges, and the moving average by which they follow training."""

import numbers
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from approx_linear.arithmetic import Arithmetic
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional import operators

Fitted: TypeAlias = list[Scales | None]
"""For each operand, the scales that a stored range gives it, if it uses one."""

# How many calls of one layer may wait at once for activation checkpointing to repeat them.
_REMEMBERED_CALLS = 64


def check_ranges(ranges: Any, count: int, device: torch.device | None) -> Tensor:
    """A float32 copy of shape [count, 2], which training may change in place."""
    with torch.inference_mode(False):
        pairs = torch.as_tensor(ranges).detach().to(device, torch.float32, copy=True)
        if pairs.numel() != 2 * count or pairs.shape[-1] != 2:
            raise ValueError(
                f"the ranges have shape {list(pairs.shape)}; give one (low, high) pair for each "
                f"activation operand, [{count}, 2]"
            )
        pairs = pairs.reshape(count, 2).contiguous()
    if not pairs.is_meta and not (pairs.isfinite().all() & (pairs[:, 0] <= pairs[:, 1]).all()):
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
        self._calls: deque[tuple[Tensor, Fitted]] = deque(maxlen=_REMEMBERED_CALLS)
        """For each recent call, the ranges that its operands had and the scales that it used."""

    def step(
        self, stored: Tensor, operands: Sequence[Tensor], momentum: float, arithmetic: Arithmetic
    ) -> Fitted:
        """Moves `stored` towards the operands' ranges, and returns the scales for this call."""
        found = [operators.ranges(operand) for operand in operands]
        seen = found[0] if len(found) == 1 else torch.cat(found)
        is_eager = not torch.compiler.is_compiling()
        if is_eager and _is_recomputing():
            return self._recall(seen, scales_of_ranges(stored, arithmetic))
        target = _widest_across_ranks(seen)
        if target is seen and operands[0].numel() == 0:
            return scales_of_ranges(stored, arithmetic)
        if not is_eager:
            used = _moved(stored, target, momentum)
            stored.copy_(used)
            return scales_of_ranges(used, arithmetic)
        fitted = scales_of_ranges(stored.lerp_(target, momentum), arithmetic)
        self._calls.append((seen, fitted))
        return fitted

    def hold(self, stored: Tensor, key: Tensor, arithmetic: Arithmetic) -> Fitted:
        """The scales for operands that are yet to come. A recomputation finds them by `key`."""
        fitted = scales_of_ranges(stored, arithmetic)
        if torch.compiler.is_compiling():
            return fitted
        if _is_recomputing():
            return self._recall(operators.ranges(key), fitted)
        self._calls.append((operators.ranges(key), fitted))
        return fitted

    def follow(self, stored: Tensor, operand: Tensor, momentum: float) -> None:
        """Moves `stored` towards the range of all that has used the scales of `hold`."""
        if not torch.compiler.is_compiling() and _is_recomputing():
            return
        seen = operators.ranges(operand)
        target = _widest_across_ranks(seen)
        if target is not seen or operand.numel() != 0:
            stored.copy_(_moved(stored, target, momentum))

    def _recall(self, seen: Tensor, present: Fitted) -> Fitted:
        """The scales of the call that activation checkpointing is repeating in a backward pass.

        That is the latest one whose operands had the ranges nearest to those of the present ones.
        """
        leaves, form = tree_flatten(present)
        kinds = [leaf is None for leaf in leaves]
        calls = [(had, tree_leaves(used)) for had, used in reversed(self._calls)]
        calls = [
            c for c in calls if c[0].device == seen.device and [t is None for t in c[1]] == kinds
        ]
        if not calls:
            return present
        nearest = (
            (torch.stack([had for had, _ in calls]) - seen).abs().flatten(1).sum(1).argmin(0, True)
        )
        columns = zip(*(used for _, used in calls), strict=True)
        chosen = [None if c[0] is None else torch.cat(c).index_select(0, nearest) for c in columns]
        return cast(Fitted, tree_unflatten(chosen, form))

    def __setstate__(self, state: object) -> None:
        """A copy awaits no backward pass."""
        self._calls = deque(maxlen=_REMEMBERED_CALLS)


def _is_recomputing() -> bool:
    """Whether this forward call runs inside a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


@torch.library.custom_op("approx_linear::moved_ranges", mutates_args=())
def _moved(stored: Tensor, target: Tensor, momentum: float) -> Tensor:
    """`lerp` for a compiled graph, whose recomputation finds `stored` moved already."""
    return stored.clone() if _is_recomputing() else torch.lerp(stored, target, momentum)


_moved.register_fake(lambda stored, target, momentum: torch.empty_like(stored))


def _widest_across_ranks(ranges: Tensor) -> Tensor:
    """Inside DistributedDataParallel, the ranges of the whole batch. Elsewhere ranks go alone."""
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is None:
        return ranges
    extents = ranges.abs()  # A range always holds 0.
    distributed.all_reduce(extents, distributed.ReduceOp.MAX, wrapper.process_group)
    extents[:, 0].neg_()
    return extents
