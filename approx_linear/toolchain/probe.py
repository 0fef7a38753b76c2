"""Calls a user's C or C++ function in a child process, where a crash or a loop harms nothing."""

import copy
import math
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx_linear.toolchain import c_source, cache, cc, child

_HEADER = np.dtype(
    [
        ("shape", np.int64, 2),
        ("done", np.int64),
        ("keeps_state", np.int64),
        ("types", np.int64, (3, 3)),
    ]
)
_OWN_TYPES = re.compile(r"\btypedef\b[^;]*\bu?int\d+_t\s*;")
_REPEATED_ROWS = 4
_PAIRS_PER_RUN = 1 << 20  # Seconds of a gate-level model, so well within the time limit.


@dataclass(frozen=True)
class NumberType:
    bits: int
    signed: bool
    floating: bool

    @property
    def held_as(self) -> type[np.generic]:
        return np.float64 if self.floating else np.int64


class Probe:
    """A C or C++ function of two numbers, built into a program.

    `arguments` holds the values of its other parameters.
    """

    def __init__(
        self,
        source: Path | str,
        function: str | None,
        timeout: float,
        arguments: Mapping[str, int | str] | None = None,
        language: cc.Language = cc.C,
    ) -> None:
        self.label = f"the {language.name} source" if isinstance(source, str) else str(source)
        self.source, self.timeout, self.language = source, timeout, language
        self._includes = ["-include", "stdint.h"]
        self._preprocessed = self.preprocess()
        if _OWN_TYPES.search(own_text := c_source.own_text(self._preprocessed)):
            self._includes = []
            own_text = c_source.own_text(preprocessed := self.preprocess())
            self._preprocessed = preprocessed
        try:
            stem = "" if isinstance(source, str) else source.stem
            defined = c_source.functions(own_text)
            self.function, self.callers = c_source.find_multiplier(
                defined, function, stem, bool(arguments)
            )
            self.operands, adapter = _adapter(self.function, arguments or {})
            """The names of the two parameters that get the operands."""
        except ValueError as error:
            # A syntax error can hide the function, and then the compiler has the better message.
            cc.build(self._preprocessed, language, ["-c"], ".o", self.label, timeout)
            raise ValueError(f"cannot load {self.label}: {error}") from None
        self._build(adapter)

    def preprocess(self, *options: str) -> str:
        options = (*self._includes, *options)
        return cc.preprocess(self.source, self.language, self.label, self.timeout, *options)

    def wrapped(self, wrapper: str, operand_type: str) -> "Probe":
        """The probe of a function `al_wrapper`, whose text calls this one as `al_inner`."""
        inner = self.adapter.replace("al_model", "al_inner")
        inner = re.sub(r"\bal_(first|second)\b", r"al_inner_\1", inner)
        outer = copy.copy(self)
        outer._build(inner + wrapper + _define_model("al_wrapper({}, {})", *[operand_type] * 2))
        return outer

    def _build(self, adapter: str) -> None:
        self.adapter = adapter
        """Gives the function and its parameters' types the names that our own C uses."""
        text = self._preprocessed + cc.OUR_TEXT + adapter + cc.own_file("probe.c")
        self._program = cc.build(text, self.language, ["-O1"], "", self.label, self.timeout)

        self.keeps_state = False
        """Whether, in the latest grid, a call after the first changed a static variable."""
        header, _ = self._run(np.empty(0), np.empty(0))
        self.first, self.second, self.result = (
            NumberType(int(bits), bool(signed), bool(floating))
            for bits, signed, floating in header["types"]
        )

    def __call__(self, x: NDArray[Any], w: NDArray[Any]) -> NDArray[Any]:
        """The results for every x with every w, as [x, w]. C converts each to its parameter."""
        blocks = np.array_split(x, math.ceil(len(x) * len(w) / _PAIRS_PER_RUN))
        self.keeps_state = False
        if len(blocks) == 1:
            return self._block(x, w)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return np.concatenate(list(pool.map(self._block, blocks, repeat(w))))

    def _block(self, x: NDArray[Any], w: NDArray[Any]) -> NDArray[Any]:
        again = x[-_REPEATED_ROWS:]
        rows = np.concatenate([x, again]).astype(self.first.held_as)
        header, results = self._run(rows, w.astype(self.second.held_as))
        if header["keeps_state"]:
            self.keeps_state = True
        products, repeated = np.split(results.reshape(len(rows), len(w)), [len(x)])
        if (differ := np.argwhere(products[-len(again) :] != repeated)).size:
            row, column = differ[0]
            raise ValueError(
                f"{self.function.name} in {self.label} gave two results for the operands "
                f"{again[row]} and {w[column]}; make it depend on them alone, and on no random "
                "number, earlier call or uninitialised variable."
            )
        return products.view(self.result.held_as)

    def _run(self, x: NDArray[Any], w: NDArray[Any]) -> tuple[Any, NDArray[np.int64]]:
        header = np.zeros((), _HEADER)
        header["shape"] = len(x), len(w)
        given = header.tobytes() + x.tobytes() + w.tobytes()
        pairs = len(x) * len(w)
        what = f"{self.function.name} in {self.label}"
        with cache.scratch() as work:
            exchange = work / "exchange"
            exchange.write_bytes(given + bytes(8 * pairs))
            failure: Exception | None = None
            try:
                child.run([self._program, exchange], what, self.timeout)
            except (ValueError, TimeoutError) as error:
                failure = error
            header = np.fromfile(exchange, _HEADER, count=1)[0]
            if (done := int(header["done"])) < pairs:
                failure = failure or ValueError(f"{what} ended the program instead of returning")
                call = f"{self.function.name}({x[done // len(w)]}, {w[done % len(w)]})"
                raise type(failure)(f"{failure}\nIt was computing {call}.")
            if failure:
                raise failure
            return header, np.fromfile(exchange, np.int64, offset=len(given))


