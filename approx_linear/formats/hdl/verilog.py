"""What is needed of Verilog's text to pick a design's modules. Yosys remains the judge of it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from approx_linear._cached import cached_property
from approx_linear.formats.hdl.ports import split_index

_NAME = r"(?:\\\S+|[A-Za-z_][\w$]*)"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_TRANSLATE = r"(?://|/\*)\s*(?:synopsys|synthesis|pragma)\s+translate_"
# Attributes and pragmas would make synthesis differ from simulation, or keep it from flattening.
_INERT = re.compile(
    rf"(?P<kept>{_STRING}|\\\S+)|{_TRANSLATE}off.*?{_TRANSLATE}on(?:\s*\*/|[^\n]*)"
    r"|//[^\n]*|/\*.*?\*/|\(\*(?!\s*\)).*?\*\)|\bspecify\b.*?\bendspecify\b"
    rf"|\$(?:f?display|f?write|monitor|strobe|dump|finish|stop)[a-z]*\b(?:{_STRING}|[^;\"])*(?=;)",
    re.DOTALL,
)
_UNIT = re.compile(
    rf"\b(?:macro)?(module|primitive|package|interface)\s+(?:automatic\s+)?({_NAME}).*?"
    r"\bend\1\b(?:[ \t]*:[ \t]*\w+)?",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"`(?:define(?:\\\n|.)*|(?:ifn?def|elsif|undef)\s+\w+|else\b|endif\b)|\n")
_USE = re.compile(
    rf"(?<![\w$.`'\\])({_NAME})(?![\w$])(?=\s*(?:#|::)|\s+{_NAME}\s*(?:\[[^;()]*\]\s*)?\()"
)
_SUBROUTINE = re.compile(r"\b(function|task)\b.*?\bend\1\b", re.DOTALL)
_RANGE = re.compile(r"(?<!\\)\[(?:[^\[\]]|\[[^\[\]]*\])*:(?:[^\[\]]|\[[^\[\]]*\])*\]")
_INPUTS = re.compile(r"\binput\b(.*?)(?=\b(?:input|output|inout)\b|[;)])", re.DOTALL)
_SCALAR_TYPES = {"wire", "reg", "logic", "bit", "var", "tri", "signed", "unsigned"}
_KEYWORDS = """
    always always_comb always_ff always_latch and assign automatic begin buf bufif0 bufif1 case else
    end endcase endfunction endgenerate endtask for function generate if initial int integer
    interface logic module nand nor not notif0 notif1 or primitive priority reg return signed task
    unique void wire xnor xor
"""
_DEPTH_CHANGE = {**dict.fromkeys("({[", 1), **dict.fromkeys(")}]", -1)}


@dataclass(frozen=True)
class Unit:
    """A module, a primitive, a package or an interface."""

    kind: str
    name: str
    text: str

    @cached_property
    def uses(self) -> list[str]:
        return [name for name in uses(self.text) if name != self.name]

    @cached_property
    def inputs(self) -> list[tuple[str, bool]]:
        """Each input's name, and whether it has several bits."""
        found = []
        for listed in _INPUTS.findall(_RANGE.sub(" [] ", _SUBROUTINE.sub("", self.text))):
            declarations = [words for item in listed.split(",") if (words := item.split())]
            is_bus = bool(declarations) and not _SCALAR_TYPES.issuperset(declarations[0][:-1])
            found += [(words[-1], is_bus or words[-1] == "[]") for words in declarations]
        return found

    @property
    def input_buses(self) -> int:
        """Single inputs such as `a0` and `a1` count as one."""
        numbered = Counter(split_index(name)[0] for name, is_bus in self.inputs if not is_bus)
        return sum(is_bus for _, is_bus in self.inputs) + sum(n > 1 for n in numbered.values())


def plain(text: str) -> str:
    """Without comments, attributes, timing and printing. Every line keeps its number."""
    return _INERT.sub(lambda found: found["kept"] or " " + "\n" * found[0].count("\n"), text)


