"""How a circuit's pins differ from two's complement operands and a whole product."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.codes import Signs

Evaluate = Callable[[NDArray[np.int64], NDArray[np.int64], Signs], NDArray[np.int64]]
"""A model's outputs as [x, w], given two lists of bit patterns and their signs."""

Encoding = Literal["twos_complement", "sign_magnitude"]
Reverse = Literal["operands", "product", "both"]

_MAX_SHIFT = 32


@dataclass(frozen=True)
class Wiring:
    """The output is cut to `product_bits`, reversed, decoded and shifted, in that order."""

    encoding: Encoding = "twos_complement"
    reverse: Reverse | None = None
    product_bits: int | None = None
    shift: int = 0

    def __post_init__(self) -> None:
        for name, known in (
            ("encoding", get_args(Encoding)),
            ("reverse", (None, *get_args(Reverse))),
        ):
            if getattr(self, name) not in known:
                listed = " or ".join(repr(word) for word in known if word)
                raise ValueError(f"{name} is {getattr(self, name)!r}; pass {listed}")
        if self.product_bits is not None:
            _check_range("product_bits", self.product_bits, 2, 64)
        _check_range("shift", self.shift, -_MAX_SHIFT, _MAX_SHIFT)

    @property
    def arguments(self) -> dict[str, object]:
        """Those of `load` that select it."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def is_sign_magnitude(self) -> bool:
        return self.encoding == "sign_magnitude"

    @property
    def reverses_operands(self) -> bool:
        return self.reverse in ("operands", "both")

    @property
    def reverses_product(self) -> bool:
        return self.reverse in ("product", "both")

    def operands(self, patterns: NDArray[np.int64], bits: int) -> NDArray[np.int64]:
        """What the circuit gets. The most negative code has no magnitude, and becomes the next."""
        if self.is_sign_magnitude:
            sign = 1 << bits - 1
            negative = sign | np.minimum(2 * sign - patterns, sign - 1)
            patterns = np.where(patterns & sign, negative, patterns)
        return _reversed(patterns, bits) if self.reverses_operands else patterns

    def products(self, outputs: NDArray[np.int64], width: int, signed: bool) -> NDArray[np.int64]:
        width = min(self.product_bits or width, width)
        unused = 64 - width
        top = (_reversed(outputs, width) if self.reverses_product else outputs) << unused
        if self.is_sign_magnitude:
            size = (top & np.iinfo(np.int64).max) >> unused
            values = np.where(top < 0, -size, size)
        else:
            values = top >> unused if signed else (top.view(np.uint64) >> unused).view(np.int64)
        return values << self.shift if self.shift >= 0 else values >> -self.shift

    def as_c(self, name: str, inner: str, bits: tuple[int, int], width: int, signed: bool) -> str:
        """A C function of two bit patterns that does the same around the function `inner`."""
        width = min(self.product_bits or width, width)
        lines = []
        for operand, count in zip("xw", bits, strict=True):
            sign = 1 << count - 1
            if self.is_sign_magnitude:
                negative = f"{sign} | ({2 * sign} - {operand} - ({operand} == {sign}))"
                lines.append(f"if ({operand} & {sign}) {operand} = {negative};")
            if self.reverses_operands:
                lines.append(f"{operand} = {_reversed_in_c(operand, count)};")
        lines.append(f"unsigned long p = {inner};")
        if self.reverses_product:
            lines.append(f"p = {_reversed_in_c('p', width)};")
        unused = 64 - width
        value = f"(long)(({'long' if signed else 'unsigned long'})(p << {unused}) >> {unused})"
        if self.is_sign_magnitude:
            value = f"(p >> {width - 1} & 1 ? -1 : 1) * (long)(p & {(1 << width - 1) - 1}L)"
        scale = f"* {1 << self.shift}L" if self.shift >= 0 else f">> {-self.shift}"
        lines.append(f"return {value} {scale};")
        return "\n".join([f"\nlong {name}(unsigned x, unsigned w) {{", *lines, "}\n"])


def _reversed(values: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    found = np.zeros_like(values)
    for bit in range(width):
        found |= (values >> bit & 1) << width - 1 - bit
    return found


def _reversed_in_c(name: str, width: int) -> str:
    return " | ".join(f"({name} >> {bit} & 1) << {width - 1 - bit}" for bit in range(width))


def _check_range(name: str, value: object, least: int, greatest: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; pass an integer")
    if not least <= value <= greatest:
        raise ValueError(f"{name} is {value}; pass a number from {least} to {greatest}")
