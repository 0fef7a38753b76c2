"""Texts that stand for many multipliers, such as "drum:k=3..5" or "mine.v:N=6|8"."""

import dataclasses
import itertools
import math
import re
from pathlib import Path
from typing import Any, TypeAlias

from approx_linear.formats.hdl.design import elaborate
from approx_linear.formats.options import UnknownParameterError
from approx_linear.multipliers import Multiplier, load
from approx_linear.multipliers.builtin import exact_name
from approx_linear.multipliers.options import Options
from approx_linear.multipliers.parts import COSTS
from approx_linear.toolchain.child import DEFAULT_TIMEOUT

Parameters: TypeAlias = dict[str, int | str]

ALL_BUILTINS = "builtins"

_MOST = 1000
_CHOICES = re.compile(r"(?<==)(-?\d+\.\.-?\d+|[\w-]+(?:\|[\w-]+)+)(?=\s*(?:,|$))")


def spelled_out(text: str) -> list[str]:
    """Every combination of the text's ranges `a..b`, which include both ends, and choices `a|b`."""
    parts = _CHOICES.split(text)
    choices = [_values(part) if index % 2 else [part] for index, part in enumerate(parts)]
    if not 0 < (count := math.prod(map(len, choices))) <= _MOST:
        raise ValueError(
            f"{text!r} stands for {count} multipliers; let each range rise, and all give at most "
            f"{_MOST}"
        )
    return ["".join(map(str, chosen)) for chosen in itertools.product(*choices)]


def builtins(text: str) -> list[str]:
    """For "builtins:bits=6": each integer family at that width, with its milder settings."""
    options = Options(text, "".join(text.lower().split()).partition(":")[2])
    bits, signs = options.bits(), options.signs()
    options.finish()
    operands, width = text.partition(":")[2].strip(), min(bits)
    own = [
        *(f"truncated:columns={columns}" for columns in range(max(1, width - 4), width)),
        *(f"perforated:rows={rows}" for rows in range(1, min(3, width - 2))),
        *([f"broken_array:rows=1,columns={width - 2}"] if width > 3 else []),
        *(f"drum:k={k}" for k in range(3, min(7, width - 1))),
    ]
    names = [",".join(filter(None, (name, operands))) for name in own]
    names += (":".join(filter(None, (family, operands))) for family in ("mitchell", "kulkarni"))
    return [exact_name(bits, signs), *names]


def parameters(text: str) -> list[Parameters]:
    """Each setting that a text such as "N=8,DROP=1..3" stands for."""
    settings = []
    for each in spelled_out(text):
        items = [[part.strip() for part in item.split("=")] for item in each.split(",")]
        if any(len(item) != 2 or not all(item) for item in items) or len(dict(items)) < len(items):
            raise ValueError(f"the parameters are {text!r}; set each once, as in N=8,DROP=1..3")
        settings.append({k: int(v) if re.fullmatch(r"-?\d+", v) else v for k, v in items})
    return settings


def label(name: str, setting: Parameters) -> str:
    return f"{name}:{','.join(f'{key}={value}' for key, value in setting.items())}"


def variant(file: Path, setting: Parameters) -> Multiplier:
    """The costs in a file's comments are those of its defaults, so they are dropped."""
    m = load(file, parameters=setting)
    unknown: dict[str, Any] = dict.fromkeys([*COSTS, "technology"])
    return dataclasses.replace(m, name=label(m.name, setting), **unknown)


def own_parameters(file: Path, setting: Parameters) -> list[str]:
    """The names that a design has. It keeps them all if it fails in any other way."""
    try:
        elaborate([file], None, setting, DEFAULT_TIMEOUT)
    except UnknownParameterError as error:
        rest = {key: value for key, value in setting.items() if key.lower() != error.name.lower()}
        return own_parameters(file, rest) if rest else []
    except (ValueError, TimeoutError):
        pass
    return list(setting)


def _values(text: str) -> range | list[str]:
    first, dots, last = text.partition("..")
    return range(int(first), int(last) + 1) if dots else text.split("|")
