"""`Multiplier.save`: turns a multiplier into the record that a layout's writer takes."""

import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from approx_linear.formats.codes import MAX_TABLE_BITS
from approx_linear.formats.files import write_file
from approx_linear.formats.records import State, TruthTable
from approx_linear.formats.rtl import Rtl, identifier
from approx_linear.formats.tables import approxtrain, writing
from approx_linear.multipliers.circuit import Circuit, ExactFloat
from approx_linear.multipliers.compiled import CompiledInteger
from approx_linear.multipliers.float_table import FloatTable
from approx_linear.multipliers.floats import FloatCircuit
from approx_linear.multipliers.parts import Parts, write_parts
from approx_linear.multipliers.table import Table


def save(parts: Parts, rtl: Rtl | None, path: str | os.PathLike[str], layout: str | None) -> None:
    file = Path(path).expanduser()
    layout = writing.find_layout(file, layout, parts.circuit.is_float)
    try:
        if layout == "verilog":
            data = _verilog(parts, rtl).encode()
        elif layout in writing.STATE_WRITERS:
            data = writing.STATE_WRITERS[layout](_state(parts))
        elif layout in writing.TABLE_WRITERS:
            data = writing.TABLE_WRITERS[layout](_truth_table(parts))
        else:
            data = approxtrain.write(_significand_products(parts))
    except ValueError as error:
        raise ValueError(f"cannot save {file}: {error}. A .npz file holds any multiplier") from None
    write_file(file, data)


def no_rtl(name: str, circuit: Circuit) -> str:
    """Why a multiplier can be neither synthesised nor saved as Verilog."""
    if isinstance(circuit, ExactFloat):
        return (
            f"{name!r} has no format, and so no gates; name an exact circuit, such as 'exact_int8' "
            "or 'float_truncated:format=bfloat16,mantissa=7'"
        )
    return (
        f"{name!r} has no gates, since a table, a C model or a checkpoint holds only the products; "
        "load its Verilog, or name a built-in"
    )


def _verilog(parts: Parts, rtl: Rtl | None) -> str:
    if rtl is None:
        raise ValueError(no_rtl(parts.name, parts.circuit))
    return rtl.file(parts.name, identifier(parts.name))


def _state(parts: Parts) -> State:
    """A C model's table takes its place if it has one, so that the file needs no source."""
    circuit = parts.circuit
    if isinstance(circuit, CompiledInteger) and sum(circuit.bits) <= MAX_TABLE_BITS:
        parts = parts._replace(circuit=Table(circuit.table(), circuit.signs))
    return State(write_parts(parts))


def _truth_table(parts: Parts) -> TruthTable:
    if isinstance(parts.circuit, FloatTable):
        raise ValueError(f"this layout holds integers, and {parts.name!r} is a table over floats")
    tables = parts.gradients
    gradients = (tables[0].numpy(), tables[1].numpy()) if tables else None
    return TruthTable(parts.circuit.table().numpy(), parts.circuit.signs, gradients)


def _significand_products(parts: Parts) -> NDArray[np.float32]:
    circuit = parts.circuit
    if not isinstance(circuit, FloatCircuit) or circuit.format.mantissa > approxtrain.MOST_BITS:
        raise ValueError(
            "ApproxTrain's layout is for a multiplier on floats that reads at most "
            f"{approxtrain.MOST_BITS} bits of mantissa, and {parts.name!r} is none"
        )
    side = 1 << circuit.format.mantissa
    significands = 1 + torch.arange(side, dtype=torch.float32, device="cpu") / side
    return circuit.multiply(significands[:, None], significands).numpy()
