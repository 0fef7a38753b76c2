"""Tells a layer's own options from the arguments of the torch layer that it extends."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from approx_linear.multipliers import Multiplier
from approx_linear.nn.base import LayerOptions

_TAKE_STRINGS = ("padding", "padding_mode", "device")


def take_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes the options from a constructor's keywords, and returns them."""
    return {name: keywords.pop(name) for name in LayerOptions.__annotations__ if name in keywords}


def check_positional(constructor: Callable[..., None], arguments: Sequence[object]) -> None:
    """torch would take a multiplier for a true flag, and the layer would silently stay exact."""
    for name, value in zip(inspect.signature(constructor).parameters, arguments, strict=False):
        is_name = isinstance(value, str) and name not in _TAKE_STRINGS
        if is_name or isinstance(value, Multiplier | os.PathLike):
            raise TypeError(f"{name} is {value!r}; pass a multiplier by keyword, as multiplier=")
