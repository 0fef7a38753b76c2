"""The convolution layers."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from approx_linear.nn.base import ApproxModule
from approx_linear.nn.options import check_positional, take_options


class _ApproxConv(ApproxModule, _ConvNd):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        check_positional(super().__init__, arguments)
        options = take_options(keywords)
        super().__init__(*arguments, **keywords)
        self._init_approx(**options)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: str | tuple[int, ...] = self.padding
        if self.padding_mode != "zeros":
            sides = self._reversed_padding_repeated_twice
            input, padding = nn.functional.pad(input, sides, self.padding_mode), (0,)
        axes = len(self.kernel_size)
        return self._conv(
            axes, input, weight, bias, self.stride, padding, self.dilation, self.groups
        )


class ApproxConv1d(_ApproxConv, nn.Conv1d):
    """An `nn.Conv1d` with `multiplier=` in every product. docs/layers.md lists the options."""


class ApproxConv2d(_ApproxConv, nn.Conv2d):
    """An `nn.Conv2d` with `multiplier=` in every product. docs/layers.md lists the options."""
