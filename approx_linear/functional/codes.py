"""Quantising ahead of the operator, for an operand that is rearranged or used many times."""

import torch
from torch import Tensor

from approx_linear.arithmetic import Accumulator, Operand
from approx_linear.arithmetic.blocks import UNSCALED
from approx_linear.formats.codes import is_wide
from approx_linear.functional import operators
from approx_linear.multipliers import Multiplier


def encode(operand: Operand, m: Multiplier) -> Tensor:
    """The codes of values of 2, 4 or 5 dimensions, in the type that the kernels of `m` read."""
    values = operand.values
    if values.dim() == 5:
        return encode(operand._replace(values=values.flatten(3)), m).view(values.shape)
    codes = operators.quantize(operand)
    return codes.to(torch.int16) if has_wide_codes(m) else codes


def has_wide_codes(m: Multiplier) -> bool:
    return not m.is_float and is_wide(m.bits)


def encode_blocks(operand: Operand) -> Operand:
    """Values [rows, K] with their codes, and scales that broadcast to [rows, blocks]."""
    values, format = operand.values, operand.format
    assert format is not None
    if format.name not in UNSCALED:
        return operators.quantize_blocks(operand)
    one = values.new_ones((1, 1), dtype=torch.float32)
    return Operand(values, format, one, None, values.detach().to(UNSCALED[format.name]))


def channel_axis(accumulator: Accumulator | None) -> int:
    """Where a filter's channels stand when it is flattened for the sum, and so for its blocks."""
    return -1 if accumulator is not None and accumulator.order == "channels_last" else 1


def with_codes(w: Operand, m: Multiplier, channels: int = 1) -> Operand:
    """A second operand [N, ...] with its codes, and with a scale for each row or block.

    `channels` is the `channel_axis`.

    No code stands for NaN or Inf, so the scale carries them to the row's outputs.
    """
    if w.scale is None or w.codes is not None:
        return w
    values = w.values.detach()
    if w.format is not None and not w.format._is_plain:
        values = values.movedim(1, channels)
        rows = encode_blocks(w._replace(values=values.flatten(1)))
        assert rows.codes is not None
        # A copy, since an unscaled format's codes may be the values themselves.
        codes = rows.codes.reshape(values.shape).clone()
        return rows._replace(values=w.values, codes=codes.movedim(channels, 1))
    scale = w.scale.where(values.isfinite().flatten(1).all(1), torch.nan)
    zero_point = None if w.zero_point is None else w.zero_point.expand_as(scale).contiguous()
    return Operand(w.values, w.format, scale, zero_point, encode(w, m))


def repeated(operand: Operand, values: Tensor, times: int) -> Operand:
    """Values or codes with so many consecutive rows for each row of the operand."""
    scale, zero_point = (
        each if each is None or each.numel() == 1 else each[:, None].repeat(1, times).flatten()
        for each in (operand.scale, operand.zero_point)
    )
    return Operand(values, operand.format, scale, zero_point)
