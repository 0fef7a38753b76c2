"""Notes on the tensors of one forward pass."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

CASTS = frozenset(
    getattr(Tensor, name)
    for name in [
        "to",
        "type",
        "type_as",
        "float",
        "double",
        "half",
        "bfloat16",
        "contiguous",
        "detach",
        "clone",
    ]
)
# Any tensor after the first lends these its dtype or its shape, and none of its values.
_READ_ONE = CASTS | {Tensor.expand_as, Tensor.view_as, Tensor.reshape_as}
_READ_NONE = frozenset(
    getattr(owner, name.format(fill))
    for owner, name in ((Tensor, "new_{}"), (torch, "{}_like"))
    for fill in ("zeros", "ones", "full", "empty")
)


class Tags(Generic[T]):
    """A dict by the identity of tensors, which keeps none of them alive."""

    def __init__(self) -> None:
        # Dynamo has neither ids nor weak references for the tensors that it traces.
        self._is_traced = torch.compiler.is_dynamo_compiling()
        self._tags: dict[Any, Any] = {}

    def get(self, tensor: Tensor) -> T | None:
        if self._is_traced:
            return self._tags.get(tensor)
        found = self._tags.get(id(tensor))
        return None if found is None or found[0]() is not tensor else found[1]

    def set(self, tensor: Tensor, tag: T | None) -> None:
        if self._is_traced:
            self._tags[tensor] = tag
        elif tag is None:
            self._tags.pop(id(tensor), None)
        else:
            self._tags[id(tensor)] = (weakref.ref(tensor), tag)


def inputs_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors whose values a call reads."""
    if func in _READ_NONE:
        return []
    values = args[:1] if func in _READ_ONE else (*args, *kwargs.values())
    return [tensor for value in values for tensor in tensors_in(value)]


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [item for item in value if isinstance(item, Tensor)]
    return []
