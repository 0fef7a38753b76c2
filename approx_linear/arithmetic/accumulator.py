"""How a contraction adds its products up. docs/accumulators.md states each step."""

import dataclasses
import numbers
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from approx_linear.arithmetic.format import check_pickle_version
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.compiled import Compiled, load_ordered_kernels
from approx_linear.multipliers.parts import COSTS, check_cost

Self = TypeVar("Self", bound="Accumulator")

PICKLE_VERSION = 1
FAMILIES = {
    "exact": (),
    "wrap": ("bits",),
    "saturate": ("bits",),
    "loa": ("low",),
    "float": ("format", "exponent", "mantissa", "rounding"),
}
"""The parameters of each built-in accumulator, beside those that all take."""

# The numbers of csrc/core/accumulator.h.
KINDS = ("exact", "wrap", "saturate", "loa", "table", "compiled", "float")
_ROUNDINGS = ("nearest", "zero", "down")

_OF_COSTS = (*COSTS, "technology")
_COMMON = ("chunk", "tree", "order", *_OF_COSTS)
_FORMATS = {"float16": (5, 10), "bfloat16": (8, 7), "float32": (8, 23), "e5m2": (5, 2)}
_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "float8_e5m2": "e5m2"}
_CHOICES = {"rounding": _ROUNDINGS, "order": ("channels_first", "channels_last")}
_RANGES = {
    "bits": (2, 64),
    "low": (1, 32),
    "exponent": (2, 8),
    "mantissa": (1, 23),
    "chunk": (1, 2**31 - 1),
    "tree": (1, 4096),
}


