"""The multiply-accumulates in one call of an operator, as the dispatcher sees it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Formula = Callable[[Sequence[Any], Any], int]


def _matmul(first: int) -> Formula:
    def count(args: Sequence[Any], out: Any) -> int:
        a, b = args[first : first + 2]
        return int(a.numel() * (b.shape[-1] if b.dim() > 1 else 1))

    return count


def _convolution(args: Sequence[Any], out: Tensor) -> int:
    input, weight, transposed = args[0], args[1], args[6]
    return int((input if transposed else out).numel() * math.prod(weight.shape[1:]))


def _attention(args: Sequence[Any], out: Any) -> int:
    """Both products in full: a mask, causal or not, discards products but does not skip them."""
    query, key, value = args[:3]
    return int(math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _recurrent(input: Tensor, weights: Sequence[Tensor]) -> int:
    return math.prod(input.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


FORMULAS: dict[str, Formula] = {
    **{f"aten::{name}": _matmul(0) for name in ("mm", "bmm", "mv", "dot", "vdot", "_int_mm")},
    **{
        f"aten::{name}{suffix}": _matmul(1)
        for name in ("addmm", "baddbmm", "addbmm", "addmv")
        for suffix in ("", "_")
    },
    **{
        f"aten::_scaled_dot_product_{name}": _attention
        for name in (
            "flash_attention",
            "flash_attention_for_cpu",
            "efficient_attention",
            "cudnn_attention",
            "fused_attention_overrideable",
        )
    },
    "aten::_scaled_mm": _matmul(0),
    "aten::_grouped_mm": _matmul(0),
    "aten::convolution": _convolution,
    "aten::_convolution": _convolution,
    "aten::mkldnn_rnn_layer": lambda args, out: _recurrent(args[0], args[1:3]),
    "aten::_cudnn_rnn": lambda args, out: _recurrent(args[0], args[1]),
    "aten::_trilinear": lambda args, out: args[0].shape[0] * args[1].numel(),
    "approx_linear::linear": lambda args, out: out.numel() * args[0].shape[-1],
    "approx_linear::conv2d": lambda args, out: out.numel() * math.prod(args[4].shape[1:]),
}
"""By operator name: the MACs, from the arguments and the result."""
