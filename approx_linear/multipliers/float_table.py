"""A multiplier given by a table over the codes of two narrow floats."""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from approx_linear._cached import cached_property
from approx_linear.formats.narrow_floats import NARROW_FLOATS
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.metrics import Metrics, measure
from approx_linear.multipliers.table import Table

_PLANE_BITS = 24


class FloatTable(Circuit):
    """Real products as [x, w], indexed by bit pattern.

    The kernels sum it exactly, as `planes`: integer tables that each weigh a power of two.
    """

    signs = (True, True)
    is_float = True

    def __init__(self, products: Any, formats: Any) -> None:
        super().__init__()
        names = (formats, formats) if isinstance(formats, str) else tuple(formats)
        if len(names) != 2 or any(name not in NARROW_FLOATS for name in names):
            raise ValueError(
                f"formats is {formats!r}; pass one of {', '.join(NARROW_FLOATS)}, or a pair of "
                "them as (activation, weight)"
            )
        self.formats = (str(names[0]), str(names[1]))
        self._floats = first, second = NARROW_FLOATS[names[0]], NARROW_FLOATS[names[1]]
        self.bits = (first.bits, second.bits)
        x, w = (f.decode(torch.arange(1 << f.bits, device="cpu")).numpy() for f in self._floats)
        self._values = x, w
        self._is_number = (abs(x) <= first.largest)[:, None] & (abs(w) <= second.largest)
        self.products = self._check(products)
        self.absorbs_zero = not self.products[0].any()
        self.planes = _planes(self.products)

    @cached_property
    def fingerprint(self) -> str:
        header = " ".join(self.formats).encode()
        return hashlib.sha256(header + self.products.astype("<f4").tobytes()).hexdigest()

    def multiply(self, x: Tensor, w: Tensor) -> Tensor:
        rows, columns = (f.encode(v.float()) for f, v in zip(self._floats, (x, w), strict=True))
        products = self.table().to(w.device if x.is_cpu else x.device)[rows.long(), columns.long()]
        return products.where(x.isfinite() & w.isfinite(), torch.nan)

    def table(self) -> Tensor:
        return torch.from_numpy(self.products.copy())

    def metrics(self) -> Metrics:
        rows, columns = self._is_number.nonzero()
        exact = self._values[0][rows].astype(np.float64) * self._values[1][columns]
        return measure(self.products[rows, columns], exact)

    def swapped(self) -> Circuit:
        return FloatTable(self.products.T, self.formats[::-1])

    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        """That of its first plane, which tells the kernels that can run it."""
        return self.planes[0][0].prepared

    def _check(self, table: Any) -> NDArray[np.float32]:
        """With 0 for the codes of NaN and Inf, which no quantiser gives."""
        values = np.asarray(
            table.double().numpy(force=True) if isinstance(table, Tensor) else table
        )
        if values.shape != self._is_number.shape or values.dtype.kind not in "iuf":
            raise ValueError(
                f"the table is {values.dtype} of shape {values.shape}; give a real product for "
                f"each code of {self.formats[0]} and of {self.formats[1]}, {self._is_number.shape}"
            )
        values = np.where(self._is_number, values, 0)
        if (wrong := ~(abs(values) <= np.finfo(np.float32).max)).any():
            row, column = np.argwhere(wrong)[0]
            raise ValueError(
                f"the table holds {values[row, column]} at [{row}, {column}]; every product of "
                "two numbers must be finite in float32"
            )
        return np.ascontiguousarray(values + 0.0, dtype=np.float32)


def _planes(products: NDArray[np.float32]) -> list[tuple[Table, float]]:
    """Each takes the leading bits of what those before it have left."""
    rest, planes = products.astype(np.float64), list[tuple[Table, float]]()
    while not planes or rest.any():
        weight = 2.0 ** (int(np.frexp(abs(rest).max())[1]) - _PLANE_BITS)
        whole = np.trunc(rest / weight).astype(np.int64)
        rest = rest - whole * weight
        # Without their common zero bits, the entries factor into fewer terms.
        ones = int(np.bitwise_or.reduce(abs(whole), axis=None))
        unit = ones & -ones or 1
        planes.append((Table(whole // unit, signed=True), weight * unit))
    return planes
