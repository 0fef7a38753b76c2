"""One call of a module as a torch.fx graph, which is kept only if it repeats the module's result.

The trace is symbolic, so the graph serves inputs of any size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from approx_linear.models.fusion.modules import is_leaf
from approx_linear.models.fusion.nodes import Example, is_add
from approx_linear.models.snapshot import restored


class Call(NamedTuple):
    """Arguments that are tensors or flags. A trace could leave its proxies in any other object."""

    names: tuple[str, ...]
    """Those of the last values, which are keywords."""
    values: tuple[Any, ...]
    tensors: list[Tensor]

    @staticmethod
    def of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "Call | None":
        values = (*arguments, *keywords.values())
        tensors = [value for value in values if not isinstance(value, bool | str | None)]
        if all(type(each) in (Tensor, nn.Parameter) and not each.is_nested for each in tensors):
            return Call(tuple(keywords), values, tensors)
        return None

    def key(self) -> object:
        """Calls that have the same one share a graph."""
        kinds = [(v.dim(), v.dtype, v.device) if isinstance(v, Tensor) else v for v in self.values]
        casts = [
            torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
        ]
        return self.names, *kinds, *casts

    def make(self, module: nn.Module, tensors: Sequence[Any]) -> Any:
        """Calls the module's own `forward` with other tensors."""
        others = iter(tensors)
        values = [next(others) if isinstance(value, Tensor) else value for value in self.values]
        count = len(values) - len(self.names)
        keywords = dict(zip(self.names, values[count:], strict=True))
        return type(module).forward(module, *values[:count], **keywords)


class Trace:
    """`graph` takes a list of tensors, and gives the leaves of `form`. It is None on failure."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        self.root = nn.Module()
        self.root.module = module
        self.graph: fx.Graph | None = None
        self.form: TreeSpec | None = None
        self._outlines = {module: _outline(module)}

        gpus = {tensor.device.index for tensor in call.tensors if tensor.is_cuda}
        with torch.random.fork_rng(list(gpus)), restored(module) as snapshot:
            before = {each: _attributes(each) for each in module.modules()}
            inputs = [tensor.clone() for tensor in call.tensors]
            expected = call.make(module, inputs), inputs
            stateful = {each for each, old in before.items() if _attributes(each) != old}
            snapshot.restore()
            graph = (
                None if module in stateful else self._trace(module, call, set(map(type, stateful)))
            )
            if graph is not None and self._repeats(graph, call, expected):
                self.graph = graph

    def is_current(self) -> bool:
        return all(_outline(module) == outline for module, outline in self._outlines.items())

    def _trace(self, module: nn.Module, call: Call, opaque: set[type]) -> fx.Graph | None:
        """Each class whose code defeats the tracer becomes a leaf of the next attempt."""

        def forward(root: nn.Module, tensors: Any) -> list[Any]:
            proxies = [tensors[index] for index in range(len(call.tensors))]
            leaves, self.form = tree_flatten(call.make(module, proxies))
            return leaves

        root: Any = type("Root", (nn.Module,), {"forward": forward})()
        root.module = module
        while True:
            tracer = _Tracer(opaque, self._outlines)
            try:
                graph = tracer.trace(root)
            except Exception:  # A model's code may raise anything when it is given a proxy.
                if not tracer.entered:
                    return None
                opaque.add(type(tracer.entered[-1]))
            else:
                vars(self.root).update(vars(root))  # With the constants, but without the example.
                return graph

    def _repeats(self, graph: fx.Graph, call: Call, expected: Any) -> bool:
        assert self.form is not None
        inputs, recorder = [t.clone() for t in call.tensors], _Recorder(self.root, graph=graph)
        try:
            found = tree_unflatten(recorder.run(inputs), self.form), inputs
        except Exception:  # The module itself has just run, so the trace is at fault.
            return False
        (ours, our_form), (theirs, their_form) = tree_flatten(found), tree_flatten(expected)
        is_equal = our_form == their_form and all(map(_are_equal, ours, theirs))
        return is_equal and not recorder.overwrites_shared


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, opaque: set[type], outlines: dict[nn.Module, object]) -> None:
        super().__init__()
        self._opaque, self._outlines = opaque, outlines
        self.entered: list[nn.Module] = []
        """The modules whose code is running, or was when an error came."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) in self._opaque or is_leaf(m)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._outlines[m] = _outline(m)
        if self.is_leaf_module(m, ""):
            return super().call_module(m, forward, args, kwargs)
        self.entered.append(m)
        out = super().call_module(m, forward, args, kwargs)
        self.entered.pop()
        return out


class _Recorder(fx.Interpreter):
    """Gives each node of a tensor its `Example`, and watches what is written in place."""

    overwrites_shared = False
    """Whether a node wrote to memory that another may read, so that their order matters."""

    def run_node(self, n: fx.Node) -> Any:
        inputs = [(node, t) for node in n.all_input_nodes for t in _tensors(self.env[node])]
        versions = [tensor._version for _, tensor in inputs]
        out = super().run_node(n)
        memory = {tensor.untyped_storage().data_ptr() for tensor in _tensors(out)}
        n.meta["aliases"] = [node for node, t in inputs if t.untyped_storage().data_ptr() in memory]
        for (node, tensor), version in zip(inputs, versions, strict=True):
            self.overwrites_shared |= tensor._version != version and _is_shared(node)
        if isinstance(out, Tensor):
            is_input = any(out is tensor for _, tensor in inputs)
            is_mask = is_add(n) and not out.isfinite().all()
            n.meta["example"] = Example(
                out.shape, out.dtype, out.is_contiguous(), is_input, is_mask
            )
        return out


def _is_shared(node: fx.Node) -> bool:
    is_outside = node.op in ("placeholder", "get_attr")
    return is_outside or len(node.users) > 1 or any(map(_is_shared, node.meta["aliases"]))


def _tensors(value: Any) -> list[Tensor]:
    """Those that count their writes."""
    return [t for t in tree_leaves(value) if isinstance(t, Tensor) and not t.is_inference()]


def _are_equal(one: Any, other: Any) -> bool:
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return (
            isinstance(one, int | float | str | None) and type(one) is type(other) and one == other
        )
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and bool(((one == other) | (one.isnan() & other.isnan())).all())


def _outline(module: nn.Module) -> object:
    """What a trace takes for granted of a module that it met."""
    if is_leaf(module):
        return module.training
    lists = (m for m in module.children() if isinstance(m, nn.ModuleList | nn.ModuleDict))
    children = [child for parent in (module, *lists) for child in parent._modules.values()]
    return type(module), module.training, children


def _attributes(module: nn.Module) -> list[object]:
    """They differ after a call that has kept something in the module."""
    values = (*vars(module).values(), *module._buffers.values())
    return [(id(value), len(value) if isinstance(value, list | dict) else 0) for value in values]
