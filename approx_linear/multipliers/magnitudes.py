"""A wide unsigned built-in behind sign-and-magnitude logic."""

from collections import defaultdict

import numpy as np

from approx_linear.formats.records import CModel
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.compiled import CompiledInteger
from approx_linear.multipliers.wide import WideFormula
from approx_linear.toolchain import cc
from approx_linear.toolchain.child import DEFAULT_TIMEOUT
from approx_linear.toolchain.function import Function


def signed_formula(core: WideFormula) -> WideFormula | None:
    """The signed formula that multiplies magnitudes as `core` does, if there is one.

    A signed array works in two's complement, which shows as soon as it omits anything.
    """
    omits = core.parameters.get("rows") or core.parameters.get("columns")
    if core.is_array and omits:
        return None
    return WideFormula(core.kind, core.bits, True, core.parameters)


class SignMagnitudeArray(CompiledInteger):
    """An array that is too wide for a table. It is stored as `core`, and compiled on first use."""

    def __init__(self, core: WideFormula) -> None:
        if core.signed or not core.is_array:
            raise ValueError("the description of a stored array is damaged; save it again")
        self.core = core
        source = f"static inline long al_model(int x, int w) {{ return {_kept_products(core)}; }}\n"
        function = Function("a sign-magnitude array", DEFAULT_TIMEOUT, source, source, False, cc.C)
        largest = 1 << (sum(core.bits) - 2)
        model = CModel("array", function, "al_model(x, w)", core.bits, core.signs, largest)
        super().__init__(model, ("sign_magnitude",))

    def swapped(self) -> Circuit:
        return SignMagnitudeArray(self.core.swapped())


def _kept_products(core: WideFormula) -> str:
    """C for the sum of the partial products. Rows that keep the same bits of x share a term."""
    all_ones, rows = np.array((1 << core.bits[0]) - 1), np.arange(core.bits[1])
    w_masks: defaultdict[int, int] = defaultdict(int)
    for row, x_mask in enumerate((core.formula(all_ones, 1 << rows) >> rows).tolist()):
        w_masks[x_mask] |= 1 << row
    # Magnitudes of 16 bits multiply to at most 2^30, so the sum fits in an int.
    return " + ".join(f"(x & {x_mask}) * (w & {w_mask})" for x_mask, w_mask in w_masks.items())
