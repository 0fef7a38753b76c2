"""DRUM for signed operands as its authors publish it, which negates by inverting the bits."""

import numpy as np

from approx_linear._C import Formula, FormulaKind
from approx_linear.formats.codes import MAX_TABLE_BITS, Signs, all_pairs
from approx_linear.formats.records import CModel
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.compiled import CompiledInteger
from approx_linear.multipliers.table import Table
from approx_linear.multipliers.wide import WideFormula
from approx_linear.toolchain import cc
from approx_linear.toolchain.child import DEFAULT_TIMEOUT
from approx_linear.toolchain.function import Function

_SOURCE = """
static inline long al_kept(int value) {{
  const int size = value < 0 ? ~value : value;
  const int dropped = 32 - __builtin_clz(size | 1) - {k};
  return dropped > 0 ? (size >> dropped | 1) << dropped : size;
}}
static inline long al_model(int x, int w) {{
  const long size = al_kept(x) * al_kept(w);
  return (x < 0) != (w < 0) ? ~size : size;
}}
"""


def ones_complement_drum(bits: tuple[int, int], signs: Signs, k: int) -> Circuit:
    if sum(bits) > MAX_TABLE_BITS:
        return OnesComplementDrum(WideFormula("drum", bits, signs, {"k": k}))
    x, w = all_pairs(bits, signs)
    unsigned = Formula(FormulaKind.drum, bits, (False, False), k=k)
    size = unsigned(np.maximum(x, ~x), np.maximum(w, ~w))
    return Table(np.where((x < 0) != (w < 0), ~size, size), signs)


class OnesComplementDrum(CompiledInteger):
    """One too wide for a table. It is stored as `twin`, the usual DRUM, and compiled when used."""

    def __init__(self, twin: WideFormula, skips_zeros: bool = False) -> None:
        if twin.kind != "drum":
            raise ValueError("the description of a stored DRUM is damaged; save it again")
        self.twin, self.skips_zeros = twin, skips_zeros
        source = _SOURCE.format(k=int(twin.parameters["k"]))
        function = Function("a ones' complement DRUM", DEFAULT_TIMEOUT, source, source, False, cc.C)
        largest = 1 << (sum(twin.bits) - sum(twin.signs))
        model = CModel("drum", function, "al_model(x, w)", twin.bits, twin.signs, largest)
        super().__init__(model, ("skip_zeros",) if skips_zeros else ())

    def swapped(self) -> Circuit:
        return OnesComplementDrum(self.twin.swapped(), self.skips_zeros)

    def wrapped(self, wrapper: str) -> "OnesComplementDrum":
        assert wrapper == "skip_zeros", "sign_magnitude takes no signed circuit"
        return OnesComplementDrum(self.twin, skips_zeros=True)