class Accumulator:
    """A modelled sum, as in `Accumulator("saturate:bits=20")`. Its text is taken in its place.

    The families are "exact", "wrap:bits=B", "saturate:bits=B", "loa:low=L", "float:format=F" and
    "float:exponent=E,mantissa=M". A float sum takes `rounding`: "nearest", "zero" or "down". Each
    parameter may follow the colon, or be a keyword. Every family also takes these:

    - `chunk`: the sum starts again after so many products, and the chunks are added exactly.
    - `tree`: so many products, a power of two, are first added in adjacent pairs.
    - `order`: "channels_last" takes a convolution's products by kernel row, column, then channel.
    - `power_mw`, `area_um2`, `delay_ns`: the costs of its adder, which no comparison looks at.
    - `technology`: the process and flow that they are for, as for a multiplier.
    """

    _PARAMETERS: ClassVar[Mapping[str, tuple[str, ...]]] = FAMILIES

    family: str
    bits: int | None = None
    low: int | None = None
    exponent: int | None = None
    mantissa: int | None = None
    rounding: str = "nearest"
    chunk: int | None = None
    tree: int = 1
    order: str = "channels_first"
    power_mw: float | None = None
    area_um2: float | None = None
    delay_ns: float | None = None
    technology: str | None = None

    _stated: dict[str, Any]
    """The parameters that are not at their defaults."""
    _native: str
    """What the operators take."""
    _tables: dict[torch.device, Tensor]
    _ready: set[tuple[str, torch.device]]

    def __init__(self, name: str = "exact", **parameters: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(
                f"the accumulator is {name!r:.80}; pass text such as 'saturate:bits=20', or what "
                "approx_linear.load_adder returns"
            )
        family, _, text = name.partition(":")
        family = family.strip().lower()
        if family not in FAMILIES:
            raise ValueError(
                f"there is no accumulator {family!r}; pass one of {', '.join(FAMILIES)}, or a C or "
                "Verilog adder from approx_linear.load_adder"
            )
        stated = parse_parameters(text, name)
        for key in stated.keys() & parameters.keys():
            raise ValueError(f"the accumulator {name!r} sets {key} twice; set it once")
        self._build(family, stated | parameters)

    def replace(self: Self, **parameters: Any) -> Self:
        """A copy with other parameters or costs. None restores a default."""
        stated = self._stated
        if parameters.get("format") is not None:
            stated = {k: v for k, v in stated.items() if k not in ("exponent", "mantissa")}
        changed = object.__new__(type(self))
        vars(changed).update(self._inherited())
        changed._build(self.family, stated | parameters)
        return changed

    def _inherited(self) -> dict[str, Any]:
        """The attributes that are no parameters."""
        return {}

    def _build(self, family: str, given: dict[str, Any]) -> None:
        own = self._PARAMETERS[family]
        stated = {}
        for key, value in given.items():
            if key not in (*own, *_COMMON):
                raise ValueError(
                    f"the accumulator {family!r} has no parameter {key!r}; pass any of "
                    f"{', '.join((*own, *_COMMON))}"
                )
            if value is not None:
                stated[key] = _checked(key, value)
        if "format" in stated:
            if stated.keys() & {"exponent", "mantissa"}:
                raise ValueError("format is given with exponent or mantissa; leave one out")
            stated["exponent"], stated["mantissa"] = _FORMATS[stated.pop("format")]
        for key in own:
            if key in _RANGES and key not in stated:
                example = "format=float16" if family == "float" else f"{key}=16"
                raise ValueError(
                    f"the accumulator {family!r} needs {key}; write {family}:{example}"
                )
        ordered = (key for key in (*own, *_COMMON) if key in stated)
        stated = {key: stated[key] for key in ordered if stated[key] != getattr(Accumulator, key)}
        vars(self).update(stated, family=family, _stated=stated, _tables={}, _ready=set())
        if self.tree & self.tree - 1:
            raise ValueError(f"tree is {self.tree}; pass a power of two")
        if self.chunk is not None and self.chunk % self.tree:
            raise ValueError(
                f"chunk is {self.chunk}; pass a multiple of tree, which is {self.tree}"
            )
        kind, bits, exponent, number = self._adder()
        schedule = self.chunk or 0, self.tree.bit_length() - 1, int(self.order == "channels_last")
        fields = (
            KINDS.index(kind),
            bits,
            exponent,
            _ROUNDINGS.index(self.rounding),
            *schedule,
            number,
        )
        vars(self)["_native"] = " ".join(map(str, fields))

    def _adder(self) -> tuple[str, int, int, int]:
        """The native kind, bits, exponent bits and compiled number."""
        if self.family == "exact":  # It matters only to floats, which then sum in this order.
            return "float", 23, 8, 0
        return self.family, self.bits or self.low or self.mantissa or 0, self.exponent or 0, 0

    def _is_modelled(self, is_float: bool) -> bool:
        """Whether a sum of such products may differ from the default's."""
        is_scheduled = self.chunk is not None or self.tree > 1 or self.order == "channels_last"
        return self.family != "exact" or (is_float and is_scheduled)

    def _check_suits(self, m: Multiplier) -> None:
        if m.is_float and self.family not in ("exact", "float"):
            raise ValueError(
                f"the accumulator '{self}' adds integers, but {m.name!r} multiplies floats; choose "
                "a float accumulator such as 'float:format=float16', or an integer multiplier"
            )
        exponent, mantissa = self.exponent or 8, self.mantissa or 0
        if not m.is_float and mantissa >= 1 << exponent - 1:
            raise ValueError(
                f"exponent is {exponent}, so the largest value of '{self}' is no integer, but "
                f"{m.name!r} gives integer products; widen the exponent"
            )

    def _place(self, circuit: Circuit, device: torch.device) -> None:
        """Loads whatever the kernels need to run it behind that multiplier."""
        key = circuit._identity if isinstance(circuit, Compiled) else "", device
        if key in self._ready:
            return
        # The table outlives this call, so it must be neither an inference nor a fake tensor.
        with torch.inference_mode(False), _disable_current_modes():
            adder = self._prepare(device)
            if device.type == "cuda" and (adder or isinstance(circuit, Compiled)):
                load_ordered_kernels(circuit, adder, self._native, device)
        self._ready.add(key)

    def _prepare(self, device: torch.device) -> Compiled | None:
        """Places the adder's table if it has one, and gives its C model if it has that."""
        return None

    def _spell(self, name: str, with_costs: bool = True) -> str:
        stated = {k: v for k, v in self._stated.items() if with_costs or k not in _OF_COSTS}
        for format, widths in _FORMATS.items():
            if widths == (self.exponent, self.mantissa):
                del stated["exponent"], stated["mantissa"]
                stated = {"format": format, **stated}
        items = ",".join(f"{key}={value}" for key, value in stated.items())
        return f"{name}:{items}" if items else name

    def _to_state(self) -> tuple[str, dict[str, Tensor]]:
        """What `accumulator_from_state(text, **tensors)` builds this from."""
        return str(self), {}

    def _identity(self) -> str:
        return self._spell(self.family, with_costs=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Accumulator):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        return self._spell(self.family)

    def __repr__(self) -> str:
        return f"Accumulator({str(self)!r})"

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(
            f"an accumulator never changes; call replace({name}=)"
        )

    def __deepcopy__(self: Self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return PICKLE_VERSION, str(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version("accumulator", state[0], PICKLE_VERSION)
        vars(self).update(vars(Accumulator(state[1])))


def parse_parameters(text: str, whole: str) -> dict[str, Any]:
    """The `key=value` items after an accumulator's colon."""
    stated: dict[str, Any] = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = "".join(item.lower().split()).partition("=")
        if key == "technology":  # A label keeps its case and its spaces.
            value = item.partition("=")[2].strip()
        if not value:
            raise ValueError(
                f"the accumulator {whole!r} holds {item!r}; write key=value, as in 'bits=20'"
            )
        if key in stated:
            raise ValueError(f"the accumulator {whole!r} sets {key} twice; set it once")
        try:
            stated[key] = int(value) if key in _RANGES else float(value) if key in COSTS else value
        except ValueError:
            expected = "an integer" if key in _RANGES else "a number"
            raise ValueError(f"{key} is {value!r} in {whole!r}; pass {expected}") from None
    return stated


def _checked(key: str, value: Any) -> Any:
    if key in COSTS:
        return check_cost(key, value)
    if key == "technology":
        if not isinstance(value, str) or not re.fullmatch(r"\w[\w .+/-]*", value):
            raise ValueError(f"technology is {value!r}; pass plain words, such as 'PDK45'")
        return value
    if key in _RANGES:
        least, most = _RANGES[key]
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{key} is {value!r}; pass an integer from {least} to {most}")
        if not least <= int(value) <= most:
            raise ValueError(f"{key} is {value}; pass an integer from {least} to {most}")
        return int(value)
    name = str(value).removeprefix("torch.")
    name, choices = _ALIASES.get(name, name), _CHOICES.get(key, tuple(_FORMATS))
    if name not in choices:
        others = ", or give exponent and mantissa" * (key == "format")
        raise ValueError(f"{key} is {value!r}; pass one of {', '.join(choices)}{others}")
    return name
