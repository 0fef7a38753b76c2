"""The codes that a product gave its multiplier."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.arithmetic import Accumulator, Operand
from approx_linear.formats.codes import is_wide
from approx_linear.functional import block_sums, blocks, phases
from approx_linear.functional.codes import repeated
from approx_linear.functional.window import AnyWindow, Transposed, Window
from approx_linear.multipliers import Multiplier
from approx_linear.nn.observers import Observation

_CODES_AT_ONCE = 1 << 22


class Codes(NamedTuple):
    """The operands of G matrix products, M x K by N x K, as int32 bit patterns.

    G counts a convolution's groups or an attention's matrices. A convolution has one row for each
    image and output position, and its K runs over channel, kernel row and kernel column.
    """

    patches: Tensor
    """The activations, as a view of shape [G, three axes for M, three axes for K]."""
    w: Tensor
    """[G, N, K]"""
    channels: int = 1
    """Of a convolution's group."""

    @property
    def rows(self) -> int:
        return self.patches.shape[1:4].numel()

    def x(self, rows: Tensor) -> Tensor:
        """Some rows of the activations, as [G, rows, K]."""
        first, second, third = torch.unravel_index(rows, self.patches.shape[1:4])
        return self.patches[:, first, second, third].flatten(2)

    def in_order(self, rows: Tensor, accumulator: Accumulator | None) -> Tensor:
        """Rows [..., K] of either operand, in the order in which the accumulator takes them."""
        if accumulator is None or accumulator.order != "channels_last":
            return rows
        return rows.unflatten(-1, (self.channels, -1)).mT.flatten(-2)  # type: ignore[no-any-return]

    def x_parts(self) -> Iterator[Tensor]:
        """All rows, a few at a time."""
        step = max(1, _CODES_AT_ONCE // max(1, self.patches[:, :1].numel()))
        return (part.flatten(4).flatten(1, 3) for part in self.patches.split(step, dim=1))


def codes_of(seen: Observation, accumulator: Accumulator | None) -> Iterator[Codes]:
    """The intended codes, before any weight map.

    A transposed convolution has several parts, the one with the deepest sums first. With
    blocks, each is a matrix product of its own, and a short last one is a further part.
    """
    x, w, window = seen.x, seen.w, seen.window
    if not all(operand.format and operand.format._is_plain for operand in (x, w)):
        yield from _of_blocks(seen, accumulator)
        return
    if isinstance(window, Window):
        x = x._replace(values=window.pad(x.values))
    x_codes, w_codes = (
        operand.quantized().codes & ((1 << bits) - 1)
        for operand, bits in zip((x, w), seen.multiplier.bits, strict=True)
    )
    if isinstance(window, Transposed):
        for part in phases.parts(x_codes, w_codes, window):
            yield _of_convolution(part.x, part.w, part.window)
    elif window is not None:
        yield _of_convolution(x_codes, w_codes, window)
    else:
        groups = len(w_codes) if w_codes.dim() == 3 else 1
        patches = x_codes.reshape(groups, -1, 1, 1, x_codes.shape[-1], 1, 1)
        yield Codes(patches, w_codes.reshape(groups, *w_codes.shape[-2:]))


def as_operand(patterns: Tensor, m: Multiplier, operand: int) -> Tensor:
    """Bit patterns as the codes that `int_linear` takes."""
    sign = m.signs[operand] << m.bits[operand] - 1
    codes = (patterns ^ sign) - sign
    return codes if is_wide(m.bits) else codes.to(torch.int8 if m.signs[operand] else torch.uint8)


def matrices_of(
    x: Operand, w: Operand, window: AnyWindow | None, accumulator: Accumulator | None
) -> Iterator[tuple[Operand, Operand]]:
    """Operands with blocks or floats as codes [G, rows, K], for each part of their contraction."""
    if not isinstance(window, Transposed):
        yield blocks.matrices(x, w, window, accumulator)
        return
    for part in phases.parts(x.values, w.values, window):
        filters = repeated(w, part.w, math.prod(part.phases))
        yield blocks.matrices(x._replace(values=part.x), filters, part.window, accumulator)


def _of_blocks(seen: Observation, accumulator: Accumulator | None) -> Iterator[Codes]:
    for operands in matrices_of(seen.x, seen.w, seen.window, accumulator):
        for span in block_sums.spans(*operands):
            x, w = (
                span.codes(operand).flatten(0, 1).int() & (1 << bits) - 1
                for operand, bits in zip(operands, seen.multiplier.bits, strict=True)
            )
            yield Codes(x[:, :, None, None, :, None, None], w)


def _of_convolution(padded: Tensor, w: Tensor, window: Window) -> Codes:
    if w.dim() == 5:
        images, filters = window.slices(padded, w.shape[2]), w.flatten(1, 2)
        return _of_convolution(images, filters, window.in_plane())._replace(channels=w.shape[1])
    patches = window.patches(padded, w.shape[2:])
    return Codes(patches, w.flatten(1).unflatten(0, (window.groups, -1)), w.shape[1])
