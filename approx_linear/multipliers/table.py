"""An integer multiplier given by the table of all its products."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from approx_linear import _C
from approx_linear._cached import cached_property
from approx_linear.formats.codes import (
    MAX_BITS,
    MIN_BITS,
    Signs,
    all_pairs,
    check_signs,
    check_table_bits,
    is_wide,
    signed_argument,
)
from approx_linear.multipliers.circuit import Circuit, Searchable
from approx_linear.multipliers.metrics import Metrics, measure
from approx_linear.multipliers.operands import check_codes

_SIDES = [1 << bits for bits in range(MIN_BITS, MAX_BITS + 1)]
_INT32 = np.iinfo(np.int32)


class Table(Searchable):
    """Products as [x, w], indexed by bit pattern."""

    def __init__(self, products: Any, signed: bool | Signs) -> None:
        super().__init__()
        self.products = _check_products(products)
        self.signs = check_signs(signed)
        rows, columns = self.products.shape
        self.bits = (rows.bit_length() - 1, columns.bit_length() - 1)

    @staticmethod
    def from_function(
        function: Callable[[Tensor, Tensor], Any], bits: tuple[int, int], signed: bool | Signs
    ) -> "Table":
        check_table_bits(bits)
        x, w = map(torch.from_numpy, all_pairs(bits, signed))
        try:
            products = function(x, w)
        except (RuntimeError, TypeError) as error:
            raise TypeError(
                f"the function failed on int64 tensors of shape {tuple(x.shape)}: {error}. It is "
                "called once on all pairs; wrap a function of two ints in numpy.vectorize"
            ) from error
        if np.shape(products) == () and products is not None:
            products = torch.as_tensor(products, device="cpu").expand(x.shape)
        if np.shape(products) != x.shape:
            raise ValueError(
                f"the function returned a {type(products).__name__} of shape "
                f"{tuple(np.shape(products))}; return one product per pair, {tuple(x.shape)}"
            )
        return Table(products, signed)

    @cached_property
    def fingerprint(self) -> str:
        header = f"{signed_argument(self.signs)} {self.bits}".encode()
        return hashlib.sha256(header + self.products.astype("<i4").tobytes()).hexdigest()

    def multiply(self, x: Tensor, w: Tensor) -> Tensor:
        x = check_codes(x, "x", self.bits[0], self.signs[0])
        w = check_codes(w, "w", self.bits[1], self.signs[1])
        rows, columns = self.products.shape
        cells = (x % rows) * columns + w % columns
        if is_wide(self.bits):
            return self.place(cells.device)[0].view(torch.int32).take(cells).long()
        return self.table().to(cells.device).take(cells)

    def table(self) -> Tensor:
        return torch.from_numpy(self.products.astype(np.int64))

    def metrics(self) -> Metrics:
        x, w = all_pairs(self.bits, self.signs)
        return measure(self.products, x * w)

    def swapped(self) -> Circuit:
        return Table(self.products.T, self.signs[::-1])

    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        if is_wide(self.bits):
            spec = _C.wide_table_spec(self.products, self.signs)
            return self.products.flatten().view(np.uint8), spec
        return _C.prepare_table(self.products, self.signs)


def _check_products(table: Any) -> NDArray[np.int32]:
    """A read-only copy of a tensor, an array or nested lists."""
    try:
        shape = tuple(np.shape(table))
    except ValueError:
        raise ValueError("the table's rows differ in length; give one product per cell") from None
    if len(shape) != 2 or any(side not in _SIDES for side in shape):
        raise ValueError(
            f"the table has shape {shape}; give one row per activation and one column per weight, "
            f"each a power of two from {_SIDES[0]} to {_SIDES[-1]}"
        )
    check_table_bits((shape[0].bit_length() - 1, shape[1].bit_length() - 1))
    if isinstance(table, Tensor):
        table = (table.double() if table.is_floating_point() else table).numpy(force=True)
    values = np.asarray(table)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"the table has dtype {values.dtype}; give integers that fit in int32")
    values = values.astype(np.float64)  # Holds every int32 exactly, so the bounds below do too.
    valid = (values == np.floor(values)) & (values >= _INT32.min) & (values <= _INT32.max)
    if not valid.all():
        row, column = np.argwhere(~valid)[0]
        raise ValueError(
            f"the table holds {values[row, column]:.17g} at [{row}, {column}]; every product must "
            f"be a whole number from {_INT32.min} to {_INT32.max}"
        )
    products = np.ascontiguousarray(values, dtype=np.int32)
    products.flags.writeable = False
    return products
