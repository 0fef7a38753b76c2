"""How a convolution's kernel moves over an image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Window(NamedTuple):
    """The last arguments of the conv2d operator. Each pair is (height, width)."""

    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding_before: tuple[int, int] = (0, 0)
    padding_after: tuple[int, int] = (0, 0)
    groups: int = 1
    channels_last: bool = False
    """The layout of the output."""

    def pad(self, images: Tensor, value: int = 0) -> Tensor:
        (top, left), (bottom, right) = self.padding_before, self.padding_after
        if top + bottom + left + right == 0:
            return images
        return pad(images, (left, right, top, bottom), value=value)

    def crop(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`."""
        (top, left), (bottom, right) = self.padding_before, self.padding_after
        return padded[:, :, top : padded.shape[2] - bottom, left : padded.shape[3] - right]

    def patches(self, padded: Tensor, kernel_size: Sequence[int]) -> Tensor:
        """A view as [group, image, output row and column, channel, kernel row and column]."""
        for axis, (stride, dilation) in enumerate(zip(self.stride, self.dilation, strict=True)):
            span = (kernel_size[axis] - 1) * dilation + 1
            padded = padded.unfold(2 + axis, span, stride)[..., ::dilation]
        return torch.unflatten(padded, 1, (self.groups, -1)).permute(1, 0, 3, 4, 2, 5, 6)
