"""The floats of 4 to 8 bits, and their bit patterns. csrc/core/block_scales.h equals this."""

from typing import NamedTuple

import torch
from torch import Tensor


class NarrowFloat(NamedTuple):
    exponent: int
    mantissa: int
    largest: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    def encode(self, values: Tensor) -> Tensor:
        """The uint8 patterns nearest to float32 values: ties to even, saturating. NaN gives 0."""
        size = values.abs().nan_to_num(0).clamp(max=self.largest)
        least = 128 - self.bias
        exponent = (size.view(torch.int32) >> 23).clamp(min=least)
        spacing = (exponent - self.mantissa << 23).view(torch.float32)
        patterns = (exponent - least << self.mantissa) + (size / spacing).round().int()
        return (patterns | values.signbit().int() << self.bits - 1).to(torch.uint8)

    def decode(self, patterns: Tensor) -> Tensor:
        """As float32. Their fields in the place of a float16's differ from it only by the bias."""
        words, top = patterns.to(torch.int16), self.bits - 1
        halves = (words & (1 << top) - 1) << 10 - self.mantissa | words >> top << 15
        return halves.view(torch.float16).float() * 2.0 ** (15 - self.bias)


NARROW_FLOATS = {
    "e4m3": NarrowFloat(4, 3, 448.0),
    "e5m2": NarrowFloat(5, 2, 57344.0),
    "e3m2": NarrowFloat(3, 2, 28.0),
    "e2m3": NarrowFloat(2, 3, 7.5),
    "e2m1": NarrowFloat(2, 1, 6.0),
}
