"""The paths and migrations that old pickles need, so that the rest of the package is free to move.

A pickle names each class and function by the module that defined it when the pickle was written.
"""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED: dict[str, object] = {}
"""Today's object for each "module.name" that a release pickled, and that has moved or gone.

Where the pickled arguments or state no longer fit, the object is an adapter defined in this file.
"""


def install(moved: Mapping[str, object]) -> None:
    """Makes each old path lead to its object."""
    for path, target in moved.items():
        module, _, name = path.rpartition(".")
        if vars(_module(module)).setdefault(name, target) is not target:
            raise ImportError(
                f"{path} is in use for another object than old pickles mean by it; rename that one"
            )


def _module(name: str) -> ModuleType:
    """The module of that name. An empty one stands in for one that no longer exists."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # It exists, but lacks a dependency.
            raise
    return sys.modules.setdefault(name, importlib.util.module_from_spec(ModuleSpec(name, None)))


install(MOVED)
