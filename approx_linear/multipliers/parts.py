"""What a Multiplier consists of, and the tensors that store it.

`Multiplier.save` needs both, so they lie below the class.
"""

import math
import numbers
from typing import NamedTuple

from torch import Tensor

from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.circuit_state import Tensors, read_circuit, write_circuit
from approx_linear.multipliers.gradients import Tables
from approx_linear.multipliers.headers import read_header, write_header

COSTS = ("power_mw", "area_um2", "delay_ns")

# Format 2 adds mixed signs, a technology and these kinds. Any other multiplier is written in
# format 1, which every release reads.
_VERSION = 2
_KINDS_OF_FORMAT_2 = ("ones_complement_drum", "float_table")
_GRADIENTS = ("gradient_x", "gradient_w")


class Parts(NamedTuple):
    circuit: Circuit
    name: str
    costs: dict[str, float | None]
    gradients: Tables | None
    technology: str | None = None


def check_cost(name: str, cost: object) -> float | None:
    if cost is None:
        return None
    if not isinstance(cost, numbers.Real) or isinstance(cost, bool):
        raise TypeError(f"{name} is {cost!r}; pass a number, or None if it is not known")
    if not 0 <= float(cost) < math.inf:
        raise ValueError(f"{name} is {cost!r}; pass a finite number of at least 0, or None")
    return float(cost)


def write_parts(parts: Parts) -> dict[str, Tensor]:
    fields, tensors = write_circuit(parts.circuit)
    tables = zip(_GRADIENTS, parts.gradients or (), strict=False)
    gradients = {key: table.contiguous() for key, table in tables}
    is_mixed = parts.circuit.signs[0] != parts.circuit.signs[1]
    version = 2 if is_mixed or fields["kind"] in _KINDS_OF_FORMAT_2 else 1
    common = {
        "kind": fields["kind"],
        "name": parts.name,
        **parts.costs,
        "gradients": bool(gradients),
    }
    if parts.technology is not None:
        version, common["technology"] = _VERSION, parts.technology
    return {"header": write_header(version, {**common, **fields}), **tensors, **gradients}


def read_parts(state: Tensors) -> Parts:
    """The name, the costs and the gradient tables are not checked yet."""
    fields = read_header(state["header"], _VERSION, "the multiplier")
    return Parts(
        read_circuit(fields, state),
        fields["name"],
        {cost: fields[cost] for cost in COSTS},
        (state[_GRADIENTS[0]], state[_GRADIENTS[1]]) if fields["gradients"] else None,
        fields.get("technology"),
    )
