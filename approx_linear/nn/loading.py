"""Tells a float checkpoint from one that is approximate in part.

The first leaves every multiplier as it is. In the second, a product without keys of its own was in
float, and becomes exact. A layer sees only the keys below it, so the layers of one
`load_state_dict` pool what they see. They know that call by its list of error messages.
"""

import threading
import weakref
from typing import Any


class _Load(threading.local):
    def __init__(self) -> None:
        self.errors: list[str] | None = None
        self.is_approximate = False
        self.floats: weakref.WeakSet[Any] = weakref.WeakSet()

    def join(self, errors: list[str]) -> None:
        if errors is not self.errors:
            self.errors, self.is_approximate = errors, False
            self.floats.clear()


_load = _Load()


def note_approximate(errors: list[str]) -> None:
    """The checkpoint that is being loaded has an approximate product."""
    _load.join(errors)
    _load.is_approximate = True
    while _load.floats:
        _load.floats.pop()._make_exact()


def note_float(errors: list[str], layer: Any) -> None:
    """The checkpoint that is being loaded had this layer's product in float."""
    _load.join(errors)
    if _load.is_approximate:
        layer._make_exact()
    else:
        _load.floats.add(layer)
