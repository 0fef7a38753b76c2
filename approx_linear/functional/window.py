"""How a convolution's kernel moves over an image or a volume."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad


class Window(NamedTuple):
    """Each tuple is (height, width), as the conv2d operator takes it, or has a depth first."""

    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding_before: tuple[int, ...] = (0, 0)
    padding_after: tuple[int, ...] = (0, 0)
    groups: int = 1
    channels_last: bool = False
    """The layout of the output."""

    def outputs(self, sizes: Sequence[int], kernel_size: Sequence[int]) -> list[int]:
        """Along each axis."""
        axes = zip(sizes, kernel_size, *self[:4], strict=True)
        return [(b + n + a - (k - 1) * d - 1) // s + 1 for n, k, s, d, b, a in axes]

    def check(self, x: Tensor, w: Tensor) -> None:
        """Whether it can move the filters w over the batch x."""
        check_steps(self.stride, self.dilation, self.padding_before)
        check_channels(x, w, self.groups, w.shape[1] * self.groups)
        spans = [
            (taps - 1) * step + 1 for taps, step in zip(w.shape[2:], self.dilation, strict=True)
        ]
        sides = zip(self.padding_before, x.shape[2:], self.padding_after, strict=True)
        padded = [sum(sizes) for sizes in sides]
        if any(span > size for span, size in zip(spans, padded, strict=True)):
            raise ValueError(
                f"the kernel spans {spans} pixels, but the padded input has only {padded}; use a "
                "larger input or more padding"
            )

    def pad(self, images: Tensor, value: int = 0) -> Tensor:
        pairs = zip(self.padding_before[::-1], self.padding_after[::-1], strict=True)
        sides = [side for pair in pairs for side in pair]
        return pad(images, sides, value=value) if any(sides) else images

    def crop(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`."""
        pairs = zip(self.padding_before, self.padding_after, strict=True)
        for dim, (before, after) in enumerate(pairs, 2):
            padded = padded.narrow(dim, before, padded.shape[dim] - before - after)
        return padded

    def patches(self, padded: Tensor, kernel_size: Sequence[int]) -> Tensor:
        """A view as [group, image, the output's axes, channel, the kernel's axes]."""
        axes = len(self.stride)
        for axis in range(axes):
            padded = self._unfold(padded, axis, kernel_size[axis])
        order = (1, 0, *range(3, 3 + axes), 2, *range(3 + axes, 3 + 2 * axes))
        return torch.unflatten(padded, 1, (self.groups, -1)).permute(order)

    def slices(self, padded: Tensor, depth: int) -> Tensor:
        """Volumes as images [B * output depth, C * kernel depth, H, W], for `in_plane`."""
        stacks = self._unfold(padded, 0, depth).permute(0, 2, 3, 4, 1, 5)
        return stacks.flatten(4).flatten(0, 1).permute(0, 3, 1, 2)

    def in_plane(self) -> "Window":
        """The last two axes, without padding."""
        return Window(self.stride[1:], self.dilation[1:], groups=self.groups, channels_last=True)

    def _unfold(self, padded: Tensor, axis: int, taps: int) -> Tensor:
        dilation = self.dilation[axis]
        return padded.unfold(2 + axis, (taps - 1) * dilation + 1, self.stride[axis])[
            ..., ::dilation
        ]


class Transposed(NamedTuple):
    """The window of a transposed convolution, with torch's arguments for two or three axes.

    The weight that goes with it is [N, C / groups, ...], as in any other convolution.
    """

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    channels_last: bool

    def reach(self, axis: int, size: int, taps: int) -> int:
        """How many outputs the products span along an axis, before the padding is cut off."""
        return (size - 1) * self.stride[axis] + (taps - 1) * self.dilation[axis] + 1

    def outputs(self, axis: int, size: int, taps: int) -> int:
        return self.reach(axis, size, taps) - 2 * self.padding[axis] + self.output_padding[axis]


AnyWindow: TypeAlias = Window | Transposed


def is_planar(window: AnyWindow) -> TypeGuard[Window]:
    """Whether the conv2d operator takes it as it is."""
    return isinstance(window, Window) and len(window.stride) == 2


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """A transposed convolution's weight [C, N / groups, ...] as [N, C / groups, ...], or back."""
    return torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def check_steps(
    stride: tuple[int, ...], dilation: tuple[int, ...], padding: tuple[int, ...]
) -> None:
    if min(stride + dilation) < 1 or min(padding) < 0:
        raise ValueError(
            f"got a stride of {min(stride)}, a dilation of {min(dilation)} and a padding of "
            f"{min(padding)}; the first two must be positive and the padding not negative"
        )


def check_channels(x: Tensor, w: Tensor, groups: int, taken: int) -> None:
    if w.numel() == 0:
        raise ValueError(f"the weight has shape {list(w.shape)}; give it at least one value")
    if groups < 1 or w.shape[0] % groups != 0:
        raise ValueError(f"groups is {groups}; choose a divisor of the weight's {w.shape[0]} rows")
    if x.shape[1] != taken:
        raise ValueError(
            f"the input has {x.shape[1]} channels, but the weight takes {taken} with "
            f"groups={groups}; put the channels right after the batch dimension"
        )
