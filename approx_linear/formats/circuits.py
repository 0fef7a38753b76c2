"""What C models and hardware designs have in common: their reading and their operands' order."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from approx_linear.formats import fitting
from approx_linear.formats.codes import Signs
from approx_linear.formats.float_patterns import FloatPatterns, OnPatterns
from approx_linear.formats.inference import (
    MIXED,
    NEAR,
    SIGNED,
    UNSIGNED,
    WHICH_SIGNS,
    Hints,
    Reading,
    beats,
    measure,
    pattern_width,
    warn_if_beaten,
)
from approx_linear.formats.names import is_weight_first
from approx_linear.formats.records import TruthTable
from approx_linear.formats.wiring import Evaluate, Wiring

LIBRARY_NAME = re.compile(r"mul(\d+)(?:x(\d+))?([us])(?![a-z])")  # As in mul8x4u_2AC.
ADDER_NAME = re.compile(r"add(\d+)(u|se|s)(?![a-z])")  # As in add8u_5HQ.

_SAMPLE_SIDE = 128
# Reversed bits or a lost carry still leave a circuit near. So from this distance on the other
# readings are tried too, and one that is this many times nearer is pointed out.
_DOUBTFUL, _CLEARLY = 0.1, 4.0


class Subject(NamedTuple):
    """A circuit whose reading is to be found."""

    name: str
    label: str
    bits: tuple[int, int]
    declared: Signs
    outputs: Callable[[], Iterable[fitting.Output]]
    """Where else its product could be. It is called only in doubt."""


def read_signs(evaluate: Evaluate, subject: Subject, hints: Hints, wiring: Wiring) -> Reading:
    """The reading of a circuit. One that is far from the exact product never passes in silence."""
    label = subject.label
    if hints.is_adder:
        return Reading(subject.bits, hints.signs or UNSIGNED, False, 0, 0.0, most_table_bits=16)
    if hints.order == "offset":
        raise ValueError(f"order is 'offset', but {label} is a circuit, not a table; leave it out")
    if wiring.is_sign_magnitude and hints.signs not in (None, SIGNED):
        raise ValueError(f"encoding is 'sign_magnitude', so {label} is signed; leave signed out")
    stated = SIGNED if wiring.is_sign_magnitude else hints.signs
    named = LIBRARY_NAME.search(subject.name)
    is_signed = named[3] == "s" if named else all(subject.declared)
    reading, other = _nearest_signs(evaluate, subject.bits, stated or (is_signed, is_signed))
    if other and stated:
        warn_if_beaten(reading, other, label)
        return reading
    reading = other or reading
    if reading.distance <= _DOUBTFUL:
        return reading

    is_near = reading.distance <= NEAR
    allowed = [reading.signs] if is_near else (UNSIGNED, SIGNED, *MIXED)
    fit = fitting.best_fit(subject.outputs(), subject.bits, allowed)
    if is_near and not (fit and fit.distance * _CLEARLY < reading.distance):
        return reading
    is_usable = is_near or bool(stated) or wiring != Wiring() or bool(named and not fit)
    problem = f"{label} is far from the exact product with {reading}"
    if fit:
        advice = f"pass {fit.arguments or 'no arguments'}, which gives {fit}"
    elif is_usable:
        advice = "no other reading that was tried is near, so check its ports and widths"
    else:
        problem += ", and with every other reading that was tried"
        advice = f"if it is that rough, pass {WHICH_SIGNS}, and bits= if the widths are wrong"
    if not is_usable:
        raise ValueError(f"{problem}; {advice}")
    warnings.warn(f"{problem}; {advice}", stacklevel=2)
    return reading


def _nearest_signs(
    evaluate: Evaluate, bits: tuple[int, int], signs: Signs
) -> tuple[Reading, Reading | None]:
    """The reading with these signs, and if that is far, one with others that beats it.

    `return x * w` is right in several readings, so the declaration has to come first. A mixed one
    is first tried as unsigned: Verilog multiplies it so, and in C `int` is often just a container.
    """
    random = np.random.default_rng(0)
    x, w = (random.permutation(1 << width)[:_SAMPLE_SIDE] for width in bits)
    cells = (x[:, None] << bits[1] | w).ravel()

    def read(signs: Signs) -> Reading:
        sample = evaluate(x, w, signs).ravel()
        pattern_bits = pattern_width(int(sample.min()), int(sample.max()), sum(bits), signs)
        return measure(sample, cells, bits, signs, False, pattern_bits)

    first = read(signs)
    for others in (UNSIGNED, SIGNED, *MIXED) if first.distance > NEAR else ():
        try:
            if others != signs and beats(other := read(others), first):
                return first, other
        except (ValueError, TimeoutError):  # A model need not survive codes it was not made for.
            continue
    return first, None


def read_float_output(
    circuit: OnPatterns, patterns: FloatPatterns, width: int, label: str
) -> FloatPatterns:
    """The format of a circuit's output, which has that width."""
    distance, output = patterns.output(circuit, width)
    if distance > NEAR:
        fit = fitting.float_fit(circuit, (patterns.bits, patterns.bits), width)
        warnings.warn(
            f"{label} is far from the exact product with format={patterns.format!r} (mean error "
            f"{distance:.1%}); "
            + (f"pass {fit.arguments}" if fit else "check that it takes floats"),
            stacklevel=2,
        )
    return output


def refuse_integer_arguments(hints: Hints, wiring: Wiring, label: str) -> None:
    if hints != Hints() or wiring != Wiring():
        raise ValueError(f"format makes {label} multiply floats; leave out what is for integers")


def tabulate(evaluate: Evaluate, reading: Reading) -> TruthTable:
    x, w = (np.arange(1 << width) for width in reading.bits)
    return reading.table(evaluate(x, w, reading.signs))


def note_operand_order(names: Sequence[str], label: str, hints: Hints) -> None:
    first, second = names
    one, other = ("running sum", "product") if hints.is_adder else ("activation", "weight")
    if is_weight_first(first, second):
        warnings.warn(
            f"{label} takes its operands as ({first}, {second}), so the {one} is {first} and "
            f"the {other} is {second}; call .swapped() to make {second} the {one}",
            stacklevel=2,
        )
