"""The products of a PT2E model, which are nodes of a graph. While converted, they call layers."""

import copy
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from approx_linear.models.batches import device_of
from approx_linear.models.quantised.dataflow import Source, name_of, source_of
from approx_linear.models.quantised.quantisers import Grid, Quantiser, is_quantiser
from approx_linear.nn import ApproxModule
from approx_linear.nn.parameter import convolve

# For each convolution, its axes and whether it is transposed.
_CONVOLUTIONS = {
    f"conv{kind}{axes}d": (axes, bool(kind)) for kind in ("", "_transpose") for axes in (1, 2, 3)
}
_WITHOUT_LAYER = frozenset({"addmm", "baddbmm", "bmm", "convolution", "matmul", "mm"})


class NodeProduct(ApproxModule):
    """Takes the arguments of the ATen operator whose node it replaces."""

    def __init__(self, operator: str) -> None:
        super().__init__()
        self.operator = operator
        """With its overload, as "conv2d.default"."""
        self._init_approx()

    def forward(self, input: Tensor, weight: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if (convolution := _CONVOLUTIONS.get(name_of(self.operator))) is None:
            return self._linear(input, weight, *arguments, **keywords)
        return convolve(self, input, weight, *convolution, arguments, keywords)


def product_nodes(module: nn.Module) -> dict[str, fx.Node]:
    """The linear layers and convolutions of a quantised graph, by the key of the layer for each.

    That is the name of the module that made the call, and the operator's: "features.0.conv2d".
    """
    if not _is_quantised(module):
        return {}
    found: dict[str, fx.Node] = {}
    for node in _nodes(module):
        name = name_of(node.target)
        if node.op == "call_module" and isinstance(module.get_submodule(node.target), NodeProduct):
            found[node.target] = node
        elif _is_aten(node) and (name == "linear" or name in _CONVOLUTIONS):
            path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
            stem = key = ".".join(filter(None, (path, name)))
            count = 0
            while key in found or _has(module, key):
                count += 1
                key = f"{stem}_{count}"
            found[key] = node
    return found


def nodes_without_layer(module: nn.Module) -> list[str]:
    """The names of the other products that have a quantised operand."""
    at = partial(_quantiser_at, module)
    return [
        node.name
        for node in _nodes(module)
        if _is_aten(node)
        and name_of(node.target) in _WITHOUT_LAYER
        and any(source_of(operand, at) for operand in node.args)
    ]


def operand_sources(module: nn.Module) -> dict[nn.Module, tuple[Source | None, Source | None]]:
    """Those of the input and the weight, for each layer that was put into the graph."""
    at, found = partial(_quantiser_at, module), {}
    for key, node in product_nodes(module).items():
        if node.op == "call_module":
            found[module.get_submodule(key)] = tuple(source_of(x, at) for x in node.args[:2])
    return found  # type: ignore[return-value]


def insert_layers(module: Any) -> None:
    _own_graph(module)
    for key, node in product_nodes(module).items():
        if node.op == "call_function":
            layer = NodeProduct(node.target.__name__)  # type: ignore[union-attr]
            if is_transposed := _CONVOLUTIONS.get(name_of(node.target), (0, False))[1]:
                groups = node.args[6] if len(node.args) > 6 else node.kwargs.get("groups", 1)
                vars(layer).update(transposed=is_transposed, groups=groups)  # As torch's layers.
            module.add_submodule(key, layer.to(device_of(module)).train(module.training))
            node.op, node.target = "call_module", key
    module.recompile()


def remove_layers(module: Any) -> None:
    _own_graph(module)
    for key, node in product_nodes(module).items():
        if node.op == "call_module":
            operator = attrgetter(module.get_submodule(key).operator)(torch.ops.aten)
            node.op, node.target = "call_function", operator
            module.delete_submodule(key)
    module.recompile()


def _own_graph(module: Any) -> None:
    """Recompiling writes to the module's class. A `Snapshot` keeps the old class and graph."""
    module.__class__ = type(fx.GraphModule.__new__(type(module)))
    module.graph = copy.deepcopy(module.graph)


def _nodes(module: nn.Module) -> list[Any]:
    return list(module.graph.nodes) if isinstance(module, fx.GraphModule) else []


def _is_quantised(module: nn.Module) -> bool:
    return any(_quantiser_at(module, node) is not None for node in _nodes(module))


def _is_aten(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten"


def _has(module: nn.Module, key: str) -> bool:
    try:
        attrgetter(key)(module)
    except AttributeError:
        return False
    return True


def _quantiser_at(module: nn.Module, node: Any) -> Quantiser | None:
    if node.op == "call_module":
        called = module.get_submodule(node.target)
        return called if is_quantiser(called) else None
    name = name_of(node.target)
    if node.op != "call_function" or not name.startswith("dequantize"):
        return None
    if name not in ("dequantize_per_tensor", "dequantize_per_channel"):
        return f"{name} is no plain integer quantiser"
    numbers = node.args[1:]
    if any(isinstance(number, fx.Node) and number.op != "get_attr" for number in numbers):
        return "the graph computes its scale"
    numbers = [attrgetter(str(n.target))(module) if isinstance(n, fx.Node) else n for n in numbers]
    scale, zero_point, *axis, low, high, dtype = numbers
    if dtype.is_floating_point:
        return f"its codes are {dtype}"
    zero_point = torch.as_tensor(0 if zero_point is None else zero_point)
    return Grid(torch.as_tensor(scale), zero_point, low, high, *axis)
