"""The numbers in a layer's test vectors. docs/test-vectors.md states what each file holds."""

from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.analysis.codes import as_operand, codes_of, matrices_of
from approx_linear.arithmetic import Accumulator, Arithmetic, Format, Operand
from approx_linear.arithmetic.blocks import UNSCALED, decode
from approx_linear.formats.float_patterns import FloatPatterns
from approx_linear.functional import block_sums, int_linear, operators
from approx_linear.functional.block_sums import Span
from approx_linear.functional.settings import Settings
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.floats import FloatCircuit
from approx_linear.nn.observers import Observation

_FLOAT_BITS = 32


class Words(NamedTuple):
    """The integers of one file, of which it holds the low `bits`."""

    values: Tensor
    bits: int


def of_integers(seen: Observation, arithmetic: Arithmetic, most: int | None) -> dict[str, Words]:
    """By the name of each file, for at most so many rows."""
    m, accumulator = seen.multiplier, arithmetic._modelled
    codes = next(codes_of(seen, accumulator))
    rows = _even_steps(codes.rows, most).to(codes.w.device)
    x, w = (codes.in_order(each, accumulator).cpu() for each in (codes.x(rows), codes.w))
    sums = _integer_words(_raw_sums(x, w, m, accumulator), m, x.shape[2])
    return {"x": Words(x, m.bits[0]), "w": Words(w, m.bits[1]), "sums": sums}


def of_blocks(
    seen: Observation, arithmetic: Arithmetic, most: int | None
) -> tuple[dict[str, Words], int]:
    """The same for blocks and for floats, with the length of a block."""
    m, (x, w) = seen.multiplier, _operands(seen, arithmetic, most)
    settings, spans = Settings(arithmetic), list(block_sums.spans(x, w))
    files, numbers = {}, []
    for name, operand, bits in zip("xw", (x, w), m.bits, strict=True):
        assert operand.scale is not None
        none = torch.zeros_like(operand.scale, dtype=torch.int32)
        zero_point = none if operand.zero_point is None else operand.zero_point
        scales, zeros = (
            torch.cat([span.numbers(operand, each) for span in spans])
            for each in (operand.scale, zero_point)
        )
        files[name] = _patterns(operand, m, bits)
        files[f"{name}_scales"] = _float_words(scales.movedim(0, -1))
        files[f"{name}_zero_points"] = Words(zeros.movedim(0, -1), files[name].bits)
        numbers.append(scales)

    find = _float_sums if m.is_float else block_sums.sums_of
    sums = torch.cat([find(x, w, span, settings).float() for span in spans])
    totals = sums.new_zeros(sums.shape[1:])
    operators.add_blocks(totals, sums, *numbers)
    files["totals"], block = _float_words(totals), spans[0].length
    if m.is_float:
        return files | {"sums": _float_words(sums.movedim(0, -1))}, block
    parts = zip(files["x"].values.split(block, 2), files["w"].values.split(block, 2), strict=True)
    raw = torch.stack([_raw_sums(a, b, m, arithmetic._modelled) for a, b in parts], dim=-1)
    return files | {"sums": _integer_words(raw, m, block)}, block


def _even_steps(rows: int, most: int | None) -> Tensor:
    count = min(rows, most or rows)
    return torch.arange(count, device="cpu") * (rows - 1) // max(1, count - 1)


def _operands(seen: Observation, arithmetic: Arithmetic, most: int | None) -> list[Operand]:
    """As [G, rows, K] on the CPU. Floats without a format are one block, whose scale is 1."""
    x, w = (
        each if each.format else Operand(each.values.to(seen.out.dtype), Format("float32"))
        for each in (seen.x, seen.w)
    )
    x, w = next(matrices_of(x, w, seen.window, arithmetic.accumulator))

    def taken(operand: Operand, rows: Tensor | slice) -> Operand:
        values, scale, zero_point, codes = (
            None if each is None else (each[:, rows] if each.shape[1] > 1 else each).cpu()
            for each in (operand.values, *operand[2:])
        )
        assert values is not None
        return Operand(values, operand.format, scale, zero_point, codes)

    return [taken(x, _even_steps(x.values.shape[1], most)), taken(w, slice(None))]


def _patterns(operand: Operand, m: Multiplier, bits: int) -> Words:
    """As the circuit's input of so many bits gets them. "exact" has the widths of the formats."""
    codes, format = operand.codes, operand.format
    assert codes is not None
    assert format is not None
    if isinstance(m._circuit, FloatCircuit):
        values = decode(codes, format._scheme.element)
        return Words(torch.from_numpy(FloatPatterns(m._circuit.format.name).encode(values)), bits)
    if format.name in UNSCALED:
        codes = torch.from_numpy(FloatPatterns(format.name).encode(codes))
    bits = format.bits if m.is_float else bits
    return Words(codes.long() & (1 << bits) - 1, bits)


def _raw_sums(x: Tensor, w: Tensor, m: Multiplier, accumulator: Accumulator | None) -> Tensor:
    operands = as_operand(x, m, 0), as_operand(w, m, 1)
    return int_linear(*operands, m, out_dtype=torch.int64, accumulator=accumulator)


def _float_sums(x: Operand, w: Operand, span: Span, settings: Settings) -> Tensor:
    """Unless they are modelled, in float64: the kernels' own order is nothing to check RTL by."""
    if settings.arithmetic._modelled is not None:
        return block_sums.sums_of(x, w, span, settings)
    m, columns = settings.arithmetic._effective, span.values(w)
    rows = span.values(x).split(1, dim=2)
    return torch.stack([m(row, columns).sum(-1, dtype=torch.float64) for row in rows], dim=2)


def _integer_words(sums: Tensor, m: Multiplier, depth: int) -> Words:
    """Wide enough for so many products of the usual width, and for these sums if that is more."""
    usual = sum(m.bits) + (depth - 1).bit_length()
    return Words(sums, 1 + max(usual, max(map(abs, map(int, sums.aminmax()))).bit_length()))


def _float_words(values: Tensor) -> Words:
    return Words(values.contiguous().view(torch.int32), _FLOAT_BITS)
