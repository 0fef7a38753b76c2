"""Codes in, raw sums out."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from approx_linear.arithmetic import AccumulatorLike, ArithmeticLike, Format, Operand
from approx_linear.formats.codes import is_wide
from approx_linear.functional import operators
from approx_linear.functional.settings import settings_of
from approx_linear.multipliers.operands import check_codes

_MOST_COPIED_BYTES = 96 << 20


def int_linear(
    x: Tensor,
    w: Tensor,
    multiplier: ArithmeticLike,
    kernel: str | None = None,
    out_dtype: torch.dtype = torch.int32,
    *,
    accumulator: AccumulatorLike | None = None,
) -> Tensor:
    """The sums `out[..., m, n] = sum over k of multiplier(x[..., m, k], w[..., n, k])`.

    Codes are int8 for a signed operand and uint8 for an unsigned one. Above 8 bits, any integer
    dtype will do. An `Arithmetic` takes the codes of its formats. Leading dimensions broadcast.
    `kernel` forces one of `approx_linear.kernels(multiplier, device)`. The sums are exact,
    unless `accumulator` or the Arithmetic models them.
    """
    fields = {} if accumulator is None else {"accumulator": accumulator}
    settings = settings_of(multiplier, None, kernel, fields)
    m, formats = settings.arithmetic._effective, settings.arithmetic._formats
    if not isinstance(x, Tensor) or not isinstance(w, Tensor):
        raise TypeError(
            f"x is a {type(x).__name__} and w a {type(w).__name__}; pass tensors of codes"
        )
    if formats is None or m.is_float:
        raise ValueError(
            f"{m.name!r} multiplies floats; use linear, or an integer multiplier like 'exact_int8'"
        )
    if settings.arithmetic._is_blocked:
        raise ValueError(
            f"'{settings.arithmetic}' has blocks, whose sums need their scales; use linear, or "
            "pass each block's codes with formats that have none"
        )
    if out_dtype not in (torch.int32, torch.int64):
        raise ValueError(f"out_dtype is {out_dtype}; pass torch.int32 or torch.int64")
    if is_wide(m.bits):
        x, w = _wide_codes(x, "x", formats[0]), _wide_codes(w, "w", formats[1])
    elif formats[0].bits + formats[1].bits < 16:
        for codes, name, format in zip((x, w), "xw", formats, strict=True):
            # The operator refuses any other dtype.
            if format.bits < 8 and codes.dtype in (torch.int8, torch.uint8) and codes.numel():
                check_codes(torch.stack(codes.aminmax()), name, format.bits, format.signed)

    def sums(x: Tensor, w: Tensor) -> Tensor:
        operands = Operand(x, formats[0]), Operand(w, formats[1])
        how = settings.kernel_index, settings.arithmetic._modelled
        return operators.contract(*operands, None, None, m, out_dtype, *how)

    return sums(x, w) if w.dim() <= 2 else _batched(x, w, sums, out_dtype)


def _batched(
    x: Tensor, w: Tensor, product: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype
) -> Tensor:
    """A product of 3-D operands, in parts if flattening the leading dimensions would copy much."""
    x, w = _broadcast(x, w)
    shape = (*x.shape[:-1], w.shape[-2])
    copied = sum(t.numel() * t.element_size() for t in (x, w) if not _flattens_in_place(t))
    if copied <= _MOST_COPIED_BYTES:
        return product(x.flatten(0, -3), w.flatten(0, -3)).view(shape)

    def fill(out: Tensor, x: Tensor, w: Tensor) -> None:
        is_one_matrix = x.shape[:-2].numel() == 1
        held = (out,) if is_one_matrix else (out, x, w)
        if (
            sum(t.numel() * t.element_size() for t in held) <= _MOST_COPIED_BYTES
            or x.shape[:-1].numel() == 1
        ):
            out.copy_(product(x.flatten(0, -3), w.flatten(0, -3)).view(out.shape))
            return
        dim = next(dim for dim, count in enumerate(x.shape) if count > 1)
        ws = w.chunk(2, dim) if dim < x.dim() - 2 else (w, w)
        for halves in zip(out.chunk(2, dim), x.chunk(2, dim), ws, strict=True):
            fill(*halves)

    sums = x.new_empty(shape, dtype=dtype)
    fill(sums, x, w)
    return sums


def _flattens_in_place(stack: Tensor) -> bool:
    axes = [(stack.size(dim), stack.stride(dim)) for dim in range(stack.dim() - 2)]
    pairs = itertools.pairwise(axis for axis in axes if axis[0] > 1)
    return all(outer == count * inner for (_, outer), (count, inner) in pairs)


def _wide_codes(codes: Tensor, name: str, format: Format) -> Tensor:
    """Bit patterns in int16. Values are read, which waits for a GPU, only if they may not fit."""
    if codes.is_floating_point() or codes.is_complex() or codes.dtype == torch.bool:
        raise ValueError(f"{name} is {codes.dtype}; pass integer codes, or real values to linear")
    least, greatest = format.limits
    limits = torch.iinfo(codes.dtype)
    if (limits.min < least or limits.max > greatest) and codes.numel():
        # torch cannot compare its wider unsigned types.
        values = codes if codes.dtype.is_signed else codes.long()
        check_codes(torch.stack(values.aminmax()), name, format.bits, format.signed)
    return codes.view(torch.int16) if codes.dtype == torch.uint16 else codes.to(torch.int16)


def _broadcast(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    problem = f"the operands have shapes {list(x.shape)} and {list(w.shape)}"
    if x.dim() < 2:
        raise ValueError(f"{problem}; give the first a dimension for its rows")
    try:
        batch = torch.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    except RuntimeError:
        raise ValueError(f"{problem}; their leading dimensions must be equal or 1") from None
    return x.expand(*batch, -1, -1), w.expand(*batch, -1, -1)


def as_batches(x: Tensor, w: Tensor) -> tuple[torch.Size, Tensor, Tensor]:
    """The leading dimensions of two stacks of matrices, and both broadcast and flattened to 3-D."""
    x, w = _broadcast(x, w)
    return x.shape[:-2], x[None].flatten(0, -3), w[None].flatten(0, -3)
