"""A Multiplier's pickle: plain data that names no class of ours."""

import dataclasses
from typing import Any, TypeAlias

import torch

from approx_linear.formats import rtl
from approx_linear.multipliers.circuit_state import read_circuit, write_circuit
from approx_linear.multipliers.parts import COSTS, Parts

State: TypeAlias = tuple[int, dict[str, Any]]

_VERSION = 2


def write(parts: Parts, gates: rtl.Rtl | None) -> State:
    """With arrays, since `map_location` would move tensors."""
    circuit, tensors = write_circuit(parts.circuit)
    return _VERSION, {
        "name": parts.name,
        **parts.costs,
        "technology": parts.technology,
        "circuit": circuit,
        "arrays": {key: tensor.numpy() for key, tensor in tensors.items()},
        "gradients": parts.gradients and [table.numpy() for table in parts.gradients],
        "rtl": gates and dataclasses.asdict(gates),
    }


def read(state: State) -> dict[str, Any]:
    """The multiplier's attributes."""
    version, fields = state
    if version > _VERSION:
        raise ValueError(
            f"this multiplier was pickled in format {version}, and this release reads up to "
            f"format {_VERSION}; upgrade approx_linear"
        )
    if version == 1:
        return fields
    tensors = {key: torch.from_numpy(array) for key, array in fields["arrays"].items()}
    return {key: fields.get(key) for key in ("name", *COSTS, "technology")} | {
        "_circuit": read_circuit(fields["circuit"], tensors),
        "_gradients": fields["gradients"] and tuple(map(torch.from_numpy, fields["gradients"])),
        "_rtl": rtl.from_fields(fields.get("rtl")),
    }
