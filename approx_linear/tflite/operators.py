"""TFLite's operators that have no weights, on int8 codes with the channel last."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from approx_linear.functional.window import Window
from approx_linear.tflite import fixed_point
from approx_linear.tflite.fixed_point import Target, rescale, rounding_shift, split_factor

_ADD_FRACTION_BITS = 20
_SOFTMAX_SUM_BITS = 12  # The integer bits of a row's sum.


def _all_codes() -> Tensor:
    """Ordered so that a code indexes itself, a negative one from the end."""
    return torch.arange(256).to(torch.int8).long()


class Add(nn.Module):
    """Two codes decide the result, so it is looked up."""

    table: Tensor

    def __init__(
        self, inputs: Sequence[tuple[float, int]], output_scale: float, target: Target
    ) -> None:
        super().__init__()
        unit = 2 * max(scale for scale, _ in inputs)
        a, b = (
            rescale((_all_codes() - zero) << _ADD_FRACTION_BITS, *split_factor(scale / unit))
            for scale, zero in inputs
        )
        factor = split_factor(math.ldexp(unit / output_scale, -_ADD_FRACTION_BITS))
        self.register_buffer("table", target.codes(rescale(a[:, None] + b, *factor)))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.table[a.long(), b.long()]


class Quantize(nn.Module):
    """From one int8 scale to another."""

    table: Tensor

    def __init__(self, zero_point: int, factor: float, target: Target) -> None:
        super().__init__()
        steps = rescale(_all_codes() - zero_point, *split_factor(factor))
        self.register_buffer("table", target.codes(steps))

    def forward(self, codes: Tensor) -> Tensor:
        return self.table[codes.long()]


class _Pool(nn.Module):
    def __init__(self, size: tuple[int, int], window: Window, target: Target) -> None:
        super().__init__()
        self.size, self.window, self.target = size, window, target._replace(zero_point=0)

    def patches(self, codes: Tensor, fill: int) -> Tensor:
        """As [image, output row and column, channel, kernel row and column]."""
        padded = self.window.pad(codes.movedim(3, 1), fill)
        return self.window.patches(padded, self.size)[0]


class AveragePool2d(_Pool):
    def forward(self, codes: Tensor) -> Tensor:
        sums = self.patches(codes, 0).sum((4, 5))
        counts = self.patches(codes.new_ones(1, *codes.shape[1:3], 1), 0).sum((4, 5))
        return self.target.codes((sums.abs() + counts // 2) // counts * sums.sign())


class MaxPool2d(_Pool):
    def forward(self, codes: Tensor) -> Tensor:
        return self.target.codes(self.patches(codes, -128).amax((4, 5)))


class Mean(nn.Module):
    def __init__(
        self, axes: Sequence[int], keeps_axes: bool, zero_point: int, factor: float, target: Target
    ) -> None:
        super().__init__()
        self.axes, self.keeps_axes, self.zero_point = tuple(axes), keeps_axes, zero_point
        self.factor, self.target = split_factor(factor), target

    def forward(self, codes: Tensor) -> Tensor:
        count = math.prod(codes.shape[axis] for axis in self.axes)
        sums = codes.sum(self.axes, self.keeps_axes) if self.axes else codes.long()
        # The division goes into the mantissa, which is shifted first to keep its precision.
        mantissa, exponent = self.factor
        shift = min(count.bit_length() - 1, 31 + exponent)
        factor = (mantissa << shift) // count, exponent - shift
        return self.target.codes(rescale(sums - count * self.zero_point, *factor))


class Softmax(nn.Module):
    """Its output has a scale of 1/256 and a zero point of -128."""

    exponentials: Tensor
    """In Q0, by a code's distance from the largest in its row."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        fraction_bits = 31 - fixed_point.EXP_INTEGER_BITS
        mantissa, exponent = split_factor(min(factor * 2**fraction_bits, fixed_point.INT32_MAX))
        radius = math.ldexp(2**fixed_point.EXP_INTEGER_BITS - 1, fraction_bits - exponent)
        distances = torch.arange(256)
        found = fixed_point.exp_of_negative(rescale(-distances, mantissa, exponent))
        self.register_buffer("exponentials", found * (distances <= math.floor(radius)))

    def forward(self, codes: Tensor) -> Tensor:
        exponentials = self.exponentials[codes.amax(-1, keepdim=True) - codes.long()]
        sums = rounding_shift(exponentials, _SOFTMAX_SUM_BITS).sum(-1, keepdim=True)
        top_bit = (sums >> torch.arange(1, 63, device=sums.device)).bool().sum(-1, keepdim=True)
        inverse = fixed_point.reciprocal((sums << (62 - top_bit)) >> 31)
        shares = fixed_point.high_product(exponentials, inverse)
        return Target(-128).codes(rounding_shift(shares, top_bit + _SOFTMAX_SUM_BITS - 8))


class Reshape(nn.Module):
    """The first axis follows the batch."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape[1:])

    def forward(self, codes: Tensor) -> Tensor:
        return codes.reshape(codes.numel() // math.prod(self.shape), *self.shape)


class Pad(nn.Module):
    def __init__(self, sides: Sequence[Sequence[int]], fill: int) -> None:
        super().__init__()
        self.sides, self.fill = [side for axis in reversed(sides) for side in axis], fill

    def forward(self, codes: Tensor) -> Tensor:
        return pad(codes, self.sides, value=self.fill)


class Concatenation(nn.Module):
    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)


class Constant(nn.Module):
    """Stored codes that stand where an activation would."""

    codes: Tensor

    def __init__(self, codes: Tensor) -> None:
        super().__init__()
        self.register_buffer("codes", codes)

    def forward(self) -> Tensor:
        return self.codes
