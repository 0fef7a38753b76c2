"""From a traced graph to one whose layers are fused, for the multipliers that they have now."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import TreeSpec, tree_map_only, tree_unflatten

from approx_linear.functional.operators import Tail
from approx_linear.models.fusion import nodes
from approx_linear.models.fusion.attention import open_attention
from approx_linear.models.fusion.layer import Frozen, FusedLayer, frozen_of
from approx_linear.models.fusion.modules import can_be_skipped, is_layer, is_torchs
from approx_linear.models.fusion.obstacles import can_be_fused
from approx_linear.models.fusion.tracing import Trace
from approx_linear.nn.frozen import version_of

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_COPYING = {"view": "reshape", "view_as": "reshape_as"}


class Source(NamedTuple):
    """A parameter or a buffer as it was when a program read it."""

    store: dict[str, Any]
    name: str
    tensor: Tensor | None
    version: int | None


class Program(NamedTuple):
    forward: Callable[[list[Tensor]], list[Any]]
    form: TreeSpec
    layers: list[nn.Module]
    sources: list[Source]

    def is_current(self) -> bool:
        for store, name, tensor, version in self.sources:
            if store.get(name) is not tensor or (
                tensor is not None and version is not None and tensor._version != version
            ):
                return False
        return True

    def run(self, tensors: list[Tensor]) -> Any:
        return tree_unflatten(self.forward(tensors), self.form)


def rewrite(trace: Trace) -> Program | None:
    """None if there is no graph, or no layer in it that fuses."""
    if trace.graph is None or trace.form is None:
        return None
    graph = fx.Graph()
    graph.output(graph.graph_copy(trace.graph, {}))
    for node in _holders(graph):
        node.meta["object"] = operator.attrgetter(str(node.target))(trace.root)
    sources = [source for node in _holders(graph) for source in _sources(node, trace.root)]
    for step in (_drop_if_idle, open_attention, _allow_channels_last):
        for node in list(graph.nodes):
            step(node)

    flags: dict[torch.device, fx.Node] = {}
    calls = [call for node in list(graph.nodes) if (call := _fuse_chain(node, flags))]
    if not calls:
        return None
    for call in calls:
        _pass_codes(call)
    output = graph.output_node()
    with graph.inserting_before(output):
        for flag in flags.values():
            output.args = (graph.call_function(_marked, (output.args[0], flag)),)

    # Under flat names, so that the GraphModule sets nothing on the model's own modules.
    objects = {}
    for index, node in enumerate(_holders(graph)):
        node.target = f"object_{index}"
        objects[node.target] = node.meta["object"]
    layers = [layer for call in calls for layer in call.meta["layer"].frozen.layers]
    return Program(fx.GraphModule(objects, graph).forward, trace.form, layers, sources)


def _holders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op in ("call_module", "get_attr")]


def _sources(node: fx.Node, root: nn.Module) -> list[Source]:
    """What a program may hold, or fold into a layer, of the object that the node names."""
    owner, _, attribute = str(node.target).rpartition(".")
    if node.op == "get_attr":
        modules = [root.get_submodule(owner)]
    else:
        module = node.meta["object"]
        is_read = not module.training and (is_layer(module) or nodes.norm_at(node) is not None)
        modules = list(module.modules()) if is_read else []
    return [
        Source(store, name, tensor, None if tensor is None else version_of(tensor))
        for module in modules
        for store in (module._parameters, module._buffers)
        for name, tensor in store.items()
        if node.op != "get_attr" or name == attribute
    ]


def _drop_if_idle(node: fx.Node) -> None:
    if nodes.is_idle(node):
        node.replace_all_uses_with(node.all_input_nodes[0])
        node.graph.erase_node(node)


def _allow_channels_last(node: fx.Node) -> None:
    """Fused layers write that layout, where the model's code may count on another for `view`."""
    if node.op == "call_method" and node.target in _COPYING:
        before, after = nodes.example_of(node.args[0]), nodes.example_of(node)
        if before and after and before.dtype is after.dtype:
            node.target = _COPYING[str(node.target)]
        return
    if node.op == "call_module":
        module = node.meta["object"]
        is_unseen = not (can_be_fused(module) or (is_torchs(module) and can_be_skipped(module)))
    else:
        is_unseen = node.meta.get("is_wrapped", False)  # By `torch.fx.wrap`.
    if is_unseen or node.op == "output":
        for source in node.all_input_nodes:
            example = nodes.example_of(source)
            if example is not None and example.is_contiguous and len(example.shape) > 2:
                with node.graph.inserting_before(node):
                    node.replace_input_with(source, node.graph.call_method("contiguous", (source,)))


