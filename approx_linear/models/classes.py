"""The classes that modules take on. Changing `__class__` keeps everything else about a module."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from approx_linear.models.router import Router, Routes
from approx_linear.nn import (
    ApproxConv1d,
    ApproxConv2d,
    ApproxLinear,
    ApproxModule,
    ApproxMultiheadAttention,
)
from approx_linear.nn.intercept import unintercepted

_TWINS: dict[type, type] = {
    nn.Linear: ApproxLinear,
    nn.Conv1d: ApproxConv1d,
    nn.Conv2d: ApproxConv2d,
    nn.MultiheadAttention: ApproxMultiheadAttention,
}
_ORIGINALS = {twin: original for original, twin in _TWINS.items()}


class Recipe(NamedTuple):
    """What a module's class is made of."""

    base: type
    """The class that the module came with."""
    is_approximate: bool = False
    """Whether the approximate twin of `base` is mixed in."""
    routes: Routes | None = None
    """If given, `forward` runs under a `Router`."""


class _TransposedLinear(ApproxModule):
    """The twin of Hugging Face's `Conv1D`, a linear layer whose weight is [in, out]."""

    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x, self.weight, self.bias)

    def _arrange(self, weight: Tensor) -> Tensor:
        return weight.T

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, {self.extra_repr()})"


def twin_of(base: Any) -> type | None:
    """The approximate layer that stands in for `base`, or for the layer that it derives from."""
    for original in base.__mro__:
        if original in _TWINS:
            return _TWINS[original]
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    if conv1d is not None and issubclass(base, conv1d) and base.forward is conv1d.forward:
        return _TransposedLinear
    return None


def has_own_forward(base: type) -> bool:
    """Whether a subclass of a linear or convolution layer changes how that computes."""
    for original in (nn.Linear, nn.Conv1d, nn.Conv2d):
        if issubclass(base, original):
            methods = ("forward", "_conv_forward")
            return any(getattr(base, m, None) is not getattr(original, m, None) for m in methods)
    return False


def recipe_of(module: nn.Module) -> Recipe:
    cls = _plain_class(module)
    if cls in _ORIGINALS:
        return Recipe(_ORIGINALS[cls], is_approximate=True)
    return vars(cls).get("_recipe") or Recipe(cls)


def change_class(module: nn.Module, **changes: Any) -> None:
    """Gives the module the class of its recipe with some fields changed."""
    old = recipe_of(module)
    new = old._replace(**changes)
    if new == old:
        return
    cls = _build(new)
    if _plain_class(module) is not type(module):
        # A parametrisation lives in a class of its own, whose first base must be the plain class.
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def _plain_class(module: nn.Module) -> type:
    if "parametrizations" not in module._modules:
        return type(module)
    return parametrize.type_before_parametrizations(module)


@functools.cache
def _build(recipe: Recipe) -> type:
    base, is_approximate, routes = recipe
    if routes is None and not is_approximate:
        return base
    if routes is None and base in _TWINS:
        return _TWINS[base]

    # The name stays, since libraries find modules by the name of their class.
    members = {"__module__": base.__module__, "__doc__": base.__doc__, "_recipe": recipe}
    twin = twin_of(base) if is_approximate else None
    if twin is None:
        bases: tuple[type, ...] = (base,)
    else:  # Below a subclass, the twin is what its `super().forward` reaches.
        bases = (twin, base) if twin is _TransposedLinear else (base, twin)
    cls: Any = type(base.__name__, bases, members)
    cls.__reduce_ex__ = _reduce
    if routes is not None:
        cls.forward = _routed(cls.forward, routes)
    return cls  # type: ignore[no-any-return]


def _routed(inner: Callable[..., Any], routes: Routes) -> Callable[..., Any]:
    def run(module: nn.Module, arguments: Any, keywords: Any) -> Any:
        with Router(module, routes):
            return inner(module, *arguments, **keywords)

    @functools.wraps(inner)
    def forward(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        # The router of a module further up has no say in this one's products.
        return unintercepted(run, self, arguments, keywords)

    return forward


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickles the recipe, since no module holds the class under its name."""
    return _blank, (recipe_of(module),), module.__getstate__()


def _blank(recipe: Recipe) -> object:
    return object.__new__(_build(recipe))
