"""A product of two activations, as attention drives it: by parts, under scales found once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from approx_linear.arithmetic import Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional.contraction import Contraction
from approx_linear.functional.settings import Settings


class Site(NamedTuple):
    """What a layer adds to one call. A function has only the settings."""

    settings: Settings
    stored: Callable[[Contraction, bool], Sequence[Scales | None]] | None = None
    """The scales that stored ranges give the operands. The flag lets the ranges move first."""
    moves: bool = False
    """Whether the stored ranges are to move towards those of this call."""
    report: Callable[[Operand, Operand, Tensor], None] | None = None
    """Tells the observers of the operands and the output of each part."""
    in_float: bool = False
    """Whether an observer wants torch's own outputs."""

    def stored_scales(self, x: Tensor, w: Tensor) -> Sequence[Scales | None]:
        return (None, None) if self.stored is None else self.stored(Contraction(x, w), self.moves)


class Layer(Protocol):
    """An `ApproxMatmul`."""

    def __call__(self, input: Tensor, other: Tensor, /) -> Tensor: ...

    def _site(self) -> Site: ...

    def _has_hooks(self) -> bool: ...
