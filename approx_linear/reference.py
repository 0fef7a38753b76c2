"""The arithmetic in slow, plain PyTorch. Every integer kernel must equal it to the bit."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from approx_linear.arithmetic import Arithmetic, ArithmeticLike, Format, quantizer, sums
from approx_linear.arithmetic.fusing import Norm, activation_of
from approx_linear.arithmetic.quantizer import Quantized
from approx_linear.arithmetic.quantizer import find_ranges as ranges

__all__ = [
    "bilinear",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "fused",
    "int_linear",
    "linear",
    "matmul",
    "scaled_dot_product_attention",
]

_PRODUCTS_AT_ONCE = 1 << 22


class _Rows(NamedTuple):
    """Real values [..., rows, K], with a scale and a zero point that broadcast against them."""

    values: Tensor
    scales: tuple[Tensor, ...]
    """Empty for a float multiplier."""


def quantize(
    values: Tensor, format: Format, dims: int = 0, range: Tensor | None = None
) -> Quantized:
    """Quantises with one range for each index of the first `dims` dimensions."""
    shape = (*values.shape[:dims], *[1] * (values.dim() - dims))
    pairs = ranges(values, dims) if range is None else range
    scales = quantizer.fit_scales(pairs.reshape(*shape, 2), format.limits, bool(format.asymmetric))
    return quantizer.encode(values, *scales, format.limits)


def int_linear(x: Tensor, w: Tensor, multiplier: ArithmeticLike) -> Tensor:
    """The int64 sums of x[..., M, K] by w[..., N, K]."""
    arithmetic = Arithmetic(multiplier)
    if x.dim() == 1:
        return int_linear(x[None], w, arithmetic)[..., 0, :]
    m = arithmetic.effective_multiplier
    rows = max(1, _PRODUCTS_AT_ONCE // max(1, w.numel() * x.shape[:-2].numel()))
    parts = (m(part[..., None, :], w[..., None, :, :]) for part in x.split(rows, dim=-2))
    return torch.cat([_sum(products, arithmetic) for products in parts], dim=-2)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: ArithmeticLike,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """A linear layer. A given range is one (low, high) pair, or one pair a row."""
    arithmetic = Arithmetic(multiplier)
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    x = _Rows(rows, _scales(arithmetic, 0, rows, 1, input_range))
    w = _Rows(weight, _scales(arithmetic, 1, weight, 1, weight_range))
    return _contract(x, w, bias, arithmetic).reshape(*input.shape[:-1], weight.shape[0])


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: ArithmeticLike,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    groups: int = 1,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """A linear layer on every patch. The zero padding goes through the multiplier.

    A given range is one (low, high) pair.
    """
    window = (stride, padding, dilation, groups)
    return _convolve(
        input, weight, bias, Arithmetic(multiplier), *window, input_range, weight_range
    )


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: ArithmeticLike,
    stride: tuple[int, int, int] = (1, 1, 1),
    padding: tuple[int, int, int] = (0, 0, 0),
    dilation: tuple[int, int, int] = (1, 1, 1),
    groups: int = 1,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """`conv2d` over three axes."""
    window = (stride, padding, dilation, groups)
    return _convolve(
        input, weight, bias, Arithmetic(multiplier), *window, input_range, weight_range
    )


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: ArithmeticLike,
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    groups: int = 1,
    dilation: Sequence[int] | None = None,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """A transposed convolution of a batch, over any number of axes, with a size for each axis.

    Each output is a linear layer on just the inputs that reach it.
    """
    arithmetic, ones, zeros = (
        Arithmetic(multiplier),
        [1] * (input.dim() - 2),
        [0] * (input.dim() - 2),
    )
    steps = (stride or ones, padding or zeros, output_padding or zeros, dilation or ones)
    by_axis = list(map(_reaching, input.shape[2:], weight.shape[2:], *steps))
    filters = torch.cat([group.transpose(0, 1) for group in weight.chunk(groups)])
    by_image = _scales(arithmetic, 0, input.flatten(1), 1, input_range)
    by_filter = _scales(arithmetic, 1, filters.flatten(1), 1, weight_range)
    outs = []
    for reaching in itertools.product(*by_axis):
        x, w = input, filters
        for dim, pairs in enumerate(reaching, 2):
            pixels, taps = torch.tensor(pairs, dtype=torch.int64, device=x.device).view(-1, 2).T
            x, w = x.index_select(dim, pixels), w.index_select(dim, taps)
        rows = _Rows(x.flatten(1), by_image), _Rows(w.flatten(1), by_filter)
        outs.append(_by_groups(*rows, bias, groups, w.shape[2:].numel(), arithmetic))
    return torch.unflatten(torch.stack(outs, dim=-1), -1, [len(axis) for axis in by_axis])


def fused(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: ArithmeticLike,
    input_range: Tensor | None = None,
    norm: nn.Module | None = None,
    residual: Tensor | None = None,
    activation: nn.Module | None = None,
    **window: Any,
) -> Tensor:
    """A layer of `fuse` in float32, before it is rounded to the model's dtype or quantised.

    It is `linear`, or for a weight of four dimensions `conv2d` with the keywords of its window.
    """
    arithmetic, form = Arithmetic(multiplier), activation and activation_of(activation)
    if arithmetic.formats is None or arithmetic.formats[0].per != "tensor":
        raise ValueError(
            f"'{arithmetic}' is never fused; pass an integer multiplier, not per token"
        )
    if activation is not None and form is None:
        raise ValueError(f"{activation} is never fused; apply it to the result instead")
    x_format, w_format = arithmetic.formats
    x_scale, x_zero = (
        s[0, 0] for s in _scales(arithmetic, 0, input.reshape(1, -1), 1, input_range)
    )
    w_scale, w_zero = _scales(arithmetic, 1, weight.flatten(1), 1, None)
    x = quantizer.encode(input, x_scale, x_zero, x_format.limits).codes - x_zero
    w = quantizer.encode(weight.flatten(1), w_scale, w_zero, w_format.limits).codes - w_zero

    # With scales of 1, a layer gives its sums, less the terms of the zero points.
    unit = arithmetic.replace(
        input_format=Format(x_format.name, scale=1, zero_point=x_zero),
        weight_format=Format(w_format.name, scale=torch.ones_like(w_scale), zero_point=w_zero),
    )
    layer, shape = (conv2d, (-1, 1, 1)) if weight.dim() == 4 else (linear, (-1,))
    sums = layer(x.float(), w.float().view(weight.shape), None, unit, **window)
    if norm is not None:
        w_scale, bias = Norm.of(norm).fold(w_scale.flatten(), bias)
    out = x_scale * w_scale.view(shape) * sums
    out = out if bias is None else out + bias.float().view(shape)
    out = out if residual is None else out + residual.float()
    return out if form is None else form(out)


def bilinear(
    input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None, multiplier: ArithmeticLike
) -> Tensor:
    """A linear layer on the second input, and then the first input by its result."""
    columns = linear(input2, weight.flatten(0, 1), None, multiplier)
    columns = torch.unflatten(columns, -1, weight.shape[:2]).mT
    out = matmul(input1[..., None, :], columns, multiplier)[..., 0, :]
    return out if bias is None else out + bias


def matmul(
    input: Tensor,
    other: Tensor,
    multiplier: ArithmeticLike,
    input_range: Tensor | None = None,
    other_range: Tensor | None = None,
) -> Tensor:
    """input[..., M, K] by other[..., K, N]. By default each has one range for all its matrices."""
    arithmetic = Arithmetic(multiplier)._between_activations()
    batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    first, second = input.expand(*batch, -1, -1), other.mT.expand(*batch, -1, -1)
    x = _Rows(first, _scales(arithmetic, 0, first, first.dim() - 1, input_range))
    w = _Rows(second, _scales(arithmetic, 1, second, second.dim() - 1, other_range))
    return _contract(x, w, None, arithmetic)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    multiplier: ArithmeticLike,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    qk_ranges: Tensor | None = None,
    pv_ranges: Tensor | None = None,
) -> Tensor:
    """Attention with as many heads of keys and values as of queries.

    A product's given ranges are a (low, high) pair for each of its two operands.
    """
    query = query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    ranges = (None, None) if qk_ranges is None else qk_ranges
    scores = matmul(query.float(), key.float().mT, multiplier, ranges[0], ranges[1])
    is_seen = torch.ones_like(scores, dtype=torch.bool)
    is_seen = is_seen.tril() if is_causal else is_seen
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        is_seen = is_seen & attn_mask
    elif attn_mask is not None:
        scores, is_seen = scores + attn_mask.float(), is_seen & ~attn_mask.float().isneginf()
    p = scores.where(is_seen, -torch.inf).softmax(-1).where(is_seen, 0)
    return weigh(p, value.float(), multiplier, pv_ranges).to(value.dtype)


def weigh(
    p: Tensor, value: Tensor, multiplier: ArithmeticLike, ranges: Tensor | None = None
) -> Tensor:
    """The probabilities p[..., L, S] by value[..., S, V], in float32."""
    arithmetic = Arithmetic(multiplier)._between_activations()
    m, formats = arithmetic.effective_multiplier, arithmetic.formats
    p, value, is_kept = p.float(), value.float(), (p != 0)[..., None]
    if formats is None:
        return _sum(m(p[..., None], value[..., None, :, :]).where(is_kept, 0).mT, arithmetic)

    p_range, v_range = (None, None) if ranges is None else ranges
    v_scale, v_zero = _scales(arithmetic, 1, value, value.dim() - 1, v_range)
    folded, out_scale = p, v_scale[..., :1, :]
    if formats[1].per == "row":  # Each key's own scale is folded into its probabilities.
        arithmetic = arithmetic.replace(input_format=formats[0]._with(formats[0].name, "row"))
        folded, out_scale, p_range = p * v_scale.mT, torch.ones_like(out_scale), None
    p_scale, p_zero = _scales(arithmetic, 0, folded, p.dim() - 1, p_range)
    a = quantizer.encode(folded, p_scale, p_zero, formats[0].limits).codes.long()[..., None]
    b = quantizer.encode(value, v_scale, v_zero, formats[1].limits).codes.long()[..., None, :, :]
    a_zero, b_zero = p_zero.long()[..., None], v_zero.long()[..., None, :, :]
    raw = _sum(m(a, b).where(is_kept, 0).mT, arithmetic)
    terms = a_zero * b_zero - b_zero * a - a_zero * b
    is_finite = p.isfinite()[..., None] & value.isfinite().all(-1)[..., None, :, None]
    out = p_scale * out_scale * sums.with_overflows(raw + terms.where(is_kept, 0).sum(-2), raw)
    return out.where((is_finite | ~is_kept).all(-2), torch.nan)


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    arithmetic: Arithmetic,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    input_range: Tensor | None,
    weight_range: Tensor | None,
) -> Tensor:
    axes, patches = len(stride), pad(input, [side for side in padding[::-1] for _ in range(2)])
    for dim, (taps, step, gap) in enumerate(
        zip(weight.shape[2:], stride, dilation, strict=True), 2
    ):
        patches = patches.unfold(dim, (taps - 1) * gap + 1, step)[..., ::gap]
    patches = patches.movedim(1, 1 + axes).flatten(1 + axes)
    by_image = tuple(s[:, None] for s in _scales(arithmetic, 0, input.flatten(1), 1, input_range))
    x = _Rows(patches.flatten(1, axes), by_image)
    w = _Rows(weight.flatten(1), _scales(arithmetic, 1, weight.flatten(1), 1, weight_range))
    out = _by_groups(x, w, bias, groups, weight.shape[2:].numel(), arithmetic)
    return torch.unflatten(out.mT, -1, patches.shape[1:-1])


def _reaching(
    size: int, taps: int, stride: int, padding: int, added: int, dilation: int
) -> list[list[tuple[int, int]]]:
    """For each output along an axis of a transposed convolution, its inputs with their taps."""
    outputs = (size - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding + added
    pairs = [(i, k) for k in range(taps) for i in range(size)]
    return [
        [(i, k) for i, k in pairs if i * stride + k * dilation - padding == output]
        for output in range(outputs)
    ]


def _by_groups(
    x: _Rows, w: _Rows, bias: Tensor | None, groups: int, taps: int, arithmetic: Arithmetic
) -> Tensor:
    """Each group of w's rows takes its own share of x's columns."""
    outs, rows = [], torch.arange(len(w.values)).chunk(groups)
    for columns, own in zip(x.values.tensor_split(groups, dim=-1), rows, strict=True):
        filters = _Rows(w.values[own], tuple(s[own] for s in w.scales))
        own_bias = None if bias is None else bias[own]
        operands = (
            _in_order(each, taps, arithmetic) for each in (_Rows(columns, x.scales), filters)
        )
        outs.append(_contract(next(operands), next(operands), own_bias, arithmetic))
    return torch.cat(outs, dim=-1)


def _scales(
    arithmetic: Arithmetic, operand: int, values: Tensor, dims: int, range: Tensor | None
) -> tuple[Tensor, ...]:
    """The scale and the zero point of each row: the format's own, or those that fit a range."""
    if arithmetic.formats is None:
        return ()
    format, rows = arithmetic.formats[operand], values.shape[:dims]
    scale, zero_point = format.scale, format.zero_point
    if scale is None or zero_point is None:
        pairs = ranges(values, dims if format.per == "row" else 0) if range is None else range
        scale, zero_point = quantizer.fit_scales(pairs, format.limits, bool(format.asymmetric))
    by_row = (s.to(values.device).flatten().expand(rows.numel()) for s in (scale, zero_point))
    return tuple(s.reshape(*rows, 1) for s in by_row)


