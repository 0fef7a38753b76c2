"""The arguments of torch's convolutions, checked and arranged as a `Contraction`."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from approx_linear.functional.contraction import Contraction
from approx_linear.functional.window import (
    Transposed,
    Window,
    check_channels,
    check_steps,
    swap_channels,
)

Size: TypeAlias = int | Sequence[int]

_AXES = {1: ("L", "kL"), 2: ("H, W", "kH, kW"), 3: ("D, H, W", "kD, kH, kW")}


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
    """A convolution over one to three axes, batched or not, as a batched one over two or three."""
    x, w, restore = _batched(axes, input, weight, "N, C / groups")
    strides, dilations = _sizes("stride", stride, axes, 1), _sizes("dilation", dilation, axes, 1)
    if isinstance(padding, str):
        before, after = _named_padding(padding, w.shape[2:], strides, dilations)
    else:
        before = after = _sizes("padding", padding, axes, 0)
    channels_last = axes > 1 and (_has_channels_last(x) or _has_channels_last(w))
    window = Window(strides, dilations, before, after, groups, channels_last)
    if axes == 3:  # The operator checks two axes itself, but would see these rearranged.
        window.check(x, w)
    return Contraction(x, w, bias, window, restore)


def arrange_conv_transpose(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Contraction:
    """The same for a transposed convolution, whose weight gets one row for each output channel."""
    x, w, restore = _batched(axes, input, weight, "C, N / groups")
    strides, dilations = _sizes("stride", stride, axes, 1), _sizes("dilation", dilation, axes, 1)
    cut, added = (
        _sizes("padding", padding, axes, 0),
        _sizes("output_padding", output_padding, axes, 0),
    )
    check_steps(strides, dilations, cut + added)
    check_channels(x, w, groups, w.shape[0])
    if any(n >= max(s, d) for n, s, d in zip(added, strides, dilations, strict=True)):
        raise ValueError(
            f"output_padding is {output_padding!r}; make it smaller than the stride or the dilation"
        )
    if bias is not None and bias.shape != (w.shape[1] * groups,):
        raise ValueError(
            f"the bias has shape {list(bias.shape)}, expected [{w.shape[1] * groups}]: give one "
            "value for each output channel"
        )
    channels_last = axes > 1 and (_has_channels_last(x) or _has_channels_last(w))
    window = Transposed(strides, dilations, cut, added, groups, channels_last)
    outputs = [window.outputs(a, x.shape[2 + a], w.shape[2 + a]) for a in range(len(strides))]
    if any(size < 1 for size in (*outputs, *x.shape[2:])):
        raise ValueError(
            f"an input of shape {list(input.shape)} gives an output of size {outputs[-axes:]}; use "
            "a larger input or less padding"
        )
    return Contraction(x, swap_channels(w, groups), bias, window, restore)


def _batched(
    axes: int, input: Tensor, weight: Tensor, channels: str
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor] | None]:
    """The operands with a batch and at least two axes, and what takes those off the output."""
    if not isinstance(input, Tensor) or not isinstance(weight, Tensor):
        raise TypeError(
            f"the input is a {type(input).__name__} and the weight a {type(weight).__name__}; "
            "pass tensors"
        )
    if input.dim() not in (axes + 1, axes + 2) or weight.dim() != axes + 2:
        image, taps = _AXES[axes]
        raise ValueError(
            f"the input has shape {list(input.shape)} and the weight {list(weight.shape)}; reshape "
            f"them to [B, C, {image}] or [C, {image}], and [{channels}, {taps}]"
        )
    added = [] if input.dim() == axes + 2 else [0]
    x = input.unsqueeze(0) if added else input
    if axes == 1:
        x, weight, added = x.unsqueeze(2), weight.unsqueeze(2), [*added, 2]
    return x, weight, (lambda out: out.squeeze(added)) if added else None


def _sizes(name: str, size: Size, axes: int, neutral: int) -> tuple[int, ...]:
    """A number for each axis. A convolution over one axis has the neutral height."""
    sizes = tuple(size) if isinstance(size, (tuple, list)) else (size,)
    if len(sizes) not in (1, axes):
        raise ValueError(f"{name} is {size!r}; pass one number, or one for each of {axes} axes")
    found: tuple[int, ...] = sizes if len(sizes) == axes else sizes * axes
    return (neutral, *found) if axes == 1 else found


def _named_padding(
    name: str, kernel_size: Sequence[int], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before the image, and that after it."""
    if name == "valid":
        return (0,) * len(stride), (0,) * len(stride)
    if name != "same":
        raise ValueError(f"padding is {name!r}; pass 'same', 'valid' or numbers")
    if any(step != 1 for step in stride):
        raise ValueError(f"padding is 'same' with a stride of {max(stride)}; pass it as numbers")
    totals = [(taps - 1) * step for taps, step in zip(kernel_size, dilation, strict=True)]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


def _has_channels_last(images: Tensor) -> bool:
    return images.stride(1) == 1 and images.shape[1] > 1 and not images.is_contiguous()
