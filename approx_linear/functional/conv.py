"""The convolutions as functions."""

from typing import Any

from torch import Tensor

from approx_linear.arithmetic import ArithmeticLike
from approx_linear.functional.contraction import contract
from approx_linear.functional.geometry import Size, arrange_conv, arrange_conv_transpose
from approx_linear.functional.gradients import Gradient
from approx_linear.functional.settings import settings_of


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """`torch.nn.functional.conv1d` with `multiplier` in every product. See `conv2d`."""
    settings = settings_of(multiplier, gradient, kernel, fields)
    return contract(
        arrange_conv(1, input, weight, bias, stride, padding, dilation, groups), settings
    )


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """`torch.nn.functional.conv2d` with `multiplier` in every product, the padding's included.

    The options are those of `linear`. A row of the input's format is an image.
    """
    settings = settings_of(multiplier, gradient, kernel, fields)
    return contract(
        arrange_conv(2, input, weight, bias, stride, padding, dilation, groups), settings
    )


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """`torch.nn.functional.conv3d` with `multiplier` in every product. See `conv2d`."""
    settings = settings_of(multiplier, gradient, kernel, fields)
    return contract(
        arrange_conv(3, input, weight, bias, stride, padding, dilation, groups), settings
    )


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """Torch's function of this name, with `multiplier`. See `conv_transpose2d`."""
    settings = settings_of(multiplier, gradient, kernel, fields)
    sizes = (stride, padding, output_padding, groups, dilation)
    return contract(arrange_conv_transpose(1, input, weight, bias, *sizes), settings)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """Torch's function of this name, with `multiplier` in the product of each input and tap.

    No inserted or padded zero is multiplied. The options are those of `conv2d`, and a row of the
    weight's format is an output channel.
    """
    settings = settings_of(multiplier, gradient, kernel, fields)
    sizes = (stride, padding, output_padding, groups, dilation)
    return contract(arrange_conv_transpose(2, input, weight, bias, *sizes), settings)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """Torch's function of this name, with `multiplier`. See `conv_transpose2d`."""
    settings = settings_of(multiplier, gradient, kernel, fields)
    sizes = (stride, padding, output_padding, groups, dilation)
    return contract(arrange_conv_transpose(3, input, weight, bias, *sizes), settings)
