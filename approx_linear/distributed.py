"""Loading a converted model through `torch.distributed.checkpoint`.

Its helpers expect keys that are parameters or buffers, with shapes that are known beforehand. The
`approx_` keys are neither. docs/ecosystem.md shows both functions.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.storage import StorageReader
from torch.nn.parallel import DistributedDataParallel

from approx_linear.models.checkpoints import CHECKPOINTED
from approx_linear.models.packing import added_keys

__all__ = ["match_checkpoint", "set_model_state_dict"]


def match_checkpoint(
    state: dict[str, Any], checkpoint: str | os.PathLike[str] | StorageReader
) -> None:
    """Gives `state` the `approx_` keys and shapes of a checkpoint, for `dcp.load` to fill.

    `state` is a model's state_dict, or holds one in nested dicts, as the saved one did.
    """
    reader = checkpoint if isinstance(checkpoint, StorageReader) else FileSystemReader(checkpoint)
    metadata = reader.read_metadata()
    _remove_added(state)
    for key in added_keys(metadata.state_dict_metadata):
        *path, name = (metadata.planner_data or {}).get(key, (key,))
        holder: Any = state
        for part in path:
            holder = holder.get(part, {})
            if not isinstance(holder, dict):
                raise TypeError(f"{part!r} is a {type(holder).__name__}; pass its state_dict()")
        saved: Any = metadata.state_dict_metadata[key]
        holder[name] = torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")


def set_model_state_dict(
    model: nn.Module, state: dict[str, Any], *, options: state_dict.StateDictOptions | None = None
) -> Any:
    """torch's function of this name, which would leave the `approx_` keys behind.

    They get the prefixes of DDP and `torch.compile`, and `broadcast_from_rank0` sends them.
    """
    rest = dict(state)
    shared = [{key: rest.pop(key).cpu() for key in added_keys(state)}]
    if options is not None and options.broadcast_from_rank0:
        dist.broadcast_object_list(shared)
    added = {_with_wrappers(model, key): tensor for key, tensor in shared[0].items()}
    # Through a hook, since NCCL could not broadcast all their dtypes. The model's own come later.
    root: Any = model
    with root.register_load_state_dict_pre_hook(lambda _, own, *__: own.update(added)) as hook:
        root._load_state_dict_pre_hooks.move_to_end(hook.id, last=False)
        return state_dict.set_model_state_dict(model, rest, options=options)


def _remove_added(state: dict[str, Any]) -> None:
    for key in added_keys(state):
        del state[key]
    for value in state.values():
        if isinstance(value, dict):
            _remove_added(value)


def _with_wrappers(module: nn.Module | None, key: str) -> str:
    """The key as `module.state_dict()` has it, from the one that `get_model_state_dict` gave."""
    if module is None:
        return key
    children = module._modules
    if CHECKPOINTED in children:  # Its own hooks hide it.
        return _with_wrappers(children[CHECKPOINTED], key)
    wrapped = "module" if isinstance(module, DistributedDataParallel) else "_orig_mod"
    if wrapped in children:
        return f"{wrapped}.{_with_wrappers(children[wrapped], key)}"
    first, dot, rest = key.partition(".")
    return f"{first}.{_with_wrappers(children.get(first), rest)}" if dot else key
