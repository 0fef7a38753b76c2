"""The logic that hardware puts around a circuit, applied to its table and its gradient tables."""

import torch

from approx_linear.formats import rtl
from approx_linear.formats.codes import MAX_TABLE_BITS, all_codes
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.compiled import Compiled
from approx_linear.multipliers.float_table import FloatTable
from approx_linear.multipliers.gradients import Tables
from approx_linear.multipliers.magnitudes import SignMagnitudeArray, signed_formula
from approx_linear.multipliers.table import Table
from approx_linear.multipliers.wide import WideFormula


def sign_magnitude(circuit: Circuit, gradients: Tables | None) -> tuple[Circuit, Tables | None]:
    if circuit.signed:
        raise ValueError(
            "this multiplier is signed already; sign_magnitude wraps one on two unsigned operands"
        )
    if isinstance(circuit, Compiled):
        return circuit.wrapped("sign_magnitude"), None
    if isinstance(circuit, WideFormula):
        if formula := signed_formula(circuit):
            return formula, None
        if sum(circuit.bits) > MAX_TABLE_BITS:
            return SignMagnitudeArray(circuit), None
    x, w = (torch.from_numpy(all_codes(bits, signed=True)) for bits in circuit.bits)
    magnitudes = x.abs()[:, None], w.abs()
    x_sign, w_sign = torch.where(x < 0, -1, 1)[:, None], torch.where(w < 0, -1, 1)
    products = circuit.table()[magnitudes] * x_sign * w_sign
    if gradients:
        gradients = gradients[0][magnitudes] * w_sign, gradients[1][magnitudes] * x_sign
    return Table(products, signed=True), gradients


def sign_magnitude_rtl(core: rtl.Rtl, wrapped: Circuit) -> rtl.Rtl:
    has_table = sum(core.bits) <= MAX_TABLE_BITS
    largest = int(wrapped.table().abs().max()) if has_table else (1 << core.output_bits) - 1
    return rtl.sign_magnitude(core, wrapped.signs, largest)


def skip_zeros(circuit: Circuit, gradients: Tables | None) -> tuple[Circuit, Tables | None]:
    if isinstance(circuit, Compiled) and not isinstance(circuit, SignMagnitudeArray):
        return circuit.wrapped("skip_zeros"), None
    if isinstance(circuit, FloatTable):
        products = circuit.table()  # Each operand has a zero of either sign.
        products[:: len(products) // 2] = products[:, :: products.shape[1] // 2] = 0
        return FloatTable(products, circuit.formats), None
    if not isinstance(circuit, Table):
        return circuit, gradients  # Formulas and floats give zero for a zero operand already.
    products = circuit.table()
    products[0] = products[:, 0] = 0
    if gradients:
        d_x, d_w = (table.clone() for table in gradients)
        d_x[:, 0] = d_w[0] = 0
        gradients = d_x, d_w
    return Table(products, circuit.signs), gradients
