"""Takes a call of `ApproxMultiheadAttention` apart, so that its projections fuse like any layer."""

import inspect
import operator
from typing import Any

import torch
from torch import fx

from approx_linear.models.fusion.layer import Frozen, frozen_of, joined
from approx_linear.models.fusion.nodes import Example, example_of, module_of
from approx_linear.models.fusion.obstacles import can_be_fused
from approx_linear.nn import ApproxMultiheadAttention


def open_attention(node: fx.Node) -> None:
    """Leaves any other node as it is. A new node of a projection has its `meta["frozen"]`."""
    module: Any = module_of(node)
    if getattr(type(module), "forward", None) is not ApproxMultiheadAttention.forward:
        return
    layers, readers = (module.q_proj, module.k_proj, module.v_proj), list(node.users)
    is_unpacked = all(n.target is operator.getitem and n.args[1] in (0, 1) for n in readers)
    outputs = [n for n in readers if is_unpacked and n.args[1] == 0]
    example = example_of(outputs[0]) if len(outputs) == 1 else None
    if example is None or example.dtype is torch.float64 or not all(map(can_be_fused, layers)):
        return

    given = inspect.signature(ApproxMultiheadAttention.forward).bind(
        None, *node.args, **node.kwargs
    )
    given.apply_defaults()
    inputs, graph = given.args[1:4], node.graph
    biases = (None,) * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    parts = list(map(frozen_of, layers, biases))

    def project(frozen: Frozen, x: fx.Node) -> fx.Node:
        projection = graph.call_function(torch.nn.functional.linear, (x,))
        shape = torch.Size((*x.meta["example"].shape[:-1], len(frozen.w.values)))
        projection.meta.update(frozen=frozen, example=Example(shape, example.dtype))
        return projection

    with graph.inserting_before(node):
        whole = joined(parts) if len(set(inputs)) == 1 else None
        if whole is None:
            projected: Any = tuple(map(project, parts, inputs))
        else:  # One quantiser and one product. Attention reads the thirds where they lie.
            projected = graph.call_method("chunk", (project(whole, inputs[0]), 3, -1))
        graph.call_function(module._check_inputs, (*inputs, given.args[4], given.args[6]))
        heads = graph.call_function(module._attend, (projected, *inputs[:2], *given.args[4:]))
    node.replace_all_uses_with(heads)
    graph.erase_node(node)
    with graph.inserting_after(outputs[0]):
        out = graph.create_node("call_module", "out_proj")
    outputs[0].replace_all_uses_with(out)
    out.args = (outputs[0],)
    out.meta.update(object=module.out_proj, example=example)
