"""Adders in C or Verilog: the readers give their raw outputs, and this finds the carry."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.circuits import ADDER_NAME
from approx_linear.formats.codes import all_pairs
from approx_linear.formats.inference import SIGNED, UNSIGNED, Hints
from approx_linear.formats.options import Options
from approx_linear.formats.records import CModel, NamedCircuit, Trial, TruthTable
from approx_linear.formats.sources import Source, read_circuit

Integers = NDArray[np.int64]


class Output(NamedTuple):
    """What a circuit's output means. `sums` and `in_c` both turn it into a + b + error, where a and
    b are the operands' bit patterns: the sum of an unsigned adder with a carry."""

    bits: int
    signed: bool
    has_top_bit: bool
    """Bit `bits`: a carry, or if `signed` the sum's sign."""

    def sums(self, a: Integers, b: Integers, out: Integers) -> Integers:
        span, half = 1 << self.bits, 1 << self.bits - 1
        found: Integers
        if not self.has_top_bit:
            found = a + b + ((out - a - b + half) & span - 1) - half
        elif not self.signed:
            found = out & 2 * span - 1
        else:
            found = ((out + span) & 2 * span - 1) - span + 2 * ((a & half) + (b & half))
        return found

    def in_c(self, out: str) -> str:
        span, half, out = 1 << self.bits, 1 << self.bits - 1, f"(long)({out})"
        if not self.has_top_bit:
            return f"x + w + (({out} - x - w + {half}) & {span - 1}) - {half}"
        if not self.signed:
            return f"{out} & {2 * span - 1}"
        return f"(({out} + {span}) & {2 * span - 1}) - {span} + 2 * ((x & {half}) + (w & {half}))"


def read_adder(
    source: Source, bits: int | None, signed: bool | None, options: Options
) -> tuple[NamedCircuit, Output]:
    """The circuit as unsigned sums with a carry, and what its own output means."""
    hints = Hints.checked(SIGNED if signed else UNSIGNED, None, bits)
    found = read_circuit(source, dataclasses.replace(hints, is_adder=True), options)
    if isinstance(found, Path):
        found.stat()  # A missing file has its own error.
        raise ValueError(f"{found} holds no circuit; give an adder as C (.c) or Verilog (.v, .sv)")
    raw = found.circuit
    width = raw.bits[0]
    if raw.bits[1] != width:
        raise ValueError(
            f"{found.name} takes operands of {raw.bits} bits; give both inputs one width, or pass "
            "bits= for a C function"
        )
    if isinstance(raw, TruthTable):
        (a, b), out = all_pairs(raw.bits, False), raw.products
    else:
        assert raw.trial is not None
        a, b, out = raw.trial.x[:, None] % (1 << width), raw.trial.w % (1 << width), raw.trial[2]
    if _saturates(width, a, b, out):
        raise ValueError(
            f"{found.name} saturates, but an adder circuit gives only the low bits of a sum that "
            f"goes on above it; pass accumulator='saturate:bits={width}', or load it without its "
            "clamp"
        )
    output = _infer(found.name, width, signed, a, b, out)

    sums = output.sums(a, b, out)
    circuit: TruthTable | CModel
    if isinstance(raw, TruthTable):
        circuit = TruthTable(sums, UNSIGNED)
    else:
        half = 1 << width - 1
        call = (
            re.sub(r"\b[xw]\b", rf"((\g<0> ^ {half}) - {half})", raw.call) if signed else raw.call
        )
        trial = Trial(a[:, 0], b, sums)
        circuit = dataclasses.replace(
            raw, call=output.in_c(call), signs=UNSIGNED, largest=4 << width, trial=trial
        )
    return dataclasses.replace(found, circuit=circuit), output


def _infer(
    name: str, bits: int, signed: bool | None, a: Integers, b: Integers, out: Integers
) -> Output:
    """What the caller or a library's name states, or else what is clearly nearest to a + b."""
    if signed is None and (named := ADDER_NAME.search(name)):
        return Output(bits, named[2] != "u", named[2] != "s")
    has_top_bit = bool(out.max() - min(out.min(), 0) >= 1 << bits)
    if signed is not None:
        return Output(bits, signed, has_top_bit)
    readings = (Output(bits, signed, has_top_bit) for signed in (bool(out.min() < 0), True, False))
    errors = {each: np.abs(each.sums(a, b, out) - a - b).mean() for each in readings}
    nearest = min(errors, key=errors.__getitem__)
    # Noise in place of the low bits errs by a quarter of their span.
    if errors[nearest] > (1 << bits) / 6:
        raise ValueError(
            f"{name} is far from the sum of its {bits}-bit operands, signed or not (mean error "
            f"{errors[nearest]:.4g}); if it is an adder, pass signed=True or signed=False, and "
            "bits= if the width is wrong"
        )
    return nearest


def _saturates(bits: int, a: Integers, b: Integers, out: Integers) -> bool:
    """Whether it is near to the clamped sum, unsigned or signed. One that wraps errs by a fifth."""
    span = 1 << bits
    for least in (0, -span // 2):
        first, second, found = ((each - least) % span + least for each in (a, b, out))
        if np.abs(found - (first + second).clip(least, least + span - 1)).mean() < span / 32:
            return True
    return False
