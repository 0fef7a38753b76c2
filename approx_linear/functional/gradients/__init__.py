"""The gradients of the approximate products. docs/retraining.md derives them."""

from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import Operand
from approx_linear.functional.gradients import (
    approximate,
    derivatives,
    lookup,
    lowered,
    mapped,
    stacked,
)
from approx_linear.functional.gradients.elements import Gradients, masked
from approx_linear.functional.gradients.estimators import Gradient, check_gradient, resolve
from approx_linear.functional.window import AnyWindow, is_planar
from approx_linear.multipliers import Multiplier

__all__ = ["Gradient", "backward", "check_gradient"]


def backward(
    grad: Tensor,
    x: Operand,
    w: Operand,
    window: AnyWindow | None,
    multiplier: Multiplier,
    gradient: Gradient,
    needs: tuple[bool, bool],
) -> Gradients:
    """Each gradient of a contraction that `needs` asks for, in its operand's dtype and layout."""
    if x.format is not None and grad.dtype == torch.float64:
        grad = grad.float()
    estimator = resolve(gradient, multiplier)
    method: Any
    through: object
    if estimator.name == "ste":
        method, through = mapped, (None, None)
    elif estimator.name == "approximate":
        method, through = approximate, multiplier
    elif estimator.name == "slope":
        method, through = mapped, derivatives.for_estimator(estimator, multiplier, grad.device)
    else:
        zero_points = x.zero_point is not None, w.zero_point is not None
        method, through = (
            stacked,
            derivatives.low_rank(estimator, multiplier, grad.device, zero_points),
        )
        if through is None:
            method, through = lookup, derivatives.for_estimator(estimator, multiplier, grad.device)
    if window is None:
        grad_x, grad_w = method.linear(grad, x, w, through, needs)
    elif method is mapped or is_planar(window):
        grad_x, grad_w = method.conv2d(grad, x, w, through, window, needs)
    else:

        def planar(grad: Tensor, x: Operand, w: Operand, window: AnyWindow) -> Gradients:
            found: Gradients = method.conv2d(grad, x, w, through, window, needs)
            return found

        grad_x, grad_w = lowered.conv(planar, grad, x, w, window)
    return masked(grad_x, x), masked(grad_w, w)
