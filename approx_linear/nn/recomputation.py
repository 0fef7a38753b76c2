"""Finds the call that activation checkpointing is repeating, and the scales that it used."""

import weakref
from collections import deque
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from approx_linear.arithmetic.scales import Scales

Fitted: TypeAlias = list[Scales | None]
"""For each operand, the scales that a stored range gives it, if it uses one."""

_MOST_CALLS = 1024  # Of one layer, that may wait at once to be repeated.
_RECENT_CALLS = 64  # These are kept even if nothing seems to wait for them.
_autograd: Any = torch._C._autograd


def is_recomputing() -> bool:
    """Whether this forward call runs inside a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


class _Call(NamedTuple):
    seen: Tensor
    """The ranges that its operands had."""
    used: Fitted
    number: int
    """The sequence number that autograd was to give its next node."""
    region: weakref.ref[FunctionType] | None
    """The unpack hook of a non-reentrant checkpoint, which lives as long as its graph."""


class Calls:
    """A layer's calls within checkpoints, oldest first."""

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque()
        self._lost: _Call | None = None
        """The latest that was dropped while it might still be repeated."""
        self._repeating: tuple[int, int] | None = None
        """The backward pass and the node that asked for the latest recomputation."""
        self._next = 0

    def remember(self, seen: Tensor, used: Fitted) -> None:
        region = None
        if not _is_in_function():
            hooks = _autograd._top_saved_tensors_default_hooks(True)
            if hooks is None:
                return
            region = weakref.ref(hooks[1]) if isinstance(hooks[1], FunctionType) else None
        calls = self._calls
        while len(calls) > _RECENT_CALLS and self._is_done(calls[0]):
            calls.popleft()
            self._lost = None
        self._repeating = None
        if len(calls) == _MOST_CALLS:
            self._lost = calls.popleft()
        calls.append(_Call(seen, used, _autograd._get_sequence_nr(), region))

    def recall(self, seen: Tensor, present: Fitted) -> Fitted:
        """The scales of the call whose operands had the nearest ranges, chosen on the device.

        Calls on equal operands are told apart by their place in the autograd graph.
        """
        leaves, form = tree_flatten(present)
        kinds = [leaf is None for leaf in leaves]
        recent = list(self._calls)[: -_RECENT_CALLS - 1 : -1]
        calls = [(call.seen, tree_leaves(call.used)) for call in (*self._expected(), *recent)]
        calls = [
            c for c in calls if c[0].device == seen.device and [t is None for t in c[1]] == kinds
        ]
        if not calls:
            return present
        distances = (torch.stack([had for had, _ in calls]) - seen).abs().flatten(1).sum(1)
        nearest = distances.argmin(0, True)  # The first among equals.
        columns = zip(*(used for _, used in calls), strict=True)
        chosen = [None if c[0] is None else torch.cat(c).index_select(0, nearest) for c in columns]
        return cast(Fitted, tree_unflatten(chosen, form))

    def _is_done(self, call: _Call) -> bool:
        return self._repeating is not None if call.region is None else call.region() is None

    def _expected(self) -> list[_Call]:
        """A region repeats its calls in their order."""
        node = torch._C._current_autograd_node()
        if node is None:
            return []
        repeating = (torch._C._current_graph_task_id(), node._sequence_nr())
        if repeating != self._repeating:
            self._repeating, self._next = repeating, self._first_of_region(repeating[1])
        self._next += 1
        return [self._calls[self._next - 1]] if self._next <= len(self._calls) else []

    def _first_of_region(self, node: int) -> int:
        """A reentrant checkpoint's node precedes its calls. Any other's is among its last."""
        calls = [*([] if self._lost is None else [self._lost]), *self._calls]
        first = next((i for i, call in enumerate(calls) if call.number > node), len(calls))
        if first and _autograd._top_saved_tensors_default_hooks(True) is not None:
            first -= 1
            region = calls[first].region
            while first and region is not None and calls[first - 1].region is region:
                first -= 1
        if self._lost is not None and first == 0:
            raise RuntimeError(
                f"a calibrated layer ran more than {_MOST_CALLS} times under activation "
                "checkpointing before this backward pass, and has lost the ranges of the first "
                "calls; set range_momentum=0"
            )
        return first - (self._lost is not None)


class CompiledCalls:
    """A compiled layer's last two calls. It can repeat only the last, whose ranges it still has.

    Older ranges are not kept, since no tensor may outlive the CUDA graph that made it.
    """

    _of: ClassVar = weakref.WeakKeyDictionary[torch.UntypedStorage, "CompiledCalls"]()

    def __init__(self) -> None:
        self._previous = self._last = self._last_node = -1
        self._repeating: tuple[int, int] | None = None

    @classmethod
    def of(cls, buffer: Tensor) -> "CompiledCalls":
        """An operator knows a layer only by the memory of one of its buffers."""
        return cls._of.setdefault(buffer.untyped_storage(), cls())

    def remember(self) -> None:
        self._previous, self._last = self._last, _autograd._get_sequence_nr()
        self._last_node = self._last - _is_in_function()  # A graph's own node has its number.

    def repeats_last(self) -> bool:
        """A non-reentrant checkpoint's node is among its last. Any other's precedes its calls."""
        node = torch._C._current_autograd_node()
        if node is None:
            return True
        number = node._sequence_nr()
        if _autograd._top_saved_tensors_default_hooks(True) is None:
            return bool(self._previous <= number)
        before, self._repeating = self._repeating, (torch._C._current_graph_task_id(), number)
        return before != self._repeating and self._last_node <= number


def is_checkpointed() -> bool:
    """Whether this forward call may be repeated, or is a repetition."""
    has_hooks = _autograd._top_saved_tensors_default_hooks(True) is not None
    return has_hooks or _is_in_function() or is_recomputing()


def _is_in_function() -> bool:
    """Whether this is within the forward of an autograd.Function, as a reentrant checkpoint is."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
