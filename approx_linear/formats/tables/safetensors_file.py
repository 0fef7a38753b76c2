"""safetensors files."""

from functools import partial

import safetensors.torch

from approx_linear.formats.records import State
from approx_linear.formats.tables.arrays import Arrays, from_tensor, library_errors


def is_safetensors(data: bytes) -> bool:
    """They begin with the length of a JSON header in eight bytes."""
    return data[4:9] == b"\0\0\0\0{"


def read(data: bytes) -> Arrays:
    with library_errors("safetensors file"):
        tensors = safetensors.torch.load(data)
    return {name: partial(from_tensor, tensor, name) for name, tensor in tensors.items()}


def write(state: State) -> bytes:
    return safetensors.torch.save(dict(state.tensors))
