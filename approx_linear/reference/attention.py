"""Attention, and its product of probabilities and values."""

import math

import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic, ArithmeticLike, blocks, quantizer, sums
from approx_linear.reference.products import (
    by_blocks,
    matmul,
    scales_of,
    summed,
)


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
        return summed(m(p[..., None], value[..., None, :, :]).where(is_kept, 0).mT, arithmetic)

    p_range, v_range = (None, None) if ranges is None else ranges
    if arithmetic._is_blocked:
        return _weigh_by_blocks(p, value, arithmetic, p_range, v_range)
    v_scale, v_zero = scales_of(arithmetic, 1, value, value.dim() - 1, v_range)
    folded, out_scale = p, v_scale[..., :1, :]
    if formats[1].per == "row":  # Each key's own scale is folded into its probabilities.
        arithmetic = arithmetic.replace(input_format=formats[0]._with(formats[0].name, "row"))
        folded, out_scale, p_range = p * v_scale.mT, torch.ones_like(out_scale), None
    p_scale, p_zero = scales_of(arithmetic, 0, folded, p.dim() - 1, p_range)
    a = quantizer.encode(folded, p_scale, p_zero, formats[0].limits).codes.long()[..., None]
    b = quantizer.encode(value, v_scale, v_zero, formats[1].limits).codes.long()[..., None, :, :]
    a_zero, b_zero = p_zero.long()[..., None], v_zero.long()[..., None, :, :]
    raw = summed(m(a, b).where(is_kept, 0).mT, arithmetic)
    terms = a_zero * b_zero - b_zero * a - a_zero * b
    is_finite = p.isfinite()[..., None] & value.isfinite().all(-1)[..., None, :, None]
    out = p_scale * out_scale * sums.with_overflows(raw + terms.where(is_kept, 0).sum(-2), raw)
    return out.where((is_finite | ~is_kept).all(-2), torch.nan)


def _weigh_by_blocks(
    p: Tensor, value: Tensor, arithmetic: Arithmetic, p_range: Tensor | None, v_range: Tensor | None
) -> Tensor:
    """A value's blocks run along its features, and each has its own folded probabilities."""
    assert arithmetic.formats is not None
    p_format, format = arithmetic.formats
    v_scales = scales_of(arithmetic, 1, value, value.dim() - 1, v_range)
    v = blocks.quantize(value, format._scheme, v_scales)
    steps = v.step.expand(*value.shape[:-1], v.step.shape[-1] if v.step.dim() else 1)
    scale = value.new_ones(())
    if format._varies_by_row:
        arithmetic = arithmetic.replace(input_format=p_format._with(p_format.name, "row"))
        p_range = None
    elif v_scales:
        scale = v_scales[0].flatten()[0]
    # The sums have the blocks of the format, but all of them one scale.
    count = -(-p.shape[-1] // (format.block or p.shape[-1]))
    scales, scheme = scale.expand(count), format._scheme._replace(rule="given")
    outs = []
    for index, codes in enumerate(v.codes.split(format.block or value.shape[-1], -1)):
        folded = (p * (steps[..., None, :, index] / scale)).where(p != 0, 0)
        p_scales = scales_of(arithmetic, 0, folded, p.dim() - 1, p_range)
        x = blocks.quantize(folded, p_format._scheme, p_scales)
        w = blocks.BlockQuantized(codes.mT, scales, torch.zeros_like(scales).int(), scheme)
        outs.append(by_blocks(x, w, arithmetic))
        if format.asymmetric:
            zeros = w._replace(codes=v.zero_point[..., None, :, index])
            exact = Arithmetic("exact", input_format=p_format, weight_format=format)
            outs[-1] = outs[-1] - by_blocks(x, zeros, exact)
    return torch.cat(outs, dim=-1)
