"""A multiplier as plain tensors, which any checkpoint format can hold."""

from torch import Tensor

from approx_linear.multipliers.base import Multiplier
from approx_linear.multipliers.circuit_state import Tensors
from approx_linear.multipliers.parts import read_parts, write_parts


def to_state(multiplier: Multiplier) -> dict[str, Tensor]:
    """New CPU tensors that hold the multiplier's products, name, costs and gradient tables."""
    return write_parts(multiplier._parts())


def from_state(state: Tensors) -> Multiplier:
    """The inverse of `to_state`."""
    try:
        circuit, name, costs, gradients, technology = read_parts(state)
        multiplier = Multiplier(
            circuit, name, **costs, _gradients=None, _rtl=None, technology=technology
        )
        return multiplier.with_gradients(*gradients) if gradients else multiplier
    except KeyError as error:
        raise ValueError(f"the multiplier lacks {error}; save it again, with every key") from None
    except OverflowError:
        raise ValueError("a number in the multiplier's header is damaged; save it again") from None
