"""safetensors files."""

from functools import partial

import safetensors.torch

from approx_linear.formats.arrays import Arrays, from_tensor, library_errors
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.state import to_file_state


def is_safetensors(data: bytes) -> bool:
    """They begin with the length of a JSON header in eight bytes."""
    return data[4:9] == b"\0\0\0\0{"


def read(data: bytes) -> Arrays:
    with library_errors("safetensors file"):
        tensors = safetensors.torch.load(data)
    return {name: partial(from_tensor, tensor, name) for name, tensor in tensors.items()}


def write(m: Multiplier) -> bytes:
    return safetensors.torch.save(to_file_state(m))