def units(text: str) -> list[Unit]:
    return [Unit(unit[1], unit[2].removeprefix("\\"), unit[0]) for unit in _UNIT.finditer(text)]


def uses(text: str) -> list[str]:
    """The names of what a text instantiates or imports, and a few words that only look so."""
    names = dict.fromkeys(name.removeprefix("\\") for name in _USE.findall(text))
    return [name for name in names if name not in _KEYWORDS.split()]


def macro_words(text: str) -> list[str]:
    """A macro may stand for a module's name."""
    return re.findall(r"`define[ \t]+\w+[ \t]+(\w+)", text)


def only(text: str, names: Collection[str]) -> str:
    """The text with the units of these names, and with every line and directive in its place."""

    def replace(unit: re.Match[str]) -> str:
        if unit[2].removeprefix("\\") not in names:
            return " ".join(_DIRECTIVE.findall(unit[0]))
        return _as_module(unit[0]) if unit[1] == "primitive" else unit[0]

    return _UNIT.sub(replace, text)


def _as_module(primitive: str) -> str:
    """Yosys reads no user-defined primitives, which cell libraries use for multiplexers."""
    parts = re.fullmatch(
        r"primitive(.*?\((.*?)\).*)\btable\b(.*)\bendtable\s+endprimitive", primitive, re.DOTALL
    )
    if not parts or re.search(r"\breg\b", parts[1]):
        return primitive
    output, *inputs = (port.split()[-1] for port in parts[2].split(","))
    choices = ""
    for levels, value in re.findall(r"(?:^|(?<=;))([01?bB\s]+):\s*([01])\s*;", parts[3]):
        pairs = zip(inputs, "".join(levels.split()), strict=False)
        terms = [f"{'!' * (level == '0')}{name}" for name, level in pairs if level in "01"]
        choices += f"{' && '.join(terms) or 1} ? 1'b{value} : "
    lines = "\n" * primitive[parts.end(1) :].count("\n")
    return f"module{parts[1]}assign {output} = {choices}1'bx;{lines}endmodule"


def parameters(module: str) -> dict[str, tuple[int, int]]:
    """Where the value of each parameter and local parameter stands in a module's text."""
    found: dict[str, tuple[int, int]] = {}
    for keyword in re.finditer(r"\b(?:parameter|localparam)\b|\Amodule\s+\S+?\s*#\s*\(", module):
        for start, end in _items(module, keyword.end()):
            if named := re.search(r"(\w+)\s*(?:\[[^=]*\]\s*)?=", module[start:end]):
                found.setdefault(named[1], (start + named.end(), end))
    return found


def _items(text: str, start: int) -> Iterator[tuple[int, int]]:
    """The parts between commas, up to a semicolon or the enclosing bracket."""
    depth = 0
    for mark in re.compile(rf"{_STRING}|[][(){{}},;]").finditer(text, start):
        depth += _DEPTH_CHANGE.get(mark[0], 0)
        if depth < 0 or (depth == 0 and mark[0] in ",;"):
            yield start, mark.start()
            if mark[0] != ",":
                return
            start = mark.end()


def with_parameters(module: str, values: Mapping[str, int | str]) -> str:
    """Yosys's own override would make a number unsigned, which changes comparisons with it."""
    spans = parameters(module)
    for name in sorted(values.keys() & spans, key=spans.__getitem__, reverse=True):
        start, end = spans[name]
        lines = "\n" * module.count("\n", start, end)
        module = f"{module[:start]} {literal(values[name])}{lines}{module[end:]}"
    return module


def macros(text: str) -> dict[str, str]:
    """The macros that stand for one number."""
    return dict(re.findall(r"`define[ \t]+(\w+)[ \t]+(\d[\w']*)[ \t]*$", text, re.MULTILINE))


def with_macros(text: str, values: Mapping[str, int | str]) -> str:
    for name in values.keys() & macros(text):
        text = re.sub(rf"(`define[ \t]+{name}[ \t]).*", rf"\g<1>{literal(values[name])}", text)
    return text


def literal(value: int | str) -> str:
    return f'"{value}"' if isinstance(value, str) else str(int(value))
