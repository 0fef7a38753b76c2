"""C and C++ models: a function of two numbers, in a file or a string."""

import contextlib
import dataclasses
import functools
import re
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats import circuits, fitting
from approx_linear.formats.c import trials
from approx_linear.formats.codes import MAX_BITS, MIN_BITS, Signs, all_pairs, is_wide
from approx_linear.formats.costs import in_comments
from approx_linear.formats.float_patterns import FloatPatterns
from approx_linear.formats.inference import NEAR, UNSIGNED, Hints
from approx_linear.formats.options import Options
from approx_linear.formats.records import CModel, NamedCircuit, TruthTable
from approx_linear.formats.tables import c_array
from approx_linear.formats.text import decode, without_comments
from approx_linear.formats.wiring import Wiring
from approx_linear.toolchain import cc
from approx_linear.toolchain.probe import NumberType, Probe

Circuit = TruthTable | CModel

CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".hpp", ".hh")

_CPP_TEXT = re.compile(
    r"\w::\w|#\s*include\s*<\w+>|\b(?:template|\w+_cast)\s*<|\bnamespace \w+\s*\{"
)
_WIDTHS_IN_NAME = re.compile(r"(\d+)x(\d+)|(?:mul|^add)[a-z]*_?(\d+)", re.IGNORECASE)
_LEAST_NAMED_BITS = 4  # A smaller number in a name is more likely a version.


def is_model(file: Path) -> bool:
    """Tells a model from a C array of products, without running a compiler.

    A header with an array stays a table even if it has a function that looks products up.
    """
    is_header = file.suffix.lower().startswith(".h")
    try:
        code = without_comments(decode(file.read_bytes()))
    except ValueError:
        return False
    if not c_array.is_array(code):
        return not is_header or re.search(r"\)\s*\{", code) is not None
    return not is_header and re.search(r"\([\w\s:&]+,[\w\s:&,=]+\)\s*\{", code) is not None


def read(source: Path | str, hints: Hints, options: Options) -> NamedCircuit:
    text = source if isinstance(source, str) else source.read_text("utf-8-sig", "replace")
    probe, found = _choose(source, hints, options)
    circuits.note_operand_order(probe.operands, probe.function.name, hints)
    return NamedCircuit(probe.function.name, found, in_comments(text))


def _choose(source: Path | str, hints: Hints, options: Options) -> tuple[Probe, Circuit]:
    """A function gives way to its caller if it is no multiplier, or a static and exact one."""
    probe = open_model(source, options)
    if not probe.callers:
        return probe, _read_function(probe, hints, options)

    def caller() -> tuple[Probe, Circuit]:
        if len(probe.callers) > 1:
            raise ValueError(
                f"cannot load {probe.label}: each of {', '.join(probe.callers)} could be the "
                "circuit; pass function= to choose one"
            )
        other = open_model(source, dataclasses.replace(options, function=probe.callers[0]))
        return other, _read_function(other, hints, options)

    try:
        found = _read_function(probe, hints, options)
    except ValueError as error:
        try:
            return caller()
        except ValueError as other:
            raise ValueError(f"{other}\nAs for the function that it calls: {error}") from None
    distance = _distance(probe, found)
    if probe.function.is_static and not 0 < distance <= NEAR:
        with contextlib.suppress(ValueError, TimeoutError):
            if _distance(*(outer := caller())):
                return outer
    warnings.warn(
        f"the circuit is taken to be {probe.function.name}, though {', '.join(probe.callers)} "
        f"calls it; pass function= to choose, as in function={probe.callers[0]!r}",
        stacklevel=2,
    )
    return probe, found


def _distance(probe: Probe, found: Circuit) -> float:
    """From the exact product, as in `inference`."""
    if isinstance(found, TruthTable):
        exact, products = np.multiply(*all_pairs(found.bits, found.signs)), found.products
    elif found.trial:
        exact, products = np.outer(found.trial.x, found.trial.w), found.trial.products
    else:
        values = np.arange(1, 256) / 16
        exact, products = np.outer(values, values), probe(values, values)
    return float(np.abs(products - exact).sum() / np.abs(exact).sum())


def _read_function(probe: Probe, hints: Hints, options: Options) -> Circuit:
    label, format = f"{probe.function.name} in {probe.label}", options.format
    if hints.is_adder and any(n.floating for n in (probe.first, probe.second, probe.result)):
        raise ValueError(f"{label} takes or gives floats; write an adder on integers")
    if probe.first.floating and probe.second.floating and probe.result.floating:
        if hints != Hints():
            raise ValueError(f"{label} multiplies floats; leave out signed, order and bits")
        options.refuse("a function on floats", "wiring")
        return trials.float_model(probe, format or "float32")
    if any(number.floating for number in (probe.first, probe.second, probe.result)):
        raise ValueError(f"{label} mixes floats and integers; use one kind for all three types")
    if format is not None:
        return _read_float_patterns(probe, format, hints, options.wiring, label)
    return _read_integer(probe, hints, options.wiring, label)