def _sum(products: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Along the last dimension, through the accumulator."""
    found = sums.accumulate(
        products, arithmetic.accumulator, arithmetic.effective_multiplier.signed
    )
    return found if products.is_floating_point() else sums.as_integers(found)


def _in_order(rows: _Rows, taps: int, arithmetic: Arithmetic) -> _Rows:
    """Rows of (channel, tap), in the order in which the accumulator takes them."""
    if (
        arithmetic.accumulator is None
        or arithmetic.accumulator.order != "channels_last"
        or not taps
    ):
        return rows
    return rows._replace(values=torch.unflatten(rows.values, -1, (-1, taps)).mT.flatten(-2))


def _contract(x: _Rows, w: _Rows, bias: Tensor | None, arithmetic: Arithmetic) -> Tensor:
    m, formats = arithmetic.effective_multiplier, arithmetic.formats
    if formats is None:
        dtype = torch.promote_types(x.values.dtype, torch.float32)
        dtype = dtype if arithmetic._modelled is None else torch.float32
        products = m(x.values.to(dtype)[..., None, :], w.values.to(dtype)[..., None, :, :])
        out = _sum(products, arithmetic)
    else:
        p = quantizer.encode(x.values, x.scales[0], x.scales[1], formats[0].limits)
        q = quantizer.encode(w.values, w.scales[0], w.scales[1], formats[1].limits)
        x_zero, w_zero = p.zero_point.long(), q.zero_point.long().mT
        raw = int_linear(p.codes, q.codes, arithmetic)
        bracket = (
            raw
            - w_zero * p.codes.sum(-1, keepdim=True)
            - x_zero * q.codes.sum(-1, keepdim=True).mT
            + p.codes.shape[-1] * x_zero * w_zero
        )
        x_finite, w_finite = (rows.values.isfinite().all(-1, keepdim=True) for rows in (x, w))
        out = p.scale * q.scale.mT * sums.with_overflows(bracket, raw)
        out = out.where(x_finite & w_finite.mT, torch.nan)
    return (out if bias is None else out + bias.to(out.dtype)).to(x.values.dtype)
