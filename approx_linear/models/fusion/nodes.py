"""Recognises the operations that fuse, whether a model spells them as modules or as functions.

A node that calls a module or reads an attribute holds that object as `meta["object"]`.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from approx_linear.arithmetic.activation import Activation
from approx_linear.arithmetic.fusing import Norm, activation_of
from approx_linear.models.fusion.modules import can_be_skipped

_MODULES: dict[object, Callable[..., nn.Module]] = {
    **dict.fromkeys((F.relu, F.relu_, torch.relu, "relu", "relu_"), nn.ReLU),
    **dict.fromkeys((F.hardtanh, F.hardtanh_), nn.Hardtanh),
    F.relu6: nn.ReLU6,
    F.hardswish: nn.Hardswish,
    F.silu: nn.SiLU,
    F.gelu: nn.GELU,
    F.max_pool2d: nn.MaxPool2d,
}
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
_IDLE_MODULES = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)
_IDLE_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "stochastic_depth")
_VIEWS = ("reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze", "contiguous")


class Example(NamedTuple):
    """The tensor that a node gave for the example."""

    shape: torch.Size
    dtype: torch.dtype
    is_contiguous: bool = False
    is_input: bool = False
    """Whether it was the very tensor that the node got."""
    is_mask: bool = False
    """Whether it was a sum with infinities, which no fused layer can hold."""


def example_of(node: object) -> Example | None:
    return node.meta.get("example") if isinstance(node, fx.Node) else None


def input_of(node: fx.Node) -> fx.Node | None:
    first = node.args[0] if node.args else None
    return first if isinstance(first, fx.Node) else None


def module_of(node: fx.Node) -> nn.Module | None:
    """The module that the node calls, if that may be skipped, or one that does the same."""
    if node.op == "call_module":
        module: nn.Module = node.meta["object"]
        return module if can_be_skipped(module) and not module.training else None
    is_call = node.op in ("call_function", "call_method")
    if is_call and node.target in _MODULES and node.all_input_nodes == [input_of(node)]:
        return _MODULES[node.target](*node.args[1:], **node.kwargs)
    return None


def activation_at(node: fx.Node) -> Activation | None:
    module = module_of(node)
    return None if module is None else activation_of(module)


def norm_at(node: fx.Node) -> Norm | None:
    module = module_of(node)
    if module is not None and type(module) in _NORMS:
        return None if module.running_mean is None else Norm.of(module)
    if node.target is not F.batch_norm or any(n.op != "get_attr" for n in node.all_input_nodes[1:]):
        return None
    arguments: Any = fx.map_arg((node.args[1:], node.kwargs), lambda n: n.meta.get("object"))
    given = dict(zip(Norm._fields, arguments[0], strict=False)) | arguments[1]
    if given["training"] or given["running_mean"] is None:
        return None
    return Norm(*(given[name] for name in Norm._fields))


def is_add(node: fx.Node) -> bool:
    adds = (operator.add, operator.iadd, torch.add, "add", "add_")
    return node.op.startswith("call_") and node.target in adds and node.op != "call_module"


def residual_at(node: fx.Node, summand: fx.Node) -> fx.Node | None:
    """What the node adds to `summand`, if that is another tensor like it."""
    if not is_add(node) or node.kwargs or len(node.args) != 2 or len(node.all_input_nodes) != 2:
        return None
    (other,) = (each for each in node.all_input_nodes if each is not summand)
    ours, theirs, total = example_of(summand), example_of(other), example_of(node)
    if ours is None or theirs is None or total is None or total.is_mask:
        return None
    return other if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) else None


def is_idle(node: fx.Node) -> bool:
    """Whether it is dropout in eval mode, or the like."""
    example = example_of(node)
    if example is None or not example.is_input or input_of(node) is None:
        return False
    name = getattr(node.target, "__name__", None)
    return type(module_of(node)) in _IDLE_MODULES or name in _IDLE_FUNCTIONS


def is_view(node: fx.Node) -> bool:
    """Whether it only moves values about, and so can move their codes instead."""
    if node.op == "call_function":
        return any(node.target is getattr(torch, name, None) for name in _VIEWS)
    return (
        node.target in _VIEWS if node.op == "call_method" else type(module_of(node)) is nn.Flatten
    )


def reads_rank(node: fx.Node) -> bool:
    return _asked(node) in ("dim", "ndim")


def reads_shape(node: fx.Node) -> bool:
    return reads_rank(node) or _asked(node) in ("size", "shape")


def pooling_at(node: fx.Node) -> tuple[Any, Any] | None:
    """The window and the stride of max pooling that needs no padding."""
    pool = module_of(node)
    if type(pool) is not nn.MaxPool2d or pool.ceil_mode or pool.return_indices:
        return None
    sizes = (pool.kernel_size, pool.stride or pool.kernel_size, pool.padding, pool.dilation)
    window, stride, padding, dilation = (_pair(size) for size in sizes)
    is_plain = (padding, dilation) == ((0, 0), (1, 1)) and len(node.meta["example"].shape) == 4
    return (window, stride) if is_plain else None


def pool_codes(codes: Tensor, window: tuple[int, int], stride: tuple[int, int]) -> Tensor:
    """Torch's own max pooling takes no integers on a GPU."""
    pixels = codes.permute(0, 2, 3, 1)
    patches = pixels.unfold(1, window[0], stride[0]).unfold(2, window[1], stride[1])
    return patches.amax((4, 5)).permute(0, 3, 1, 2)


def _asked(node: fx.Node) -> object:
    """The name of the method that it calls, or of the attribute that it reads."""
    if node.op == "call_method":
        return node.target
    return node.args[1] if node.target is getattr else None


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
