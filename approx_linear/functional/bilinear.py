"""The bilinear form, as two products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import ArithmeticLike
from approx_linear.functional.gradients import Gradient
from approx_linear.functional.linear import linear
from approx_linear.functional.matmul import matmul
from approx_linear.functional.settings import without_weight_options

Product = Callable[[Tensor, Tensor], Tensor]


def bilinear(
    input1: Tensor,
    input2: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """`torch.nn.functional.bilinear` with `multiplier` in both of its products.

    `input2` meets the weight's rows as in `linear`, and `input1` then meets the result as in
    `matmul`. The options of weights go to the first product alone.
    """
    shared: dict[str, Any] = {"multiplier": multiplier, "gradient": gradient, "kernel": kernel}

    def proj(input: Tensor, weight: Tensor) -> Tensor:
        return linear(input, weight.flatten(0, 1), **shared, **fields)

    dot = partial(matmul, **shared, **without_weight_options(fields))
    return by_two_products(proj, dot, input1, input2, weight, bias)


def by_two_products(
    proj: Product, dot: Product, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if (
        weight.dim() != 3
        or input1.shape[:-1] != input2.shape[:-1]
        or (*input1.shape[-1:], *input2.shape[-1:]) != tuple(weight.shape[1:])
    ):
        raise ValueError(
            f"the inputs have shapes {list(input1.shape)} and {list(input2.shape)}, and the weight "
            f"{list(weight.shape)}; reshape them to [..., I], [..., J] and [N, I, J]"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"the bias has shape {list(bias.shape)}, expected [{weight.shape[0]}]: give one value "
            "for each output feature"
        )
    columns = torch.unflatten(proj(input2, weight), -1, weight.shape[:2]).mT
    out = dot(input1.unsqueeze(-2), columns).squeeze(-2)
    return out if bias is None else out + bias.to(out.dtype)
