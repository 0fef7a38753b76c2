"""The gradients of the approximate products. docs/retraining.md derives them.

Both functions take the operands as the operators do, and return each gradient that `needs` asks
for in its operand's dtype and layout. A float multiplier has no ranges.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from approx_linear.functional.gradients import approximate, lookup, mapped, tables
from approx_linear.functional.gradients.estimators import Gradient, check_gradient, resolve
from approx_linear.functional.gradients.operand import Gradients, Operand
from approx_linear.multipliers import Multiplier

__all__ = ["Gradient", "check_gradient", "conv2d_backward", "linear_backward"]


def linear_backward(
    grad: Tensor,
    x: Tensor,
    x_range: Tensor | None,
    w: Tensor,
    w_range: Tensor | None,
    multiplier: Multiplier,
    gradient: Gradient,
    needs: tuple[bool, bool],
) -> Gradients:
    """The gradients of x[..., K] and w[N, K], or of x[G, M, K] and w[G, N, K]."""
    grad, first, second = _operands(grad, x, x_range, w, w_range, multiplier)
    estimator = resolve(gradient, multiplier)
    if estimator.name == "ste":
        grads = mapped.linear(grad, first, second, (None, None), needs)
    elif estimator.name == "approximate":
        grads = approximate.linear(grad, first, second, multiplier, needs)
    else:
        method = mapped.linear if estimator.name == "slope" else lookup.linear
        pair = tables.for_estimator(estimator, multiplier, x.device)
        grads = method(grad, first, second, pair, needs)
    return first.masked(grads[0]), second.masked(grads[1])


def conv2d_backward(
    grad: Tensor,
    x: Tensor,
    x_range: Tensor | None,
    w: Tensor,
    w_range: Tensor | None,
    multiplier: Multiplier,
    gradient: Gradient,
    window: Sequence[int],
    groups: int,
    needs: tuple[bool, bool],
) -> Gradients:
    """The gradients of x[B, C, H, W] and w[N, C / groups, kH, kW]."""
    grad, first, second = _operands(grad, x, x_range, w, w_range, multiplier)
    estimator = resolve(gradient, multiplier)
    if estimator.name == "ste":
        grads = mapped.conv2d(grad, first, second, (None, None), window, groups, needs)
    elif estimator.name == "approximate":
        grads = approximate.conv2d(grad, first, second, multiplier, window, groups, needs)
    else:
        method = mapped.conv2d if estimator.name == "slope" else lookup.conv2d
        pair = tables.for_estimator(estimator, multiplier, x.device)
        grads = method(grad, first, second, pair, window, groups, needs)
    return first.masked(grads[0]), second.masked(grads[1])


def _operands(
    grad: Tensor,
    x: Tensor,
    x_range: Tensor | None,
    w: Tensor,
    w_range: Tensor | None,
    multiplier: Multiplier,
) -> tuple[Tensor, Operand, Operand]:
    if x_range is not None and grad.dtype == torch.float64:
        grad = grad.float()
    (x_bits, w_bits), signs = multiplier.bits, multiplier.signs
    return grad, Operand(x, x_range, x_bits, signs[0]), Operand(w, w_range, w_bits, signs[1])
