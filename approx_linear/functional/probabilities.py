"""The product of attention's probabilities and values. docs/arithmetic.md defines it.

It differs from any other matrix product in two ways, which keep later tokens out of earlier
outputs. A probability that is exactly 0 contributes nothing. And a scale for each row of the second
operand is one for each key, which is folded into the probabilities.
"""

import warnings
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from approx_linear.arithmetic import Format, Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional import block_values, gradients, operators, zeros
from approx_linear.functional.codes import encode
from approx_linear.functional.contraction import (
    check_first_order,
    check_unbatched,
    is_recorded,
    multiply,
    multiply_exactly,
    scales_of,
)
from approx_linear.functional.gradients.estimators import resolve
from approx_linear.functional.settings import Settings
from approx_linear.functional.site import Site

# The most keys with which each layer's range has been checked on a GPU.
_checked: WeakKeyDictionary[Settings, int] = WeakKeyDictionary()


class Values(NamedTuple):
    """Value vectors that are quantised once, for any number of blocks of probabilities."""

    w: Operand
    """As [G, V, S], with one scale. That is 1 if each key has its own."""
    factors: Tensor | None = None
    """[G, 1, S]: what each key's probabilities are multiplied by. NaN if its value has no codes."""
    zero_points: Tensor | None = None
    """[G, 1, S], if each key has its own."""

    def first(self, keys: int) -> "Values":
        w, factors, zero_points = self
        if keys == w.values.shape[2]:
            return self
        codes, factors, zero_points = (
            None if each is None else each[..., :keys] for each in (w.codes, factors, zero_points)
        )
        return Values(w._replace(values=w.values[..., :keys], codes=codes), factors, zero_points)


def needs_range(site: Site) -> bool:
    """Whether no probability can be quantised before the range of them all is known."""
    formats = site.settings.arithmetic._formats
    if formats is None:
        return False
    is_fitted = formats[0]._follows_range and not formats[1]._varies_by_row
    return site.moves or (is_fitted and site.stored is None)


def find_scales(site: Site, extent: Tensor, value: Tensor) -> tuple[Scales | None, Scales | None]:
    """The one scale of all probabilities, if there is one, and the scales of value[G, S, V].

    Where `needs_range`, `extent` must have the range of the probabilities.
    """
    formats = site.settings.arithmetic._formats
    if formats is None:
        return None, None
    check_formats(formats)
    p_scales, v_scales = site.stored_scales(extent, value)
    if formats[1]._varies_by_row:
        if formats[0]._given is not None:
            raise ValueError(
                f"the probabilities have the format '{formats[0]}', but each key's own scale is "
                "folded into them; give them no scale, or give the values per=tensor"
            )
        p_scales = None
    elif p_scales is None and formats[0].per == "tensor":
        p_scales = scales_of(extent, formats[0], 0, "the probabilities")
    return p_scales, v_scales or scales_of(value, formats[1], 2, "the values")


def check_formats(formats: tuple[Format, Format]) -> None:
    for format in formats:
        if format._given is not None and (format.per == "row" or format._given.count > 1):
            raise ValueError(
                f"attention has the format '{format}', but its rows are tokens, which differ from "
                "call to call; give one scale, or pass per_token=True"
            )


def prepare(site: Site, value: Tensor, scales: Scales | None) -> Values:
    """Quantises value[G, S, V]."""
    arithmetic = site.settings.arithmetic
    if arithmetic._formats is None or scales is None:
        return Values(Operand(value.mT))
    if arithmetic._is_blocked:
        return Values(*block_values.prepare(site, value, scales))
    if value.dtype is torch.float64 and not site.in_float:
        value = value.float()
    (scale, zero_point), format, (groups, keys, _) = scales, arithmetic._formats[1], value.shape
    rows = value.detach().flatten(0, 1)
    codes = encode(Operand(rows, format, scale, zero_point), arithmetic._effective)
    codes, one = codes.view(value.shape).mT, scale.new_ones(1)
    # A sum times 0 is NaN where a value is not finite, and takes fewer launches than isfinite.
    sums = rows.sum(1, dtype=torch.float32)
    factors = torch.add(scale if format.per == "row" else one, sums, alpha=0).view(groups, 1, keys)
    if format.per == "tensor":
        return Values(Operand(value.mT, format, scale, zero_point, codes), factors)
    zero_points = None if zero_point is None else zero_point.view(groups, 1, keys)
    return Values(Operand(value.mT, format, one, None, codes), factors, zero_points)


