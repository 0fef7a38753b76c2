"""What a reader hands to inference: a file's numbers, and what the file says of them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.inference import Hints, Labels, Order, choose, signed_axes
from approx_linear.formats.records import TruthTable

NOT_A_PRODUCT = (
    "is no product; each must be a whole number that fits in 32 bits (real products of narrow "
    "floats go to Multiplier.from_float_table)"
)


@dataclass(frozen=True)
class Grid:
    values: NDArray[Any]
    """Whole numbers, as a list or as rows."""
    labels: Labels | None = None
    """Set if the file lists each product's operands."""
    gradients: tuple[NDArray[Any], NDArray[Any]] | None = None
    """In the same order as the values."""

    def table(self, hints: Hints, source: str) -> TruthTable:
        values = self.values.astype(np.int64)
        if self.labels and not hints.bits:
            x_bits, w_bits = (side.bit_length() - 1 for side in values.shape)
            hints = dataclasses.replace(hints, bits=(x_bits, w_bits))
        if self.labels and any(self.labels.signs):
            order: Order = "offset" if self.labels.offset else "twos_complement"
            hints = dataclasses.replace(hints, order=order)
        reading = choose(values, hints, source, self.labels)
        table = reading.table(values)
        if self.gradients:
            d_x, d_w = map(reading.arrange, self.gradients)
            return dataclasses.replace(table, gradients=(d_x, d_w))
        return table


def are_products(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Which values could be products, or their 32-bit patterns."""
    valid: NDArray[np.bool_] = (values >= -(1 << 31)) & (values < 1 << 32)
    return valid & (values == np.floor(values)) if values.dtype.kind == "f" else valid


def in_value_order(table: TruthTable) -> NDArray[np.int64]:
    """The products with both operands ascending, which is offset order for a signed one."""
    axes = signed_axes(table.signs)
    return np.fft.fftshift(table.products, axes) if axes else table.products


def pick(names: list[str], key: str | None) -> str:
    """Which of a file's arrays is the table."""
    usual = [name for name in names if name.lower() in ("table", "lut")]
    if key in names or (key is None and 1 in (len(names), len(usual))):
        return key or (usual or names)[0]
    if not names:
        raise ValueError("the file holds no array; save the table of products in it")
    listed = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
    problem = f"{len(names)} arrays" if key is None else f"no array {key!r}"
    raise ValueError(f"the file holds {problem}; pass key= with one of {listed}")
