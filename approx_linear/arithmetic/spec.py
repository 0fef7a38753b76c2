"""The one value that describes a product."""

import dataclasses
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from approx_linear import multipliers
from approx_linear.arithmetic import tracing
from approx_linear.arithmetic.accumulator import Accumulator
from approx_linear.arithmetic.adder import accumulator_from_state, accumulator_of
from approx_linear.arithmetic.format import Format, check_pickle_version, format_of
from approx_linear.arithmetic.format_text import AUTO
from approx_linear.arithmetic.pairing import default_per, resolve_formats
from approx_linear.multipliers import Multiplier, MultiplierLike
from approx_linear.multipliers.float_table import FloatTable

_PICKLE_VERSION = 1
_NEXT_FIELD = re.compile(r";(?=\s*\w+\s*(?:[=:;]|$))")

# The keyword that spells each format's `per`, with that format's field and operand.
_SPELLINGS = {"per_token": ("input_format", 0), "per_channel": ("weight_format", 1)}


def _kind(restore: Callable[..., Any], read: Callable[[Any], Any]) -> dict[str, Any]:
    """The metadata of a field that may be left out. `read` takes a value or its text.

    That is all it takes to make it a keyword and an attribute of every layer, part of the text, and
    part of what is stored. A value prints as its text, and `restore(text, **tensors)` undoes its
    `_to_state()`.
    """
    return {"restore": restore, "read": read}


@dataclass(frozen=True, init=False, repr=False)
class Arithmetic:
    """A multiplier with its operands' formats and its accumulator, taken wherever a multiplier is.

        Arithmetic("drum:k=4", input_format="uint7", weight_format="int4:per=row")
        Arithmetic("drum:k=4; accumulator=wrap:bits=20")  # The text that it prints as.

    A format that is left out follows the multiplier, and a narrower one runs in the circuit's low
    bits. With both formats given, "exact" is the exact product of the codes. `per_token` and
    `per_channel` are spellings of the two formats' `per`.
    """

    multiplier: Multiplier
    input_format: Format | None = field(default=None, metadata=_kind(Format, format_of))
    weight_format: Format | None = field(default=None, metadata=_kind(Format, format_of))
    accumulator: Accumulator | None = field(
        default=None, metadata=_kind(accumulator_from_state, accumulator_of)
    )

    if TYPE_CHECKING:  # What `_build` derives from the fields.
        _effective: Multiplier = field(init=False)
        _formats: tuple[Format, Format] | None = field(init=False)
        _text: str = field(init=False)
        _modelled: Accumulator | None = field(init=False)
        _is_blocked: bool = field(init=False)
        """Whether a format has blocks or floats. A row without blocks then counts as one."""

    def __init__(self, multiplier: "ArithmeticLike" = "exact", **fields: Any) -> None:
        self._build(multiplier, None, fields)

    def replace(self, **changes: Any) -> "Arithmetic":
        """A copy with some fields changed.

        A new multiplier keeps the other fields, unless it is itself an Arithmetic. A new format
        keeps the old one's `per`, unless it has its own.
        """
        changed = object.__new__(Arithmetic)
        changed._build(changes.pop("multiplier", self), self, changes)
        return changed

    @property
    def formats(self) -> tuple[Format, Format] | None:
        """The formats of input and weight with nothing left out, or None if they stay floats."""
        return self._formats

    @property
    def effective_multiplier(self) -> Multiplier:
        """What multiplies the operands. It differs from `multiplier` for "exact" on codes."""
        return self._effective

    @property
    def per_token(self) -> bool:
        format = self.input_format
        return format is not None and (format.per == "row" or not format._takes_per)

    @property
    def per_channel(self) -> bool:
        format = self.weight_format
        return format is None or (format.per or default_per(format, 1)) == "row"

    def _between_activations(self) -> "Arithmetic":
        """A second operand that is no weight has one scale a row whenever the first has."""
        if self.weight_format is not None and self.weight_format.per is not None:
            return self
        return self.replace(per_channel=self.per_token)

    def _in_float(self) -> "Arithmetic":
        """Float multiplication. The granularities stay, for the next integer multiplier."""
        stated = [format for format in (self.input_format, self.weight_format) if format]
        if any(format._given for format in stated):
            return Arithmetic("exact")
        return Arithmetic("exact", per_token=self.per_token, per_channel=self.per_channel)

    def _stated(self) -> dict[str, Any]:
        """The fields beside the multiplier that are not left out."""
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}

    def _build(self, given: "ArithmeticLike", old: "Arithmetic | None", changes: Any) -> None:
        check_keywords("Arithmetic", changes, KEYWORDS)
        found = resolve(given)
        old, m = (found, found.multiplier) if isinstance(found, Arithmetic) else (old, found)
        values = {name: getattr(old, name, None) for name in FIELDS}
        for name, metadata in FIELDS.items():
            if name in changes:
                values[name] = None if changes[name] is None else metadata["read"](changes[name])
        for keyword, (name, _) in _SPELLINGS.items():
            if keyword in changes or name in changes:
                values[name] = _with_per(keyword, values[name], getattr(old, name, None), changes)
        effective, formats = resolve_formats(m, values["input_format"], values["weight_format"])
        accumulator = values["accumulator"]
        if accumulator is not None:
            accumulator._check_suits(effective)
            accumulator = accumulator if accumulator._is_modelled(effective.is_float) else None
        if accumulator is not None and isinstance(m._circuit, FloatTable):
            raise ValueError(
                f"the sums of {m.name!r}, a table over floats, are always exact; leave the "
                f"accumulator '{accumulator}' out, or write the multiplier as a C function"
            )

        # A file's multiplier is named for the file, but only its path parses back.
        if isinstance(found, Arithmetic):
            text = found._text
        else:
            text = found.name if found is given else str(given)
        derived = {"multiplier": m, "_effective": effective, "_formats": formats, "_text": text}
        is_blocked = formats is not None and not (formats[0]._is_plain and formats[1]._is_plain)
        sums = {"_modelled": accumulator, "_is_blocked": is_blocked}
        for name, value in {**values, **derived, **sums}.items():
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        return "; ".join([self._text, *(f"{k}={value}" for k, value in self._stated().items())])

    def __repr__(self) -> str:
        return f"Arithmetic({str(self)!r})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Arithmetic":
        return self

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        return _PICKLE_VERSION, {"multiplier": self.multiplier, **self._stated()}

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        check_pickle_version("arithmetic", state[0], _PICKLE_VERSION)
        vars(self).update(vars(Arithmetic(**state[1])))


