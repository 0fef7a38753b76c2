"""An operand on its way to a multiplier."""

from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.arithmetic import quantizer
from approx_linear.arithmetic.format import Format
from approx_linear.arithmetic.quantizer import Quantized


class Operand(NamedTuple):
    """Real values with all that quantises them. A float multiplier's operand is the values alone.

    The kernels quantise while they lay an operand out, so only a frozen weight holds its codes.
    """

    values: Tensor
    format: Format | None = None
    scale: Tensor | None = None
    """float32: one, or one for each index of some leading dimensions of the values."""
    zero_point: Tensor | None = None
    """int32, like the scale. None stands for zeros, and spares the sums of the other's codes."""
    codes: Tensor | None = None

    def quantized(self) -> Quantized:
        """The int32 codes that the multiplier gets, with a scale that broadcasts against them."""
        values, scale, zero_point = self.values, self.scale, self.zero_point
        assert self.format is not None
        assert scale is not None
        dims = next(d for d in range(values.dim() + 1) if values.shape[:d].numel() == len(scale))
        shape = (*values.shape[:dims], *[1] * (values.dim() - dims))
        zeros = torch.zeros_like(scale, dtype=torch.int32) if zero_point is None else zero_point
        scale, zeros = scale.view(shape), zeros.view(shape)
        if self.codes is None:
            return quantizer.encode(values, scale, zeros, self.format.limits)
        codes = self.codes.int()  # Above 8 bits they are bit patterns in int16, whatever the sign.
        return Quantized(codes if self.format.signed else codes & 0xFFFF, scale, zeros)
