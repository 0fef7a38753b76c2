"""Circuits that take and give the bit patterns of floats."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FORMATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32")

Patterns = NDArray[np.int64]
OnPatterns = Callable[[Patterns, Patterns], Patterns]
"""A circuit's output as [x, w]."""

_SAMPLE_SIDE = 64
_INTEGERS = {8: torch.int8, 16: torch.int16, 32: torch.int32}

# The operands are already rounded to the format, so both conversions are exact.
_TO_PATTERN = """
typedef union {{ float real; unsigned bits; }} al_word;
static inline unsigned al_to_pattern(float value) {{
  al_word word;
  word.real = value;
  const unsigned sign = word.bits >> 31 << {sign};
  word.bits &= 0x7fffffff;
  if (word.bits >= 0x7f800000) return sign | (word.bits > 0x7f800000 ? {nan} : {beyond});
  if (word.bits >> 23 > {rebias}) return sign | ((word.bits - ({rebias} << 23)) >> {dropped});
  return sign | ({rebias} ? (unsigned)(word.real / {least}f) : word.bits >> {dropped});
}}"""
_FROM_PATTERN = """
static inline float al_from_pattern(unsigned pattern) {{
  const unsigned size = pattern & ((1u << {sign}) - 1);
  al_word word;
  word.bits = (size << {dropped}) + ({rebias} << 23);
  if ({rebias} && size >> {mantissa} == 0) word.real = size * {least}f;
  if (size >= {beyond}) word.bits = size == {beyond} && {nan} != {beyond} ? 0x7f800000 : 0x7fc00000;
  word.bits |= pattern >> {sign} << 31;
  return word.real;
}}
"""


class FloatPatterns:
    def __init__(self, format: str) -> None:
        self.format = format
        self._dtype = getattr(torch, format)
        self._limits = torch.finfo(self._dtype)
        self.bits = self._limits.bits
        self.mantissa = -int(np.log2(self._limits.eps))
        self.bias = 1 - int(np.log2(self._limits.tiny))
        self.has_infinity = not format.endswith("fn")

    def encode(self, values: Tensor) -> Patterns:
        """Rounds as a layer does."""
        values = values.detach().cpu().float()
        if not self.has_infinity:
            values = values.where(values.isinf(), values.clamp(self._limits.min, self._limits.max))
        patterns = values.to(self._dtype).view(_INTEGERS[self.bits]).long()
        return (patterns & (1 << self.bits) - 1).numpy()

    def decode(self, patterns: Patterns) -> Tensor:
        return torch.from_numpy(patterns).to(_INTEGERS[self.bits]).view(self._dtype).float()

    def output(self, circuit: OnPatterns, width: int) -> tuple[float, "FloatPatterns"]:
        """This format or float32, whichever an output of that width is nearer to the product in.

        The distance is the mean relative error, of at most 1 for each product, on operands near 1.
        """
        random = np.random.default_rng(0)
        values = np.exp2(random.uniform(-2, 2, (2, _SAMPLE_SIDE)))
        x, w = self.encode(torch.from_numpy(values * random.choice([-1, 1], values.shape)))
        outputs, exact = circuit(x, w), torch.outer(self.decode(x), self.decode(w))

        def distance(format: FloatPatterns) -> float:
            errors = (format.decode(outputs).double() / exact - 1).abs()
            return float(errors.nan_to_num(1).clamp(max=1).mean())

        formats = [self, FloatPatterns("float32")][: 2 if width >= 32 else 1]
        return min(((distance(format), format) for format in formats), key=lambda pair: pair[0])

    def as_c(self, name: str, inner: str, output: "FloatPatterns") -> str:
        """A function on floats around one on their patterns."""
        call = f"al_from_pattern({inner}(al_to_pattern(x), al_to_pattern(w)))"
        function = f"float {name}(float x, float w) {{ return {call}; }}\n"
        return self._filled(_TO_PATTERN) + output._filled(_FROM_PATTERN) + function

    def _filled(self, template: str) -> str:
        beyond = int(self.encode(torch.tensor([self._limits.max]))[0]) + 1  # Inf, or else NaN.
        return template.format(
            sign=self.bits - 1,
            mantissa=self.mantissa,
            dropped=23 - self.mantissa,
            rebias=127 - self.bias,
            least=repr(self._limits.tiny * self._limits.eps),
            beyond=beyond,
            nan=beyond | 1 << self.mantissa - 1,
        )
