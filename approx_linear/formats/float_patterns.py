"""Circuits that take and give the bit patterns of floats."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

FORMATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32")

OnPatterns = Callable[[NDArray[np.int64], NDArray[np.int64]], NDArray[np.int64]]
"""A circuit's output as [x, w]."""

_SAMPLE_SIDE = 64
_INTEGERS = {8: torch.int8, 16: torch.int16, 32: torch.int32}

# The operands are already rounded to the format, so both conversions are exact.
_IN_C = """
typedef union {{ float real; unsigned bits; }} al_word;
static inline unsigned al_to_pattern(float value) {{
  al_word word;
  word.real = value;
  const unsigned sign = word.bits >> 31 << {sign};
  word.bits &= 0x7fffffff;
  if (word.bits >= 0x7f800000) return sign | (word.bits > 0x7f800000 ? {nan} : {beyond});
  if (word.bits >> 23 > {rebias}) return sign | ((word.bits - ({rebias} << 23)) >> {dropped});
  return sign | ({rebias} ? (unsigned)(word.real / {least}f) : word.bits >> {dropped});
}}
static inline float al_from_pattern(unsigned pattern) {{
  const unsigned size = pattern & ((1u << {sign}) - 1);
  al_word word;
  word.bits = (size << {dropped}) + ({rebias} << 23);
  if ({rebias} && size >> {mantissa} == 0) word.real = size * {least}f;
  if (size >= {beyond}) word.bits = size == {beyond} && {nan} != {beyond} ? 0x7f800000 : 0x7fc00000;
  word.bits |= pattern >> {sign} << 31;
  return word.real;
}}
float {name}(float x, float w) {{
  return al_from_pattern({inner}(al_to_pattern(x), al_to_pattern(w)));
}}
"""


class FloatPatterns:
    def __init__(self, format: str) -> None:
        self.format = format
        self._dtype = getattr(torch, format)
        self._limits = torch.finfo(self._dtype)
        self.bits = self._limits.bits

    def distance(self, circuit: OnPatterns) -> float:
        """The mean relative error, of at most 1 for each product, on operands near 1."""
        random = np.random.default_rng(0)
        values = np.exp2(random.uniform(-2, 2, (2, _SAMPLE_SIDE)))
        rounded = torch.from_numpy(values * random.choice([-1, 1], values.shape)).to(self._dtype)
        x, w = rounded.view(_INTEGERS[self.bits]).long().numpy() & (1 << self.bits) - 1
        outputs = torch.from_numpy(circuit(x, w)).to(_INTEGERS[self.bits]).view(self._dtype)
        errors = (outputs.double() / torch.outer(*rounded.double()) - 1).abs()
        return float(errors.nan_to_num(1).clamp(max=1).mean())

    def as_c(self, name: str, inner: str) -> str:
        """A function on floats around one on their patterns."""
        mantissa = -int(np.log2(self._limits.eps))
        largest = torch.tensor(self._limits.max).to(self._dtype).view(_INTEGERS[self.bits])
        beyond = int(largest) + 1  # Infinity, or NaN in a format without one.
        return _IN_C.format(
            name=name,
            inner=inner,
            sign=self.bits - 1,
            mantissa=mantissa,
            dropped=23 - mantissa,
            rebias=126 + int(np.log2(self._limits.tiny)),
            least=repr(self._limits.tiny * self._limits.eps),
            beyond=beyond,
            nan=beyond | 1 << mantissa - 1,
        )
