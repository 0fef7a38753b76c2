"""The linear layer as a function."""

from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import ArithmeticLike
from approx_linear.functional.contraction import (
    Contraction,
    ContractionFunction,
    cast,
    contract,
    operands_of,
    output_dtype,
)
from approx_linear.functional.gradients import Gradient
from approx_linear.functional.settings import settings_of


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """`torch.nn.functional.linear` with `multiplier` in every product.

    `multiplier` may be an `Arithmetic`, and the other keywords are its fields. By default an
    integer multiplier quantises the input with one range, and the weight with one a row. `gradient`
    names the estimator, and `kernel` forces one of `approx_linear.kernels(multiplier, device)`.
    """
    settings = settings_of(multiplier, gradient, kernel, fields)
    return contract(arrange_linear(input, weight, bias), settings)


def arrange_linear(input: Any, weight: Tensor, bias: Tensor | None) -> Contraction:
    _check_operands(input, weight, bias)
    if not input.is_nested:
        return Contraction(input, weight, bias)
    if input.layout == torch.jagged:

        def nest_jagged(out: Tensor) -> Tensor:
            return torch.nested.nested_tensor_from_jagged(out, input.offsets(), input.lengths())

        return Contraction(input.values(), weight, bias, None, nest_jagged)

    parts = input.unbind()
    rows = [part.reshape(-1, part.shape[-1]) for part in parts]

    def nest(out: Tensor) -> Tensor:
        pairs = zip(out.split([len(part) for part in rows]), parts, strict=True)
        return torch.nested.as_nested_tensor([o.view(*p.shape[:-1], len(weight)) for o, p in pairs])

    return Contraction(torch.cat(rows), weight, bias, None, nest)


class ApproxLinearFunction(ContractionFunction):
    """`linear` as `apply(input, weight, bias=None, multiplier="exact", gradient=None)`."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        multiplier: ArithmeticLike = "exact",
        gradient: Gradient = None,
    ) -> Tensor:
        settings = settings_of(multiplier, gradient, None, {})
        if settings.arithmetic._is_blocked:
            raise ValueError(
                f"ApproxLinearFunction takes no format with blocks or floats, as in "
                f"'{settings.arithmetic}'; call approx_linear.functional.linear"
            )
        _check_operands(input, weight, bias)
        dtype = output_dtype(input, weight)
        x, w = (
            cast(o, dtype) for o in operands_of(Contraction(input, weight), settings.arithmetic)
        )
        stored = (x.scale, x.zero_point, w.scale, w.zero_point, None)
        return ContractionFunction.forward(
            ctx, x.values, w.values, bias, *stored, None, settings, dtype
        )


def _check_operands(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if not isinstance(input, Tensor) or not isinstance(weight, Tensor):
        raise TypeError(
            f"the input is a {type(input).__name__} and the weight a {type(weight).__name__}; "
            "pass tensors"
        )
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(
            f"the bias is a {type(bias).__name__}; pass a tensor or None, and then the multiplier"
        )
    if weight.dim() != 2:
        raise ValueError(f"the weight has shape {list(weight.shape)}; reshape it to [N, K]")
