"""Finds the functions in preprocessed C or C++. Their types are left to the compiler.

Checkpoints identify a compiled model by a digest of what `without_unreached` leaves of `own_text`,
and `inlined_size` decides whether a model is compiled. Their results are part of that format.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from approx_linear.toolchain import c_syntax
from approx_linear.toolchain.cc import MAIN

_LINE_MARKER = re.compile(r'# \d+ ".*"((?: \d)*)$')
_NOT_A_TYPE = {"const", "volatile", "register", "&"}
_SCOPE = re.compile(r'\b(?:namespace\b([\w\s:]*)|extern\s*"\s*)$')
_QUALIFIERS = re.compile(r"\s*(?:noexcept\s*)?(?:->[\w\s:]+)?")
_TEMPLATE = re.compile(r"\btemplate\s*<([^<>]*)>")
_LOOPS = frozenset(("for", "while", "goto"))
_UNROLLED = 32
_PART = re.compile(
    r"gate|add|(?<![a-z])([fh]a|x?n?or|n?and|rca|cla|csa|mux|min|max)(?![a-z])", re.IGNORECASE
)
_REFERENCE = re.compile(r"exact|accurate|precise|golden|ref", re.IGNORECASE)


@dataclass(frozen=True)
class Function:
    """A function that the model defines."""

    name: str
    parameters: tuple[tuple[str, ...], ...]
    """The words and punctuation marks of each parameter."""
    body: c_syntax.Group
    span: tuple[int, int]
    """Where the whole definition stands in the text."""
    head: str = ""
    """What precedes its parameters."""
    scope: str = ""
    """Its namespace."""
    optional: frozenset[str] = frozenset()
    """The parameters that have a default."""

    @property
    def takes_numbers(self) -> bool:
        """Two or more, and no pointer."""
        types = ([token for token in tokens if token not in ":&"] for tokens in self.parameters)
        return len(self.parameters) > 1 and all(
            len(tokens) > 1 and all(map(str.isidentifier, tokens)) for tokens in types
        )

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(tokens[-1] for tokens in self.parameters)

    @property
    def parameter_types(self) -> tuple[str, ...]:
        return tuple(
            " ".join(token for token in tokens[:-1] if token not in _NOT_A_TYPE).replace(
                ": :", "::"
            )
            for tokens in self.parameters
        )

    @property
    def template_parameters(self) -> dict[str, str]:
        """Each with its default, which may be empty."""
        listed = _TEMPLATE.search(self.head)
        items = (item.partition("=") for item in (listed[1].split(",") if listed else ()))
        return {name.split()[-1]: default.strip() for name, _, default in items if name.strip()}

    @property
    def is_static(self) -> bool:
        return bool(re.search(r"\bstatic\b", self.head))


def own_text(preprocessed: str) -> str:
    """The model's own lines: those that come from no system header, without directives."""
    lines = []
    # The expansion of a system header's macro is marked as that header's text is, but only the
    # text of a header lies between a marker that enters a file and one that returns from it.
    in_system_header = [False]
    for line in preprocessed.split("\n"):
        if marker := _LINE_MARKER.match(line):
            flags = marker[1].split()
            if "1" in flags:
                in_system_header.append("3" in flags)
            elif "2" in flags and len(in_system_header) > 1:
                in_system_header.pop()
        elif not in_system_header[-1] and line.strip() and not line.lstrip().startswith("#"):
            lines.append(line)
    return "\n".join(lines)


def functions(text: str, offset: int = 0, scope: str = "") -> dict[str, Function]:
    """The definitions in a model's own text, by name: a name, parentheses, and then braces."""
    found: dict[str, Function] = {}
    start = 0
    for group, body in pairwise((c_syntax.Group("", ";", 0), *c_syntax.file_scope(text))):
        if group.kind == ";":
            start = group.end
        if body.kind != "{":
            continue
        if opened := _SCOPE.search(body.before):
            inside = body.end - len(body.code) + 1
            nested = "::".join(filter(None, (scope, (opened[1] or "").strip())))
            found |= functions(text[inside : body.end - 1], offset + inside, nested)
        elif group.kind == "(" and group.name and _QUALIFIERS.fullmatch(body.before):
            items = [item.partition("=") for item in " ".join(group.words[1:-1]).split(",")]
            listed = tuple(tuple(declaration.split()) for declaration, _, _ in items)
            optional = frozenset(d.split()[-1] for d, equals, _ in items if equals and d)
            span = offset + start, offset + body.end
            found[group.name] = Function(
                group.name, listed, body, span, group.before, scope, optional
            )
        else:
            continue
        start = body.end
    return found