def weigh(
    site: Site,
    p: Tensor,
    scales: Scales | None,
    values: Values,
    dtype: torch.dtype,
    may_be_negative: bool = False,
) -> Tensor:
    """p[G, M, S] by the values. Without `scales`, each row of p gets its own.

    A model's own code may have mixed its probabilities into negative numbers.
    """
    settings, w = site.settings, values.w
    m, formats = settings.arithmetic._effective, settings.arithmetic._formats
    if settings.arithmetic._is_blocked and values.factors is not None:
        return block_values.weigh(site, p, scales, w, values.factors, values.zero_points, dtype)
    if formats is None or values.factors is None:
        x = Operand(p)
    else:
        p = p if site.in_float else p.float()
        is_zero = p == 0
        folded = (p.detach() * values.factors).masked_fill_(is_zero, 0)
        scale, zero_point = scales or operators.scales(folded, 2, formats[0])
        starts_at_zero = scales is None and not (may_be_negative or formats[0].signed)
        x = Operand(folded, formats[0], scale, None if starts_at_zero else zero_point)

    if site.in_float:
        out = multiply_exactly(p.to(w.values.dtype), w.values, None, None)
    elif x.format is None:
        if settings.arithmetic._modelled is not None and not zeros.absorbs(m):
            zeros.refuse_modelled_sum(settings)
        out = multiply(x, w, None, None, settings, dtype)
        out = out if zeros.absorbs(m) else out - zeros.float_products(p, w.values, m, dtype)
    elif is_recorded(p, w.values):
        held = (x.values, is_zero, *x[2:4], *w[2:], *values[1:])
        out = _Weigh.apply(p, w.values, *held, settings, dtype)
    else:
        out = zeros.contract(x, w, is_zero, values.zero_points, settings, dtype)

    if site.report is not None:
        if x.format is not None:  # Ranges are calibrated on the values, which must not be folded.
            rows = x._replace(values=x.values.flatten(0, 1))
            x = x._replace(values=p, codes=encode(rows, m).view(p.shape))
        site.report(x, w, out)
    return out


def may_be_diffuse(site: Site, keys: int, like: Tensor, scales: Scales | None) -> bool:
    """Whether to call `warn_if_diffuse`. It waits for a GPU, so only longer rows ask again."""
    settings, formats = site.settings, site.settings.arithmetic._formats
    if scales is None or formats is None or formats[0].is_float or torch.compiler.is_compiling():
        return False
    if (
        keys <= formats[0].limits[1]
        or type(like) is not Tensor
        or like.is_meta
        or like.numel() == 0
    ):
        return False
    if like.is_cuda and not site.in_float:
        return (
            keys >= 2 * _checked.get(settings, 0) and not torch.cuda.is_current_stream_capturing()
        )
    return True


def warn_if_diffuse(site: Site, p: Tensor, scales: Scales | None) -> None:
    """Warns if one scale for all probabilities rounds most of a row's weight to zero."""
    if not may_be_diffuse(site, p.shape[-1], p, scales):
        return
    formats = site.settings.arithmetic._formats
    assert scales is not None
    assert formats is not None
    if p.is_cuda and not site.in_float:
        _checked[site.settings] = p.shape[-1]
    p = p.detach()
    lost = p.where(p.abs() <= scales[0] / 2, 0).sum(-1, dtype=torch.float32)
    if (lost > 0.5).any():
        warnings.warn(
            f"attention has one {formats[0].name} scale for all its probabilities, which rounds "
            "most of a long, diffuse row to zero; pass per_token=True to give each row its own",
            stacklevel=2,
        )


class _Weigh(torch.autograd.Function):
    """The operands come in pieces, as for `ContractionFunction`."""

    @staticmethod
    def forward(
        ctx: Any,
        p: Tensor,
        value: Tensor,
        folded: Tensor,
        is_zero: Tensor,
        p_scale: Tensor,
        p_zero_point: Tensor | None,
        scale: Tensor,
        zero_point: Tensor | None,
        codes: Tensor,
        factors: Tensor,
        zero_points: Tensor | None,
        settings: Settings,
        dtype: torch.dtype,
    ) -> Tensor:
        first, second = (folded, p_scale, p_zero_point), (value, scale, zero_point, codes)
        ctx.save_for_backward(*first, *second, is_zero, factors, zero_points)
        ctx.settings = settings
        x, w = _assemble(settings, first, second)
        return zeros.contract(x, w, is_zero, zero_points, settings, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings, saved, needs = ctx.settings, ctx.saved_tensors, ctx.needs_input_grad[:2]
        m, gradient = settings.arithmetic._effective, settings.gradient
        check_first_order(m)
        check_unbatched(grad)
        x, w = _assemble(settings, saved[:3], saved[3:7])
        is_zero, factors, zero_points = saved[7:]
        assert w.format is not None
        dtype, is_folded, grad = w.values.dtype, w.format.per == "row", grad.float()
        # With their scales folded away, the codes themselves are the second operand.
        w = w._replace(values=w.quantized().codes.float() if is_folded else w.values, codes=None)
        grad_p, grad_v = gradients.backward(grad, x, w, None, m, gradient, needs)
        if grad_p is not None:
            if zero_points is not None:
                grad_p = grad_p - grad.sum(2, keepdim=True) * zero_points
            grad_p = (grad_p * factors).masked_fill(is_zero, 0)
        if grad_v is not None:
            if resolve(gradient, m).name not in ("ste", "approximate"):
                grad_v = grad_v - zeros.weight_gradient(grad, x, w, is_zero, settings)
            grad_v = (grad_v / factors if is_folded else grad_v).to(dtype)
        return grad_p, grad_v, *[None] * 11


def _assemble(settings: Settings, first: Any, second: Any) -> tuple[Operand, Operand]:
    formats = settings.arithmetic._formats
    assert formats is not None
    return Operand(first[0], formats[0], *first[1:]), Operand(second[0], formats[1], *second[1:])
