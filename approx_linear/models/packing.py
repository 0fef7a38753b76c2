"""All `approx_` entries of a state_dict as one tensor, for libraries that rename and split keys."""

from collections.abc import Collection

import safetensors.torch
import torch
from torch import Tensor

from approx_linear.nn.checkpoint import KEY_PREFIX

PACKED = f"{KEY_PREFIX}packed"
"""The key of the tensor, which holds the bytes of a safetensors file."""


def added_keys(keys: Collection[str]) -> list[str]:
    """Those of a state_dict that converting the model added."""

    def is_added(key: str) -> bool:
        path, dot, name = key.rpartition(".")
        is_layer = f"{path}{dot}{KEY_PREFIX}header" in keys
        return name == f"{KEY_PREFIX}sites" or (is_layer and name.startswith(KEY_PREFIX))

    return [key for key in keys if isinstance(key, str) and is_added(key)]


def pack(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A new state_dict, with `PACKED` in place of the keys that converting the model added."""
    added = {key: state[key].to("cpu", copy=True) for key in added_keys(state)}
    rest = {key: tensor for key, tensor in state.items() if key not in added}
    if added:
        rest[PACKED] = torch.frombuffer(bytearray(safetensors.torch.save(added)), dtype=torch.uint8)
    return rest


def unpack(state: dict[str, Tensor], prefix: str = "") -> None:
    """Undoes `pack` in place, if it was done to the part of `state` below `prefix`."""
    packed = state.pop(prefix + PACKED, None)
    if packed is None:
        return
    try:
        entries = safetensors.torch.load(packed.cpu().numpy().tobytes())
    except (safetensors.SafetensorError, TypeError):
        raise ValueError(
            f'"{prefix}{PACKED}" is damaged; it must stay the uint8 tensor that was saved'
        ) from None
    state.update({prefix + key: tensor for key, tensor in entries.items()})
