"""A built-in integer multiplier of more than 8 bits, which the kernels compute from its formula."""

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from approx_linear import _C
from approx_linear._cached import cached_property
from approx_linear.formats.codes import (
    MAX_TABLE_BITS,
    Signs,
    all_codes,
    check_signs,
    check_table_bits,
    is_wide,
    sample_pairs,
    signed_argument,
)
from approx_linear.multipliers.circuit import Searchable
from approx_linear.multipliers.formula_factors import formula_factors
from approx_linear.multipliers.limbs import Limbs, split
from approx_linear.multipliers.low_rank import Products
from approx_linear.multipliers.metrics import Metrics, measure
from approx_linear.multipliers.operands import check_codes
from approx_linear.multipliers.table import Table

LEAST_DRUM_K = 2
_SWAPPED_KINDS = {"array": "swapped_array", "swapped_array": "array"}


class WideFormula(Searchable):
    """`kind` names a FormulaKind, and `parameters` are the rest of its Formula."""

    def __init__(
        self, kind: str, bits: tuple[int, int], signed: bool | Signs, parameters: dict[str, int]
    ) -> None:
        super().__init__()
        self.kind, self.bits, self.parameters = kind, bits, parameters
        self.signs = check_signs(signed)
        unknown = ValueError(
            f"no wide built-in is {kind!r} with {bits} bits and {parameters!r}; save it again"
        )
        try:
            self.formula = _C.Formula(
                _C.FormulaKind.__members__[kind], bits, self.signs, **parameters
            )
            self._spec = _C.formula_spec(self.formula)
        except (TypeError, ValueError):
            raise unknown from None
        if not is_wide(bits) or (kind == "drum" and parameters.get("k", 0) < LEAST_DRUM_K):
            raise unknown

    @property
    def is_array(self) -> bool:
        return self.kind in _SWAPPED_KINDS

    @cached_property
    def fingerprint(self) -> str:
        if sum(self.bits) <= MAX_TABLE_BITS:
            return Table(self.table(), self.signs).fingerprint
        # Formulas that differ at all do so on far more than one pair in the sample's size.
        products = self.formula(*sample_pairs(self.bits, self.signs))
        header = f"formula {signed_argument(self.signs)} {self.bits}".encode()
        return hashlib.sha256(header + products.astype("<i8").tobytes()).hexdigest()

    def multiply(self, x: Tensor, w: Tensor) -> Tensor:
        x = check_codes(x, "x", self.bits[0], self.signs[0])
        w = check_codes(w, "w", self.bits[1], self.signs[1])
        products = self.formula(x.cpu().numpy(), w.cpu().numpy())
        return torch.as_tensor(products, device=w.device if x.is_cpu else x.device)

    def table(self) -> Tensor:
        check_table_bits(self.bits)
        return torch.from_numpy(self.formula(*self._every_pair()))

    def metrics(self) -> Metrics:
        is_small = sum(self.bits) <= MAX_TABLE_BITS
        x, w = self._every_pair() if is_small else sample_pairs(self.bits, self.signs)
        return measure(self.formula(x, w), x * w)

    def swapped(self) -> "WideFormula":
        kind = _SWAPPED_KINDS.get(self.kind, self.kind)
        return WideFormula(kind, (self.bits[1], self.bits[0]), self.signs[::-1], self.parameters)

    def prepare(self) -> tuple[NDArray[np.uint8], str]:
        return np.empty(0, np.uint8), self._spec

    def search(self, products: Products) -> Limbs | None:
        if factors := formula_factors(self.formula, self.kind, self.bits, self.signs):
            return split(factors)
        return super().search(products) if sum(self.bits) <= MAX_TABLE_BITS else None

    def _every_pair(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return all_codes(self.bits[0], self.signs[0])[:, None], all_codes(
            self.bits[1], self.signs[1]
        )
