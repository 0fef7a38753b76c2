"""A circuit's structure as Verilog, which is what synthesis reads and `save` writes."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from approx_linear.formats.codes import Signs
from approx_linear.formats.names import printable

CORE = "<core>"
"""Stands for the name of the module that a body instantiates."""
WRITTEN_BY = "Written by approx_linear:"
"""Starts a file whose ports declare their signs rightly, however rough its products are."""
_ON_FLOATS = "// The operands are the bit patterns of "


@dataclass(frozen=True)
class Rtl:
    """A combinational module with the inputs `x` and `w` and the output `p`."""

    bits: tuple[int, int]
    signs: Signs
    output_bits: int
    """The output is signed if either input is."""
    body: str
    summary: str
    core: "Rtl | None" = None
    format: str | None = None
    """That of the floats whose bit patterns it takes. It gives the same format's, or float32's."""

    def file(self, name: str, module: str, notes: str = "") -> str:
        heading = comment(f"{WRITTEN_BY} {name}. x is the activation and w the weight.")
        heading += f"{_ON_FLOATS}{self.format}.\n" if self.format else ""
        return heading + notes + self.verilog(module)

    def verilog(self, module: str) -> str:
        """Verilog-2001 that needs no other file, with the top module first."""
        ports = zip(
            ("input", "input", "output"),
            (*self.signs, any(self.signs)),
            (*self.bits, self.output_bits),
            "xwp",
            strict=True,
        )
        header = ", ".join(f"{d}{' signed' * s} [{n - 1}:0] {name}" for d, s, n, name in ports)
        body = textwrap.indent(self.body.replace(CORE, f"{module}_core"), "  ")
        text = f"{comment(self.summary)}module {module} ({header});\n{body}\nendmodule\n"
        return f"{text}\n{self.core.verilog(f'{module}_core')}" if self.core else text


def stated_name(text: str) -> str | None:
    """The multiplier's name in a file that `Rtl.file` wrote."""
    named = re.match(rf"// {WRITTEN_BY}\s+(?://\s+)?(\S+)\.\s", text)
    return named[1] if named else None


def stated_format(text: str) -> str | None:
    """The operands' format in such a file, if they are floats."""
    stated = text.startswith(f"// {WRITTEN_BY}") and re.search(rf"{_ON_FLOATS}(\w+)", text)
    return stated[1] if stated else None


def comment(text: str) -> str:
    return "".join(
        f"// {line}\n" for line in textwrap.wrap(printable(text), 96, break_on_hyphens=False)
    )


def identifier(name: str) -> str:
    """A module's name for a multiplier's. A bare word gets a prefix, as it may be a keyword."""
    words = "_".join(re.findall(r"[A-Za-z0-9]+", name.replace("=", "")))
    return f"mul_{words}" if re.fullmatch(r"[a-z]*|\d.*", words) else words


def from_fields(fields: dict[str, Any] | None) -> Rtl | None:
    """The inverse of `dataclasses.asdict`."""
    return replace(Rtl(**fields), core=from_fields(fields["core"])) if fields else None


def swapped(core: Rtl) -> Rtl:
    lines = [f"{CORE} core (.x(w), .w(x), .p(p));"]
    return _around(core, core.bits[::-1], core.signs[::-1], lines, "Swaps the operands.")


def skip_zeros(core: Rtl) -> Rtl:
    size = f"[{core.bits[0] - 2}:0]" if core.format else ""
    lines = [
        f"wire [{core.output_bits - 1}:0] product;",
        f"{CORE} core (.x(x), .w(w), .p(product));",
        f"assign p = x{size} == 0 || w{size} == 0 ? 0 : product;",
    ]
    return _around(core, core.bits, core.signs, lines, "Gives 0 if either operand is 0.")


def sign_magnitude(core: Rtl, signs: Signs, largest: int) -> Rtl:
    """An unsigned circuit for signed operands, whose products reach the magnitude `largest`."""
    summary = "Multiplies the magnitudes, and negates the product if the signs differ."
    width = max(sum(core.bits), largest.bit_length() + 1)
    return Rtl(core.bits, signs, width, _negating(core, signs, "-"), summary, core)


def ones_complement(core: Rtl, signs: Signs) -> Rtl:
    """The same for a circuit whose products keep within their width, negating by inversion."""
    summary = "Inverts negative operands, and inverts the product if the signs differ."
    return Rtl(core.bits, signs, sum(core.bits), _negating(core, signs, "~"), summary, core)


def _negating(core: Rtl, signs: Signs, minus: str) -> str:
    operands = list(zip("xw", core.bits, signs, strict=True))
    negative = " ^ ".join(f"{name}[{bits - 1}]" for name, bits, signed in operands if signed)
    lines = [
        f"wire [{bits - 1}:0] {n}_size = {f'{n}[{bits - 1}] ? {minus}{n} : ' * signed}{n};"
        for n, bits, signed in operands
    ]
    lines += [
        f"wire [{core.output_bits - 1}:0] size;",
        f"{CORE} core (.x(x_size), .w(w_size), .p(size));",
        f"assign p = {negative} ? {minus}size : size;",
    ]
    return "\n".join(lines)


def _around(
    core: Rtl, bits: tuple[int, int], signs: Signs, lines: Sequence[str], summary: str
) -> Rtl:
    return Rtl(bits, signs, core.output_bits, "\n".join(lines), summary, core, core.format)
