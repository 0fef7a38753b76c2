"""The brackets and literals of preprocessed C, as tree-sitter finds them.

tree-sitter's grammars lack parts of GNU C, such as case ranges and `typeof`, and then misjudge what
a construct is. So only the tokens are used, and the compiler remains the judge of syntax. The C++
grammar serves for C too: after such a construct, the C grammar can read a string's text as code.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import tree_sitter_cpp
from tree_sitter import Language, Parser

from approx_linear._cached import cached_property

_GRAMMAR = Language(tree_sitter_cpp.language())
_LITERALS = ("string_literal", "char_literal")
_BLOCKS = ("compound_statement", "initializer_list")
_DEPTH_CHANGE = {**dict.fromkeys("({[", 1), **dict.fromkeys(")}]", -1)}
_QUOTE = re.compile("[\"']")
_WORD = re.compile(r"\w+")
_WORD_OR_MARK = re.compile(r"\w+|\S")


@dataclass(frozen=True)
class Group:
    """A pair of brackets with all that it holds, or a semicolon. Its literals are blanked out."""

    before: str
    """The code since the previous group."""
    code: str
    end: int

    @property
    def kind(self) -> str:
        return self.code[0]

    @property
    def name(self) -> str | None:
        """The identifier that stands right before it."""
        last = "".join(_WORD_OR_MARK.findall(self.before)[-1:])
        return last if last.isidentifier() else None

    @cached_property
    def words(self) -> list[str]:
        """Its words and punctuation marks, in order. A literal is one mark."""
        return _WORD_OR_MARK.findall(self.code)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(_WORD.findall(self.code))


def file_scope(text: str) -> tuple[Group, ...]:
    """The groups that lie inside no other."""
    return _parse(text)[1]


def replace_words(text: str, replace: Callable[[str], str]) -> str:
    """The text with `replace` applied to every word outside its literals."""
    code = _parse(text)[0]
    return _WORD.sub(lambda word: word[0] if code[word.start()] == " " else replace(word[0]), text)


@functools.lru_cache(maxsize=2)  # Loading a model asks several times, and gate-level ones are long.
def _parse(text: str) -> tuple[str, tuple[Group, ...]]:
    """The text with spaces after the opening quote of each literal, and its groups."""
    pieces, spans = [], []
    copied = depth = start = 0
    # One byte for each character, so that the tree's offsets are those of the text.
    waiting = [Parser(_GRAMMAR).parse(text.encode("ascii", "replace")).root_node]
    while waiting:
        node = waiting.pop()
        if node.is_missing:  # A token that error recovery made up.
            continue
        quote = _QUOTE.search(text, node.start_byte, node.end_byte)
        if quote and node.type in _LITERALS:
            pieces += [text[copied : quote.end()], " " * (node.end_byte - quote.end())]
            copied = node.end_byte
        # Brackets balance in a subtree without errors, so nearly all of a body is passed over.
        elif (
            quote or node.has_error or (not depth and node.child_count and node.type not in _BLOCKS)
        ):
            waiting += reversed(node.children)
        elif node.type in _DEPTH_CHANGE:
            start = start if depth else node.start_byte
            depth = max(depth + _DEPTH_CHANGE[node.type], 0)
            if not depth:
                spans.append((start, node.end_byte))
        elif not depth and node.type in (";", *_BLOCKS):
            spans.append((node.start_byte, node.end_byte))
    code = "".join(pieces) + text[copied:]
    previous_ends = [0, *(end for _, end in spans)]
    return code, tuple(
        Group(code[previous:start], code[start:end], end)
        for previous, (start, end) in zip(previous_ends, spans, strict=False)
    )
