"""What a layer can change around its multiplier without changing the circuit."""

import dataclasses
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.operands import check_codes
from approx_linear.multipliers.table import Table

_STEPS = ("swapped", "remapped", "corrected")

# Layers that are adjusted alike share one circuit, which is then prepared only once.
_circuits: weakref.WeakValueDictionary[str, Circuit] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Adjustment:
    """How a layer drives its multiplier. `approx_linear.recover` chooses it."""

    swapped: bool = False
    """Whether the activation goes to the circuit's second input."""
    weight_map: Tensor | None = None
    """The code that the circuit gets in place of each weight code, indexed by bit pattern."""
    offset: Tensor | None = None
    """What each output channel adds to its bias."""

    def applied_to(self, multiplier: Multiplier) -> Multiplier:
        """The products by activation and intended weight code: T'[x, w] = T[x, weight_map[w]]."""
        m = multiplier.swapped() if self.swapped else multiplier
        circuit, tables = m._circuit, m._gradients
        if self.weight_map is not None:
            columns = _columns(self.weight_map, m)
            circuit = Table(m.table()[:, columns], m.signs)
            tables = tables and (tables[0][:, columns], tables[1][:, columns])
        if circuit is multiplier._circuit:
            return m
        circuit = _circuits.setdefault(circuit.fingerprint, circuit)
        return dataclasses.replace(m, _circuit=circuit, _gradients=tables)

    def to(self, device: torch.device | None) -> "Adjustment":
        """A copy that shares no memory, with a float32 offset on `device`."""
        weight_map, offset = self.weight_map, self.offset
        with torch.inference_mode(False):
            if weight_map is not None:
                weight_map = weight_map.detach().to("cpu", copy=True)
            if offset is not None:
                offset = offset.detach().to(device, torch.float32, copy=True)
        return Adjustment(self.swapped, weight_map, offset)

    def shift(self, bias: Tensor | None, input: Tensor) -> Tensor | None:
        """The bias with the offset."""
        if self.offset is None:
            return bias
        offset = self.offset.to(input.device)
        return offset if bias is None else bias + offset

    def steps(self) -> list[str]:
        """A word for each change that it makes."""
        made = (self.swapped, self.weight_map is not None, self.offset is not None)
        return [word for word, is_made in zip(_STEPS, made, strict=True) if is_made]


def check_offset(offset: Tensor, channels: int | None) -> None:
    """`channels` is None where the layer does not know how many it has."""
    if offset.dim() != 1 or channels not in (None, len(offset)):
        raise ValueError(
            f"the offset has shape {list(offset.shape)}; give one number for each output channel"
        )
    if not offset.isfinite().all():
        raise ValueError("the offset holds NaN or Inf; give finite numbers")


def _columns(weight_map: Tensor, m: Multiplier) -> Tensor:
    if m.is_float:
        raise ValueError(f"{m.name!r} multiplies floats, so it has no codes; pass no weight map")
    count = 1 << m.bits[1]
    if weight_map.shape != (count,):
        raise ValueError(
            f"the weight map has shape {list(weight_map.shape)}; give one code for each of the "
            f"{count} weight codes of {m.name!r}"
        )
    return check_codes(weight_map, "the weight map", m.bits[1], m.signs[1]) % count
