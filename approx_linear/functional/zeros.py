"""A contraction in which the zeros of the first operand contribute nothing.

The kernels multiply every pair. So the products of the zeros, `m(0, w)`, are taken out of the sums
again, as exact integers and before any scale applies. A modelled sum cannot be undone like that, so
there the zeros select an added row of the table, which gives 0.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from approx_linear.arithmetic import Operand, resolve
from approx_linear.arithmetic.sums import with_overflows
from approx_linear.formats.codes import all_codes, is_wide
from approx_linear.functional import gradients, operators
from approx_linear.functional.codes import encode
from approx_linear.functional.contraction import bind
from approx_linear.functional.settings import Settings
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.builtin import exact_name
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.compiled import CompiledFloat


def absorbs(m: Multiplier) -> bool:
    """Whether `m(0, w)` is 0 for every finite w. Traceable."""
    m._circuit.note("absorbs_zero", is_absorbing)
    found: bool = m._circuit.absorbs_zero  # type: ignore[attr-defined]
    return found


def is_absorbing(circuit: Circuit) -> bool:
    if circuit.is_float:  # Only a C model is handed its zeros.
        return not isinstance(circuit, CompiledFloat)
    w = torch.from_numpy(all_codes(circuit.bits[1], circuit.signs[1])).long()
    return not circuit.multiply(torch.zeros_like(w), w).any()


def contract(
    x: Operand,
    w: Operand,
    is_zero: Tensor,
    zero_points: Tensor | None,
    settings: Settings,
    dtype: torch.dtype,
) -> Tensor:
    """x[G, M, K] by the codes w[G, N, K], which have one scale, without the products `is_zero`.

    `zero_points` is None, or [G, 1, K] in place of w's own.
    """
    m = settings.arithmetic._effective
    if x.zero_point is None and zero_points is None and absorbs(m):
        return bind(x, w, settings).run(x.values, None, None, dtype)

    assert x.scale is not None
    assert w.scale is not None
    assert w.codes is not None
    groups, rows, depth = x.values.shape
    by_row = (1, 1, 1) if x.format is None or x.scale.numel() == 1 else (groups, rows, 1)
    codes = encode(x._replace(values=x.values.flatten(0, 1)), m).view(groups, rows, depth)
    if x.zero_point is not None:
        codes = codes.masked_fill_(is_zero, 0)
    if w.zero_point is not None:
        zero_points = w.zero_point.expand(groups, 1, depth)
    exact = resolve(exact_name(m.bits, m.signs))
    assert isinstance(exact, Multiplier)

    def sums(a: Tensor, b: Tensor, by: Multiplier = exact, *how: Any) -> Tensor:
        operands = Operand(a, x.format), Operand(b, w.format)
        return operators.contract(*operands, None, None, by, torch.int64, *how)

    accumulator = settings.arithmetic._modelled
    is_gated = accumulator is not None and not absorbs(m)
    if is_gated:
        raw = _gated_sums(codes, w.codes, is_zero, settings)
    else:
        raw = sums(codes, w.codes, m, settings.kernel_index, accumulator)
    bracket = raw
    with operators.uncounted():
        if zero_points is not None:
            zero_points = zero_points.to(w.codes.dtype)
            bracket = bracket - sums(codes, zero_points)
        if x.zero_point is not None:
            is_kept = (~is_zero).to(codes.dtype)
            kept = sums(is_kept, w.codes)
            kept = kept if zero_points is None else kept - sums(is_kept, zero_points)
            bracket = bracket - x.zero_point.view(by_row) * kept
        if not is_gated and not absorbs(m):  # float64 holds these sums exactly.
            idle = sums(codes.new_zeros(1, 1), w.codes.reshape(-1, 1), m).view(w.codes.shape)
            bracket = bracket - (is_zero.double() @ idle.double().mT).long()
    # The operator makes NaN of a row with NaN or Inf, and so does its sum times 0.
    scale = torch.add(x.scale.view(by_row) * w.scale, x.values.sum(2, keepdim=True), alpha=0)
    overflows = accumulator is not None and accumulator.family == "float"
    out = scale * (with_overflows(bracket, raw) if overflows else bracket.float())
    # Compiled by torch 2.11, a Function that ends in a cast that does nothing gets no gradient.
    return out if out.dtype is dtype else out.to(dtype)


def refuse_modelled_sum(settings: Settings) -> NoReturn:
    m, accumulator = settings.arithmetic._effective, settings.arithmetic._modelled
    raise ValueError(
        f"{m.name!r} may give a product for a probability of 0, which the accumulator "
        f"'{accumulator}' would keep of a masked key; use its .skip_zeros(), or an exact sum in pv"
    )


def _gated_sums(x: Tensor, w: Tensor, is_zero: Tensor, settings: Settings) -> Tensor:
    m, accumulator = settings.arithmetic._effective, settings.arithmetic._modelled
    if is_wide(m.bits):
        refuse_modelled_sum(settings)
    m._circuit.note("gated", _gated)
    gated: Multiplier = m._circuit.gated  # type: ignore[attr-defined]
    rows = (x.to(torch.int16) & 255).masked_fill_(is_zero, -1 if m.signs[0] else 256)
    operands = Operand(rows), Operand(w.to(torch.int16))
    return operators.contract(*operands, None, None, gated, torch.int64, 0, accumulator)


def _gated(circuit: Circuit) -> Multiplier:
    """A table whose first operand is a byte's bit pattern, and a ninth bit that makes 0."""
    table = circuit.table().repeat(256 >> circuit.bits[0], 1)
    return Multiplier.from_table(torch.cat([table, torch.zeros_like(table)]), circuit.signs)


def float_products(x: Tensor, w: Tensor, m: Multiplier, dtype: torch.dtype) -> Tensor:
    """What the zeros of x[G, M, K] add to its contraction with w[G, N, K] by a float multiplier."""
    column = w.detach().to(dtype).reshape(-1, 1)
    with operators.uncounted():
        idle = operators.contract(
            Operand(column.new_zeros(1, 1)), Operand(column), None, None, m, dtype
        )
        return (x.to(dtype) == 0).to(dtype) @ idle.view(w.shape).mT


def weight_gradient(
    grad: Tensor, x: Operand, w: Operand, is_zero: Tensor, settings: Settings
) -> Tensor:
    """What the zeros of x add to the gradient of w, where an estimator's slope at zero is not 0."""
    assert x.scale is not None
    (groups, rows, depth), columns = x.values.shape, w.values.shape[1]
    zero_point = None if x.zero_point is None else x.zero_point[:1]
    row = Operand(grad.new_zeros(groups, 1, depth), x.format, x.scale.new_ones(1), zero_point)
    ones, m = grad.new_ones(groups, 1, columns), settings.arithmetic._effective
    _, slopes = gradients.backward(ones, row, w, None, m, settings.gradient, (False, True))
    assert slopes is not None
    scale = x.scale if x.scale.numel() == 1 else x.scale.view(groups, rows, 1)
    return slopes * ((grad * scale).mT @ is_zero.float())
