"""torch.fx's tracer, made to notice where a model's code treats a proxy unlike a tensor."""

import builtins
import gc
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn

from approx_linear.models.fusion.modules import is_leaf

# Fused layers write channels last, which these would tell from the layout that the model had.
_READS_STRIDES = ("as_strided", "as_strided_", "stride", "is_contiguous", "view_as_complex")
_isinstance = isinstance


class Tracer(fx.Tracer):
    """The modules of the classes in `opaque` are leaves too."""

    proxy_buffer_attributes = True

    def __init__(self, opaque: set[type]) -> None:
        super().__init__()
        self._opaque = opaque
        self._entered: list[nn.Module] = []
        self._proxies: list[weakref.ref[fx.Proxy]] = []
        self.met: list[nn.Module] = []
        self.blamed: list[nn.Module] | None = None
        """The modules that were running, outermost first, when something could not be traced."""

    def attempt(self, root: nn.Module) -> fx.Graph | None:
        """None on failure, even if the model's code caught the error and carried on."""
        graph = None
        try:
            with patch.object(builtins, "isinstance", self._isinstance):
                graph = self.trace(root)
        except Exception:  # A model's code may raise anything when it is given a proxy.
            self.blame()
        if self.blamed is None and self._has_leaked():
            self.blamed = []
        return graph if self.blamed is None else None

    def blame(self) -> None:
        if self.blamed is None:
            self.blamed = list(self._entered)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) in self._opaque or is_leaf(m)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.met.append(m)
        if self.is_leaf_module(m, ""):
            return super().call_module(m, forward, args, kwargs)
        self._entered.append(m)
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            self.blame()
            raise
        finally:
            self._entered.pop()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        name = getattr(node.target, "__name__", node.target) if node.op != "call_module" else None
        is_cast = name == "view" and (node.kwargs or _isinstance(node.args[-1], torch.dtype))
        if is_cast or (node.op != "get_attr" and name in _READS_STRIDES):
            self.blame()
        proxy = _Proxy(node, self)
        if node.op != "get_attr":
            self._proxies.append(weakref.ref(proxy))
        return proxy

    def to_bool(self, obj: fx.Proxy) -> bool:
        self.blame()
        return super().to_bool(obj)

    def iter(self, obj: fx.Proxy) -> Any:
        self.blame()
        return super().iter(obj)

    def _isinstance(self, value: object, classes: Any) -> bool:
        """Only torch's own modules know what to do when a proxy turns out to be no tensor."""
        answer = _isinstance(value, classes)
        if not answer and type(value) is _Proxy:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith("torch.") and issubclass(Tensor, classes):
                self.blame()
        return answer

    def _has_leaked(self) -> bool:
        """Whether the model kept a proxy, as it would an activation."""
        if any(each() is not None for each in self._proxies):
            gc.collect()
        return any(each() is not None for each in self._proxies)


class _Proxy(fx.Proxy):
    tracer: Tracer

    def _refuse(self) -> Any:
        self.tracer.blame()
        raise fx.proxy.TraceError("a proxy has no value")

    __len__ = __int__ = __float__ = _refuse


def _assignment(function: Callable[[Any, Any], Any]) -> Callable[[fx.Proxy, Any], Any]:
    """`a += b` is traced as `a + b`, with `meta["assigns"]` set."""

    def assign(target: fx.Proxy, other: Any) -> Any:
        out = function(target, other)
        out.node.meta["assigns"] = True
        return out

    return assign


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor"):
    setattr(_Proxy, f"__i{_name.rstrip('_')}__", _assignment(getattr(operator, _name)))
