"""A layer's options, as keyword arguments and as attributes."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from approx_linear.arithmetic import Arithmetic, ArithmeticLike
from approx_linear.arithmetic.spec import KEYWORDS
from approx_linear.functional.gradients import Gradient
from approx_linear.functional.settings import without_weight_options as without_weight_options
from approx_linear.multipliers import Multiplier

T = TypeVar("T")

OPTIONS = ("multiplier", *KEYWORDS, "gradient", "kernel", "range_momentum")

_TAKE_STRINGS = ("padding", "padding_mode", "nonlinearity", "device")


class Option(Generic[T]):
    """An attribute that reads one of a layer's options, and sets it through `configure`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: type | None = None) -> T:
        return cast(T, self if layer is None else layer._option(self.name))

    def __set__(self, layer: Any, value: T | ArithmeticLike) -> None:
        layer.configure(**{self.name: value})


class Configurable:
    """Gives a module an attribute for each option."""

    if TYPE_CHECKING:  # The loop below adds these, and the others.
        multiplier: Option[Multiplier]
        gradient: Option[Gradient]
        range_momentum: Option[float]

        def configure(self, **options: Any) -> None: ...

        def _option(self, name: str) -> Any: ...

    @property
    def arithmetic(self) -> Arithmetic:
        """The multiplier and the formats, as one value."""
        return cast(Arithmetic, self._option("arithmetic"))

    @arithmetic.setter
    def arithmetic(self, arithmetic: ArithmeticLike) -> None:
        self.configure(multiplier=Arithmetic(arithmetic))


for _name in OPTIONS:
    setattr(Configurable, _name, Option(_name))


def take_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes the options from a constructor's keywords, and returns them."""
    return {name: keywords.pop(name) for name in OPTIONS if name in keywords}


def check_positional(constructor: Callable[..., None], arguments: Sequence[object]) -> None:
    """torch would take a multiplier for a true flag, and the layer would silently stay exact."""
    for name, value in zip(inspect.signature(constructor).parameters, arguments, strict=False):
        is_name = isinstance(value, str) and name not in _TAKE_STRINGS
        if is_name or isinstance(value, Arithmetic | Multiplier | os.PathLike):
            raise TypeError(f"{name} is {value!r}; pass a multiplier by keyword, as multiplier=")
