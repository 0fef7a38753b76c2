"""All `approx_` entries of a state_dict as one tensor, for libraries that rename and split keys."""

import safetensors.torch
import torch
from torch import Tensor

from approx_linear.nn.checkpoint import KEY_PREFIX

PACKED = f"{KEY_PREFIX}packed"
"""The key of the tensor, which holds the bytes of a safetensors file."""


def pack(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A new state_dict, with `PACKED` in place of the keys that converting the model added."""

    def is_added(key: str) -> bool:
        path, dot, name = key.rpartition(".")
        is_layer = f"{path}{dot}{KEY_PREFIX}header" in state
        return name == f"{KEY_PREFIX}sites" or (is_layer and name.startswith(KEY_PREFIX))

    added = {key: tensor.to("cpu", copy=True) for key, tensor in state.items() if is_added(key)}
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
