"""Little-endian products and nothing else. TFApprox's files are these, of 16 bits."""

import numpy as np

from approx_linear.formats.codes import MAX_TABLE_BITS, MIN_BITS
from approx_linear.formats.inference import Hints, is_near
from approx_linear.formats.records import TruthTable
from approx_linear.formats.tables.grid import Grid


def read(data: bytes, hints: Hints) -> Grid:
    """Products of 16 bits, or of another size if only that brings them near the exact ones."""
    sign = "i" if any(hints.signs or ()) or hints.order == "offset" else "u"
    totals = [sum(hints.bits)] if hints.bits else range(2 * MIN_BITS, MAX_TABLE_BITS + 1)
    candidates = [
        np.frombuffer(data, dtype)
        for dtype in map(np.dtype, (f"<{sign}2", "<i4", "<i8", f"{sign}1", f">{sign}2"))
        if any(len(data) == dtype.itemsize << total for total in totals)
    ]
    if not candidates:
        raise ValueError(
            f"the file has {len(data):,} bytes, which is no table"
            f"{f' of {hints.bits} bits' if hints.bits else ''}; one of 8 x 8 bits has 131,072 "
            "bytes of 16-bit products, and no header"
        )
    return Grid(next((values for values in candidates if is_near(values)), candidates[0]))


def write(table: TruthTable) -> bytes:
    products = table.products
    narrow = products.astype("<i2" if any(table.signs) else "<u2")
    if not np.array_equal(narrow, products):
        raise ValueError(
            f"the products run from {products.min()} to {products.max()}, but TFApprox's layout "
            f"holds {narrow.dtype.name}"
        )
    return narrow.tobytes()
