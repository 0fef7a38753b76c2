"""Sends the products that a module computes in its own code to their sites.

A `Router` is active only while the forward of such a module runs.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame

from approx_linear.arithmetic.tracing import run_while_tracing
from approx_linear.models.listing import (
    Kind,
    awaited,
    child_at,
    experts_call,
    listing_of,
    weight_call,
    weight_key,
)
from approx_linear.models.origins import LAYER, Origins, Source
from approx_linear.models.places import current_place
from approx_linear.models.redirect import Redirector, by_activations
from approx_linear.models.roles import Roles
from approx_linear.models.rules import MatrixProduct
from approx_linear.nn import ApproxMatmul, ApproxModule
from approx_linear.nn.intercept import current_interceptor, unintercepted

WARNED = "_approx_warned"
"""The attribute in which a model's routed modules share the set of what has been said."""
_REMEDY = "pass example= to approx_linear.convert, or calibrate on inputs that reach this call"


class Routes(NamedTuple):
    """What a module's `Router` must know beside its `Listing`."""

    products: tuple[str, ...] = ()
    """The names of its first `qk` and `pv`, if it has attention products."""
    takes_turns: bool = False
    follows_weights: bool = True
    lacks_softmax: bool = False


class Router(Redirector):
    """The state of one forward call.

    A call that is not listed shows its role as it runs, but for `qk`, whose softmax is yet to come.
    So a product that may be `qk` runs as that, and gives a warning if it turns out not to be.
    """

    def __init__(self, module: nn.Module, routes: Routes, outer: Origins | None) -> None:
        self.module, self._routes = module, routes
        self._calls = listing_of(module).calls
        self._presumed: list[str] = []
        self._turns: dict[str, int] = {}
        self._below: set[nn.Module] | None = None
        if routes.follows_weights:
            self.origins = Origins() if outer is None else outer
            self.origins.add(module)
            if torch.compiler.is_dynamo_compiling():
                _show_hidden_calls()

    def place(self) -> str | None:
        return current_place(self._holds)

    def weight_site(self, source: Source, place: str) -> Any:
        owner, name = source.owner, source.name
        calls = listing_of(owner).calls
        entry = calls.get(weight_call(name, place)) or calls.get(weight_call(name))
        if entry is not None and entry.keys:
            return child_at(owner, entry.keys[0])
        if source.rank == LAYER:
            return owner if isinstance(owner, ApproxModule) else None
        self._miss_weight(source)
        return None

    def expert_sites(self, source: Source) -> Sequence[Any] | None:
        entry = listing_of(source.owner).calls.get(experts_call(source.name))
        if entry is None:
            self._miss_weight(source)
            return None
        sites = [child_at(source.owner, key) for key in entry.keys]
        return None if sites[0] is None else sites

    def attention_sites(self, place: str) -> Sequence[Any] | None:
        entry, children = self._calls.get(place), self.module._modules
        keys = self._routes.products if entry is None else entry.keys
        if keys and keys[0] in children and keys[1] in children:
            return children[keys[0]], children[keys[1]]
        if entry is None and Kind.ATTENTION.value in awaited(self.module):
            self.warn(place, f"has attention at no known site, which stays exact; {_REMEDY}")
        return None

    def multiply_activations(self, product: Any, place: str, call: Callable[[], Tensor]) -> Tensor:
        entry = self._calls.get(place)
        if entry is not None:
            site = self.module._modules.get(entry.keys[0])
            out = None if site is None else by_activations(site, product, entry.is_swapped)
            return call() if out is None else out

        out = self._attend(product, place) if isinstance(product, MatrixProduct) else None
        if out is not None:
            return out
        children = self.module._modules.values()
        if (
            isinstance(self.module, ApproxModule)
            or Kind.MATMUL.value in awaited(self.module)
            or self._routes.products
            or (self._calls and any(isinstance(child, ApproxMatmul) for child in children))
        ):
            self.warn(place, f"has a product of unknown role, which stays exact; {_REMEDY}")
        return call()

    def meet_softmax(self) -> None:
        if self.roles is None and self._routes.products and not self._calls:
            self.roles = Roles()

    def finish(self) -> None:
        for call, place in enumerate(self._presumed):
            if self.roles is not None and call not in self.roles.reached:
                self.warn(place, f"ran a product as qk that reached no softmax; {_REMEDY}")

    def warn(self, place: str, text: str) -> None:
        text = f"{type(self.module).__name__} {text}"
        if torch.compiler.is_dynamo_compiling():
            _warn(text)
            return
        said, key = vars(self.module).setdefault(WARNED, set()), type(self.module).__name__
        if key not in said:
            said.add(key)
            _warn(text)

    def _holds(self, module: nn.Module) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return any(each is module for each in self.module.modules())
        if self._below is None:
            self._below = set(self.module.modules())
        return module in self._below

    def _attend(self, product: MatrixProduct, place: str) -> Tensor | None:
        """The product as `pv` or `qk`, if it is or may be one."""
        qk, pv = [self.module._modules.get(key) for key in self._routes.products] or (None, None)
        if qk is None or pv is None:
            return None
        roles = self.roles = Roles() if self.roles is None else self.roles
        first, second = (roles.are_probabilities(operand) for operand in product[:2])
        if first or second:
            return by_activations(pv, product, not first)
        if any(map(_is_parameter, product[:2])):
            return None
        if self._routes.takes_turns:
            turn = self._turns.setdefault(place, len(self._turns))
            return by_activations(pv if turn % 2 else qk, product, False)
        # An outer product, such as that of positions and frequencies, compares no vectors.
        is_outer = product.free_axes[0] == -2 and product.first.shape[-1] == 1
        if is_outer or self._routes.lacks_softmax:
            return None
        out = by_activations(qk, product, False)
        if out is not None:
            roles.start(out, len(self._presumed))
            self._presumed.append(place)
        return out

    def _miss_weight(self, source: Source) -> None:
        has_site = weight_key(source.name) in source.owner._modules
        if has_site or Kind.LAYER.value in awaited(source.owner):
            weight = f"{type(source.owner).__name__}.{source.name}"
            self.warn("", f"multiplies by {weight} at no known site, and stays exact; {_REMEDY}")


