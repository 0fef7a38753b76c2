"""A circuit as JSON fields and tensors, which is how checkpoints, files and pickles hold it.

Nothing that is read is ever compiled or run. To store another kind of circuit, add it to `_KINDS`.
"""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from approx_linear.formats.codes import check_bits, check_signs, signed_argument
from approx_linear.multipliers import compiled
from approx_linear.multipliers.circuit import Circuit, ExactFloat
from approx_linear.multipliers.float_table import FloatTable
from approx_linear.multipliers.floats import FloatFormula, Format, MantissaTable
from approx_linear.multipliers.magnitudes import SignMagnitudeArray
from approx_linear.multipliers.ones_complement import OnesComplementDrum
from approx_linear.multipliers.table import Table
from approx_linear.multipliers.wide import WideFormula

Fields = dict[str, Any]
Tensors = Mapping[str, Tensor]


class _Kind(NamedTuple):
    circuit: type[Circuit]
    write: Callable[[Any], tuple[Fields, Tensors]]
    """Gives a circuit's JSON fields, and tensors that share memory with nothing."""
    read: Callable[[Fields, Tensors], Circuit]


def _compiled_kind(circuit: type[Circuit]) -> _Kind:
    return _Kind(
        circuit,
        lambda model: (model.stored, {}),
        lambda fields, _: compiled.restore(
            fields["digest"], fields["function"], fields["wrappers"]
        ),
    )


def _write_formula(c: WideFormula) -> tuple[Fields, Tensors]:
    return {
        "formula": c.kind,
        "bits": c.bits,
        "signed": signed_argument(c.signs),
        "parameters": c.parameters,
    }, {}


def _read_formula(fields: Fields, _: Tensors) -> WideFormula:
    bits, signed = check_bits(fields["bits"]), check_signs(fields["signed"])
    return WideFormula(fields["formula"], bits, signed, fields["parameters"])


_KINDS = {
    "compiled_integer": _compiled_kind(compiled.CompiledInteger),
    "compiled_float": _compiled_kind(compiled.CompiledFloat),
    "exact": _Kind(ExactFloat, lambda _: ({}, {}), lambda *_: ExactFloat()),
    "table": _Kind(
        Table,
        lambda table: (
            {"signed": signed_argument(table.signs)},
            {"table": torch.from_numpy(table.products.copy())},
        ),
        lambda fields, tensors: Table(tensors["table"], check_signs(fields["signed"])),
    ),
    "formula": _Kind(WideFormula, _write_formula, _read_formula),
    "sign_magnitude_array": _Kind(
        SignMagnitudeArray,
        lambda array: _write_formula(array.core),
        lambda *state: SignMagnitudeArray(_read_formula(*state)),
    ),
    "ones_complement_drum": _Kind(
        OnesComplementDrum,
        lambda c: (_write_formula(c.twin)[0] | {"skips_zeros": c.skips_zeros}, {}),
        lambda fields, _: OnesComplementDrum(_read_formula(fields, {}), fields["skips_zeros"]),
    ),
    "float_formula": _Kind(
        FloatFormula,
        lambda c: ({"formula": c.kind, "format": dataclasses.astuple(c.format)}, {}),
        lambda fields, _: FloatFormula(fields["formula"], Format(*fields["format"])),
    ),
    "float_table": _Kind(
        FloatTable,
        lambda c: ({"formats": c.formats}, {"table": c.table()}),
        lambda fields, tensors: FloatTable(tensors["table"], fields["formats"]),
    ),
    "mantissa_table": _Kind(
        MantissaTable,
        lambda c: (
            {"format": c.format.name, "subnormals": c.format.subnormals},
            {"table": torch.from_numpy(c.entries.copy())},
        ),
        lambda fields, tensors: MantissaTable(
            tensors["table"], fields["format"], fields["subnormals"]
        ),
    ),
}

# The layers of a checkpoint mostly repeat one circuit, which is then prepared only once.
_loaded: weakref.WeakValueDictionary[str, Circuit] = weakref.WeakValueDictionary()


def write_circuit(circuit: Circuit) -> tuple[Fields, Tensors]:
    kind = {kind.circuit: name for name, kind in _KINDS.items()}[type(circuit)]
    fields, tensors = _KINDS[kind].write(circuit)
    return {"kind": kind, **fields}, tensors


def read_circuit(fields: Fields, tensors: Tensors) -> Circuit:
    kind = fields["kind"]
    if kind not in _KINDS:
        raise ValueError(
            f"the multiplier is of kind {kind!r}, and this release reads {', '.join(_KINDS)}; "
            "upgrade approx_linear"
        )
    circuit = _KINDS[kind].read(fields, tensors)
    # Equal products are not enough: a table must not turn into a model that needs its source.
    has_table = isinstance(circuit, Table | MantissaTable | FloatTable)
    identity = circuit.fingerprint if has_table else _KINDS[kind].write(circuit)[0]
    return _loaded.setdefault(f"{kind} {identity}", circuit)
