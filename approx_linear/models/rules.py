"""What each of torch's products contracts. Routing, MAC counts and warnings all read this table."""

import math
import operator
import string
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

from approx_linear.models import einsum, macs
from approx_linear.models.macs import Formula

Multiply: TypeAlias = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""`x @ rows.mT + bias` from `x`, `rows` and `bias`, by some site. Leading axes broadcast."""


class MatrixProduct(NamedTuple):
    first: Tensor
    second: Tensor
    compute: Callable[[Multiply], Tensor]
    """The call's result. It hands `first` over as `x` and `second` as `rows`."""
    free_axes: tuple[int | None, int | None] = (-2, -1)
    """Of each operand, the one axis that is neither summed nor a leading axis of the batch."""
    is_linear: bool = False
    """Whether the function itself calls `second` a weight."""


class GroupedProduct(NamedTuple):
    """Consecutive groups of the rows of first[M, K], each times one matrix of second[E, K, N]."""

    first: Tensor
    second: Tensor
    ends: Tensor


class Convolution(NamedTuple):
    first: Tensor
    second: Tensor
    axes: int
    is_transposed: bool
    arguments: tuple[Any, ...]
    """Those that follow the input and the weight."""
    keywords: dict[str, Any]


class Attention(NamedTuple):
    first: Tensor
    second: Tensor
    arguments: tuple[Any, ...]
    """Those that follow the query and the key."""
    keywords: dict[str, Any]


Product: TypeAlias = MatrixProduct | GroupedProduct | Convolution | Attention


class Rule(NamedTuple):
    functions: tuple[Any, ...]
    """As a model calls them. Reading its code finds them by their names."""
    arrange: Callable[..., Product | None] | None
    """From their arguments, and None if those make no product. Without it they stay exact."""
    operators: Mapping[str, Formula] = {}
    """As the dispatcher runs them, each with its count of MACs."""
    takes_weight: bool = False


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Product | None:
    if weight.dim() == 1:
        return _add_matmul(bias, input, weight) if bias is not None else _matmul(input, weight)
    return MatrixProduct(input, weight, lambda by: by(input, weight, bias), (-2, -2), True)


def _matmul(input: Tensor, *operands: Tensor, **named: Tensor) -> MatrixProduct | None:
    other = (*operands, *named.values())[0]
    if not isinstance(other, Tensor) or len(operands) + len(named) > 1:
        return None

    def compute(by: Multiply) -> Tensor:
        x = input.unsqueeze(0) if input.dim() == 1 else input
        out = by(x, other.unsqueeze(0) if other.dim() == 1 else other.mT, None)
        out = out.squeeze(-2) if input.dim() == 1 else out
        return out.squeeze(-1) if other.dim() == 1 else out

    return MatrixProduct(input, other, compute)


def _add_matmul(
    input: Tensor, *operands: Tensor, beta: Any = 1, alpha: Any = 1, **named: Tensor
) -> Product | None:
    product = _matmul(*operands, *[named[key] for key in sorted(named)])
    if product is None:
        return None
    multiply = product.compute

    def compute(by: Multiply) -> Tensor:
        out = multiply(by) if alpha == 1 else multiply(by) * alpha
        # With a beta of 0, the input may be uninitialised memory.
        return out if beta == 0 else torch.add(out, input.to(out.dtype), alpha=beta)

    return MatrixProduct(product.first, product.second, compute)


def _einsum(equation: object, *operands: Any) -> Product | None:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) != 2:
        return None
    a, b = operands
    indices = einsum.parse(equation, a, b)
    if indices is None:
        return None

    def compute(by: Multiply) -> Tensor:
        return einsum.contract(indices, a, b, lambda x, rows: by(x, rows, None))

    return MatrixProduct(a, b, compute, einsum.free_axes(indices))


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Product | None:
    if isinstance(dims, Tensor):
        dims = dims.tolist()
    of_a, of_b = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    first = list(string.ascii_lowercase[: a.dim()])
    second = list(string.ascii_uppercase[: b.dim()])
    for i, j in zip(of_a, of_b, strict=True):
        second[j] = first[i]
    kept = [i for i in first if i not in second] + [i for i in second if i not in first]
    return _einsum(f"{''.join(first)},{''.join(second)}->{''.join(kept)}", a, b)


def _inner(input: Tensor, other: Tensor) -> Product | None:
    return _tensordot(input, other, ([-1], [-1])) if input.dim() and other.dim() else None


def _grouped(input: Tensor, mat2: Tensor, offs: Any = None, **others: Any) -> Product | None:
    if any(value is not None for value in others.values()):
        return None
    if offs is None:
        return _matmul(input, mat2)
    return GroupedProduct(input, mat2, offs) if (input.dim(), mat2.dim()) == (2, 3) else None


def _convolution(
    axes: int, is_transposed: bool, input: Tensor, weight: Tensor, *arguments: Any, **keywords: Any
) -> Product:
    return Convolution(input, weight, axes, is_transposed, arguments, keywords)


