"""The convolution layers."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd

from approx_linear.functional.window import swap_channels
from approx_linear.nn.base import ApproxModule
from approx_linear.nn.intercept import is_wrapper
from approx_linear.nn.options import check_positional, take_options


class _ApproxConv(ApproxModule, _ConvNd):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        check_positional(super().__init__, arguments)
        options = take_options(keywords)
        super().__init__(*arguments, **keywords)
        self._init_approx(**options)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_wrapper(input) or is_wrapper(weight):
            return super()._conv_forward(input, weight, bias)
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


class ApproxConv3d(_ApproxConv, nn.Conv3d):
    """An `nn.Conv3d` with `multiplier=` in every product. docs/layers.md lists the options."""


class _ApproxConvTranspose(_ApproxConv, _ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode is {self.padding_mode!r}; set it to 'zeros'")
        axes = len(self.kernel_size)
        sizes: Any = (self.stride, self.padding, self.kernel_size, axes, self.dilation)
        added = self._output_padding(input, output_size, *sizes)
        window = (self.stride, self.padding, added, self.groups, self.dilation)
        return self._conv_transpose(axes, input, self.weight, self.bias, *window)

    def _arrange(self, weight: Tensor) -> Tensor:
        return swap_channels(weight, self.groups)


class ApproxConvTranspose1d(_ApproxConvTranspose, nn.ConvTranspose1d):
    """An `nn.ConvTranspose1d` with `multiplier=` in the product of each input and tap."""


class ApproxConvTranspose2d(_ApproxConvTranspose, nn.ConvTranspose2d):
    """An `nn.ConvTranspose2d` with `multiplier=` in the product of each input and tap."""


class ApproxConvTranspose3d(_ApproxConvTranspose, nn.ConvTranspose3d):
    """An `nn.ConvTranspose3d` with `multiplier=` in the product of each input and tap."""
