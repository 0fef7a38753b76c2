"""The two ways in which an unsigned circuit can take a model's signed values."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from approx_linear.arithmetic import Arithmetic
from approx_linear.arithmetic.format_text import AUTO
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.base import SIGN_MAGNITUDE
from approx_linear.study.candidates import Candidate, named_apart

UnsignedMapping: TypeAlias = Literal["zero_point", "sign_magnitude", "both"]


def mapped(
    candidates: Iterable[Candidate], mapping: UnsignedMapping, taken: list[str]
) -> list[Candidate]:
    """Each unsigned circuit as it is, behind sign-and-magnitude logic, or both in turn."""
    if mapping not in get_args(UnsignedMapping):
        raise ValueError(f"mapping is {mapping!r}; pass 'zero_point', 'sign_magnitude' or 'both'")
    found = []
    for candidate in candidates:
        wrapped = None if mapping == "zero_point" else _sign_magnitude(candidate.value)
        if wrapped is None or mapping == "both":
            found.append(candidate)
        if wrapped is not None:
            found.append(Candidate(candidate.name + SIGN_MAGNITUDE, wrapped))
    return named_apart(found, taken)


def _sign_magnitude(value: Arithmetic | Multiplier | None) -> Arithmetic | Multiplier | None:
    """None for a signed circuit, and for an Arithmetic whose formats state their mapping."""
    if not isinstance(value, Arithmetic):
        return None if value is None or value.signed else value.sign_magnitude()
    stated = [format for format in (value.input_format, value.weight_format) if format is not None]
    if value.multiplier.signed or any(f.name != AUTO or f.asymmetric is not None for f in stated):
        return None
    return value.replace(multiplier=value.multiplier.sign_magnitude())
