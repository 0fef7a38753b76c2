"""`functools.cached_property` as it is from Python 3.12 on: without a lock.

Before that, one lock serves all instances of a class. A DataLoader's worker that is forked while
another thread holds it would wait for ever.
"""

import functools
import sys
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
