"""The convolutions as functions."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from approx_linear.arithmetic import ArithmeticLike
from approx_linear.functional.contraction import Contraction, contract
from approx_linear.functional.gradients import Gradient
from approx_linear.functional.settings import settings_of
from approx_linear.functional.window import Window

Size: TypeAlias = int | Sequence[int]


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


def arrange_conv(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Contraction:
    """A convolution over one or two axes, batched or not, as a batched one over two."""
    _check_operands(axes, input, weight)
    added = [] if input.dim() == axes + 2 else [0]
    x = input.unsqueeze(0) if added else input
    if axes == 1:
        x, weight, added = x.unsqueeze(2), weight.unsqueeze(2), [*added, 2]
    strides, dilations = _pair("stride", stride, axes, 1), _pair("dilation", dilation, axes, 1)
    if isinstance(padding, str):
        before, after = _named_padding(padding, weight.shape[2:], strides, dilations)
    else:
        before = after = _pair("padding", padding, axes, 0)
    channels_last = axes == 2 and (_has_channels_last(x) or _has_channels_last(weight))
    window = Window(strides, dilations, before, after, groups, channels_last)
    return Contraction(x, weight, bias, window, (lambda out: out.squeeze(added)) if added else None)


def _check_operands(axes: int, input: Tensor, weight: Tensor) -> None:
    if not isinstance(input, Tensor) or not isinstance(weight, Tensor):
        raise TypeError(
            f"the input is a {type(input).__name__} and the weight a {type(weight).__name__}; "
            "pass tensors"
        )
    if input.dim() not in (axes + 1, axes + 2) or weight.dim() != axes + 2:
        image, taps = ("L", "kL") if axes == 1 else ("H, W", "kH, kW")
        raise ValueError(
            f"the input has shape {list(input.shape)} and the weight {list(weight.shape)}; reshape "
            f"them to [B, C, {image}] or [C, {image}], and [N, C / groups, {taps}]"
        )


def _pair(name: str, size: Size, axes: int, neutral: int) -> tuple[int, int]:
    """A size as (height, width). A convolution over one axis has the neutral height."""
    sizes = size if isinstance(size, (tuple, list)) else (size,)
    if len(sizes) not in (1, axes):
        raise ValueError(f"{name} is {size!r}; pass one number, or one for each of {axes} axes")
    return (sizes[0] if axes == 2 else neutral, sizes[-1])


def _named_padding(
    name: str, kernel_size: Sequence[int], stride: tuple[int, int], dilation: tuple[int, int]
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The padding before the image, and that after it."""
    if name == "valid":
        return (0, 0), (0, 0)
    if name != "same":
        raise ValueError(f"padding is {name!r}; pass 'same', 'valid' or numbers")
    if stride != (1, 1):
        raise ValueError(f"padding is 'same' with a stride of {max(stride)}; pass it as numbers")
    height, width = (kernel_size[0] - 1) * dilation[0], (kernel_size[1] - 1) * dilation[1]
    return (height // 2, width // 2), (height - height // 2, width - width // 2)


def _has_channels_last(images: Tensor) -> bool:
    return images.stride(1) == 1 and images.shape[1] > 1 and not images.is_contiguous()
