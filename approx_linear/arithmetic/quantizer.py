"""The quantiser in plain PyTorch. csrc/core/quantiser.h equals it to the bit."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Quantized(NamedTuple):
    """Codes, with a float32 scale and an integer zero point that broadcast against them."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor

    def dequantize(self) -> Tensor:
        """The float32 values that the codes stand for."""
        return self.scale * (self.codes.int() - self.zero_point).float()


def find_ranges(values: Tensor, dims: int = 0) -> Tensor:
    """The (low, high) of the finite values and 0, for each index of the first `dims` dimensions."""
    rows = values.detach().float().nan_to_num(0, 0, 0)
    rows = pad(rows.reshape(values.shape[:dims].numel(), values.shape[dims:].numel()), (0, 1))
    return torch.stack([rows.amin(1), rows.amax(1)], dim=1)


def fit_scales(ranges: Tensor, limits: tuple[int, int], asymmetric: bool) -> tuple[Tensor, Tensor]:
    """For each range, the scale and the zero point that spread it over the codes in `limits`."""
    least, greatest = limits
    below, above = (-ranges[..., 0]).clamp(min=0), ranges[..., 1].clamp(min=0)
    if asymmetric:
        extent, steps = above + below, greatest - least
    else:  # Without a zero point, unsigned codes have no place for negative values.
        extent, steps = torch.maximum(below, above) if least < 0 else above, greatest
    # Divided by a tensor: on CUDA, torch divides by a number by multiplying with its reciprocal.
    scale = (extent / torch.full_like(extent, steps)).clamp(min=torch.finfo(torch.float32).tiny)
    if not asymmetric:
        return scale, torch.zeros_like(scale, dtype=torch.int32)
    return scale, (below / scale).round().nan_to_num(0).clamp(max=steps).int() + least


def encode(values: Tensor, scale: Tensor, zero_point: Tensor, limits: tuple[int, int]) -> Quantized:
    """Rounds half to even and clips, into int32. NaN has no code, and gives 0."""
    codes = ((values.detach().float() / scale).round() + zero_point).clamp(*limits)
    return Quantized(codes.nan_to_num(0).int(), scale, zero_point)
