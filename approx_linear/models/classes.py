"""The classes that modules take on. Changing `__class__` keeps everything else about a module."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from approx_linear.models.router import Routes, run_routed
from approx_linear.models.twins import TWINS, TransposedLinear, registration_of, twin_of
from approx_linear.nn.ranks import is_sharded

_ORIGINALS = {twin: original for original, twin in TWINS.items()}


class Recipe(NamedTuple):
    """What a module's class is made of."""

    base: type
    """The class that the module came with."""
    is_approximate: bool = False
    """Whether the approximate twin of `base` is mixed in."""
    routes: Routes | None = None
    """If given, `forward` runs under a `Router`."""


class _RoutedAttribute:
    """Routes a `forward` that was set on the module itself, and so hides that of its class."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.__wrapped__ = module, forward

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        routes: Any = recipe_of(self.module).routes
        return run_routed(self.__wrapped__, self.module, routes, arguments, keywords)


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
    registration = registration_of(new.base)
    cls = _build(new, registration and registration.forward)
    outer, follows = type(module), _has_class_forward(module)
    inner = _unsharded_class(module)
    if _plain_class(module) is not inner:
        # A parametrisation lives in a class of its own, whose first base must be the plain class.
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(inner)))
    if inner is not outer:  # FSDP's class must stay the outermost.
        cls = type(f"FSDP{cls.__name__}", (outer.__bases__[0], cls), dict(vars(outer)))
    module.__class__ = cls

    name = _forward_name(module)
    forward = vars(module).get(name)
    if follows:
        vars(module)[name] = MethodType(cls.forward, module)  # type: ignore[attr-defined]
    elif isinstance(forward, _RoutedAttribute) and new.routes is None:
        vars(module)[name] = forward.__wrapped__
    elif forward is not None and old.routes is None and new.routes is not None:
        vars(module)[name] = _RoutedAttribute(module, forward)


def hides_forward(module: nn.Module) -> bool:
    """Whether a `forward` that was set on the module runs in place of that of its class."""
    return "forward" in vars(module) and not _has_class_forward(module)


def _forward_name(module: nn.Module) -> str:
    """accelerate's hooks replace `forward` by a wrapper, which calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _has_class_forward(module: nn.Module) -> bool:
    """Whether the module holds its class's `forward`, which a new class would not replace."""
    forward = vars(module).get(_forward_name(module))
    is_bound = isinstance(forward, MethodType) and forward.__self__ is module
    return is_bound and getattr(forward, "__func__", None) is type(module).forward


def _unsharded_class(module: nn.Module) -> type:
    return type(module).__bases__[-1] if is_sharded(module) else type(module)


def _plain_class(module: nn.Module) -> type:
    cls = _unsharded_class(module)
    is_parametrised = "parametrizations" in module._modules and parametrize.is_parametrized(module)
    return cls.__bases__[0] if is_parametrised else cls


@functools.cache
def _build(recipe: Recipe, registered: Callable[..., Any] | None) -> type:
    base, is_approximate, routes = recipe
    if routes is None and not is_approximate:
        return base
    if routes is None and base in TWINS:
        return TWINS[base]

    # The name stays, since libraries find modules by the name of their class.
    members = {"__module__": base.__module__, "__doc__": base.__doc__, "_recipe": recipe}
    twin = twin_of(base) if is_approximate else None
    if twin is None:
        bases: tuple[type, ...] = (base,)
    else:  # Below a subclass, the twin is what its `super().forward` reaches.
        bases = (twin, base) if twin is TransposedLinear else (base, twin)
    cls: Any = type(base.__name__, bases, members)
    cls.__reduce_ex__ = _reduce
    if routes is not None:
        cls.forward = _routed(registered or cls.forward, routes)
        cls.__setstate__ = _with_roles(cls.__setstate__, routes)
    return cls  # type: ignore[no-any-return]


def _with_roles(restore: Callable[..., None], routes: Routes) -> Callable[..., None]:
    """The attention products in a pickle of format 1 do not know their roles."""

    def set_state(self: Any, state: Any) -> None:
        restore(self, state)
        for key, role in zip(routes.products, ("qk", "pv"), strict=False):
            if (layer := self._modules.get(key)) is not None:
                layer.role = role

    return set_state


def _routed(inner: Callable[..., Any], routes: Routes) -> Callable[..., Any]:
    @functools.wraps(inner)
    def forward(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        return run_routed(inner, self, routes, (self, *arguments), keywords)

    return forward


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickles the recipe, since no module holds the class under its name."""
    return _blank, (recipe_of(module),), module.__getstate__()


def _blank(recipe: Recipe) -> object:
    registration = registration_of(recipe.base)
    return object.__new__(_build(recipe, registration and registration.forward))
