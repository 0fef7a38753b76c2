"""One call of a module as a torch.fx graph, which is kept only if it repeats the module's result.

The trace is symbolic, so the graph serves inputs of any size.
"""

import pickle
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from approx_linear.models.fusion.modules import is_leaf
from approx_linear.models.fusion.nodes import Example, is_add
from approx_linear.models.fusion.symbolic import Tracer
from approx_linear.models.snapshot import restored


class Call(NamedTuple):
    """Arguments that are tensors or flags. A trace could leave its proxies in any other object."""

    names: tuple[str, ...]
    """Those of the last values, which are keywords."""
    values: tuple[Any, ...]
    tensors: list[Tensor]
    """Each only once."""

    @staticmethod
    def of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "Call | None":
        values = (*arguments, *keywords.values())
        tensors = [*{id(v): v for v in values if not isinstance(v, bool | str | None)}.values()]
        if all(type(each) in (Tensor, nn.Parameter) and not each.is_nested for each in tensors):
            return Call(tuple(keywords), values, tensors)
        return None

    def key(self) -> object:
        """Calls that have the same one share a graph."""
        kinds = self._with([(i, t.dim(), t.dtype, t.device) for i, t in enumerate(self.tensors)])
        casts = [
            torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
        ]
        return self.names, *kinds, *casts

    def make(self, module: nn.Module, tensors: Sequence[Any]) -> Any:
        """Calls the module's own `forward` with other tensors."""
        values = self._with(tensors)
        count = len(values) - len(self.names)
        keywords = dict(zip(self.names, values[count:], strict=True))
        return type(module).forward(module, *values[:count], **keywords)

    def _with(self, others: Sequence[Any]) -> list[Any]:
        """The values, with something else in the place of each tensor."""
        by_id = dict(zip(map(id, self.tensors), others, strict=True))
        return [by_id.get(id(value), value) for value in self.values]


class Trace:
    """`graph` takes a list of tensors, and gives the leaves of `form`. It is None on failure."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        self.root = nn.Module()
        self.root.module = module
        self.graph: fx.Graph | None = None
        self.form: TreeSpec | None = None
        self.obstacle: str | None = None
        """Why there is no graph."""
        self._outlines = {module: _outline(module)}
        self._kinds = _kinds(module)

        gpus = list({tensor.device.index for tensor in call.tensors if tensor.is_cuda})
        with torch.random.fork_rng(gpus), restored(module) as snapshot:
            before, seeds = {each: _attributes(each) for each in module.modules()}, _seeds(gpus)
            inputs = [tensor.clone() for tensor in call.tensors]
            expected = call.make(module, inputs), inputs
            stateful = {each for each, old in before.items() if _attributes(each) != old}
            snapshot.restore()
            if _seeds(gpus) != seeds:
                self.obstacle = "draws random numbers"
            elif module in stateful:
                self.obstacle = "keeps something in its attributes"
            elif (graph := self._trace(module, call, set(map(type, stateful)))) is None:
                self.obstacle = "branches on a tensor, keeps one, or otherwise defeats torch.fx"
            elif not self._repeats(graph, call, expected):
                self.obstacle = "writes in place, or otherwise does what its graph does not"
            else:
                self.graph = graph

    def is_current(self) -> bool:
        return _kinds(self.root.get_submodule("module")) == self._kinds and all(
            _outline(module) == outline for module, outline in self._outlines.items()
        )

    def _trace(self, module: nn.Module, call: Call, opaque: set[type]) -> fx.Graph | None:
        """Each class whose code defeats the tracer becomes a leaf of the next attempt."""

        def forward(root: nn.Module, tensors: Any) -> list[Any]:
            proxies = [tensors[index] for index in range(len(call.tensors))]
            leaves, self.form = tree_flatten(call.make(module, proxies))
            return leaves

        root: Any = type("Root", (nn.Module,), {"forward": forward})()
        root.module = module
        while True:
            tracer = Tracer(opaque)
            graph = tracer.attempt(root)
            self._outlines |= {each: _outline(each) for each in tracer.met}
            if not tracer.blamed:
                vars(self.root).update(vars(root))  # With the constants, but without the example.
                return graph
            opaque.add(type(tracer.blamed[-1]))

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


class _Recorder(fx.Interpreter):
    """Gives each node of a tensor its `Example`, and watches what is written in place."""

    overwrites_shared = False
    """Whether a node wrote to memory that another may read, so that their order matters."""

    def run_node(self, n: fx.Node) -> Any:
        inputs = [(node, t) for node in n.all_input_nodes for t in _tensors(self.env[node])]
        versions = [tensor._version for _, tensor in inputs]
        out = super().run_node(n)
        n.meta["aliases"] = [node for node, tensor in inputs if _memory(tensor) & _memory(out)]
        if n.meta.get("assigns"):
            self.overwrites_shared |= self._outlives(n.all_input_nodes[0], n)
        for (node, tensor), version in zip(inputs, versions, strict=True):
            self.overwrites_shared |= tensor._version != version and _is_shared(node)
        if isinstance(out, Tensor):
            is_input = any(out is tensor for _, tensor in inputs)
            is_mask = is_add(n) and not out.isfinite().all()
            n.meta["example"] = Example(
                out.shape, out.dtype, out.is_contiguous(), is_input, is_mask
            )
        return out

    def _outlives(self, node: fx.Node, reader: fx.Node) -> bool:
        """Whether the node's memory may still be read after `reader`."""
        memory, ending = _memory(self.env[node]), self.user_to_last_uses.get(reader, [])
        later = (value for each, value in self.env.items() if each.users and each not in ending)
        return bool(memory) and (_is_outside(node) or any(memory & _memory(v) for v in later))


def _is_outside(node: fx.Node) -> bool:
    return node.op in ("placeholder", "get_attr") or any(map(_is_outside, node.meta["aliases"]))


def _is_shared(node: fx.Node) -> bool:
    return _is_outside(node) or len(node.users) > 1 or any(map(_is_shared, node.meta["aliases"]))


def _memory(value: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(value)}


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


def _kinds(module: nn.Module) -> set[tuple[torch.dtype, torch.device]]:
    """Code that asks `next(self.parameters())` for these leaves them in the graph as constants."""
    return {(parameter.dtype, parameter.device) for parameter in module.parameters()}


def _seeds(gpus: list[int]) -> object:
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
    others = pickle.dumps((random.getstate(), np.random.get_state()))
    return [state.numpy().tobytes() for state in states], others


def _attributes(module: nn.Module) -> list[object]:
    """They differ after a call that has kept something in the module."""
    values = (*vars(module).values(), *module._buffers.values())
    return [(id(value), len(value) if isinstance(value, list | dict) else 0) for value in values]