def _is_parameter(operand: Tensor) -> bool:
    return isinstance(operand, nn.Parameter) or isinstance(operand._base, nn.Parameter)


def run_routed(
    forward: Callable[..., Any], module: nn.Module, routes: Routes, arguments: Any, keywords: Any
) -> Any:
    """Calls `forward`. The router of a module further up has no say in this one's products."""
    outer: Any = current_interceptor()
    if outer is not None and not isinstance(outer, Router):  # A discovery watches every module.
        with outer.running(module):
            return _call_routed(forward, module, None, arguments, keywords)
    router = Router(module, routes, None if outer is None else outer.origins)
    return unintercepted(_call_routed, forward, module, router, arguments, keywords)


def _call_routed(
    forward: Callable[..., Any],
    module: nn.Module,
    router: Router | None,
    arguments: Any,
    keywords: Any,
) -> Any:
    """`current_place` knows this frame by its name, and reads `module` from it."""
    if router is None:
        return forward(*arguments, **keywords)
    with router:
        out = forward(*arguments, **keywords)
    router.finish()
    return out


@run_while_tracing
def _warn(text: str) -> bool:
    warnings.warn(text, stacklevel=1)
    return True


@run_while_tracing
def _show_hidden_calls() -> bool:
    """Makes Dynamo show a mode what eager mode does: grouped products, `.data` and `.T`."""
    from torch._dynamo.variables import tensor
    from torch._dynamo.variables.torch import get_overridable_functions

    data = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
    get_overridable_functions().update((torch._grouped_mm, data))
    if not hasattr(tensor, "_VIEW_ATTR_TO_ATEN_OP"):  # 2.11 lacks it, and 2.14 has it.
        for name, operator in {"T": "numpy_T", "mT": "mT", "H": "matrix_H", "mH": "mH"}.items():
            setattr(tensor.TensorVariable, f"method_attr_{name}", partialmethod(_view, operator))
    return True


def _view(variable: Any, operator: str, tx: Any) -> Any:
    """A tensor's property as a call of its operator. None leaves it to Dynamo."""
    from torch._dynamo.variables import TorchInGraphFunctionVariable

    if not tx.symbolic_torch_function_state.in_torch_function_mode():
        return None
    function = TorchInGraphFunctionVariable(getattr(torch.ops.aten, operator))
    return function.call_function(tx, [variable], {})


# Dynamo inlines a routed forward whole. If it cannot, the forward runs in eager mode: compiled in
# pieces, its calls would lose their places.
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
eval_frame.set_code_exec_strategy(run_routed.__code__, _SKIP)
