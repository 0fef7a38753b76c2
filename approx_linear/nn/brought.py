"""The formats that a quantised model brings to a layer, which stand in for those left out."""

from typing import Any, NamedTuple

from torch import nn

from approx_linear.arithmetic import Arithmetic, Format, resolve
from approx_linear.formats.codes import code_range
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import ExactFloat

BROUGHT = "_approx_brought"
"""The attribute that holds a layer's `Brought`, if it has one."""

_FIELDS = ("input_format", "weight_format")
_SPELLINGS = (("per_token", False), ("per_channel", True))  # Each with its default.


class Brought(NamedTuple):
    """The latest formats of the model's own quantisers, where it has any."""

    input: Format | None = None
    weight: Format | None = None

    def followed_by(self, arithmetic: Arithmetic) -> list[str]:
        """The fields in which the user has stated no other format."""
        pairs = zip(_FIELDS, self, strict=True)
        return [field for field, own in pairs if _follows(getattr(arithmetic, field), own)]

    def filled(self, options: dict[str, Any], present: Arithmetic) -> dict[str, Any]:
        """The options of `configure`, with these formats wherever the user states no other."""
        given = resolve(options.get("multiplier", present))
        base, m = (given, given.multiplier) if isinstance(given, Arithmetic) else (present, given)
        options, found = dict(options), {}
        stated = [options.get(field, getattr(base, field)) for field in _FIELDS]
        for index, (field, (keyword, default)) in enumerate(zip(_FIELDS, _SPELLINGS, strict=True)):
            if _follows(stated[index], self[index]):
                is_restated = options.get(keyword, default) != default
                stated[index] = found[field] = None if is_restated else _fit(self[index], m, index)
                if not is_restated:
                    options.pop(keyword, None)
        # "exact" multiplies codes only if both operands have some.
        is_named = [format is not None and Format(format).name != "auto" for format in stated]
        takes_codes = not m.is_float or (isinstance(m._circuit, ExactFloat) and all(is_named))
        return options | (found if takes_codes else dict.fromkeys(found))

    def resumed(self, present: Arithmetic, saved: Arithmetic) -> "Brought":
        """A checkpoint's scales are those that the quantisers had when it was saved."""
        formats = []
        for field, own in zip(_FIELDS, self, strict=True):
            new = getattr(saved, field)
            is_taken = new is not None and new._given and field in self.followed_by(present)
            formats.append(new if is_taken else own)
        return Brought(*formats)


def brought_to(layer: nn.Module) -> Brought | None:
    return vars(layer).get(BROUGHT)


def _follows(stated: Format | str | None, own: Format | None) -> bool:
    return stated is None or (own is not None and (stated == own or stated == _other_sign(own)))


def _fit(format: Format | None, m: Multiplier, operand: int) -> Format | None:
    """The model's own codes if the circuit takes them, and else those of the other sign."""
    if format is None or m.is_float:
        return format
    least, greatest = code_range(m.bits[operand], m.signs[operand])
    low, high = format.limits
    is_taken = least <= low and high <= greatest
    return format if is_taken or format.bits > m.bits[operand] else _other_sign(format)


def _other_sign(format: Format) -> Format:
    """The same values, with the codes and the zero point moved by half their range."""
    name, half = f"{'u' * format.signed}int{format.bits}", 1 << (format.bits - 1)
    assert format.zero_point is not None
    zero_point = format.zero_point + (half if format.signed else -half)
    return Format(name, scale=format.scale, zero_point=zero_point)
