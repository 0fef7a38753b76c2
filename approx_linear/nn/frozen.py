"""What a layer works out once, for inference: its weight's codes, and its activations' scales."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic, Format, Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.formats.codes import is_wide
from approx_linear.functional import operators
from approx_linear.functional.codes import with_codes
from approx_linear.functional.contraction import scales_of


class WeightCodes(NamedTuple):
    source: Tensor
    """The parameter that the codes were made from."""
    format: Format
    scales: Scales
    codes: Tensor


class Held(NamedTuple):
    """What a recurrent product works out once for all steps of a sequence."""

    x_scales: Scales | None
    w_scales: Scales | None = None
    codes: Tensor | None = None


class RangeScales(NamedTuple):
    """The scales that fit a layer's stored ranges, as long as nothing writes to those."""

    ranges: Tensor
    version: int
    scales: Sequence[Scales | None]

    def are_of(self, ranges: Tensor) -> bool:
        return ranges is self.ranges and ranges._version == self.version


class Replay(NamedTuple):
    """A frozen layer's call to its operator, which serves any input while the scales are fixed."""

    bound: operators.Bound
    weight: Tensor
    range_scales: RangeScales | None
    device: torch.device

    def serves(self, x: Tensor, weight: Tensor | None, ranges: Tensor | None) -> bool:
        _, own, range_scales, device = self
        return (
            weight is own
            and x.device == device
            and (range_scales is None or (ranges is not None and range_scales.are_of(ranges)))
        )


def freeze_weight(weight: Tensor, rows: Tensor, arithmetic: Arithmetic) -> WeightCodes | None:
    """`rows` is the view of the weight that has one row for each output."""
    if arithmetic.formats is None or weight.is_meta:
        return None
    format = arithmetic.formats[1]
    # What is made here may later be saved for a backward pass, which inference tensors cannot.
    with torch.inference_mode(False):
        values = rows.detach().unsqueeze(2) if rows.dim() == 3 else rows.detach()
        w = Operand(values, format, *scales_of(values, format, 1, "the weight"))
        _, _, scale, zero_point, codes = with_codes(w, arithmetic.effective_multiplier)
    assert scale is not None
    assert codes is not None
    return WeightCodes(weight, format, (scale, zero_point), codes)


def suits(frozen: WeightCodes | None, arithmetic: Arithmetic) -> bool:
    """Whether this arithmetic would give the same codes."""
    if frozen is None or arithmetic.formats is None:
        return False
    is_stored_wide = frozen.codes.dtype is torch.int16
    return (frozen.format, is_stored_wide) == (
        arithmetic.formats[1],
        is_wide(arithmetic.effective_multiplier.bits),
    )
