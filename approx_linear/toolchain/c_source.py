"""Finds the functions in preprocessed C. Their types are left to the compiler.

Checkpoints identify a compiled model by a digest of what `without_unreached` leaves of `own_text`,
and `inlined_size` decides whether a model is compiled. Their results are part of that format.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from approx_linear.toolchain import c_syntax
from approx_linear.toolchain.cc import MAIN

_LINE_MARKER = re.compile(r'# \d+ ".*"((?: \d)*)$')
_NOT_A_TYPE = {"const", "volatile", "register"}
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

    @property
    def takes_two_numbers(self) -> bool:
        return len(self.parameters) == 2 and all(
            len(tokens) > 1 and all(map(str.isidentifier, tokens)) for tokens in self.parameters
        )

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(tokens[-1] for tokens in self.parameters)

    @property
    def parameter_types(self) -> tuple[str, ...]:
        return tuple(
            " ".join(token for token in tokens[:-1] if token not in _NOT_A_TYPE)
            for tokens in self.parameters
        )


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


def functions(text: str) -> dict[str, Function]:
    """The definitions in a model's own text, by name: a name, parentheses, and then braces."""
    found = {}
    start = 0
    for group, body in pairwise(c_syntax.file_scope(text)):
        if group.kind == ";":
            start = group.end
        elif (group.kind, body.kind) == ("(", "{") and group.name and not body.before.strip():
            listed = tuple(tuple(p.split()) for p in " ".join(group.words[1:-1]).split(","))
            found[group.name] = Function(group.name, listed, body, (start, body.end))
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


def find_multiplier(defined: dict[str, Function], name: str | None, stem: str) -> Function:
    """The function of that name, or else the only one of two numbers that no other one calls."""
    candidates = {f.name: f for f in defined.values() if f.takes_two_numbers and f.name != MAIN}
    if not candidates:
        raise ValueError(
            "it defines no function of two numbers; write the multiplier as in "
            "`int16_t multiply(int8_t x, int8_t w) { ... }`"
        )
    if name is not None:
        if name not in candidates:
            raise ValueError(
                f"function is {name!r}, but the functions of two numbers are "
                f"{', '.join(candidates)}; pass one of them"
            )
        return candidates[name]
    if stem in candidates:
        return candidates[stem]
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    helpers = {helper.name for f in candidates.values() for helper in reached(f, defined)[1:]}
    tops = without_spare_parts([n for n in candidates if n not in helpers] or [*candidates])
    if len(tops) > 1:
        raise ValueError(
            f"each of {', '.join(tops)} could be the multiplier; pass function= to choose one"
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
    bodies = {function.body.end for function in defined.values()}
    lists = (g for g in c_syntax.file_scope(text) if g.kind == "{" and g.end not in bodies)
    roots = {name}.union(*(group.names for group in lists)) & defined.keys()
    kept = {function.name for root in roots for function in reached(defined[root], defined)}
    for function in reversed(defined.values()):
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
