"""A weight that is quantised once, for inference."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.formats.codes import is_wide
from approx_linear.functional import operators
from approx_linear.functional.options import Options
from approx_linear.functional.product import weight_ranges


class FrozenWeight(NamedTuple):
    source: Tensor
    """The parameter that the codes were made from."""
    ranges: Tensor
    codes: Tensor
    quantiser: tuple[bool, bool, int, bool, bool]

    def suits(self, options: Options) -> bool:
        """Whether `options` would give the same codes."""
        return self.quantiser == _quantiser(options)


def freeze_weight(
    weight: Tensor, arrange: Callable[[Tensor], Tensor], options: Options
) -> FrozenWeight:
    # What is made here may later be saved for a backward pass, which inference tensors cannot.
    with torch.inference_mode(False):
        values = arrange(weight.detach())
        ranges, codes = encode_weight(values.unsqueeze(2) if values.dim() == 3 else values, options)
    return FrozenWeight(weight, ranges, codes, _quantiser(options))


def encode_weight(values: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The range of each output channel, and the codes that the products read."""
    values = values.float() if values.dtype is torch.float64 else values
    ranges = weight_ranges(options, values)
    try:
        m = options.multiplier
        codes = operators.quantize(values, ranges, m.bits[1], m.signs[1])
        if is_wide(m.bits):
            codes = codes.to(torch.int16)
    except RuntimeError as error:
        operators.raise_if_out_of_memory(error)
        raise
    # No code stands for NaN or Inf, so the range carries them to the channel's outputs.
    is_finite = values.isfinite().flatten(1).all(1, keepdim=True)
    return ranges.where(is_finite, torch.nan), codes


def _quantiser(options: Options) -> tuple[bool, bool, int, bool, bool]:
    m = options.multiplier
    return m.is_float, is_wide(m.bits), m.bits[1], m.signs[1], options.per_channel
