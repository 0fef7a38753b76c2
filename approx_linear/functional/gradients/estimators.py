"""Reads and checks the `gradient` argument."""

from typing import NamedTuple, TypeAlias

from torch import Tensor

from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import ExactFloat
from approx_linear.multipliers.gradients import Tables, check_has_table, check_tables

Gradient: TypeAlias = str | tuple[Tensor, Tensor] | None
"""An estimator's name, or the gradient tables of activation and weight, each as [x, w].

None is "table" for a multiplier that carries gradient tables, and "ste" for any other.
"""

_NAMES = ("ste", "slope", "difference", "table", "approximate")
_WINDOW_PREFIX = "difference:window="
_DEFAULT_WINDOW, _LARGEST_WINDOW = 8, 255


class Estimator(NamedTuple):
    name: str
    window: int = _DEFAULT_WINDOW
    tables: Tables | None = None
    is_carried: bool = False
    """Whether the tables are the multiplier's, which never change."""


def check_gradient(gradient: Gradient, multiplier: Multiplier) -> None:
    """Raises unless `gradient` is an estimator that `multiplier` can use."""
    resolve(gradient, multiplier)


def resolve(gradient: Gradient, multiplier: Multiplier) -> Estimator:
    """What `gradient` means for `multiplier`. A float multiplier has no tables or slopes."""
    if gradient is None:
        gradient = "ste" if multiplier._gradients is None else "table"
    estimator = _parse(gradient)
    if estimator.name == "approximate" and not isinstance(multiplier._circuit, ExactFloat):
        return estimator
    if estimator.name == "ste" or multiplier.is_float:
        return Estimator("ste")
    check_has_table(multiplier.name, multiplier.bits)
    if estimator.tables is not None:
        check_tables(estimator.tables, multiplier.bits)
    elif estimator.name == "table":
        if multiplier._gradients is None:
            raise ValueError(
                f"gradient is 'table', but {multiplier.name!r} carries no gradient tables; attach "
                "them with with_gradients(d_x, d_w), or pass 'difference' to derive them"
            )
        return Estimator("table", tables=multiplier._gradients, is_carried=True)
    return estimator


def _parse(gradient: object) -> Estimator:
    if not isinstance(gradient, str):
        pair = gradient if isinstance(gradient, (tuple, list)) else ()
        if len(pair) == 2 and isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor):
            return Estimator("table", tables=(pair[0], pair[1]))
        raise TypeError(
            f"gradient is a {type(gradient).__name__}; pass a name such as 'ste', or a pair of "
            "tensors (d_x, d_w)"
        )
    if gradient in _NAMES:
        return Estimator(gradient)
    if not gradient.startswith(_WINDOW_PREFIX):
        raise ValueError(
            f"gradient is {gradient!r}; pass 'ste', 'slope', 'difference', 'difference:window=8', "
            "'table', 'approximate' or a pair of gradient tables"
        )
    window = gradient[len(_WINDOW_PREFIX) :]
    if not window.isdecimal() or int(window) > _LARGEST_WINDOW:
        raise ValueError(
            f"gradient is {gradient!r}; set window to a whole number from 0 to {_LARGEST_WINDOW}"
        )
    return Estimator("difference", int(window))
