"""What a module remembers of its sites: those that a run has shown, and what any others are to get.

Both are attributes of the module that are replaced and never changed, so a `Snapshot` holds them.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from approx_linear.nn.state import LayerState

LISTING = "_approx_listing"
AWAITED = "_approx_awaited"


class Kind(enum.Enum):
    """Which of `convert`'s arguments a site follows."""

    LAYER = "multiplier"
    ATTENTION = "attention"
    MATMUL = "matmul"
    UNSUPPORTED = "none"


class Entry(NamedTuple):
    """Where one call goes."""

    role: str
    """One of "weight", "experts", "qk", "pv", "attention" (both at once) and "matmul"."""
    keys: tuple[str, ...]
    """The children that take its products. With none, the module is a layer and takes it itself."""
    is_swapped: bool = False
    """Whether the probabilities are the call's second operand."""

    @property
    def kind(self) -> Kind:
        if self.role in ("weight", "experts"):
            return Kind.LAYER
        return Kind.MATMUL if self.role == "matmul" else Kind.ATTENTION


class Listing(NamedTuple):
    calls: dict[str, Entry]
    """The module's products of activations by place, and those of its weights by `weight_call`."""
    follows_weights: bool = False
    """Whether a weight is multiplied in its code, or passes through it on the way to a child's."""
    has_run: bool = False


def weight_call(name: str, place: str = "") -> str:
    """Without a place, it stands for every call with that weight."""
    return f"{name} in {place}"


def weight_key(name: str) -> str:
    """The child that takes the first product of a parameter."""
    return f"{name}_product"


def experts_call(name: str) -> str:
    """The experts are the same sites in every call, since libraries choose among several."""
    return f"experts of {name}"


def listing_of(module: nn.Module) -> Listing:
    listing: Listing = vars(module).get(LISTING, _EMPTY)
    return listing


def awaited(module: nn.Module) -> Mapping[str, LayerState]:
    """By the value of a Kind, the options for sites of this module that no run has shown yet."""
    states: Mapping[str, LayerState] = vars(module).get(AWAITED, {})
    return states


def set_awaited(module: nn.Module, kind: Kind, state: LayerState | None) -> None:
    states = {key: old for key, old in awaited(module).items() if key != kind.value}
    if state is not None:
        states[kind.value] = state
    vars(module).pop(AWAITED, None)
    if states:
        vars(module)[AWAITED] = states


def child_at(module: nn.Module, key: str) -> nn.Module | None:
    """The key of an expert, or of a graph's node, has dots."""
    first, _, rest = key.partition(".")
    child = module._modules.get(first)
    return child_at(child, rest) if rest and child is not None else child


_EMPTY = Listing({})
