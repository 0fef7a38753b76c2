"""Which quantiser a layer's input comes from: by a symbolic trace, or by a run on an example."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from approx_linear.models.batches import run_example
from approx_linear.models.classes import recipe_of
from approx_linear.models.quantised.quantisers import (
    Quantiser,
    is_quantiser,
    keep_origin,
    output_quantiser,
    values_of,
)
from approx_linear.models.snapshot import evaluating, restored
from approx_linear.models.tags import Tags, tensors_in


def _names(text: str) -> frozenset[str]:
    return frozenset(name.format(axes) for name in text.split() for axes in (1, 2, 3))


# These give only values of their first argument, and zeros.
_SELECTING = _names(
    "relu max_pool{}d adaptive_max_pool{}d amax pad dropout dropout{}d getitem select slice narrow "
    "chunk split unbind view view_as reshape flatten unflatten squeeze unsqueeze permute transpose "
    "t expand repeat flip roll pixel_shuffle pixel_unshuffle channel_shuffle upsample_nearest{}d "
    "contiguous clone detach rename to float"
)
# An integer runtime keeps the scale through these and rounds. The fake-quantised model does not.
_ROUNDING = _names("avg_pool{}d adaptive_avg_pool{}d mean interpolate relu6 hardtanh")
_JOINING = _names("cat concat concatenate stack")


class Source(NamedTuple):
    quantiser: Quantiser
    is_exact: bool = True
    """Whether the values are still on the quantiser's grid."""


Inputs = dict[nn.Module, Source | None]
"""For each layer that was reached, the one source of its input in every call."""


def traced_inputs(model: nn.Module, layers: Collection[nn.Module]) -> Inputs:
    """A module that cannot be traced hides only its own code: its children are traced alone."""
    tracer = _Tracer(layers)
    with restored(model), evaluating(model):
        for module in model.modules():
            below = (m for m in module.modules() if m is not module and m in layers)
            if any(layer not in tracer.calls for layer in below):
                tracer.trace(_Caller(module))
    found: Inputs = {}
    for layer, nodes in tracer.calls.items():
        for node in nodes:
            _note(found, layer, source_of(node, tracer.quantisers.get))
    return found


def observed_inputs(model: nn.Module, layers: Collection[nn.Module], example: Any) -> Inputs:
    follower = _Follower()
    found: Inputs = {}

    def mark(quantiser: nn.Module, _: object, output: Any) -> None:
        follower.tags.set(values_of(output), Source(quantiser))

    def look_up(layer: nn.Module, arguments: Any, keywords: Any) -> None:
        _note(found, layer, follower.source(values_of((*arguments, *keywords.values())[0])))

    with restored(model), evaluating(model), ExitStack() as hooks:
        for quantiser in filter(is_quantiser, model.modules()):
            hooks.enter_context(quantiser.register_forward_hook(mark))
            hooks.enter_context(quantiser.register_forward_hook(keep_origin))
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(look_up, with_kwargs=True))
        with follower:
            run_example(model, example)
    return found


def source_of(node: Any, quantiser_at: Callable[[fx.Node], Quantiser | None]) -> Source | None:
    """Walks back from a node of a graph."""
    if not isinstance(node, fx.Node):
        return None
    for user in node.users:
        is_written = user.args[:1] == (node,) and name_of(user.target).endswith("_")
        if is_written and name_of(user.target).strip("_") not in _SELECTING:
            return None
    if (quantiser := quantiser_at(node)) is not None:
        return Source(quantiser)
    if node.op not in ("call_function", "call_method"):
        return None
    return _carried(node.target, node.args, node.kwargs, lambda n: source_of(n, quantiser_at))


def name_of(function: Any) -> str:
    """That of a function, a method or an operator, without its overload."""
    return str(getattr(function, "__name__", function)).partition(".")[0]


def _carried(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    source: Callable[[Any], Source | None],
) -> Source | None:
    """The source of a call's result."""
    name, first = name_of(function).strip("_"), (*args, *kwargs.values(), None)[0]
    if name in _JOINING and isinstance(first, tuple | list):
        return _common([source(part) for part in first])
    if name == "pad" and (args[3] if len(args) > 3 else kwargs.get("value")) not in (None, 0):
        return None
    found = source(first) if name in _SELECTING or name in _ROUNDING else None
    is_nearest = name == "interpolate" and "nearest" in kwargs.get("mode", "")
    return found if found is None or name in _SELECTING or is_nearest else Source(found[0], False)


def _common(sources: Sequence[Source | None]) -> Source | None:
    known = [source for source in sources if source is not None]
    if len(known) < len(sources) or len({id(source.quantiser) for source in known}) != 1:
        return None
    return Source(known[0].quantiser, all(source.is_exact for source in known))


def _note(found: Inputs, layer: nn.Module, source: Source | None) -> None:
    found[layer] = _common([found.get(layer, source), source])


class _Follower(TorchFunctionMode):
    def __init__(self) -> None:
        self.tags: Tags[Source] = Tags()

    def source(self, value: object) -> Source | None:
        return self.tags.get(value) if isinstance(value, Tensor) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # A QuantTensor unpacks itself, and calls again.
        out = func(*args, **kwargs or {})
        source = _carried(func, args, kwargs or {}, self.source)
        for tensor in tensors_in(args[0] if func is Tensor.__setitem__ else out):
            self.tags.set(tensor, source)
        return out


class _Caller(nn.Module):
    """Calls a module with a symbol for each argument that has no default."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, symbol: Any) -> None:
        parameters = inspect.signature(self.module.forward).parameters.values()
        count = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
        self.module(*[symbol] * max(1, count))


class _Tracer(fx.Tracer):
    """Goes into every module but the layers and quantisers, and runs none of the user's hooks."""

    def __init__(self, layers: Collection[nn.Module]) -> None:
        super().__init__()
        self._layers = layers
        self.calls: dict[nn.Module, list[fx.Node | None]] = {}
        self.quantisers: dict[fx.Node, nn.Module] = {}

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        for hook in _observers(m._forward_pre_hooks):
            args = (hook(m, args), *args[1:])
        if m in self._layers:
            first = (*args, *kwargs.values())[0]
            self.calls.setdefault(m, []).append(first.node if isinstance(first, fx.Proxy) else None)
        out = self.create_proxy("call_function", _unknown, (), {})
        if (quantiser := m if is_quantiser(m) else output_quantiser(m)) is not None:
            self.quantisers[out.node] = quantiser
        elif m not in self._layers:
            own = getattr(vars(m).get("forward"), "__wrapped__", vars(m).get("forward"))
            with suppress(Exception):  # Code may do anything with a symbol. Its result is unknown.
                out = (own or recipe_of(m).base.forward.__get__(m))(*args, **kwargs)  # type: ignore[attr-defined]
        for hook in _observers(m._forward_hooks):
            out = hook(m, args, out)
        return out

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return attr_val

    def create_arg(self, a: Any) -> Any:
        return None if isinstance(a, Tensor) else super().create_arg(a)


def _observers(hooks: Mapping[int, Any]) -> list[Any]:
    """torch's eager mode quantises a module's input or output in a hook."""
    return [hook for hook in hooks.values() if name_of(hook).startswith("_observer_forward")]


def _unknown() -> None:
    """The target of a node whose computation is hidden."""