ArithmeticLike: TypeAlias = Arithmetic | MultiplierLike

FIELDS = {f.name: dict(f.metadata) for f in dataclasses.fields(Arithmetic) if f.metadata}
"""The fields beside the multiplier."""

KEYWORDS = (*FIELDS, *_SPELLINGS)
"""What an Arithmetic takes beside its multiplier, and so does every layer and function."""


def resolve(value: ArithmeticLike) -> Arithmetic | Multiplier:
    """An Arithmetic for one or for its text, and a Multiplier for a multiplier's name or path.

    Given to a layer, the first replaces its whole arithmetic, and the second keeps its formats.
    """
    if isinstance(value, (Arithmetic, Multiplier)):
        return value
    if isinstance(value, str):
        return tracing.from_text(_from_text, value)
    if isinstance(value, os.PathLike):
        return tracing.from_text(_from_path, str(value))
    return multipliers.multiplier(value)  # It says what to pass instead.


def check_keywords(owner: str, keywords: dict[str, Any], known: tuple[str, ...]) -> None:
    for name in keywords:
        if name not in known:
            raise TypeError(f"{owner} has no option {name!r}; pass any of {', '.join(known)}")


def _from_path(path: str) -> Multiplier:
    return multipliers.multiplier(Path(path))


def _from_text(text: str) -> Arithmetic | Multiplier:
    name, fields = parse(text)
    return with_fields(name, fields, text) if fields else multipliers.multiplier(name)


def parse(text: str) -> tuple[str, dict[str, Any]]:
    """What names the multiplier, and the fields after it. A file's name may hold a semicolon."""
    if ";" not in text or os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        return text, {}  # Path would raise on a long name.
    name, *items = _NEXT_FIELD.split(text.rstrip("; "))
    fields: dict[str, Any] = {}
    for item in items:
        key, _, value = (part.strip() for part in item.partition("="))
        if not value:
            raise ValueError(
                f"{text!r} holds {item.strip()!r}; write key=value, as in 'weight_format=int4'"
            )
        if key in fields:
            raise ValueError(f"{text!r} sets {key} twice; set it once")
        flags = {"true": True, "false": False} if key in _SPELLINGS else {}
        fields[key] = flags.get(value.lower(), value)
    return name.strip(), fields


def with_fields(multiplier: MultiplierLike, fields: dict[str, Any], text: str) -> Arithmetic:
    """The multiplier with the fields that `parse` found in `text`."""
    try:
        check_keywords("Arithmetic", fields, KEYWORDS)
        return Arithmetic(multiplier, **fields)
    except TypeError as error:
        raise ValueError(f"in {text!r}, {error}") from None


def _with_per(
    keyword: str, format: Format | None, old: Format | None, changes: dict[str, Any]
) -> Format | None:
    """The format with the `per` that its keyword asks for, or else with that of the old one."""
    if format is not None and not format._takes_per:
        return format
    name, operand = _SPELLINGS[keyword]
    own = None if format is None else format.per
    if keyword in changes:
        if not isinstance(changes[keyword], bool):
            raise TypeError(f"{keyword} is {changes[keyword]!r}; pass True or False")
        per = "row" if changes[keyword] else "tensor"
        if format is not None and own is not None and (name in changes or format._given):
            if own != per:
                raise ValueError(
                    f"{keyword} is {changes[keyword]}, but {name} is '{format}', which has one "
                    f"scale for each {own}; leave {keyword} out, or give another {name}"
                )
            return format
        wanted = None if per == default_per(format, operand) else per
    elif own is not None:
        wanted = own
    else:
        wanted = None if old is None or old._given else old.per
    format = format_of(AUTO) if format is None else format
    format = format if format.per == wanted else format._with(format.name, wanted)
    is_left_out = format.name == AUTO and format.per is None and format.asymmetric is None
    return None if is_left_out else format
