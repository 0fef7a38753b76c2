"""The arguments of `load` that say how to read a circuit."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from approx_linear.formats.wiring import Wiring
from approx_linear.toolchain.child import DEFAULT_TIMEOUT, check_timeout


@dataclass(frozen=True)
class Options:
    function: str | None = None
    top: str | None = None
    ports: Sequence[str] | None = None
    parameters: Mapping[str, int | str] = field(default_factory=dict)
    tie: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Inputs' values in each clock cycle. The last one stays."""
    format: str | None = None
    wiring: Wiring = field(default_factory=Wiring)
    timeout: float = DEFAULT_TIMEOUT

    @staticmethod
    def checked(
        function: str | None = None,
        top: str | None = None,
        ports: Sequence[str] | None = None,
        parameters: object = None,
        tie: object = None,
        format: str | None = None,
        wiring: Wiring | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> "Options":
        for argument, name in {"function": function, "top": top}.items():
            if not isinstance(name, str | None):
                raise TypeError(f"{argument} is {name!r}; pass its name as a string")
        if ports is not None and not (
            isinstance(ports, list | tuple) and all(isinstance(name, str) for name in ports)
        ):
            raise TypeError(f"ports is {ports!r}; pass the names of both inputs and the output")
        return Options(
            function,
            top,
            ports,
            {name: _parameter(name, value) for name, value in _items("parameters", parameters)},
            {name: _waveform(name, value) for name, value in _items("tie", tie)},
            format,
            wiring or Wiring(),
            check_timeout(timeout),
        )

    def refuse(self, kind: str, *names: str) -> None:
        """Raises if any of these was given. "wiring" stands for all of its fields."""
        given = {name: getattr(self, name) for name in names if name != "wiring"}
        for argument, value in (
            given | (self.wiring.arguments if "wiring" in names else {})
        ).items():
            if value not in (None, {}):
                raise ValueError(f"{argument} is {value!r}, but {kind} has none; leave it out")


class UnknownParameterError(ValueError):
    name = ""


def check_parameters(values: Mapping[str, object], known: Collection[str], owner: str) -> None:
    for name in values.keys() - {*known}:
        listed = f"those of {owner} are {', '.join(known)}" if known else f"{owner} has none"
        error = UnknownParameterError(f"parameters names {name!r}, but {listed}; leave it out")
        error.name = name
        raise error


def _items(argument: str, given: object) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{argument} is {given!r}; pass values by name, as in {{'N': 8}}")
    return list(given.items())


def _parameter(name: str, value: object) -> int | str:
    if isinstance(value, int | np.integer):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, str) and re.fullmatch(r"[\w .+-]*", value):
        return value
    raise TypeError(f"the parameter {name} is {value!r}; pass an integer, or a word as a string")


def _waveform(name: str, value: object) -> list[int]:
    values: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(each, int | np.integer) for each in values):
        raise TypeError(f"tie gives {name} {value!r}; pass an integer, or one for each clock cycle")
    return list(map(int, values))
