"""TFLite's operators that multiply. Each is a site, whose formats the file has fixed."""

from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic, Format, Operand, resolve
from approx_linear.formats.codes import is_wide
from approx_linear.functional.contraction import bind
from approx_linear.functional.settings import Settings
from approx_linear.functional.window import Window
from approx_linear.nn import ApproxModule
from approx_linear.nn.intercept import is_intercepted, unintercepted
from approx_linear.nn.observers import Observation
from approx_linear.nn.state import LayerState
from approx_linear.tflite.fixed_point import Target, rescale, split_factor

_FORMAT_FIELDS = ("input_format", "weight_format")
_EXACT = Settings(Arithmetic("exact_int8"))


class IntegerLayer(ApproxModule):
    """Codes in and codes out. The circuit gets the stored codes, and all else is exact."""

    weight: Tensor
    """int8, with the outputs first and the input's channels last."""
    bias: Tensor
    """int32, in units of the input's scale times the weight's."""
    constant: Tensor
    """The terms of the zero points that do not depend on the input."""
    unit: Tensor
    """The bits of a float64, which `model.half()` thus leaves alone: what 1 in a sum stands for."""

    window: Window | None = None

    def __init__(
        self, weight: Tensor, bias: Tensor, formats: tuple[Format, Format], target: Target
    ) -> None:
        super().__init__()
        (x_scale, x_zero), (w_scale, w_zero) = map(_numbers, formats)
        self.stored_formats, self.target = formats, target
        self.zero_points = int(x_zero), int(w_zero.flatten()[0])
        centred = weight.flatten(1).long() - self.zero_points[1]
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("bias", bias)
        self.register_buffer("constant", -self.zero_points[0] * centred.sum(1))
        unit = (x_scale.double() * w_scale.double()).expand(len(weight)).contiguous()
        self.register_buffer("unit", unit.view(torch.int64))
        self._init_approx()

    def _configured(self, options: dict[str, Any]) -> LayerState:
        """Whatever the multiplier, or the Arithmetic, the formats stay those of the file."""
        given = resolve(options.get("multiplier", "exact"))
        for field, stored in zip(_FORMAT_FIELDS, self.stored_formats, strict=True):
            stated = options.get(field, getattr(given, field, None))
            if stated is not None and Format(stated) not in (stored, Format(stored.name)):
                raise ValueError(
                    f"{field} is '{stated}', but the TFLite file fixes it as '{stored}'; leave "
                    f"{field} out"
                )
        m = given.multiplier if isinstance(given, Arithmetic) else given
        if m.name != "exact" and (m.is_float or not all(m.signs) or min(m.bits) < 8):
            raise ValueError(
                f"{m.name!r} cannot take the int8 codes of a TFLite model; choose a signed integer "
                "multiplier of 8 bits or more, or wrap an unsigned one with .sign_magnitude()"
            )
        formats = dict(zip(_FORMAT_FIELDS, self.stored_formats, strict=True))
        return super()._configured(options | formats)

    def _is_exact(self) -> bool:
        x, w = self.stored_formats
        return self.arithmetic == Arithmetic("exact", input_format=x, weight_format=w)

    def _accumulate(self, codes: Tensor) -> Tensor:
        """The accumulators with the bias, as int64 with the channel last."""
        if is_intercepted():
            return unintercepted(self._accumulate, codes)
        state, observers = self._approx, self._observers
        is_exact = any(observer.in_float for observer in observers)
        sums = self._sums(codes, self.weight, _EXACT if is_exact else state.effective)
        if self.zero_points[1]:  # Only a fully connected layer's weight may have one.
            sums -= self.zero_points[1] * codes.sum(-1, keepdim=True)
        bias = self.constant + self.bias
        if not is_exact and state.adjustment is not None and state.adjustment.offset is not None:
            bias += self._steps(state.adjustment.offset)
        sums += bias
        return self._observed(codes, sums) if observers else sums

    def _sums(self, x: Tensor, w: Tensor, settings: Settings) -> Tensor:
        window = self.window
        if is_wide(settings.arithmetic.effective_multiplier.bits):
            x, w = x.to(torch.int16), w.to(torch.int16)
        x, w = self._channels_first(x), self._channels_first(w)
        if window is not None:  # The padding is a real zero, whose code is the zero point.
            x = window.pad(x, self.zero_points[0])
            window = window._replace(padding_before=(0, 0), padding_after=(0, 0))
        operands = map(Operand, (x, w), self.stored_formats)
        sums = bind(next(operands), next(operands), settings).run(x, None, window, torch.int64)
        return sums if window is None else sums.movedim(1, -1)

    def _observed(self, codes: Tensor, sums: Tensor) -> Tensor:
        """Shows the product to the observers in real values, and takes over what they add."""
        operands = []
        for stored, format in zip((codes, self.weight), self.stored_formats, strict=True):
            scale, zero_point = (n.to(codes.device).view(-1) for n in _numbers(format))
            steps = self._channels_first(stored).int() - zero_point[0]
            values = steps * scale.view(-1, *[1] * (steps.dim() - 1))
            operands.append(Operand(values, format, scale, zero_point))
        unit = self.unit.view(torch.float64)
        bias, before = (self.bias * unit).float(), (sums * unit).float()
        out, m = before.clone(), self._approx.effective.arithmetic.effective_multiplier
        seen = Observation(
            operands[0], operands[1], bias, self.window, m, self._channels_first(out)
        )
        for observer in self._observers:
            observer.callback(self, seen)
        return sums + self._steps(out - before)

    def _steps(self, values: Tensor) -> Tensor:
        return (values / self.unit.view(torch.float64)).round().long()

    def _channels_first(self, tensor: Tensor) -> Tensor:
        return tensor if self.window is None else tensor.movedim(-1, 1)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, {super().extra_repr()}"


class Conv2d(IntegerLayer):
    """CONV_2D and DEPTHWISE_CONV_2D."""

    mantissa: Tensor
    exponent: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        formats: tuple[Format, Format],
        output_scale: float,
        target: Target,
        window: Window,
    ) -> None:
        super().__init__(weight, bias, formats, target)
        self.window = window._replace(channels_last=True)
        factors = (self.unit.view(torch.float64) / output_scale).tolist()
        mantissas, exponents = zip(*map(split_factor, factors), strict=True)
        self.register_buffer("mantissa", torch.tensor(mantissas))
        self.register_buffer("exponent", torch.tensor(exponents))

    def forward(self, codes: Tensor) -> Tensor:
        return self.target.codes(rescale(self._accumulate(codes), self.mantissa, self.exponent))


class FullyConnected(IntegerLayer):
    factor: Tensor
    """The bits of a float64. This one reference kernel rounds once, from a product of doubles."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        formats: tuple[Format, Format],
        output_scale: float,
        target: Target,
        keeps_axes: bool,
    ) -> None:
        super().__init__(weight, bias, formats, target)
        self.keeps_axes = keeps_axes
        factor = self.unit.view(torch.float64) / output_scale
        self.register_buffer("factor", factor.view(torch.int64))

    def forward(self, codes: Tensor) -> Tensor:
        depth = self.weight.shape[1]
        rows = codes if self.keeps_axes else codes.reshape(codes.numel() // depth, depth)
        steps = self._accumulate(rows) * self.factor.view(torch.float64)
        whole = steps.trunc()
        return self.target.codes(whole + (2 * (steps - whole)).trunc())  # Ties go away from zero.


def _numbers(format: Format) -> tuple[Tensor, Tensor]:
    scale, zero_point = format.scale, format.zero_point
    assert scale is not None
    assert zero_point is not None
    return scale, zero_point
