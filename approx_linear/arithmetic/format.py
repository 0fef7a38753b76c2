"""The number format of one operand."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import blocks, quantizer, tracing
from approx_linear.arithmetic.blocks import PRESETS, UNSCALED, BlockQuantized, Scheme
from approx_linear.arithmetic.format_text import (
    AUTO,
    BITS,
    PARAMETERS,
    check_parameters,
    parse,
    spell,
)
from approx_linear.arithmetic.quantizer import Quantized
from approx_linear.arithmetic.scales import GivenScales
from approx_linear.formats.codes import code_range

_PICKLE_VERSION = 1
_GRANULARITIES = ("tensor", "row")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Format:
    """How an operand's real values become codes, as in `Format("uint8:per=row")`.

    The name is "int2" to "int16", "uint2" to "uint16", or "auto" for the multiplier's own width and
    sign; a scaled float, "e4m3", "e5m2", "e3m2", "e2m3" or "e2m1"; "mxfp8", "mxfp6", "mxfp4",
    "mxint8" or "nvfp4", which have their own blocks; or "float16", "bfloat16" or "float32", which
    have no scale. Each parameter may follow a colon, or be passed as a keyword:

    - `asymmetric`: whether there is a zero point. By default unsigned formats have one.
    - `per`: "tensor" for one scale, or "row" for one to each token, image or output channel. By
      default activations have one, and weights one a row.
    - `block`: in place of `per`, one scale for each so many values along K.
    - `scale`, `zero_point`: the numbers themselves, as one, one a row or [rows, blocks]. Nothing
      then calibrates or moves them, and a zero point that is left out is 0.
    """

    name: str
    asymmetric: bool | None
    """None only for "auto", where it follows the multiplier's sign."""
    per: str | None
    """None leaves it to the operand's role."""
    block: int | None
    _given: GivenScales | None

    def __init__(
        self,
        name: "str | Format" = AUTO,
        *,
        asymmetric: bool | None = None,
        per: str | None = None,
        block: int | None = None,
        scale: Any = None,
        zero_point: Any = None,
    ) -> None:
        keywords = dict(zip(PARAMETERS, (asymmetric, per, block, scale, zero_point), strict=True))
        name, stated = (name.name, name._parameters()) if isinstance(name, Format) else parse(name)
        for key, value in keywords.items():
            if value is None:
                continue
            if key in stated:
                raise ValueError(f"the format {name!r} sets {key} twice; set it once")
            stated[key] = value
        asymmetric, per, block, scale, zero_point = map(stated.get, PARAMETERS)
        if not isinstance(asymmetric, bool | None):
            raise TypeError(f"asymmetric is {asymmetric!r}; pass True or False")
        if per is not None and per not in _GRANULARITIES:
            raise ValueError(f"per is {per!r}; pass 'tensor' or 'row'")
        check_parameters(name, stated)

        block = PRESETS[name].block if name in PRESETS else block
        vars(self).update(name=name, block=block, asymmetric=asymmetric, _given=None)
        if scale is not None or zero_point is not None:
            given = self._check_given(scale, zero_point, asymmetric, per)
            asymmetric, per = given.has_zero_point, "tensor" if given.count == 1 else "row"
            per = per if self._takes_per else None
            vars(self).update(_given=given)
        elif asymmetric is None and name != AUTO:
            asymmetric = not self.signed
        vars(self).update(asymmetric=asymmetric, per=per)

    @property
    def bits(self) -> int:
        return BITS[self._scheme.element]

    @property
    def signed(self) -> bool:
        return not self._own_name().startswith("u")

    @property
    def is_float(self) -> bool:
        """Whether its codes are floats."""
        return "int" not in self._scheme.element

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest code of an integer format."""
        if self.is_float:
            raise ValueError(f"the codes of {self.name!r} are floats; ask an integer format")
        return code_range(self.bits, self.signed)

    @property
    def scale(self) -> Tensor | None:
        """A float32 copy of the given scale, of shape [], [rows] or [rows, blocks]."""
        return None if self._given is None else self._given.shaped(self._given.scale)

    @property
    def zero_point(self) -> Tensor | None:
        """An int32 copy of the zero point that goes with `scale`."""
        return None if self._given is None else self._given.shaped(self._given.zero_point)

    @property
    def _follows_range(self) -> bool:
        """Whether an activation's stored range decides the scale."""
        return self.per == "tensor" and self._given is None

    @property
    def _takes_per(self) -> bool:
        """Whether it has a scale for a whole row or tensor. NVFP4 has one above its blocks'."""
        return self.name == "nvfp4" or (self.block is None and self.name not in UNSCALED)

    @property
    def _varies_by_row(self) -> bool:
        return self.per == "row" or self.block is not None

    @property
    def _is_plain(self) -> bool:
        """Whether it is integers without blocks, which the kernels quantise themselves."""
        return self.block is None and "int" in self.name

    @property
    def _scheme(self) -> Scheme:
        rule = "range" if self.block is not None and self._given is None else "given"
        return PRESETS.get(self.name) or Scheme(
            self._own_name(), rule, self.block, bool(self.asymmetric)
        )

    def quantize(self, tensor: Tensor) -> Quantized | BlockQuantized:
        """The tensor's `.codes`, `.scale` and `.zero_point`, with `.dequantize()`.

        A row runs along the last axis, and there is one scale unless `per` is "row". Codes are int8
        or uint8, and int32 above 8 bits, as `int_linear` takes them. Those of a narrow float are
        its bit patterns in uint8. Blocks run along the last axis, and have scales [..., blocks].
        """
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"the values are a {kind}; pass a floating-point tensor")
        if not tensor.float().isfinite().all():
            raise ValueError("the tensor holds NaN or Inf, which has no code; replace those values")
        if self.block is not None and tensor.dim() == 0:
            raise ValueError(
                f"the tensor is one number; give it an axis for the blocks of '{self}'"
            )
        scales, leading = self._scales(tensor), max(tensor.dim() - 1, 0)
        found: Quantized | BlockQuantized
        if self._is_plain:
            found = quantizer.encode(tensor, scales[0], scales[1], self.limits)
        else:
            rows = tensor.reshape(*tensor.shape[:leading], tensor.shape[leading:].numel())
            found = blocks.quantize(rows, self._scheme, scales)
            found = found._replace(codes=found.codes.reshape(tensor.shape))
            if self.block is None and scales:
                found = found._replace(scale=scales[0], zero_point=scales[1])
        if self.is_float:
            return found
        dtype = torch.int32 if self.bits > 8 else torch.int8 if self.signed else torch.uint8
        return found._replace(codes=found.codes.to(dtype))

    def _scales(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """The scale and the zero point that are known before any block is, as [] or [..., n]."""
        rows = tensor.shape[:-1]
        if self._given is not None:
            self._check_rows(rows.numel(), "the tensor", tensor.shape[-1:].numel())
            numbers = (self._given.scale, self._given.zero_point)
            found = tuple(torch.tensor(array, device=tensor.device) for array in numbers)
            return tuple(s.view((*rows, -1) if self._given.count > 1 else ()) for s in found)
        if not self._takes_per:
            return ()
        dims = len(rows) if self.per == "row" else 0
        found = blocks.fit_scales(quantizer.find_ranges(tensor, dims), self._scheme)
        return tuple(s.view((*rows, 1) if dims else ()) for s in found)

    def _check_rows(self, rows: int, operand: str, depth: int | None = None) -> None:
        given = self._given
        if given is None or given.count == 1:
            return
        if self._takes_per and given.count != rows:
            raise ValueError(
                f"the format {self.name!r} has {given.count} scales, but {operand} has "
                f"{rows} rows; give one scale, or one for each row"
            )
        if not self._takes_per:
            assert self.block is not None
            shape = (rows, given.shape[1] if depth is None else -(-depth // self.block))
            if given.shape != shape:
                raise ValueError(
                    f"the format {self.name!r} has scales of shape {list(given.shape)}, but "
                    f"{operand} needs {list(shape)}; give one for each row and block"
                )

    def _with(self, name: str, per: str | None) -> "Format":
        """This format, which has no given scale, with another name and granularity. Traceable."""
        if name in UNSCALED or (name in PRESETS and not self._takes_per):
            return format_of(name)
        block = None if name in PRESETS else self.block
        stated = {"asymmetric": self.asymmetric, "per": None if block else per, "block": block}
        return format_of(spell(name, stated))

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
        limits = (0, 0) if self.is_float else self.limits
        given = GivenScales(scale, zero_point, self.name, limits, not self._takes_per)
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
        stated["block"] = None if self.name in PRESETS else self.block
        return {key: value for key, value in stated.items() if value is not None}

    def _to_state(self) -> tuple[str, dict[str, Tensor]]:
        """What `Format(text, **tensors)` builds this from."""
        if self._given is None:
            return str(self), {}
        tensors = self._parameters()
        return spell(self.name, {"block": tensors.pop("block", None)}), tensors

    def _identity(self) -> tuple[object, ...]:
        given = self._given and (self._given.digest, self._given.shape)
        return self.name, self.asymmetric, self.per, self.block, given

    def __eq__(self, other: object) -> bool:
        return (
            self._identity() == other._identity() if isinstance(other, Format) else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        """Text that parses back, unless each row has its own given scale."""
        if self._given is not None and self._given.count > 1:
            scale = f"<{self._given.count} given {self._given.digest[:6]}>"
            return spell(self.name, {"block": self._parameters().get("block"), "scale": scale})
        stated = self._parameters()
        numbers = {key: stated[key].numpy()[()] for key in ("scale", "zero_point") if key in stated}
        return spell(self.name, stated | numbers)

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


def _from_text(text: str) -> Format:
    return _remembered(text)


_remembered = lru_cache(maxsize=256)(Format)
