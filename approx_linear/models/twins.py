"""Which modules have an approximate form, and what a user has said about modules of their own."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from approx_linear import nn as layers
from approx_linear.nn import ApproxModule
from approx_linear.nn.composite import ApproxComposite

Function = TypeVar("Function", bound=Callable[..., Any])

TWINS: dict[type, type] = {
    getattr(nn, name): getattr(layers, f"Approx{name}")
    for name in (
        *("Linear", "Bilinear", "MultiheadAttention", "Conv1d", "Conv2d", "Conv3d"),
        *("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"),
        *("RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"),
    )
}


class TransposedLinear(ApproxModule):
    """The twin of Hugging Face's `Conv1D`, a linear layer whose weight is [in, out]."""

    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x, self.weight, self.bias)

    def _arrange(self, weight: Tensor) -> Tensor:
        return weight.T

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, {self.extra_repr()})"


class Registration(NamedTuple):
    forward: Callable[..., Any]
    weights: tuple[str, ...]


REGISTERED: dict[type, Registration] = {}


def register(
    module_class: type[nn.Module], *, weights: str | Iterable[str] = ()
) -> Callable[[Function], Function]:
    """A decorator for a function that does in torch's own products what the class's forward does.

    It suits a module whose products `convert` cannot see, such as those of a custom kernel. The
    function runs in place of `forward` while the module has a multiplier. Each parameter that
    `weights` names is a site at once; an example finds any other.
    """
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise TypeError(f"module_class is {module_class!r}; pass a subclass of torch.nn.Module")
    names = (weights,) if isinstance(weights, str) else tuple(weights)

    def decorate(forward: Function) -> Function:
        REGISTERED[module_class] = Registration(forward, names)
        return forward

    return decorate


def registration_of(base: Any) -> Registration | None:
    """A subclass shares it unless it has another forward."""
    found: Any = next((cls for cls in base.__mro__ if cls in REGISTERED), None)
    return REGISTERED[found] if found is not None and found.forward is base.forward else None


def twin_of(base: Any) -> type | None:
    """The approximate layer that stands in for `base`, or for the layer that it derives from."""
    for original in base.__mro__:
        if original in TWINS:
            twin = TWINS[original]
            return twin if issubclass(twin, ApproxModule) or _calls(base, original) else None
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    if conv1d is not None and issubclass(base, conv1d) and base.forward is conv1d.forward:
        return TransposedLinear
    return None


def product_keys(module: nn.Module) -> tuple[str, ...]:
    """The children that the twin of a layer with several products adds, one for each."""
    twin = twin_of(type(module))
    if twin is None or not issubclass(twin, ApproxComposite):
        return ()
    return tuple(key for key in twin._product_names(module) if key != "out_proj")


@functools.cache
def _calls(base: type, original: type) -> bool:
    """Whether a subclass may reach torch's forward. If not, its products are all its own."""
    subclasses = base.__mro__[: base.__mro__.index(original)]
    members = [vars(cls) for cls in subclasses if not issubclass(TWINS[original], cls)]
    functions = [
        inspect.unwrap(f) for own in members for f in own.values() if inspect.isfunction(f)
    ]
    return (
        issubclass(base, ApproxComposite)
        or not any("forward" in own for own in members)
        or any("forward" in function.__code__.co_names for function in functions)
    )


def has_own_forward(base: type) -> bool:
    """Whether a subclass of a linear or convolution layer changes how that computes."""
    for original, twin in TWINS.items():
        if issubclass(base, original) and issubclass(twin, ApproxModule):
            methods = ("forward", "_conv_forward")
            is_changed = (getattr(base, m, None) is not getattr(original, m, None) for m in methods)
            return any(is_changed) or registration_of(base) is not None
    return False
