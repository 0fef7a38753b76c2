"""The multiply-accumulates in one call of an operator, as the dispatcher sees it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Formula = Callable[[Sequence[Any], Any], int]


def matmul(args: Sequence[Any], out: Any) -> int:
    """A sparse operand multiplies only by the values that it stores."""
    a, b = args[:2]
    dense = a.numel() * (b.shape[-1] if b.dim() > 1 else 1)
    return int(dense * _stored(a) * _stored(b) // max(1, a.numel() * b.numel()))


def add_matmul(args: Sequence[Any], out: Any) -> int:
    return matmul(args[1:], out)


def convolution(args: Sequence[Any], out: Tensor) -> int:
    input, weight, transposed = args[0], args[1], args[6]
    return int((input if transposed else out).numel() * math.prod(weight.shape[1:]))


def packed_convolution(args: Sequence[Any], out: Tensor) -> int:
    """Of torch's quantised layers, which keep weight and window in one object."""
    input, packed = args[:2]
    weight = packed.unpack()[0]
    return int((input if packed.transpose() else out).numel() * math.prod(weight.shape[1:]))


def attention(args: Sequence[Any], out: Any) -> int:
    """Both products in full: a mask, causal or not, discards products but does not skip them."""
    query, key, value = args[:3]
    return int(math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def recurrent(input: Tensor, weights: Sequence[Tensor]) -> int:
    return math.prod(input.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


def packed_recurrent(args: Sequence[Any], out: Any) -> int:
    cells = next(a for a in args if isinstance(a, list) and not isinstance(a[0], Tensor))
    linears = [linear for cell in cells for linear in cell.__getstate__()[0][4]]
    return recurrent(args[0], [linear.unpack()[0] for linear in linears])


def packed_cell(args: Sequence[Any], out: Any) -> int:
    return recurrent(args[0], [linear.unpack()[0] for linear in args[2:4]])


def _stored(operand: Tensor) -> int:
    if operand.layout is torch.sparse_coo:
        return operand._values().numel()
    is_dense = operand.layout in (torch.strided, torch.jagged) or operand.is_mkldnn
    return operand.numel() if is_dense else operand.values().numel()