def _adapter(
    function: c_source.Function, arguments: Mapping[str, int | str]
) -> tuple[list[str], str]:
    """The operands are the first two parameters without a given value."""
    names, templated = function.parameter_names, function.template_parameters
    if unknown := arguments.keys() - {*names, *templated}:
        raise ValueError(
            f"parameters names {min(unknown)!r}, but those of {function.name} are "
            f"{', '.join((*templated, *names))}; leave it out"
        )
    values = {n: str(v if isinstance(v, str) else int(v)) for n, v in arguments.items()}
    operands = [name for name in names if name not in values][:2]
    if len(operands) < 2:
        raise ValueError(f"parameters leaves {function.name} no two operands; leave those out")
    values = {n: v for n, v in templated.items() if v} | values | dict.fromkeys(operands, "{}")
    passed = list(names)
    while passed[-1] in function.optional - values.keys():
        passed.pop()
    if missing := [name for name in (*templated, *passed) if name not in values]:
        raise ValueError(
            f"{function.name} takes {', '.join(missing)} beside the operands {operands[0]} and "
            f"{operands[1]}; give each a value, as in parameters={dict.fromkeys(missing, 1)}"
        )
    template = f"<{', '.join(values[name] for name in templated)}>" * bool(templated)
    call = f"{function.name}{template}({', '.join(values[name] for name in passed)})"
    types = (function.parameter_types[names.index(name)] for name in operands)
    using = f"using namespace {function.scope};\n" * bool(function.scope)
    return operands, using + _define_model(call, *(values.get(type, type) for type in types))


def _define_model(call: str, *types: str) -> str:
    """Checkpoints hold a digest of this text."""
    return (
        f"typedef {types[0]} al_first;\ntypedef {types[1]} al_second;\n"
        f"static inline __typeof__({call.format(0, 0)}) al_model(al_first x, al_second w) "
        f"{{ return {call.format('x', 'w')}; }}\n"
    )
