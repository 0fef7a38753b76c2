"""Quantising to floats and by blocks, in plain PyTorch. csrc/core/block_scales.h equals it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from approx_linear.arithmetic import quantizer
from approx_linear.formats.codes import code_range
from approx_linear.formats.narrow_floats import NARROW_FLOATS

UNSCALED = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

_E4M3 = NARROW_FLOATS["e4m3"]
_SMALLEST_NORMAL = 2.0**-126
_MXINT8_UNIT = 2.0**-6


class Scheme(NamedTuple):
    """A format as its quantiser sees it."""

    element: str
    """The name of one code's format, such as "int4" or "e2m1"."""
    rule: str
    """Where a block's scale comes from: "given", its "range", "mx" or "nv". Or "none"."""
    block: int | None
    asymmetric: bool


PRESETS = {
    "mxfp8": Scheme("e4m3", "mx", 32, False),
    "mxfp6": Scheme("e2m3", "mx", 32, False),
    "mxfp4": Scheme("e2m1", "mx", 32, False),
    "mxint8": Scheme("int8", "mx", 32, False),
    "nvfp4": Scheme("e2m1", "nv", 16, False),
    **{name: Scheme(name, "none", None, False) for name in UNSCALED},
}


class BlockQuantized(NamedTuple):
    """Codes, with a float32 scale and an integer zero point for each block of the last axis."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    scheme: Scheme
    tensor_scale: Tensor | None = None
    """NVFP4's scale for the whole tensor, of which `scale` holds the E4M3 multiples."""

    @property
    def step(self) -> Tensor:
        """What each block's codes are multiplied by: the scale, and for mxint8 2^-6 of it."""
        return self.scale * _MXINT8_UNIT if self.scheme == PRESETS["mxint8"] else self.scale

    def dequantize(self) -> Tensor:
        """The float32 values that the codes stand for."""
        depth = self.codes.shape[-1] if self.codes.dim() else 1
        step, zero = (spread(s, self.scheme.block, depth) for s in (self.step, self.zero_point))
        return step * (decode(self.codes, self.scheme.element) - zero)


def spread(by_block: Tensor, block: int | None, count: int) -> Tensor:
    """What each of so many places along the last axis has, or one for all of them."""
    if block is None or by_block.shape[-1] == 1:
        return by_block
    return by_block.repeat_interleave(block, -1)[..., :count]


def decode(codes: Tensor, element: str) -> Tensor:
    """The float32 numbers that codes stand for, before any zero point and scale."""
    if element in NARROW_FLOATS:
        return NARROW_FLOATS[element].decode(codes)
    is_pattern = codes.dtype is torch.int16 and element.startswith("u")
    return (codes.int() & 0xFFFF if is_pattern else codes).float()


def fit_scales(ranges: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """For each range, the scale and the zero point. For NVFP4 it is the scale of the scales."""
    if scheme.element not in NARROW_FLOATS:
        return quantizer.fit_scales(ranges, _limits(scheme.element), scheme.asymmetric)
    largest, least = NARROW_FLOATS[scheme.element].largest, _SMALLEST_NORMAL
    if scheme.rule == "nv":  # The reciprocal of a block's scale must be finite too.
        largest, least = largest * _E4M3.largest, least * 2**6
    scale = _divide(ranges.abs().amax(-1), largest).clamp(min=least)
    return scale, torch.zeros_like(scale, dtype=torch.int32)


def quantize(values: Tensor, scheme: Scheme, given: tuple[Tensor, ...]) -> BlockQuantized:
    """Of values [..., K]. A block that holds NaN or Inf gets the scale NaN.

    The rules "given" and "nv" read a scale and a zero point, which broadcast to [..., blocks].
    """
    values, (element, rule, block, _) = values.detach().float(), scheme
    if rule == "none":
        one = values.new_ones(())
        return BlockQuantized(values.to(UNSCALED[element]), one, (one - 1).int(), scheme)
    depth = values.shape[-1]
    length = block or max(depth, 1)
    blocks = torch.unflatten(pad(values, (0, -depth % length)), -1, (-1, length))
    is_finite = blocks.isfinite().all(-1)
    blocks = blocks.where(is_finite[..., None], 0)
    size, narrow = blocks.abs().amax(-1), NARROW_FLOATS.get(element)
    zero_point = torch.zeros_like(size, dtype=torch.int32)

    if rule == "mx":
        most = 0 if narrow is None else math.floor(math.log2(narrow.largest))
        exponent = (size.view(torch.int32) >> 23) - most
        # As in torchao, a block whose scale is the subnormal 2^-127 is divided by 2^-126.
        power = (exponent.clamp(min=1) << 23).view(torch.float32)
        scale = power.where(exponent > 0, _SMALLEST_NORMAL / 2)
        scaled = blocks / (power if narrow else power * _MXINT8_UNIT)[..., None]
    elif rule == "nv":
        assert narrow is not None
        inner = (_divide(size, narrow.largest) / given[0]).clamp(min=2.0**-6)
        inner = _E4M3.decode(_E4M3.encode(inner))
        scale, scaled = inner * given[0], blocks * (given[0].reciprocal() / inner)[..., None]
    else:
        if rule == "range":
            given = fit_scales(torch.stack(blocks.aminmax(dim=-1), dim=-1), scheme)
        scale, zero_point = (each.expand_as(size) for each in given)
        scaled = blocks / scale[..., None]

    if narrow is None:
        codes = (scaled.round() + zero_point[..., None]).clamp(*_limits(element)).int()
    else:
        codes = narrow.encode(scaled)
    found = codes.flatten(-2)[..., :depth], scale.where(is_finite, torch.nan), zero_point
    return BlockQuantized(*found, scheme, given[0] if rule == "nv" else None)


def _limits(element: str) -> tuple[int, int]:
    unsigned, _, bits = element.partition("int")
    return code_range(int(bits), not unsigned)


def _divide(values: Tensor, number: float) -> Tensor:
    """On CUDA, torch divides by a number by multiplying with its reciprocal."""
    return values / torch.full_like(values, number)
