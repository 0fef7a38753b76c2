"""Which formats a multiplier can take, and which it has when they are left out."""

from approx_linear import multipliers
from approx_linear.arithmetic import tracing
from approx_linear.arithmetic.blocks import UNSCALED
from approx_linear.arithmetic.format import Format, format_of
from approx_linear.arithmetic.format_text import AUTO
from approx_linear.formats.codes import code_range
from approx_linear.formats.narrow_floats import NARROW_FLOATS
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.builtin import exact_name
from approx_linear.multipliers.circuit import ExactFloat
from approx_linear.multipliers.float_table import FloatTable
from approx_linear.multipliers.floats import FORMATS, FloatCircuit

_FIELDS = ("input_format", "weight_format")
_DEFAULT_PER = ("tensor", "row")


def resolve_formats(
    m: Multiplier, x: Format | None, w: Format | None
) -> tuple[Multiplier, tuple[Format, Format] | None]:
    """The multiplier that takes the operands, and their formats with nothing left out."""
    named = [format for format in (x, w) if format is not None and format.name != AUTO]
    if m.is_float and not named and not isinstance(m._circuit, FloatTable):
        return m, None
    if isinstance(m._circuit, ExactFloat):
        if len(named) == 1:
            raise ValueError(
                f"'exact' has the format {named[0].name!r} for one operand and none for the other; "
                "give both input_format and weight_format, use 'exact_int8', or pass "
                "Arithmetic('exact') to drop the formats and multiply floats"
            )
        if not named[0].is_float and not named[1].is_float:
            name = exact_name((named[0].bits, named[1].bits), (named[0].signed, named[1].signed))
            m = tracing.from_text(_builtin, name)
    first, second = _complete(x, m, 0), _complete(w, m, 1)
    blocks = [format.block for format in (first, second) if format.block is not None]
    if blocks and max(blocks) % min(blocks):
        raise ValueError(
            f"'{first}' has blocks of {first.block} and '{second}' of {second.block}; choose "
            "lengths of which one divides the other"
        )
    return m, (first, second)


def default_per(format: Format | None, operand: int) -> str:
    return "tensor" if format is not None and format.name == "nvfp4" else _DEFAULT_PER[operand]


def _builtin(name: str) -> Multiplier:
    return multipliers.multiplier(name)


def _complete(format: Format | None, m: Multiplier, operand: int) -> Format:
    format, per = format or format_of(AUTO), default_per(format, operand)
    if format.name == AUTO:
        return format._with(_own_name(m, operand), format.per or per)
    (_check_floats if m.is_float else _check_integers)(format, m, operand)
    return format if format.per or not format._takes_per else format._with(format.name, per)


def _own_name(m: Multiplier, operand: int) -> str:
    circuit = m._circuit
    if isinstance(circuit, FloatTable):
        return circuit.formats[operand]
    if isinstance(circuit, FloatCircuit):  # It rounds an unscaled operand itself.
        return circuit.format.name if circuit.format.name in UNSCALED else "float32"
    return f"{'' if m.signs[operand] else 'u'}int{m.bits[operand]}"


def _check_integers(format: Format, m: Multiplier, operand: int) -> None:
    name, own = _FIELDS[operand], _own_name(m, operand)
    if format.is_float:
        raise ValueError(
            f"{name} is {format.name!r}, whose codes are floats, but {m.name!r} takes {own} there; "
            "choose an integer format, or 'exact' or a float multiplier such as 'float_mitchell'"
        )
    (least, greatest), (low, high) = code_range(m.bits[operand], m.signs[operand]), format.limits
    if low < least or high > greatest:
        raise ValueError(
            f"{name} is {format.name!r}, whose codes run from {low} to {high}, but {m.name!r} "
            f"takes {own} there, from {least} to {greatest}; choose a format within that range, or "
            f"a multiplier with bits={format.bits} and signed={format.signed} for that operand"
        )


def _check_floats(format: Format, m: Multiplier, operand: int) -> None:
    circuit, element = m._circuit, format._scheme.element
    if isinstance(circuit, ExactFloat):
        return
    if not format.is_float:
        raise ValueError(
            f"{m.name!r} multiplies floats, so it cannot take the format {format.name!r}; "
            "leave the format out, or choose an integer multiplier"
        )
    if isinstance(circuit, FloatTable):
        own, fits = circuit.formats[operand], element == circuit.formats[operand]
    else:
        assert isinstance(circuit, FloatCircuit)
        own = circuit.format.name
        exponent, mantissa = FORMATS.get(element) or NARROW_FLOATS[element][:2]
        fits = exponent <= FORMATS[own][0] and mantissa <= FORMATS[own][1]
    if not fits:
        raise ValueError(
            f"{_FIELDS[operand]} is {format.name!r}, but {m.name!r} takes {own} there; choose a "
            f"format whose codes that holds, or a multiplier that takes {element}"
        )
