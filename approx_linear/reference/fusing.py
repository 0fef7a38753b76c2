"""A fused layer."""

from typing import Any

import torch
from torch import Tensor, nn

from approx_linear.arithmetic import Arithmetic, ArithmeticLike, Format, quantizer
from approx_linear.arithmetic.fusing import Norm, activation_of
from approx_linear.reference.convolutions import conv2d
from approx_linear.reference.products import linear, scales_of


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
    if arithmetic._is_blocked:
        raise ValueError(f"'{arithmetic}' is never fused; pass integer formats without blocks")
    if arithmetic.formats is None or arithmetic.formats[0].per != "tensor":
        raise ValueError(
            f"'{arithmetic}' is never fused; pass an integer multiplier, not per token"
        )
    if activation is not None and form is None:
        raise ValueError(f"{activation} is never fused; apply it to the result instead")
    x_format, w_format = arithmetic.formats
    x_scale, x_zero = (
        s[0, 0] for s in scales_of(arithmetic, 0, input.reshape(1, -1), 1, input_range)
    )
    w_scale, w_zero = scales_of(arithmetic, 1, weight.flatten(1), 1, None)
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
