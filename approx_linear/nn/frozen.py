"""What a layer works out once, for inference: its weight's codes, and its activations' scales."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from approx_linear.arithmetic import Arithmetic, Format, Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional import operators
from approx_linear.functional.codes import channel_axis, has_wide_codes, with_codes
from approx_linear.functional.contraction import is_distributed, scales_of

is_capturing = torch.cuda.is_current_stream_capturing

_captured: weakref.WeakKeyDictionary[nn.Module, dict[int, object]] = weakref.WeakKeyDictionary()


def keep_for_graph(module: nn.Module, *objects: object) -> None:
    """A CUDA graph holds only addresses, so what it reads must live as long as the module."""
    _captured.setdefault(module, {}).update((id(each), each) for each in objects)


def version_of(tensor: Tensor) -> int | None:
    """It counts the writes to a tensor, but those through `.data`. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def is_elsewhere(weight: Tensor) -> bool:
    """Whether it is offloaded or sharded, and so is whole only while its module runs."""
    return weight.is_meta or is_distributed(weight)


class WeightCodes(NamedTuple):
    source: Tensor
    """The parameter that the codes were made from."""
    format: Format
    scales: Scales
    codes: Tensor
    version: int | None
    """That of the source when they were made."""
    channels: int = 1
    """The `channel_axis` along which blocks were cut."""


def is_stale(frozen: WeightCodes) -> bool:
    return frozen.version is not None and frozen.source._version != frozen.version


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
    """A frozen layer's call to its operator, which serves any input while nothing changes."""

    bound: operators.Bound
    weight: Tensor
    version: int | None
    range_scales: RangeScales | None
    device: torch.device

    def serves(self, x: Tensor, weight: Tensor | None, ranges: Tensor) -> bool:
        _, own, version, known, device = self
        return (
            weight is own
            and (version is None or own._version == version)
            and x.device == device
            and (known is None or (ranges is known.ranges and ranges._version == known.version))
        )


def freeze_weight(weight: Tensor, rows: Tensor, arithmetic: Arithmetic) -> WeightCodes | None:
    """`rows` is the view of the weight that has one row for each output."""
    if arithmetic.formats is None:
        return None
    format, channels = arithmetic.formats[1], channel_axis(arithmetic.accumulator)
    # What is made here may later be saved for a backward pass, which inference tensors cannot.
    with torch.inference_mode(False):
        values = rows.detach().unsqueeze(2) if rows.dim() == 3 else rows.detach()
        w = Operand(values, format, *scales_of(values, format, 1, "the weight"))
        _, _, scale, zero_point, codes = with_codes(w, arithmetic.effective_multiplier, channels)
    assert scale is not None
    assert codes is not None
    return WeightCodes(weight, format, (scale, zero_point), codes, version_of(weight), channels)


def suits(frozen: WeightCodes | None, arithmetic: Arithmetic) -> bool:
    """Whether this arithmetic would give the same codes."""
    if frozen is None or arithmetic.formats is None:
        return False
    format, is_stored_wide = arithmetic.formats[1], frozen.codes.dtype is torch.int16
    is_wide = has_wide_codes(arithmetic.effective_multiplier) or format.bits > 8
    if frozen.format != format:
        return False
    if format._is_plain:
        return is_stored_wide == is_wide
    return frozen.channels == channel_axis(arithmetic.accumulator)
