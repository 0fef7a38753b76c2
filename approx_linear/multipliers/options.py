"""Reads the `key=value,...` part of a built-in multiplier's name."""

import difflib
import re
from collections.abc import Iterable

from approx_linear.formats.codes import Signs, check_bits

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown word: the nearest known one, or a full stop."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else "."


class Options:
    """Hands out each parameter on request, and finally refuses those that nobody asked for."""

    def __init__(self, name: str, parameters: str) -> None:
        self.name = name
        self._given: dict[str, str] = {}
        self._asked: list[str] = []
        for item in filter(None, re.split(r",(?![^(]*\))", parameters)):
            key, _, value = item.partition("=")
            if not key or not value:
                raise ValueError(f"{name!r} holds {item!r}; write key=value, as in 'drum:k=4'")
            if key in self._given:
                raise ValueError(f"{name!r} sets {key} twice; set it once")
            self._given[key] = value

    def is_empty(self) -> bool:
        return not self._given

    def integer(self, key: str, least: int, greatest: int, default: int) -> int:
        """A default that is too large for narrow operands becomes the greatest value."""
        text = self._take(key, str(min(default, greatest)))
        if not text.isdecimal() or not least <= int(text) <= greatest:
            raise self._refuse(key, f"a whole number from {least} to {greatest}")
        return int(text)

    def flag(self, key: str, default: bool) -> bool:
        text = self._take(key, str(int(default)))
        if text not in _FLAGS:
            raise self._refuse(key, "true or false")
        return _FLAGS[text]

    def word(self, key: str, default: str) -> str:
        return self._take(key, default)

    def choice(self, key: str, *words: str) -> str:
        """The first word is the default."""
        if (word := self._take(key, words[0])) not in words:
            raise self._refuse(key, " or ".join(words))
        return word

    def bits(self) -> tuple[int, int]:
        match = re.fullmatch(r"(\d+)(?:x(\d+))?", self._take("bits", "8"))
        if match is None:
            raise self._refuse("bits", "one width, such as 8, or two, such as 8x4")
        return check_bits((int(match[1]), int(match[2])) if match[2] else int(match[1]))

    def signs(self) -> Signs:
        text = self._take("signed", "true")
        pair = re.fullmatch(r"\((\w+),(\w+)\)", text)
        words = pair.groups() if pair else (text, text)
        if not all(word in _FLAGS for word in words):
            raise self._refuse("signed", "true or false, or a pair of them such as (false,true)")
        return _FLAGS[words[0]], _FLAGS[words[1]]

    def finish(self) -> None:
        for key in self._given:
            if key not in self._asked:
                raise ValueError(
                    f"{self.name!r} has no parameter {key!r}{suggest(key, self._asked)} "
                    f"Its parameters are {', '.join(self._asked)}."
                )

    def _take(self, key: str, default: str) -> str:
        self._asked.append(key)
        return self._given.get(key, default)

    def _refuse(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{self.name!r} sets {key} to {self._given[key]}; set it to {expected}")