def reached(function: Function, defined: dict[str, Function]) -> list[Function]:
    """The function, and every one that it names, directly or not."""
    found = {function.name: function}
    waiting = [function]
    while waiting:
        for name in sorted(defined.keys() & waiting.pop().body.names - found.keys()):
            found[name] = defined[name]
            waiting.append(defined[name])
    return list(found.values())


def find_multiplier(
    defined: dict[str, Function], name: str | None, stem: str, has_arguments: bool
) -> tuple[Function, list[str]]:
    """The function of that name, or else the likeliest, with the outermost ones that call it."""
    candidates = {
        f.name: f
        for f in defined.values()
        if f.takes_numbers and f.name != MAIN and not re.search(r"\bvoid\b", f.head)
    }
    if not candidates:
        raise ValueError(
            "it defines no function of two numbers that returns one; write the circuit as in "
            "`int16_t circuit(int8_t x, int8_t w) { ... }`"
        )
    if name is not None:
        if (name := name.rpartition("::")[2]) not in candidates:
            raise ValueError(
                f"function is {name!r}, but the functions of numbers are "
                f"{', '.join(candidates)}; pass one of them"
            )
        return candidates[name], []
    if has_arguments:
        likely = {
            n: f for n, f in candidates.items() if len(f.parameters) > 2 or f.template_parameters
        }
    else:
        likely = {n: f for n, f in candidates.items() if len(f.parameters) == 2}
    likely = likely or candidates
    found = likely.get(stem) or _outermost(likely, defined)
    callers = {n: f for n, f in candidates.items() if found in reached(f, defined)[1:]}
    return found, _uncalled(callers, defined)


def _uncalled(functions: dict[str, Function], defined: dict[str, Function]) -> list[str]:
    called = {helper.name for f in functions.values() for helper in reached(f, defined)[1:]}
    return [name for name in functions if name not in called] or [*functions]


def _outermost(candidates: dict[str, Function], defined: dict[str, Function]) -> Function:
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    tops = without_spare_parts(_uncalled(candidates, defined))
    if len(tops) > 1:
        raise ValueError(
            f"each of {', '.join(tops)} could be the circuit; pass function= to choose one"
        )
    return candidates[tops[0]]


def without_spare_parts(names: list[str]) -> list[str]:
    """A generator may leave in gates and adders that nothing uses.

    An exact reference never wins, as `exact_mul` would over `shift_add`.
    """
    kept = [name for name in names if "mul" in name.lower() or not _PART.search(name)]
    return kept if kept and not any(map(_REFERENCE.search, kept)) else names


def without_unreached(text: str, name: str) -> str:
    """The text without the functions that neither `name` nor an initialiser leads to."""
    defined = functions(text)
    bodies = {function.span[1] for function in defined.values()}
    groups = (g for g in c_syntax.file_scope(text) if not _SCOPE.search(g.before))
    lists = (g for g in groups if g.kind == "{" and g.end not in bodies)
    roots = {name}.union(*(group.names for group in lists)) & defined.keys()
    kept = {function.name for root in roots for function in reached(defined[root], defined)}
    for function in sorted(defined.values(), key=lambda function: function.span, reverse=True):
        if function.name not in kept:
            text = text[: function.span[0]] + text[function.span[1] :]
    return text


def inlined_size(name: str, defined: dict[str, Function]) -> int:
    """A function's words and punctuation marks, once every call that is not recursive is inlined.

    A function with a loop counts many times over, since the compiler may unroll it.
    """
    sizes: dict[str, int] = {}

    def size(token: str) -> int:
        if token in defined and token not in sizes:
            sizes[token] = 1
            body = defined[token].body.words
            sizes[token] = sum(map(size, body)) * (1 if _LOOPS.isdisjoint(body) else _UNROLLED)
        return sizes.get(token, 1)

    return size(name)