def open_model(source: Path | str, options: Options) -> Probe:
    """A header or a string is C++ if it looks so."""
    suffix = ".h" if isinstance(source, str) else source.suffix.lower()
    is_cpp = suffix in CPP_SUFFIXES
    if suffix == ".h":
        text = source if isinstance(source, str) else source.read_text("utf-8", "replace")
        is_cpp = bool(_CPP_TEXT.search(re.sub(r"//.*|/\*(?s:.*?)\*/", "", text)))
    language = cc.CPP if is_cpp else cc.C
    return Probe(source, options.function, options.timeout, options.parameters, language)


def _read_float_patterns(
    probe: Probe, format: str, hints: Hints, wiring: Wiring, label: str
) -> CModel:
    patterns = FloatPatterns(format)
    if min(probe.first.bits, probe.second.bits, probe.result.bits) < patterns.bits:
        raise ValueError(
            f"format is {patterns.format!r}, but {label} multiplies integers that cannot hold its "
            f"{patterns.bits} bits; leave it out"
        )
    circuits.refuse_integer_arguments(hints, wiring, label)
    output = circuits.read_float_output(probe, patterns, probe.result.bits, label)
    wrapper = patterns.as_c("al_wrapper", "al_inner", output)
    return trials.float_model(probe.wrapped(wrapper, "float"), patterns.format)


def _read_integer(probe: Probe, hints: Hints, wiring: Wiring, label: str) -> Circuit:
    types, width = (probe.first, probe.second), probe.result.bits
    bits = hints.bits or _find_bits(probe, label)
    if any(count > number.bits for count, number in zip(bits, types, strict=True)):
        raise ValueError(
            f"bits is {bits}, but the parameters of {label} hold {types[0].bits} and "
            f"{types[1].bits} bits; pass smaller widths, or widen the parameters"
        )
    raw = functools.partial(trials.evaluate, probe, bits)

    def wired(x: NDArray[np.int64], w: NDArray[np.int64], signs: Signs) -> NDArray[np.int64]:
        x, w = map(wiring.operands, (x, w), bits)
        outputs = raw(x, w, UNSIGNED if wiring.is_sign_magnitude else signs)
        return wiring.products(outputs, width, any(signs))

    evaluate = raw if wiring == Wiring() else wired
    declared = types[0].signed, types[1].signed
    name, outputs = probe.function.name, [fitting.Output(raw, width)]
    subject = circuits.Subject(name, label, bits, declared, lambda: outputs)
    reading = circuits.read_signs(evaluate, subject, hints, wiring)
    if not is_wide(bits):
        return circuits.tabulate(evaluate, reading)
    if wiring != Wiring():
        extended = (
            f"(int)({name} << {32 - count}) >> {32 - count}"
            if signed and number.signed and not wiring.is_sign_magnitude
            else name
            for name, count, signed, number in zip("xw", bits, reading.signs, types, strict=True)
        )
        call = f"al_inner({', '.join(extended)})"
        wrapper = wiring.as_c("al_wrapper", call, bits, width, any(reading.signs))
        probe = probe.wrapped(wrapper, "unsigned")
    return trials.integer_model(probe, reading)


def _find_bits(probe: Probe, label: str) -> tuple[int, int]:
    """The widths in a library's name, or else the bits that the function reads."""
    name = probe.function.name
    if named := circuits.LIBRARY_NAME.search(name):
        x_bits, w_bits = int(named[1]), int(named[2] or named[1])
    elif named := circuits.ADDER_NAME.match(name):
        x_bits = w_bits = int(named[1])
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
    if max(x_bits, w_bits) > MAX_BITS and probe.first.bits == probe.second.bits == 32:
        _point_out_float32(probe, label)
    if min(x_bits, w_bits) < MIN_BITS or max(x_bits, w_bits) > MAX_BITS:
        raise ValueError(
            f"neither the name, the types nor the results of {label} show widths from "
            f"{MIN_BITS} to {MAX_BITS} bits; pass bits=, as in bits=8"
        )
    return x_bits, w_bits


def _point_out_float32(probe: Probe, label: str) -> None:
    try:
        fit = fitting.float_fit(probe, (32, 32), probe.result.bits)
    except (ValueError, TimeoutError):  # A model of narrow integers need not survive these.
        return
    if fit:
        raise ValueError(f"{label} takes 32 bits; pass {fit.arguments}, which gives {fit}")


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
