"""The forward pass over operands with block scales. docs/block-formats.md states its arithmetic.

On Hopper one operator does it all. Elsewhere the blocks are a batch of the linear operator, so that
every multiplier, accumulator and kernel serves them, and a second operator adds their scaled sums.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear import _C
from approx_linear.arithmetic import Arithmetic, Operand
from approx_linear.arithmetic.blocks import decode, spread
from approx_linear.arithmetic.sums import with_overflows
from approx_linear.arithmetic.tracing import native, run_while_tracing
from approx_linear.formats.codes import is_wide
from approx_linear.functional import operators
from approx_linear.functional.settings import Settings
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import ExactFloat
from approx_linear.multipliers.float_table import FloatTable

# The blocks' sums of one call. A CPU keeps them in its cache.
_SUMS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 26}
# Building a panel costs as much as looking several hundred rows up in it.
_FEWEST_PANEL_ROWS = 128


class Span(NamedTuple):
    """Consecutive blocks of one length."""

    first: int
    blocks: int
    length: int
    block: int
    """The length of the blocks before them."""

    def codes(self, operand: Operand) -> Tensor:
        """From [G, rows, K], as [blocks, G, rows, length]."""
        assert operand.codes is not None
        own = operand.codes.narrow(2, self.first * self.block, self.blocks * self.length)
        return torch.unflatten(own, 2, (self.blocks, self.length)).movedim(2, 0)

    def values(self, operand: Operand) -> Tensor:
        """The codes as a float multiplier gets them: in float32, and less their zero points."""
        assert operand.format is not None
        values = decode(self.codes(operand), operand.format._scheme.element)
        if operand.zero_point is None:
            return values
        return values - self.numbers(operand, operand.zero_point)[..., None]

    def numbers(self, operand: Operand, by_block: Tensor) -> Tensor:
        """An operand's scales or zero points, as [blocks, G, rows]."""
        assert operand.format is not None
        shape = (*operand.values.shape[:2], self.blocks)
        if by_block.shape[2] > 1:
            assert operand.format.block is not None
            indices = torch.arange(self.first, self.first + self.blocks, device=by_block.device)
            by_block = by_block[:, :, indices // (operand.format.block // self.block)]
        return by_block.expand(shape).movedim(2, 0).contiguous()


def spans(x: Operand, w: Operand, most: int | None = None) -> Iterator[Span]:
    """All blocks of the sum, up to `most` at a time. A short last one is on its own."""
    depth = x.values.shape[2]
    block = min(_block(x), _block(w), depth)
    whole = depth // block
    for first in range(0, whole, most or whole):
        yield Span(first, min(most or whole, whole - first), block, block)
    if depth % block:
        yield Span(whole, 1, depth % block, block)


def contract(
    x: Operand, w: Operand, bias: Tensor | None, settings: Settings, dtype: torch.dtype
) -> Tensor:
    """The codes x[G, M, K] by w[G, N, K], plus a bias of G * N values."""
    (groups, rows, depth), columns = x.values.shape, w.values.shape[1]
    m, device = settings.arithmetic._effective, x.values.device
    bias = None if bias is None else bias.float().contiguous()
    outputs = groups * rows * columns
    if outputs and depth and (kernel := _block_kernel(x, w, settings)):
        own = torch.float32 if dtype is torch.float64 else dtype
        return operators.block_linear(x, w, bias, m, kernel, own).to(dtype)

    total = x.values.new_zeros((groups, rows, columns), dtype=torch.float32)
    if outputs and depth:
        assert x.scale is not None
        assert w.scale is not None
        most = max(_SUMS_AT_ONCE["cuda" if device.type == "cuda" else "cpu"] // outputs, 1)
        for span in spans(x, w, most):
            sums = sums_of(x, w, span, settings)
            operators.add_blocks(total, sums, span.numbers(x, x.scale), span.numbers(w, w.scale))
    return (total if bias is None else total.add_(bias.view(groups, 1, columns))).to(dtype)


def sums_of(x: Operand, w: Operand, span: Span, settings: Settings) -> Tensor:
    """What the scales apply to, as [blocks, G, M, N]."""
    is_float = settings.arithmetic._effective.is_float
    return (_float_sums if is_float else _integer_sums)(x, w, span, settings)


def dequantized(operand: Operand) -> Tensor:
    """The float32 values that the codes [G, rows, K] stand for."""
    values, format, scale, zero_point, codes = operand
    assert format is not None
    assert scale is not None
    assert codes is not None
    numbers, depth = decode(codes, format._scheme.element), values.shape[2]
    if not numbers.numel():  # It has no blocks.
        return numbers
    if zero_point is not None:
        numbers = numbers - spread(zero_point, format.block, depth)
    return numbers * spread(scale, format.block, depth)


def _block(operand: Operand) -> int:
    assert operand.format is not None
    return operand.format.block or operand.values.shape[2]


def _block_kernel(x: Operand, w: Operand, settings: Settings) -> str | None:
    """The kernel of the block_linear operator that suits this call, if any does."""
    arithmetic, (_, rows, depth), device = settings.arithmetic, x.values.shape, x.values.device
    if device.type != "cuda" or arithmetic._modelled is not None or depth % 16 or depth > 1 << 22:
        return None
    assert arithmetic._formats is not None
    first, second = (format._scheme.element for format in arithmetic._formats)
    spec, block = native(arithmetic._effective, device)[1], min(_block(x), _block(w), depth)
    kernels = _kernels(spec, first, second, block, device.index)
    if settings.kernel is not None:
        return settings.kernel if settings.kernel in kernels else None
    if "factored" in kernels:
        return "factored"
    return "panel" if "panel" in kernels and rows >= _FEWEST_PANEL_ROWS else None


@run_while_tracing
def _kernels(spec: str, x: str, w: str, block: int, device: int) -> str:
    return " ".join(_C.block_linear_kernels(spec, x, w, block, device))


@run_while_tracing
def _needs_int64(spec: str, depth: int) -> bool:
    return _C.needs_int64_sums(spec, depth, True)


def _batched(a: Tensor, b: Tensor, m: Multiplier, dtype: torch.dtype, settings: Settings) -> Tensor:
    """The linear operator on [blocks, G, rows, length], which are codes unless m takes floats."""
    formats = Arithmetic(m)._formats or (None, None)
    x, w = Operand(a.flatten(0, 1), formats[0]), Operand(b.flatten(0, 1), formats[1])
    how = settings.kernel_index, settings.arithmetic._modelled
    return torch.unflatten(operators.contract(x, w, None, None, m, dtype, *how), 0, a.shape[:2])


def _integer_sums(x: Operand, w: Operand, span: Span, settings: Settings) -> Tensor:
    """With the terms of the zero points, in int32 or rounded to float32."""
    m, accumulator = settings.arithmetic._effective, settings.arithmetic._modelled
    a, b = span.codes(x), span.codes(w)
    is_int64 = accumulator is not None or _needs_int64(native(m, a.device)[1], span.length)
    dtype = torch.int64 if is_int64 else torch.int32
    sums = _batched(_as_read(a, m, 0), _as_read(b, m, 1), m, dtype, settings)
    raw = sums.clone() if accumulator is not None and accumulator.family == "float" else None
    w_zero = None if w.zero_point is None else span.numbers(w, w.zero_point).to(dtype)[:, :, None]
    if w_zero is not None:
        sums.addcmul_(_code_sums(a, x, dtype)[..., None], w_zero, value=-1)
    if x.zero_point is not None:
        centred = _code_sums(b, w, dtype)[:, :, None]
        centred = centred if w_zero is None else centred - span.length * w_zero
        sums.addcmul_(span.numbers(x, x.zero_point).to(dtype)[..., None], centred, value=-1)
    if raw is not None:
        return with_overflows(sums, raw)
    return sums.float() if is_int64 else sums


def _as_read(codes: Tensor, m: Multiplier, operand: int) -> Tensor:
    """In the type that the kernels of `m` read."""
    if is_wide(m.bits):
        return codes.to(torch.int16)
    return codes.view(torch.int8 if m.signs[operand] else torch.uint8)


def _code_sums(codes: Tensor, operand: Operand, dtype: torch.dtype) -> Tensor:
    assert operand.format is not None
    is_pattern = codes.dtype is torch.int16 and not operand.format.signed
    return (codes.int() & 0xFFFF if is_pattern else codes).sum(-1, dtype=dtype)


def _float_sums(x: Operand, w: Operand, span: Span, settings: Settings) -> Tensor:
    m = settings.arithmetic._effective
    if isinstance(m._circuit, FloatTable):
        return _table_sums(span.codes(x), span.codes(w), m._circuit, settings)
    a, b = span.values(x), span.values(w)
    is_free = settings.kernel is None and settings.arithmetic._modelled is None
    if is_free and isinstance(m._circuit, ExactFloat):
        with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
            return (a @ b.mT).contiguous()
    return _batched(a, b, m, torch.float32, settings)


def _table_sums(a: Tensor, b: Tensor, table: FloatTable, settings: Settings) -> Tensor:
    def weighed(plane: int) -> Tensor:
        circuit, weight = table.planes[plane]
        m = Multiplier(circuit, "plane")
        sums = _batched(a.view(torch.int8), b.view(torch.int8), m, torch.int64, settings)
        return sums.double() * weight

    total = weighed(0)
    with operators.uncounted():
        for plane in range(1, len(table.planes)):
            total += weighed(plane)
    return total.float()
