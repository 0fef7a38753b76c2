"""Keeps the ranges that training moves equal on all ranks, under DDP and FSDP2."""

import weakref
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed._composable_state import _module_state_mapping as _composed
from torch.nn.parallel import DistributedDataParallel

from approx_linear.arithmetic.tracing import run_while_tracing
from approx_linear.nn.recomputation import is_recomputing

# The modules that `fully_shard` has been applied to, and the outermost among them.
_known: list[weakref.ref[nn.Module]] = []
_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def sharded_modules(model: nn.Module) -> list[Any]:
    """Those at and below `model` that `fully_shard` has been applied to."""
    return [module for module in model.modules() if is_sharded(module)] if _composed else []


def is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward pass leaves the root with whole copies of its parameters."""
    for module in sharded_modules(model):
        module.reshard()


def is_in_ddp() -> bool:
    return DistributedDataParallel._active_ddp_module is not None


def shares_ranges() -> bool:
    """Whether this call's ranges are to be those of all ranks, as inside DistributedDataParallel.

    A rank that has joined answers only DDP's own collectives. One of those broadcasts the buffers,
    and so the ranges.
    """
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is None:
        _follow_sharded_models()
    return wrapper is not None and not wrapper._join_config.enable


def widest_across_ranks(ranges: Tensor) -> Tensor:
    """The ranges of the whole batch, or this very tensor where ranks go alone."""
    wrapper: Any = DistributedDataParallel._active_ddp_module
    return _widest(ranges.clone(), [wrapper.process_group]) if shares_ranges() else ranges


def _widest(ranges: Tensor, groups: list[Any]) -> Tensor:
    ranges[:, 0].neg_()
    for group in groups:
        distributed.all_reduce(ranges, distributed.ReduceOp.MAX, group)
    ranges[:, 0].neg_()
    return ranges


@run_while_tracing
def _follow_sharded_models() -> None:
    """`fully_shard` may come before or after `convert`, and a layer does not know its parents."""
    modules = _composed.keyrefs()
    if not modules:
        return
    if modules != _known:
        _known[:] = modules
        sharded = {module for module in _composed if is_sharded(module)}
        inner = {below for module in sharded for below in sharded_modules(module)[1:]}
        _roots.clear()
        _roots.update(sharded - inner)
    for root in _roots:
        if _equalise not in root._forward_hooks.values():
            root.register_forward_hook(_equalise)


@torch._disable_dynamo  # type: ignore[attr-defined]
def _equalise(root: nn.Module, *_: object) -> None:
    """One all-reduce for all layers, so ranks may run different ones, as with experts."""
    if not root.training or is_recomputing():
        return
    layers: list[Any] = [m for m in root.modules() if hasattr(type(m), "_moves_ranges")]
    stored = [m.ranges for m in layers if m.ranges is not None and m._moves_ranges()]
    mesh = _mesh_of(root) if stored else None
    if mesh is not None:
        together = torch.cat([ranges.to(mesh.device_type) for ranges in stored])
        parts = _widest(together, mesh.get_all_groups()).split([len(r) for r in stored])
        torch._foreach_copy_(stored, list(parts))


def _mesh_of(root: nn.Module) -> Any:
    for module in filter(is_sharded, root.modules()):
        state = vars(module._get_fsdp_state())  # type: ignore[operator]
        # torch 2.11 has at most one group.
        for group in state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]:
            if group is not None:
                return group.mesh_info.mesh
    return None
