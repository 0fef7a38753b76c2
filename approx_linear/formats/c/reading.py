"""C models: a function of two numbers, in a file or a string."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats import circuits
from approx_linear.formats.c import trials
from approx_linear.formats.codes import MAX_BITS, MIN_BITS, is_wide
from approx_linear.formats.inference import Hints
from approx_linear.formats.records import CModel, NamedCircuit, TruthTable
from approx_linear.formats.tables import c_array
from approx_linear.formats.text import decode, without_comments
from approx_linear.toolchain.probe import NumberType, Probe

_LIBRARY_NAME = re.compile(r"mul(\d+)(?:x(\d+))?([us])(?![a-z])")  # As in mul8x4u_2AC.
_WIDTHS_IN_NAME = re.compile(r"(\d+)x(\d+)|mul[a-z]*_?(\d+)", re.IGNORECASE)
_LEAST_NAMED_BITS = 4  # A smaller number in a name is more likely a version.


def is_model(file: Path) -> bool:
    """Tells a model from a C array of products, without running a compiler.

    A header with an array stays a table even if it has a function that looks products up.
    """
    is_header = file.suffix.lower() == ".h"
    try:
        code = without_comments(decode(file.read_bytes()))
    except ValueError:
        return False
    if not c_array.is_array(code):
        return not is_header or re.search(r"\)\s*\{", code) is not None
    return not is_header and re.search(r"\([\w\s]+,[\w\s]+\)\s*\{", code) is not None


def read(
    source: Path | str,
    hints: Hints,
    function: str | None,
    format: str | None,
    timeout: float,
) -> NamedCircuit:
    text = source if isinstance(source, str) else source.read_text("utf-8-sig", "replace")
    probe = Probe(source, function, timeout)
    label = f"{probe.function.name} in {probe.label}"
    found: TruthTable | CModel
    if probe.first.floating and probe.second.floating and probe.result.floating:
        if hints != Hints():
            raise ValueError(f"{label} multiplies floats; leave out signed, order and bits")
        found = trials.float_model(probe, format or "float32")
    elif any(number.floating for number in (probe.first, probe.second, probe.result)):
        raise ValueError(f"{label} mixes floats and integers; use one kind for all three types")
    elif format is not None:
        raise ValueError(f"format is {format!r}, but {label} multiplies integers; leave it out")
    else:
        found = _read_integer(probe, hints, label)
    circuits.note_operand_order(probe.function.parameter_names, probe.function.name)
    return NamedCircuit(probe.function.name, found, circuits.read_costs(text))


def _read_integer(probe: Probe, hints: Hints, label: str) -> TruthTable | CModel:
    types = probe.first, probe.second
    bits = hints.bits or _find_bits(probe, label)
    if any(width > number.bits for width, number in zip(bits, types, strict=True)):
        raise ValueError(
            f"bits is {bits}, but the parameters of {label} hold {types[0].bits} and "
            f"{types[1].bits} bits; pass smaller widths, or widen the parameters"
        )

    evaluate = functools.partial(trials.evaluate, probe, bits)
    named = _LIBRARY_NAME.search(probe.function.name)
    declared = (named[3] == "s",) * 2 if named else (types[0].signed, types[1].signed)
    reading = circuits.read_signs(evaluate, bits, hints, declared, label)
    if is_wide(bits):
        return trials.integer_model(probe, reading)
    return circuits.tabulate(evaluate, reading)


def _find_bits(probe: Probe, label: str) -> tuple[int, int]:
    """The widths in a library's name, or else the bits that the function reads."""
    name = probe.function.name
    if named := _LIBRARY_NAME.search(name):
        x_bits, w_bits = int(named[1]), int(named[2] or named[1])
    else:
        try:
            x_bits, w_bits = _bits_read(probe)
        except (ValueError, TimeoutError) as error:
            advice = "If those operands are too wide for it, pass bits=."
            raise type(error)(f"{error} {advice}") from None
        if named := _WIDTHS_IN_NAME.search(name):
            stated = int(named[1] or named[3]), int(named[2] or named[3])
            if max(x_bits, w_bits) > MAX_BITS:
                x_bits, w_bits = stated
            elif stated != (x_bits, w_bits) and _LEAST_NAMED_BITS <= min(stated) <= MAX_BITS:
                warnings.warn(
                    f"{label} reads {x_bits} x {w_bits} bits and is given those widths, though its "
                    f"name suggests {stated[0]} x {stated[1]}; pass bits= to choose",
                    stacklevel=2,
                )
    if min(x_bits, w_bits) < MIN_BITS or max(x_bits, w_bits) > MAX_BITS:
        raise ValueError(
            f"neither the name, the types nor the products of {label} show widths from "
            f"{MIN_BITS} to {MAX_BITS} bits; pass bits=, as in bits=8"
        )
    return x_bits, w_bits


def _bits_read(probe: Probe) -> tuple[int, int]:
    """For each operand, the position of the highest bit that changes a product."""
    random = np.random.default_rng(0)

    def operands(parameter: NumberType) -> NDArray[np.int64]:
        """As [bit, whether it is set, sample], with random bits below it."""
        bit = 1 << np.arange(min(parameter.bits, MAX_BITS + 1))[:, None]
        below = random.integers(bit, size=(len(bit), 12)) | 1
        return np.stack([below & ~bit, below | bit], axis=1)

    def width(products: NDArray[np.int64], shape: tuple[int, ...], parameter: NumberType) -> int:
        clear, is_set = products.reshape(*shape, -1).swapaxes(0, 1)
        matter = np.flatnonzero((clear != is_set).any(axis=(1, 2)))
        return int(matter[-1]) + 1 if matter.size else parameter.bits

    x, w = operands(probe.first), operands(probe.second)
    products = probe(x.ravel(), w.ravel())
    return width(products, x.shape, probe.first), width(products.T, w.shape, probe.second)
