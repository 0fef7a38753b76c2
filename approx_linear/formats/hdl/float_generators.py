"""The built-in multipliers on floats as hardware. docs/floats.md states their products.

Each takes the bit patterns of its format and gives that of a float32, as the kernels' sums get it.
"""

from approx_linear.formats.float_patterns import FloatPatterns
from approx_linear.formats.hdl.generators import array, leading_one
from approx_linear.formats.rtl import CORE, Rtl

_BIAS, _FRACTION = 127, 23
_LOST = _FRACTION + 3  # A shift that leaves nothing to round up.


def mantissa_sum(format: str, kept: int, subnormals: bool, offset: int) -> Rtl:
    """`offset` is in units of the last of the `kept` bits of mantissa."""
    lines = [
        f"wire [{kept + 1}:0] sum = x_mantissa + w_mantissa + {kept + 2}'d{offset};",
        f"wire [1:0] carry = sum[{kept + 1}:{kept}];",
        f"wire [{kept - 1}:0] fraction = sum[{kept - 1}:0];",
        f"wire is_zero = x_zero || w_zero || powers < {1 - _FRACTION};",
    ]
    summary = "Adds the mantissas" + " and an offset" * bool(offset) + ", and the exponents."
    return _around(lines, kept, format, kept, subnormals, summary, None)


def mantissa_product(format: str, kept: int, subnormals: bool) -> Rtl:
    top = 2 * kept + 1
    lines = [
        f"wire [{top}:0] product;",
        f"{CORE} core (.x({{1'b1, x_mantissa}}), .w({{1'b1, w_mantissa}}), .p(product));",
        f"wire [1:0] carry = product[{top}];",
        f"wire [{top - 1}:0] fraction = product << !carry;",
        "wire is_zero = x_zero || w_zero;",
    ]
    summary = f"Multiplies {kept} bits of each mantissa, and adds the exponents."
    core = array((kept + 1, kept + 1), (False, False))
    return _around(lines, top, format, kept, subnormals, summary, core)


def _around(
    middle: list[str],
    fraction: int,
    format: str,
    kept: int,
    subnormals: bool,
    summary: str,
    core: Rtl | None,
) -> Rtl:
    """`middle` drives `is_zero`, a `carry` into the exponent, and a `fraction` of that width."""
    patterns = FloatPatterns(format)
    sign = patterns.bits - 1
    lines = [
        *(line for name in "xw" for line in _operand(name, patterns, kept, subnormals)),
        f"wire signed [9:0] powers = x_power + w_power + {_BIAS - 2 * patterns.bias};",
        *middle,
        "wire signed [9:0] exponent = powers + carry;",
        *(_rounded(fraction) if patterns.bias == _BIAS else _widened(fraction)),
        "wire is_nan = x_nan || w_nan || x_inf && w_zero || x_zero && w_inf;",
        f"assign p[31] = x[{sign}] ^ w[{sign}];",
        "assign p[30:0] = is_nan ? 31'h7fc00000 : x_inf || w_inf ? 31'h7f800000 : "
        "is_zero ? 31'h0 : size;",
    ]
    return Rtl((sign + 1, sign + 1), (False, False), 32, "\n".join(lines), summary, core, format)


def _operand(name: str, patterns: FloatPatterns, kept: int, subnormals: bool) -> list[str]:
    """Its biased power, the kept bits of its mantissa, and whether it is special."""
    width = patterns.mantissa
    exponent, mantissa = f"{name}[{patterns.bits - 2}:{width}]", f"{name}[{width - 1}:0]"
    if patterns.has_infinity:
        special = f"&{exponent} && ~|{mantissa}", f"&{exponent} && |{mantissa}"
    else:
        special = "1'b0", f"&{exponent} && &{mantissa}"
    lines = [f"wire {name}_inf = {special[0]}, {name}_nan = {special[1]};"]
    zero, power, normal = f"~|{exponent}", exponent, mantissa
    if subnormals:
        lines.append(leading_one(f"{name}_log", name, width, 0))
        power = f"{zero} ? {name}_log - 10'd{width - 1} : {exponent}"
        normal = f"{zero} ? {mantissa} << ({width} - {name}_log) : {mantissa}"
        zero += f" && ~|{mantissa}"
    return [
        *lines,
        f"wire {name}_zero = {zero};",
        f"wire signed [9:0] {name}_power = {power};",
        f"wire [{width - 1}:0] {name}_normal = {normal};",
        f"wire [{kept - 1}:0] {name}_mantissa = {name}_normal[{width - 1}:{width - kept}];",
    ]


def _widened(fraction: int) -> list[str]:
    """Every product of a format with a short exponent is a normal float32."""
    return [f"wire [30:0] size = {{exponent[7:0], fraction, {_FRACTION - fraction}'b0}};"]


def _rounded(fraction: int) -> list[str]:
    """To nearest, ties to even, with subnormals and overflow."""
    top = fraction + _FRACTION + _LOST
    last = top - _FRACTION
    return [
        f"wire [4:0] shift = exponent > 0 ? 0 : exponent < {1 - _LOST} ? {_LOST} : 1 - exponent;",
        f"wire [{top}:0] shifted = {{1'b1, fraction, {top - fraction}'b0}} >> shift;",
        f"wire up = shifted[{last - 1}] && (shifted[{last}] || |shifted[{last - 2}:0]);",
        f"wire [30:0] cut = {{exponent > 0 ? exponent[7:0] : 8'b0, shifted[{top - 1}:{last}]}};",
        "wire [30:0] size = exponent > 254 ? 31'h7f800000 : cut + up;",
    ]
