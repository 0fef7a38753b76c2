"""Approximate multipliers on floats. The formulas are in csrc/multiplier/float_functors.h."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from approx_linear import _C
from approx_linear._cached import cached_property
from approx_linear.formats.codes import sample_pairs
from approx_linear.formats.hdl import float_generators
from approx_linear.formats.rtl import Rtl
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.metrics import Metrics, measure
from approx_linear.multipliers.options import suggest

# The bits of each format's exponent and mantissa.
FORMATS = {
    "float32": (8, 23),
    "bfloat16": (8, 7),
    "float16": (5, 10),
    "float8_e4m3fn": (4, 3),
    "float8_e5m2": (5, 2),
}
_ALIASES = {
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "e4m3": "float8_e4m3fn",
    "float8_e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}
_FLOAT32_EXPONENT, _FLOAT32_MANTISSA = FORMATS["float32"]
_TABLE_MANTISSA = 7
_CARRY = 1 << _TABLE_MANTISSA
_MOST_EXHAUSTIVE_MANTISSA = 10


def format_name(format: str | torch.dtype) -> str:
    """The key in FORMATS of a dtype, its name or a short form of that."""
    name = str(format).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in FORMATS:
        raise ValueError(
            f"format is {format!r}{suggest(name, FORMATS)} The formats are {', '.join(FORMATS)}."
        )
    return name


@dataclass(frozen=True)
class Format:
    """What becomes of an operand: it is rounded to `name`, then cut to `mantissa` bits."""

    name: str
    mantissa: int
    subnormals: bool = False

    def __post_init__(self) -> None:
        exponent, most = FORMATS[self.name]
        if not isinstance(self.mantissa, int) or not 1 <= self.mantissa <= most:
            raise ValueError(
                f"the multiplier reads {self.mantissa} bits of mantissa, but {self.name} has "
                f"{most}; choose a format that has enough"
            )
        if not isinstance(self.subnormals, bool):
            raise TypeError(f"subnormals is {self.subnormals!r}; pass True or False")
        if self.subnormals and exponent == _FLOAT32_EXPONENT:
            raise ValueError(
                f"subnormals is true, but those of {self.name} always count as zero; leave it out"
            )


class FloatCircuit(Circuit):
    """A circuit that approximates the product of the mantissas."""

    signs = (True, True)
    is_float = True

    def __init__(self, format: Format) -> None:
        super().__init__()
        self.format = format
        width = 1 + sum(FORMATS[format.name])
        self.bits = (width, width)

    @cached_property
    def fingerprint(self) -> str:
        products = self._products(*self._significands())
        header = f"{self.format.name} {self.format.mantissa} {self.format.subnormals}".encode()
        return hashlib.sha256(header + products.astype("<f4").tobytes()).hexdigest()

    def multiply(self, x: Tensor, w: Tensor) -> Tensor:
        if x.is_complex() or w.is_complex():
            raise TypeError(f"x has dtype {x.dtype} and w {w.dtype}; pass real numbers")
        xs, ws = torch.broadcast_tensors(x.detach().cpu().float(), w.detach().cpu().float())
        products = self._products(xs.flatten().numpy(), ws.flatten().numpy())
        return torch.from_numpy(products).view(xs.shape).to(w.device if x.is_cpu else x.device)

    def table(self) -> Tensor:
        raise ValueError("a multiplier on floats has no table; call it on the operands you need")

    def metrics(self) -> Metrics:
        x, w = self._significands()
        return measure(self._products(x, w), x.astype(np.float64) * w)

    def _spec(self, family: _C.FloatFamily, offset: int = 0) -> str:
        kind = _C.FloatKind.__members__[self.format.name]
        return _C.float_spec(family, kind, self.format.mantissa, self.format.subnormals, offset)

    def _products(self, x: NDArray[np.float32], w: NDArray[np.float32]) -> NDArray[np.float32]:
        return _C.multiply_floats(*self.prepared, x, w)

    def _significands(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Pairs of the format's values from 1 up to 2: all of them, or else a sample."""
        bits = FORMATS[self.format.name][1]
        if bits <= _MOST_EXHAUSTIVE_MANTISSA:
            x, w = np.divmod(np.arange(1 << 2 * bits), 1 << bits)
        else:
            x, w = sample_pairs((bits, bits), signed=False)
        return (1 + x / (1 << bits)).astype(np.float32), (1 + w / (1 << bits)).astype(np.float32)


class FloatFormula(FloatCircuit):
    """`kind` is "mitchell", "lmul" or "truncated"."""

    def __init__(self, kind: str, format: Format) -> None:
        super().__init__(format)
        self.kind = kind
        lmul_exponent = {1: 1, 2: 2, 3: 3, 4: 3}.get(format.mantissa, 4)
        self._family, self._offset = {
            "mitchell": (_C.FloatFamily.sum, 0),
            "lmul": (_C.FloatFamily.sum, 1 << (_FLOAT32_MANTISSA - lmul_exponent)),
            "truncated": (_C.FloatFamily.product, 0),
        }[kind]

    def swapped(self) -> Circuit:
        return self

    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        return np.empty(0, np.uint8), self._spec(self._family, self._offset)

    def gates(self) -> Rtl:
        operands = self.format.name, self.format.mantissa, self.format.subnormals
        if self._family == _C.FloatFamily.product:
            return float_generators.mantissa_product(*operands)
        offset = self._offset >> _FLOAT32_MANTISSA - self.format.mantissa
        return float_generators.mantissa_sum(*operands, offset)


class MantissaTable(FloatCircuit):
    """Entries as [x, w]: bit 7 carries into the exponent, and the lowest bits are the mantissa."""

    def __init__(self, entries: Any, format: str, subnormals: bool) -> None:
        self.entries = _check_entries(entries)
        super().__init__(Format(format, len(self.entries).bit_length() - 1, subnormals))

    def swapped(self) -> Circuit:
        return MantissaTable(self.entries.T, self.format.name, self.format.subnormals)

    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        """The kernels read a table over the full 7 bits."""
        step = _CARRY // len(self.entries)
        widened = (self.entries & _CARRY) + (self.entries % _CARRY) * step
        data = widened.repeat(step, 0).repeat(step, 1).astype(np.uint8).ravel()
        return data, self._spec(_C.FloatFamily.table)


def _check_entries(table: Any) -> NDArray[np.uint8]:
    values = np.asarray(table.numpy(force=True) if isinstance(table, Tensor) else table)
    if values.shape not in [(1 << bits, 1 << bits) for bits in range(1, _TABLE_MANTISSA + 1)]:
        raise ValueError(
            f"the mantissa table has shape {values.shape}; give a square whose side is a power of "
            f"two from 2 to {_CARRY}"
        )
    if values.dtype.kind not in "iu":
        raise TypeError(f"the mantissa table has dtype {values.dtype}; give integers")
    wrong = (values.astype(np.int64) & ~(_CARRY | len(values) - 1)) != 0
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise ValueError(
            f"the mantissa table holds {values[row, column]} at [{row}, {column}]; an entry is a "
            f"mantissa below {len(values)}, plus {_CARRY} if it carries into the exponent"
        )
    return np.array(values, dtype=np.uint8, order="C")
