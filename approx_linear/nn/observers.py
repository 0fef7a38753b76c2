"""Watching the products of layers as they run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from approx_linear.arithmetic import Operand
from approx_linear.functional.window import AnyWindow, Transposed
from approx_linear.multipliers import Multiplier


class Observation(NamedTuple):
    """A contraction that has just run, with the very operands that its multiplier got."""

    x: Operand
    w: Operand
    bias: Tensor | None
    window: AnyWindow | None
    multiplier: Multiplier
    """After the layer's adjustment."""
    out: Tensor

    @property
    def macs(self) -> int:
        w = self.w.values
        if isinstance(self.window, Transposed):
            return self.x.values.numel() * w.numel() // (w.shape[1] * self.window.groups)
        return self.out.numel() * (w.shape[-1] if self.window is None else w.shape[1:].numel())


class Observer(NamedTuple):
    callback: Callable[[Any, Observation], None]
    in_float: bool


class _Observable(Protocol):
    _observers: tuple[Observer, ...]


Layer = TypeVar("Layer", bound=_Observable)


@contextmanager
def observe(
    layers: Iterable[Layer], callback: Callable[[Layer, Observation], None], in_float: bool = False
) -> Iterator[None]:
    """Calls `callback(layer, observation)` right after each product of `layers`.

    With `in_float` the outputs are torch's own, and stored ranges do not move. The operands are
    still those that the multiplier would have got.
    """
    observer, watched = Observer(callback, in_float), list(dict.fromkeys(layers))
    for layer in watched:
        layer._observers += (observer,)
    try:
        yield
    finally:
        for layer in watched:
            layer._observers = tuple(other for other in layer._observers if other is not observer)