def _attention(query: Tensor, key: Tensor, *arguments: Any, **keywords: Any) -> Product:
    return Attention(query, key, arguments, keywords)


def _both(*names: str) -> tuple[Any, ...]:
    """Functions of torch that are methods of a tensor too."""
    return tuple(getattr(owner, name) for name in names for owner in (torch, Tensor))


def _operators(names: str, formula: Formula, namespace: str = "aten") -> dict[str, Formula]:
    return {f"{namespace}::{name}": formula for name in names.split()}


def _by_output(args: Sequence[Any], out: Tensor) -> int:
    return int(out.numel() * args[0].shape[-1])


TABLE = (
    Rule(
        (F.linear,),
        _linear,
        _operators("mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm", _by_output)
        | _operators("_weight_int4pack_mm_for_cpu", _by_output)
        | _operators("linear linear_relu linear_leaky_relu linear_tanh", _by_output, "quantized")
        | _operators("linear_dynamic linear_relu_dynamic", _by_output, "quantized")
        | _operators("linear_dynamic_fp16 linear_relu_dynamic_fp16", _by_output, "quantized")
        | _operators("linear", _by_output, "approx_linear"),
        takes_weight=True,
    ),
    Rule(
        # A strict export reports `@` as operator.matmul.
        (
            *_both("matmul", "mm", "bmm", "mv", "dot"),
            *(torch.linalg.matmul, Tensor.__matmul__, operator.matmul),
        ),
        _matmul,
        _operators("mm bmm mv dot vdot _int_mm _scaled_mm", macs.matmul)
        | _operators("_sparse_sparse_matmul hspmm", macs.matmul)
        | _operators("matmul", _by_output, "quantized"),
    ),
    Rule(
        _both("addmm", "baddbmm", "addmv"),
        _add_matmul,
        _operators("addmm baddbmm addbmm addmv addmm_ baddbmm_ addbmm_ addmv_", macs.add_matmul)
        | _operators("_addmm_activation _sparse_addmm sspaddmm", macs.add_matmul),
    ),
    Rule((torch.einsum,), _einsum),
    Rule((torch.tensordot,), _tensordot),
    Rule(_both("inner"), _inner),
    Rule(
        (torch._grouped_mm, F.grouped_mm),
        _grouped,
        {"aten::_grouped_mm": macs.matmul, "transformers::grouped_mm_fallback": macs.matmul},
    ),
    *(
        Rule(
            (getattr(F, f"conv{kind}{axes}d"),),
            partial(_convolution, axes, bool(kind)),
            _operators(f"conv{kind}{axes}d", macs.packed_convolution, "quantized")
            | _operators(f"conv{kind}{axes}d_dynamic", macs.packed_convolution, "quantized")
            | _operators(f"conv{kind}{axes}d_relu", macs.packed_convolution, "quantized")
            | _operators("convolution _convolution", macs.convolution),
            takes_weight=True,
        )
        for kind in ("", "_transpose")
        for axes in (1, 2, 3)
    ),
    Rule(
        (),
        None,
        {
            "approx_linear::conv2d": lambda args, out: out.numel() * math.prod(args[4].shape[1:]),
            "approx_linear::block_linear": lambda args, out: out.numel() * args[0].shape[2],
        },
    ),
    Rule(
        (F.scaled_dot_product_attention,),
        _attention,
        {
            f"aten::_scaled_dot_product_{name}": macs.attention
            for name in (
                "flash_attention",
                "flash_attention_for_cpu",
                "efficient_attention",
                "cudnn_attention",
                "fused_attention_overrideable",
            )
        },
    ),
    Rule((F.multi_head_attention_forward,), None),
    Rule(
        (F.bilinear,),
        None,
        {"aten::_trilinear": lambda args, out: args[0].shape[0] * args[1].numel()},
    ),
    Rule(
        (),
        None,
        {
            "aten::mkldnn_rnn_layer": lambda args, out: macs.recurrent(args[0], args[1:3]),
            "aten::_cudnn_rnn": lambda args, out: macs.recurrent(args[0], args[1]),
        }
        | _operators("quantized_lstm quantized_gru", macs.packed_recurrent)
        | {
            f"quantized::quantized_{name}_cell_dynamic": macs.packed_cell
            for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        },
    ),
)

RULES: dict[Any, Rule] = {function: rule for rule in TABLE for function in rule.functions}
"""By function."""
FORMULAS: dict[str, Formula] = {k: v for rule in TABLE for k, v in rule.operators.items()}
"""By the name of an operator: its MACs, from its arguments and its result."""
SOFTMAXES = frozenset({*_both("softmax"), F.softmax, torch.special.softmax})


def learn_operators() -> None:
    """Adds the operator that transformers defines in place of torch's grouped product."""
    fallback = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    if fallback is not None:
        RULES[fallback] = RULES[fallback.default] = RULES[F.grouped_mm]
