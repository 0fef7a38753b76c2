"""Attention's probabilities by its values, where a format has blocks or floats.

A block of keys that shared a scale would let a later token change an earlier output. So a value's
blocks run along its features, and their scales are folded into the probabilities, as one for each
key is. Each block of features is then a product of its own.
"""

import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic, Format, Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional import operators, zeros
from approx_linear.functional.codes import encode_blocks
from approx_linear.functional.contraction import multiply, multiply_exactly, scales_of
from approx_linear.functional.settings import Settings
from approx_linear.functional.site import Site


def prepare(site: Site, value: Tensor, scales: Scales) -> tuple[Operand, Tensor, Tensor | None]:
    """From value[G, S, V]: codes [G, V, S], and factors and zero points [G, blocks, S]."""
    arithmetic, (groups, keys, features) = site.settings.arithmetic, value.shape
    assert arithmetic._formats is not None
    p_format, format = arithmetic._formats
    has_zero_point = p_format.asymmetric and (p_format.signed or p_format._given is not None)
    if has_zero_point or not zeros.absorbs(arithmetic._effective):
        raise ValueError(
            f"attention's probabilities and values have '{arithmetic}', but with blocks or floats "
            "a masked key must drop out by itself; give the probabilities no zero point, and "
            "choose a multiplier that gives 0 for 0, as m.skip_zeros() does, or plain integer "
            "formats"
        )
    rows = encode_blocks(Operand(value.flatten(0, 1), format, *scales))
    assert rows.scale is not None
    assert rows.codes is not None
    blocks = -(-features // format.block) if format.block else 1

    def by_key(numbers: Tensor) -> Tensor:
        return numbers.expand(groups * keys, blocks).reshape(groups, keys, blocks).mT

    factors, codes = by_key(rows.scale), rows.codes.view(value.shape).mT
    zero_points = None if rows.zero_point is None else by_key(rows.zero_point)
    scale = scales[0] if format.per == "tensor" and not format._varies_by_row else None
    if scale is not None:  # Only a NaN is left of it.
        factors = factors / scale
    one = factors.new_ones(1) if scale is None else scale
    return Operand(value.mT, format, one, None, codes), factors, zero_points


def weigh(
    site: Site,
    p: Tensor,
    scales: Scales | None,
    w: Operand,
    factors: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """p[G, M, S] by the values. Without `scales`, each row of p gets its own."""
    formats = site.settings.arithmetic._formats
    assert formats is not None
    assert w.codes is not None
    width, outs = formats[1].block or max(w.values.shape[1], 1), []
    parts = w.values.split(width, 1), w.codes.split(width, 1), factors.split(1, 1)
    for index, (values, codes, factor) in enumerate(zip(*parts, strict=False)):
        folded = (p.float() * factor).masked_fill(p == 0, 0)
        own = scales or scales_of(folded, _by_row(formats[0]), 2, "the probabilities")
        x = encode_blocks(Operand(folded.flatten(0, 1), formats[0], *own))._replace(values=folded)
        part = w._replace(values=values, codes=codes)
        if site.in_float:
            out = multiply_exactly(p.to(values.dtype), values, None, None)
        elif zero_points is None:
            unfolded = part._replace(values=values / factor)
            out = multiply(x, unfolded, None, None, site.settings, dtype)
        else:
            zero = zero_points[:, index, None]
            steps = zero * w.scale  # type: ignore[operator]
            unfolded = part._replace(values=values / factor + steps)
            out = multiply(x, unfolded, None, None, site.settings, torch.float32)
            offsets = part._replace(values=steps, codes=zero.to(codes.dtype))
            out = (out - _exactly(x, offsets)).to(dtype)
        if site.report is not None:  # Ranges are calibrated on values that are not folded.
            site.report(x._replace(values=p), part, out)
        outs.append(out)
    return torch.cat(outs, dim=2)


def _exactly(x: Operand, w: Operand) -> Tensor:
    """With exact products and sums, which count as no MACs."""
    exact = Settings(Arithmetic("exact", input_format=x.format, weight_format=w.format))
    with operators.uncounted():
        return multiply(x, w, None, None, exact, torch.float32)


def _by_row(format: Format) -> Format:
    return format if format._given is not None else format._with(format.name, "row")
