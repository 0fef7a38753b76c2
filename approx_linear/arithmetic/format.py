"""The number format of one operand."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import quantizer, tracing
from approx_linear.arithmetic.quantizer import Quantized
from approx_linear.arithmetic.scales import GivenScales
from approx_linear.formats.codes import MAX_BITS, MIN_BITS, code_range

AUTO = "auto"

_PICKLE_VERSION = 1
_BITS = {f"{u}int{bits}": bits for u in ("", "u") for bits in range(MIN_BITS, MAX_BITS + 1)}
_GRANULARITIES = ("tensor", "row")
_PARAMETERS = ("asymmetric", "per", "scale", "zero_point")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Format:
    """How an operand's real values become codes, as in `Format("uint8:per=row")`.

    The name is "int2" to "int16", "uint2" to "uint16", or "auto" for the multiplier's own width and
    sign. Each parameter may follow a colon, or be passed as a keyword:

    - `asymmetric`: whether there is a zero point. By default unsigned formats have one.
    - `per`: "tensor" for one scale, or "row" for one to each token, image or output channel. By
      default activations have one, and weights one a row.
    - `scale`, `zero_point`: the numbers themselves, as one or as one a row. Nothing then calibrates
      or moves them, and a zero point that is left out is 0.
    """

    name: str
    asymmetric: bool | None
    """None only for "auto", where it follows the multiplier's sign."""
    per: str | None
    """None leaves it to the operand's role."""
    _given: GivenScales | None

    def __init__(
        self,
        name: "str | Format" = AUTO,
        *,
        asymmetric: bool | None = None,
        per: str | None = None,
        scale: Any = None,
        zero_point: Any = None,
    ) -> None:
        keywords = {"asymmetric": asymmetric, "per": per, "scale": scale, "zero_point": zero_point}
        name, stated = (name.name, name._parameters()) if isinstance(name, Format) else _parse(name)
        for key, value in keywords.items():
            if value is None:
                continue
            if key in stated:
                raise ValueError(f"the format {name!r} sets {key} twice; set it once")
            stated[key] = value
        asymmetric, per, scale, zero_point = map(stated.get, _PARAMETERS)
        if not isinstance(asymmetric, bool | None):
            raise TypeError(f"asymmetric is {asymmetric!r}; pass True or False")
        if per is not None and per not in _GRANULARITIES:
            raise ValueError(f"per is {per!r}; pass 'tensor' or 'row'")

        vars(self).update(name=name, _given=None)
        if scale is not None or zero_point is not None:
            given = self._check_given(scale, zero_point, asymmetric, per)
            asymmetric, per = given.has_zero_point, "tensor" if given.count == 1 else "row"
            vars(self).update(_given=given)
        elif asymmetric is None and name != AUTO:
            asymmetric = not self.signed
        vars(self).update(asymmetric=asymmetric, per=per)

    @property
    def bits(self) -> int:
        return _BITS[self._own_name()]

    @property
    def signed(self) -> bool:
        return not self._own_name().startswith("u")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest code."""
        return code_range(self.bits, self.signed)

    @property
    def scale(self) -> Tensor | None:
        """A float32 copy of the given scale, of shape [] or [rows]."""
        return None if self._given is None else _as_tensor(self._given.scale)

    @property
    def zero_point(self) -> Tensor | None:
        """An int32 copy of the zero point that goes with `scale`."""
        return None if self._given is None else _as_tensor(self._given.zero_point)

    @property
    def _follows_range(self) -> bool:
        """Whether an activation's stored range decides the scale."""
        return self.per == "tensor" and self._given is None

    def quantize(self, tensor: Tensor) -> Quantized:
        """The tensor's `.codes`, `.scale` and `.zero_point`, with `.dequantize()`.

        A row runs along the last axis, and there is one scale unless `per` is "row". Codes are int8
        or uint8, and int32 above 8 bits, as `int_linear` takes them.
        """
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"the values are a {kind}; pass a floating-point tensor")
        if not tensor.float().isfinite().all():
            raise ValueError("the tensor holds NaN or Inf, which has no code; replace those values")
        dims = max(tensor.dim() - 1, 0) if self.per == "row" else 0
        if self._given is None:
            ranges = quantizer.find_ranges(tensor, dims)
            scale, zero_point = quantizer.fit_scales(ranges, self.limits, bool(self.asymmetric))
        else:
            self._check_rows(tensor.shape[:dims].numel(), "the tensor")
            numbers = (self._given.scale, self._given.zero_point)
            scale, zero_point = (torch.tensor(array, device=tensor.device) for array in numbers)
        shape = (*tensor.shape[:dims], 1) if dims else ()
        found = quantizer.encode(tensor, scale.view(shape), zero_point.view(shape), self.limits)
        dtype = torch.int32 if self.bits > 8 else torch.int8 if self.signed else torch.uint8
        return found._replace(codes=found.codes.to(dtype))

    def _check_rows(self, rows: int, operand: str) -> None:
        if self._given is not None and self._given.count not in (1, rows):
            raise ValueError(
                f"the format {self.name!r} has {self._given.count} scales, but {operand} has "
                f"{rows} rows; give one scale, or one for each row"
            )

    def _with(self, name: str, per: str | None) -> "Format":
        """This format, which has no given scale, with another name and granularity. Traceable."""
        return format_of(_spell(name, {"asymmetric": self.asymmetric, "per": per}))

    def _own_name(self) -> str:
        if self.name == AUTO:
            raise ValueError(
                "the format 'auto' has no width until it meets a multiplier; name one, such as "
                "'int8', or take it from an Arithmetic's formats"
            )
        return self.name

    def _check_given(
        self, scale: Any, zero_point: Any, asymmetric: bool | None, per: str | None
    ) -> GivenScales:
        if scale is None:
            raise ValueError("a zero point is given without a scale; pass scale= too")
        if self.name == AUTO:
            raise ValueError("a scale is given for the format 'auto'; name one, such as 'int8'")
        if asymmetric and zero_point is None:
            raise ValueError("an asymmetric format is given a scale alone; pass zero_point= too")
        given = GivenScales(scale, zero_point, self.name, self.limits)
        if asymmetric is False and given.has_zero_point:
            raise ValueError(
                "asymmetric is false, but a zero point is given; leave one of them out"
            )
        if per == "tensor" and given.count > 1:
            raise ValueError(
                f"per is 'tensor', but {given.count} scales are given; give one, or leave per out"
            )
        if per == "row" and given.count == 1 and torch.as_tensor(scale).dim() == 0:
            raise ValueError(
                "per is 'row', but one scale is given; give one a row, or leave per out"
            )
        return given

    def _parameters(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        stated: dict[str, Any]
        if self._given is not None:
            zero_point = self.zero_point if self.asymmetric else None
            stated = {"scale": self.scale, "zero_point": zero_point}
        else:
            is_default = self.name != AUTO and self.asymmetric != self.signed
            stated = {"asymmetric": None if is_default else self.asymmetric, "per": self.per}
        return {key: value for key, value in stated.items() if value is not None}

    def _to_state(self) -> tuple[str, dict[str, Tensor]]:
        """What `Format(text, **tensors)` builds this from."""
        return (str(self), {}) if self._given is None else (self.name, self._parameters())

    def _identity(self) -> tuple[object, ...]:
        return self.name, self.asymmetric, self.per, self._given and self._given.digest

    def __eq__(self, other: object) -> bool:
        return (
            self._identity() == other._identity() if isinstance(other, Format) else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        """Text that parses back, unless each row has its own given scale."""
        if self._given is not None and self._given.count > 1:
            return f"{self.name}:scale=<{self._given.count} given {self._given.digest[:6]}>"
        stated = self._parameters()
        numbers = {key: stated[key].numpy()[()] for key in ("scale", "zero_point") if key in stated}
        return _spell(self.name, stated | numbers)

    def __repr__(self) -> str:
        return f"Format({str(self)!r})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Format":
        return self

    def __getstate__(self) -> tuple[int, str, dict[str, Any]]:
        text, tensors = self._to_state()
        return _PICKLE_VERSION, text, {key: tensor.numpy() for key, tensor in tensors.items()}

    def __setstate__(self, state: tuple[int, str, dict[str, Any]]) -> None:
        check_pickle_version("format", state[0], _PICKLE_VERSION)
        vars(self).update(vars(Format(state[1], **state[2])))


def format_of(value: Format | str) -> Format:
    """A Format, or the one that some text describes. Traceable."""
    if isinstance(value, Format):
        return value
    return tracing.from_text(_from_text, value) if isinstance(value, str) else Format(value)


def check_pickle_version(what: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"this {what} was pickled in format {version}, and this release reads up to format "
            f"{newest}; upgrade approx_linear"
        )


def _as_tensor(numbers: Any) -> Tensor:
    return torch.tensor(numbers, device="cpu").squeeze()


def _from_text(text: str) -> Format:
    return _remembered(text)


_remembered = lru_cache(maxsize=256)(Format)


def _spell(name: str, parameters: dict[str, Any]) -> str:
    items = [f"{key}={value!s}".lower() for key, value in parameters.items() if value is not None]
    return f"{name}:{','.join(items)}" if items else name


def _parse(text: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(text, str):
        raise TypeError(
            f"the format is {text!r:.80}; pass a Format, or text such as 'uint4:per=row'"
        )
    name, _, parameters = "".join(text.lower().split()).partition(":")
    if name != AUTO and name not in _BITS:
        raise ValueError(
            f"there is no format {name!r}; pass 'int{MIN_BITS}' to 'int{MAX_BITS}', "
            f"'uint{MIN_BITS}' to 'uint{MAX_BITS}', or 'auto' for the multiplier's own"
        )
    stated: dict[str, Any] = {}
    for item in filter(None, parameters.split(",")):
        key, _, value = item.partition("=")
        if key not in _PARAMETERS or not value:
            raise ValueError(
                f"the format {text!r} holds {item!r}; write key=value, with any of "
                f"{', '.join(_PARAMETERS)}"
            )
        if key in stated:
            raise ValueError(f"the format {text!r} sets {key} twice; set it once")
        stated[key] = _read_value(text, key, value)
    return name, stated


def _read_value(text: str, key: str, value: str) -> object:
    try:
        if key == "asymmetric":
            return {"true": True, "false": False}[value]
        return value if key == "per" else float(value)
    except (KeyError, ValueError):
        expected = "true or false" if key == "asymmetric" else f"a number, or pass {key}= to Format"
        raise ValueError(
            f"the format {text!r} sets {key} to {value}; set it to {expected}"
        ) from None
