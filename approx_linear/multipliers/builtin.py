"""The built-in multipliers and their names. The formulas are in csrc/multiplier/formulas.h."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from approx_linear._C import Formula, FormulaKind
from approx_linear.formats import rtl
from approx_linear.formats.codes import Signs, all_pairs, code_range, is_wide
from approx_linear.formats.hdl import generators
from approx_linear.multipliers.base import Multiplier
from approx_linear.multipliers.circuit import ExactFloat
from approx_linear.multipliers.floats import FORMATS, FloatFormula, Format, format_name
from approx_linear.multipliers.ones_complement import ones_complement_drum
from approx_linear.multipliers.options import Options, suggest
from approx_linear.multipliers.table import Table
from approx_linear.multipliers.wide import LEAST_DRUM_K, WideFormula

_EXACT_INTEGER = re.compile(r"exact_(u?)int(\d+)(?:x(u?)int(\d+))?")
_ON_MAGNITUDES: dict[FormulaKind, Callable[..., rtl.Rtl]] = {
    FormulaKind.mitchell: generators.mitchell,
    FormulaKind.drum: generators.drum,
    FormulaKind.kulkarni: generators.kulkarni,
}


@dataclass(frozen=True)
class Builtin:
    summary: str
    build: Callable[[Options], Multiplier]
    """Takes its parameters from the options, and returns the multiplier."""


def builtin_name(m: Multiplier) -> str | None:
    """The multiplier's name, if that is the name of a built-in with the same products."""
    try:
        built = _from_name(m.name)
    except ValueError:
        return None
    return built.name if built == m else None


def exact_name(bits: tuple[int, int], signs: Signs) -> str:
    """The name of the exact multiplier on such operands, as in "exact_uint8xint4"."""
    operands = (f"{'' if signed else 'u'}int{b}" for b, signed in zip(bits, signs, strict=True))
    return f"exact_{'x'.join(dict.fromkeys(operands))}"


def names_a_family(text: str) -> bool:
    family = text.partition(":")[0].strip().lower()
    return family in BUILTINS or bool(_EXACT_INTEGER.fullmatch(family))


@lru_cache(maxsize=256)
def _from_name(text: str) -> Multiplier:
    name = "".join(text.lower().split())
    family, _, parameters = name.partition(":")
    if alias := _EXACT_INTEGER.fullmatch(family):
        x, w = alias.group(1, 2), alias.group(3, 4) if alias[4] else alias.group(1, 2)
        bits = "x".join(dict.fromkeys((x[1], w[1])))
        operands = f"bits={bits},signed=({not x[0]},{not w[0]})".lower()
        family, parameters = "exact", f"{operands},{parameters}"
    if family not in BUILTINS:
        known = [*BUILTINS, "exact_int8", "exact_uint8"]
        raise ValueError(
            f"there is no built-in multiplier {family!r}{suggest(family, known)} "
            f"The built-ins are {', '.join(sorted(known))}."
        )
    options = Options(name, parameters)
    built = BUILTINS[family].build(options)
    options.finish()
    return built


def _integer(
    kind: FormulaKind, parameters: Callable[[Options, int, int], dict[str, int]] | None = None
) -> Callable[[Options], Multiplier]:
    """Builds a formula whose own parameters are read by `parameters(options, x_bits, w_bits)`."""

    def build(options: Options) -> Multiplier:
        bits, signs = options.bits(), options.signs()
        own = parameters(options, *bits) if parameters else {}
        is_ones = (
            kind == FormulaKind.drum and options.choice("complement", "twos", "ones") == "ones"
        )
        if is_ones and any(signs):
            gates = rtl.ones_complement(generators.drum(bits, **own), signs)
            return Multiplier(ones_complement_drum(bits, signs, own["k"]), options.name, _rtl=gates)
        formula = Formula(kind, bits, signs, **own)
        circuit = (
            WideFormula(kind.name, bits, signs, own)
            if is_wide(bits)
            else Table(formula(*all_pairs(bits, signs)), signs)
        )
        if kind == FormulaKind.array:
            return Multiplier(circuit, options.name, _rtl=generators.array(bits, signs, **own))
        structure = _ON_MAGNITUDES[kind](bits, **own)
        if any(signs):
            x, w = (np.array(max(ends, key=abs)) for ends in map(code_range, bits, signs))
            structure = rtl.sign_magnitude(structure, signs, abs(int(formula(x, w))))
        return Multiplier(circuit, options.name, _rtl=structure)

    return build


def _float(kind: str, default_mantissa: int = 23) -> Callable[[Options], Multiplier]:
    def build(options: Options) -> Multiplier:
        name = format_name(options.word("format", default="float32"))
        mantissa = options.integer("mantissa", 1, FORMATS[name][1], default_mantissa)
        format = Format(name, mantissa, options.flag("subnormals", default=False))
        circuit = FloatFormula(kind, format)
        return Multiplier(circuit, options.name, _rtl=circuit.gates())

    return build


def _exact(options: Options) -> Multiplier:
    if options.is_empty():
        return Multiplier(ExactFloat(), options.name)
    return _integer(FormulaKind.array)(options)


def _truncated(options: Options, x_bits: int, w_bits: int) -> dict[str, int]:
    return {"columns": options.integer("columns", 0, x_bits + w_bits - 1, default=6)}


def _perforated(options: Options, x_bits: int, w_bits: int) -> dict[str, int]:
    first_row = options.integer("first_row", 0, w_bits - 1, default=0)
    rows = options.integer("rows", 0, w_bits - first_row, default=2)
    return {"first_row": first_row, "rows": rows}


def _broken_array(options: Options, x_bits: int, w_bits: int) -> dict[str, int]:
    rows = options.integer("rows", 0, w_bits, default=2)
    return {"rows": rows, **_truncated(options, x_bits, w_bits)}


def _drum(options: Options, x_bits: int, w_bits: int) -> dict[str, int]:
    return {"k": options.integer("k", LEAST_DRUM_K, max(x_bits, w_bits), default=4)}


BUILTINS = {
    "exact": Builtin("Float multiplication; integer when given bits or signed", _exact),
    "truncated": Builtin(
        "Omits the lowest columns of partial products", _integer(FormulaKind.array, _truncated)
    ),
    "perforated": Builtin(
        "Omits a run of rows of partial products", _integer(FormulaKind.array, _perforated)
    ),
    "broken_array": Builtin(
        "Omits the lowest rows and columns of partial products",
        _integer(FormulaKind.array, _broken_array),
    ),
    "mitchell": Builtin("Adds piecewise-linear logarithms", _integer(FormulaKind.mitchell)),
    "drum": Builtin(
        "Multiplies k bits from each operand's leading one", _integer(FormulaKind.drum, _drum)
    ),
    "kulkarni": Builtin(
        "Built from 2 x 2 blocks that give 3 * 3 = 7", _integer(FormulaKind.kulkarni)
    ),
    "float_mitchell": Builtin("Adds the mantissas of floats", _float("mitchell")),
    "lmul": Builtin("Adds the mantissas of floats and an offset", _float("lmul")),
    "float_truncated": Builtin("Multiplies floats with short mantissas", _float("truncated", 3)),
}
