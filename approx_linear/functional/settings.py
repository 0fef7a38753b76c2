"""What a user chooses about a contraction."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from approx_linear.arithmetic import Arithmetic, ArithmeticLike, resolve
from approx_linear.functional.gradients import Gradient, check_gradient
from approx_linear.functional.kernels import kernel_index
from approx_linear.multipliers.float_table import FloatTable

_OF_WEIGHTS = ("weight_format", "per_channel")
_NAME = (str, type(None))
_MOST_REMEMBERED = 16  # For one multiplier.


@dataclass(frozen=True, eq=False)
class Settings:
    """The arithmetic, and the two choices that change no integer result."""

    arithmetic: Arithmetic
    gradient: Gradient = None
    kernel: str | None = None
    kernel_index: int = field(init=False)

    def __post_init__(self) -> None:
        check_gradient(self.gradient, self.arithmetic.effective_multiplier)
        m = self.arithmetic.effective_multiplier
        if isinstance(m._circuit, FloatTable) and str(self.gradient) == "approximate":
            raise ValueError(
                f"gradient is 'approximate', but {m.name!r} takes only scaled codes; pass 'ste'"
            )
        object.__setattr__(self, "kernel_index", kernel_index(self.kernel))


def settings_of(
    multiplier: ArithmeticLike,
    gradient: Gradient,
    kernel: str | None,
    fields: dict[str, Any],
    has_weight: bool = True,
) -> Settings:
    """From the arguments of a function.

    Checking them takes longer than a small contraction, so the multiplier remembers the result.
    """
    if torch.compiler.is_dynamo_compiling() or not isinstance(gradient, _NAME):
        return _checked(multiplier, gradient, kernel, fields, has_weight)
    found = resolve(multiplier)
    known: dict[object, Settings] = vars(found).setdefault("_settings", {})
    # With the types, since 1 equals True but is no flag.
    key = (gradient, kernel, has_weight, *fields.items(), *map(type, fields.values()))
    try:
        return known[key]
    except (KeyError, TypeError):  # What has no hash is refused below.
        pass
    settings = _checked(found, gradient, kernel, fields, has_weight)
    if len(known) < _MOST_REMEMBERED:
        known[key] = settings
    return settings


def without_weight_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Of options meant for many layers, those that a product of two activations takes."""
    return {name: value for name, value in options.items() if name not in _OF_WEIGHTS}


def _checked(
    multiplier: ArithmeticLike,
    gradient: Gradient,
    kernel: str | None,
    fields: dict[str, Any],
    has_weight: bool,
) -> Settings:
    arithmetic = Arithmetic(multiplier, **fields)
    return Settings(
        arithmetic if has_weight else arithmetic._between_activations(), gradient, kernel
    )
