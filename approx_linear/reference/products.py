"""Sums of products, and the layers that are one matrix product."""

from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic, ArithmeticLike, Format, blocks, quantizer, sums
from approx_linear.arithmetic.blocks import BlockQuantized
from approx_linear.arithmetic.quantizer import Quantized
from approx_linear.arithmetic.quantizer import find_ranges as ranges

_PRODUCTS_AT_ONCE = 1 << 22


class Rows(NamedTuple):
    """Real values [..., rows, K], with a scale and a zero point that broadcast against them."""

    values: Tensor
    scales: tuple[Tensor, ...]
    """Empty for unscaled floats, and for blocks that find their own."""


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
    return torch.cat([summed(products, arithmetic) for products in parts], dim=-2)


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
    x = Rows(rows, scales_of(arithmetic, 0, rows, 1, input_range))
    w = Rows(weight, scales_of(arithmetic, 1, weight, 1, weight_range))
    return contract(x, w, bias, arithmetic).reshape(*input.shape[:-1], weight.shape[0])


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
    x = Rows(first, scales_of(arithmetic, 0, first, first.dim() - 1, input_range))
    w = Rows(second, scales_of(arithmetic, 1, second, second.dim() - 1, other_range))
    return contract(x, w, None, arithmetic)


def scales_of(
    arithmetic: Arithmetic, operand: int, values: Tensor, dims: int, range: Tensor | None
) -> tuple[Tensor, ...]:
    """The scale and the zero point of each row: the format's own, or those that fit a range."""
    if arithmetic.formats is None:
        return ()
    format, rows = arithmetic.formats[operand], values.shape[:dims]
    scale, zero_point = format.scale, format.zero_point
    if not format._takes_per:
        found = format._scales(values)
        return tuple(s.expand(*rows, 1) if s.dim() == 0 else s for s in found)
    if scale is None or zero_point is None:
        pairs = ranges(values, dims if format.per == "row" else 0) if range is None else range
        scale, zero_point = blocks.fit_scales(pairs, format._scheme)
    by_row = (s.to(values.device).flatten().expand(rows.numel()) for s in (scale, zero_point))
    return tuple(s.reshape(*rows, 1) for s in by_row)


def summed(products: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Along the last dimension, through the accumulator."""
    found = sums.accumulate(
        products, arithmetic.accumulator, arithmetic.effective_multiplier.signed
    )
    return found if products.is_floating_point() else sums.as_integers(found)


def contract(x: Rows, w: Rows, bias: Tensor | None, arithmetic: Arithmetic) -> Tensor:
    m, formats = arithmetic.effective_multiplier, arithmetic.formats
    if formats is None:
        dtype = torch.promote_types(x.values.dtype, torch.float32)
        dtype = dtype if arithmetic._modelled is None else torch.float32
        products = m(x.values.to(dtype)[..., None, :], w.values.to(dtype)[..., None, :, :])
        out = summed(products, arithmetic)
    elif arithmetic._is_blocked:
        first = blocks.quantize(x.values, formats[0]._scheme, x.scales)
        out = by_blocks(first, blocks.quantize(w.values, formats[1]._scheme, w.scales), arithmetic)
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


def by_blocks(x: BlockQuantized, w: BlockQuantized, arithmetic: Arithmetic) -> Tensor:
    """Each block's sum joins the float32 total by one fused multiply-add, in the order of K."""
    m, depth = arithmetic.effective_multiplier, x.codes.shape[-1]
    length = min(x.scheme.block or depth, w.scheme.block or depth) or 1
    total = x.codes.new_zeros((*x.codes.shape[:-1], w.codes.shape[-2]), dtype=torch.float32)
    for start in range(0, depth, length):
        (p, x_step, x_zero), (q, w_step, w_zero) = (_block(o, start, length) for o in (x, w))
        if m.is_float:
            own = summed(m((p - x_zero)[..., None, :], (q - w_zero)[..., None, :, :]), arithmetic)
        else:
            p, q, x_zero, w_zero = (each.long() for each in (p, q, x_zero, w_zero))
            raw = int_linear(p, q, arithmetic)
            terms = (
                p.sum(-1, keepdim=True) * w_zero.mT + x_zero * (q - w_zero).sum(-1)[..., None, :]
            )
            own = sums.with_overflows(raw - terms, raw)
        total = sums.fused_multiply_add(own, x_step * w_step.mT, total)
    return total


def _block(operand: BlockQuantized, start: int, length: int) -> tuple[Tensor, ...]:
    """What its codes stand for, and each row's step and zero point."""
    codes, (element, _, block, _) = operand.codes[..., start : start + length], operand.scheme
    index, by_row = start // block if block else 0, (*codes.shape[:-1], 1)
    numbers = (torch.atleast_1d(s)[..., index, None] for s in (operand.step, operand.zero_point))
    return blocks.decode(codes, element), *(s.expand(by_row) for s in numbers)