def _frozen_at(node: fx.Node) -> Frozen | None:
    layer: Any = nodes.module_of(node)
    example = nodes.example_of(node)
    if example is None or example.dtype not in _DTYPES or len(node.args) != 1 or node.kwargs:
        return None
    if layer is None or not can_be_fused(layer):
        return node.meta.get("frozen")
    frozen = frozen_of(layer, layer.bias)
    return frozen if frozen.axes == 0 or len(example.shape) == frozen.axes + 2 else None


def _fuse_chain(node: fx.Node, flags: dict[torch.device, fx.Node]) -> fx.Node | None:
    """Replaces a layer and what follows it by one call, whose first output is the values."""
    frozen = _frozen_at(node)
    if frozen is None:
        return None
    graph, example, chain, tail = node.graph, node.meta["example"], [node], Tail()
    for user in list(node.users) if frozen.axes else ():  # As in a norm's check of its input.
        if nodes.reads_rank(user):
            user.op, user.target, user.args = "call_function", int, (len(example.shape),)

    def extend(recognise: Callable[[fx.Node], Any]) -> Any:
        users = list(chain[-1].users)
        after = nodes.example_of(users[0]) if len(users) == 1 else None
        found = recognise(users[0]) if after and after.dtype is example.dtype else None
        if found is not None:
            chain.append(users[0])
        return found

    # BatchNorm's channels are the second axis, and a linear layer's the last.
    if (frozen.axes or len(example.shape) == 2) and (norm := extend(nodes.norm_at)):
        frozen = frozen.with_norm(norm)
    residual = extend(lambda user: nodes.residual_at(user, chain[-1]))
    if activation := extend(nodes.activation_at):
        tail = tail._replace(activation=activation)

    device, layer = frozen.w.values.device, FusedLayer(frozen, example.dtype, tail)
    if device not in flags:
        with graph.inserting_after(next(iter(graph.nodes))):
            options: Any = {"dtype": torch.float32, "device": device}
            flags[device] = graph.call_function(torch.zeros, ((),), options)
    with graph.inserting_before(chain[-1]):
        call = graph.call_function(layer.run, (node.args[0], residual, flags[device]))
        values = graph.call_function(operator.getitem, (call, 0))
    call.meta["layer"], values.meta["example"] = layer, example
    chain[-1].replace_all_uses_with(values)
    for replaced in reversed(chain):
        graph.erase_node(replaced)
    return call


def _pass_codes(call: fx.Node) -> None:
    """Gives the layer the quantiser that most of its readers have, and those readers its codes."""
    layer, (values,) = call.meta["layer"], call.users
    wishes = {user: found for user in values.users if (found := _quantising(user, values))}
    if not wishes:
        return
    ((quantiser, _),) = Counter(frozen.quantiser for frozen in wishes.values()).most_common(1)
    readers = [user for user, frozen in wishes.items() if frozen.quantiser == quantiser]
    first = wishes[readers[0]]
    with call.graph.inserting_after(call):
        codes = call.graph.call_function(operator.getitem, (call, -1))
    for reader in (*readers, *filter(nodes.reads_shape, values.users)):
        _hand_codes(reader, codes)
    kept = {"keeps_values": bool(values.users), "format": first.x_format, "scales": first.x_scales}
    layer.tail = layer.tail._replace(**kept)
    if not values.users:
        call.graph.erase_node(values)


def _quantising(user: fx.Node, source: fx.Node) -> Frozen | None:
    """A layer whose quantiser is all that ever meets what `user` reads of `source`."""
    if nodes.input_of(user) is not source:
        return None
    if "layer" in user.meta:
        frozen: Frozen = user.meta["layer"].frozen
        return frozen if frozen.takes_codes else None
    if not nodes.is_view(user) and nodes.pooling_at(user) is None:
        return None
    readers = [each for each in user.users if not nodes.reads_shape(each)]
    found = [None if user in each.args[1:] else _quantising(each, user) for each in readers]
    return found[0] if len({each and each.quantiser for each in found}) == 1 else None


def _hand_codes(reader: fx.Node, codes: fx.Node) -> None:
    pooling = nodes.pooling_at(reader)
    reader.update_arg(0, codes)
    if pooling is not None:
        reader.op, reader.target = "call_function", nodes.pool_codes
        reader.args, reader.kwargs = (codes, *pooling), {}
    if pooling is not None or nodes.is_view(reader):
        for user in list(reader.users):
            _hand_codes(user, reader)


def _marked(outputs: list[Any], non_finite: Tensor) -> Any:
    """Codes hold no NaN, so one that a layer met goes to every floating-point output."""

    def mark(out: Tensor) -> Tensor:
        return (out + non_finite.to(out.device)).to(out.dtype) if out.is_floating_point() else out

    return tree_map_only(Tensor, mark, outputs)
