"""A multiplier as plain tensors, which any checkpoint format can hold."""

import dataclasses
import json

import torch
from torch import Tensor

from approx_linear.multipliers import compiled
from approx_linear.multipliers.base import COSTS, Multiplier
from approx_linear.multipliers.circuit_state import Fields, Tensors, read_circuit, write_circuit
from approx_linear.multipliers.codes import MAX_TABLE_BITS
from approx_linear.multipliers.table import Table

# Format 2 adds mixed signs. Any other multiplier is written in format 1, which every release reads.
_VERSION = 2
_GRADIENTS = ("gradient_x", "gradient_w")


def to_state(multiplier: Multiplier) -> dict[str, Tensor]:
    """New CPU tensors that hold the multiplier's products, name, costs and gradient tables."""
    fields, tensors = write_circuit(multiplier._circuit)
    costs = {cost: getattr(multiplier, cost) for cost in COSTS}
    tables = zip(_GRADIENTS, multiplier.gradients or (), strict=False)
    gradients = {key: table.contiguous() for key, table in tables}
    version = 1 if multiplier.signs[0] == multiplier.signs[1] else 2
    common = {
        "kind": fields["kind"],
        "name": multiplier.name,
        **costs,
        "gradients": bool(gradients),
    }
    return {"header": write_header(version, {**common, **fields}), **tensors, **gradients}


def to_file_state(multiplier: Multiplier) -> dict[str, Tensor]:
    """`to_state`, with a C model's table in its place if it has one, so the file stands alone."""
    circuit = multiplier._circuit
    if isinstance(circuit, compiled.CompiledInteger) and sum(circuit.bits) <= MAX_TABLE_BITS:
        table = Table(circuit.table(), circuit.signs)
        multiplier = dataclasses.replace(multiplier, _circuit=table)
    return to_state(multiplier)


def from_state(state: Tensors) -> Multiplier:
    """The inverse of `to_state`."""
    try:
        fields = read_header(state["header"], _VERSION, "the multiplier")
        circuit = read_circuit(fields, state)
        multiplier = Multiplier(circuit, fields["name"], *(fields[cost] for cost in COSTS))
        if fields["gradients"]:
            return multiplier.with_gradients(*(state[key] for key in _GRADIENTS))
        return multiplier
    except KeyError as error:
        raise ValueError(f"the multiplier lacks {error}; save it again, with every key") from None
    except OverflowError:
        raise ValueError("a number in the multiplier's header is damaged; save it again") from None


def write_header(version: int, fields: Fields) -> Tensor:
    """The bytes of a JSON object."""
    text = json.dumps({"version": version, **fields})
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()


def read_header(header: Tensor, newest: int, what: str) -> Fields:
    try:
        fields: Fields = json.loads(bytes(header.tolist()))
        is_newer = fields["version"] > newest
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(
            f"the header of {what} is damaged; it must stay the uint8 tensor that was saved"
        ) from None
    if is_newer:
        raise ValueError(
            f"{what} was saved in format {fields['version']}, and this release reads up to format "
            f"{newest}; upgrade approx_linear"
        )
    return fields
