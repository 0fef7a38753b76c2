"""Versioned JSON fields as a tensor of bytes, which any checkpoint format can hold."""

import json

import torch
from torch import Tensor

from approx_linear.formats.limits import HEADER
from approx_linear.multipliers.circuit_state import Fields


def write_header(version: int, fields: Fields) -> Tensor:
    """The bytes of a JSON object."""
    text = json.dumps({"version": version, **fields})
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()


def read_header(header: Tensor, newest: int, what: str) -> Fields:
    HEADER.check(getattr(header, "nbytes", 0), f"the header of {what}")
    try:
        fields: Fields = json.loads(bytes(header.tolist()))
        is_newer = fields["version"] > newest
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(
            f"the header of {what} is damaged; it must stay the uint8 tensor that was saved"
        ) from None
    if is_newer:
        raise ValueError(
            f"{what} was saved in format {fields['version']}, and this release reads up to format "
            f"{newest}; upgrade approx_linear"
        )
    return fields
