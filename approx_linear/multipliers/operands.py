"""Checks the operands that a multiplier is called on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from approx_linear.formats.codes import code_range


def as_operands(x: Any, w: Any) -> tuple[Tensor, Tensor]:
    """Two tensors. A number, a list or an array joins the other operand on its device."""
    device = next((v.device for v in (x, w) if isinstance(v, Tensor)), None)

    def as_tensor(value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        # torch takes neither read-only arrays nor negative strides; a copy has neither.
        own = value.copy() if isinstance(value, np.ndarray) else value
        return torch.as_tensor(own, device=device)

    return as_tensor(x), as_tensor(w)


def check_codes(codes: Tensor, what: str, bits: int, signed: bool) -> Tensor:
    """The codes as int64, once they are known to be in range."""
    if codes.is_floating_point() or codes.is_complex() or codes.dtype == torch.bool:
        raise TypeError(f"{what} has dtype {codes.dtype}; pass integer codes")
    codes = codes.to(torch.int64)
    least, greatest = code_range(bits, signed)
    outside = codes[(codes < least) | (codes > greatest)]
    if outside.numel():
        raise ValueError(
            f"{what} holds {int(outside[0])}, but {'signed' if signed else 'unsigned'} {bits}-bit "
            f"codes run from {least} to {greatest}; pass values in that range, not bit patterns"
        )
    return codes
