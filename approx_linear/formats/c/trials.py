"""Tries a C function widely in a child process, before it may be compiled into the kernels."""

import numpy as np
import torch
from numpy.typing import NDArray

from approx_linear.formats.codes import Signs, all_codes, edge_case_codes
from approx_linear.formats.inference import Reading
from approx_linear.formats.records import CModel, Trial, TruthTable
from approx_linear.toolchain.function import Function
from approx_linear.toolchain.probe import Probe

# Every code of one operand meets this many of the other, and a square of this side is tried too.
_PARTNERS, _SIDE = 8, 768
_COMPARED = 256
_INT32 = np.iinfo(np.int32)


def evaluate(
    probe: Probe, bits: tuple[int, int], x: NDArray[np.int64], w: NDArray[np.int64], signs: Signs
) -> NDArray[np.int64]:
    """The function's results as [x, w], for codes or their bit patterns.

    A parameter of a signed type gets the code's value, and an unsigned one its bit pattern.
    """
    parameters = probe.first, probe.second
    x, w = (
        all_codes(width, signed and parameter.signed)[codes]
        for codes, width, signed, parameter in zip((x, w), bits, signs, parameters, strict=True)
    )
    return probe(x, w)


def integer_model(probe: Probe, reading: Reading) -> TruthTable | CModel:
    bits, signs = reading.bits, reading.signs
    function = Function.of(probe)
    # Each list starts with 1, as the kernels' warm-up call does.
    every_x, every_w = (np.roll(np.arange(1 << width), -1) for width in bits)
    if sum(bits) <= reading.most_table_bits:
        results = np.roll(evaluate(probe, bits, every_x, every_w, signs), (1, 1), (0, 1))
        table = reading.table(results)
        least, greatest = int(table.products.min()), int(table.products.max())
        if function.is_large or probe.keeps_state:  # A look-up is then faster, or the only way.
            return table
        if least < _INT32.min or greatest > _INT32.max:  # The table's check names the product.
            return table
        largest = max(-least, greatest)
    else:
        x, w = _edge_cases(reading, _SIDE)
        largest = _bound(probe, reading)
        for grid in (x, w), (every_x, w[:_PARTNERS]), (x[:_PARTNERS], every_w):
            results = evaluate(probe, bits, *grid, signs)
            _refuse_state(probe, function)
            if not reading.pattern_bits:
                largest = max(largest, int(np.abs(results).max()))
    x, w = _edge_cases(reading, _COMPARED)
    trial = Trial(x, w, reading.products(evaluate(probe, bits, x, w, signs)))
    return CModel(probe.function.name, function, _call(probe, reading), bits, signs, largest, trial)


def float_model(probe: Probe, format: str) -> CModel:
    function = Function.of(probe)
    dtype = getattr(torch, format)
    limits = torch.finfo(dtype)
    special = [1, 0, limits.tiny * limits.eps, limits.tiny, limits.max, np.inf, np.nan]
    random = np.random.default_rng(0)
    patterns = torch.from_numpy(random.integers(256, size=_SIDE * dtype.itemsize, dtype=np.uint8))
    usual = torch.from_numpy(np.r_[special, np.negative(special), random.normal(size=_SIDE // 4)])
    values = torch.cat([usual.to(dtype).double(), patterns.view(dtype).double()]).numpy()
    probe(values, values)
    _refuse_state(probe, function)
    return CModel(probe.function.name, function, "al_model(x, w)", format=format)


def _edge_cases(reading: Reading, count: int) -> list[NDArray[np.int64]]:
    operands = zip(reading.bits, reading.signs, strict=True)
    return [edge_case_codes(width, signed, count) for width, signed in operands]


def _call(probe: Probe, reading: Reading) -> str:
    """C that does to one pair what `evaluate` and the reading do."""
    operands = zip("xw", reading.bits, reading.signs, (probe.first, probe.second), strict=True)
    arguments = (
        f"{name} & {(1 << width) - 1}" if signed and not parameter.signed else name
        for name, width, signed, parameter in operands
    )
    call = f"al_model({', '.join(arguments)})"
    if not reading.pattern_bits:
        return call
    unused, kind = 32 - reading.pattern_bits, "int" if any(reading.signs) else "unsigned"
    return f"({kind})((unsigned){call} << {unused}) >> {unused}"


def _bound(probe: Probe, reading: Reading) -> int:
    """The greatest product that the result's type allows, since a sample may miss a rare one.

    A bound of 32 bits already asks for 64-bit sums, so no wider one is needed.
    """
    width = reading.pattern_bits or min(probe.result.bits, 32)
    signed = any(reading.signs) if reading.pattern_bits else probe.result.signed
    return 1 << (width - 1) if signed else (1 << width) - 1


def _refuse_state(probe: Probe, function: Function) -> None:
    if probe.keeps_state:
        raise ValueError(
            f"{function.label} writes to a static or global variable after its first call, and "
            "many threads will call it at once; make that variable local"
        )
