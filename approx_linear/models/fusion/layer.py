"""A frozen layer as one call of the fused operator, which sees a convolution with channels last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from approx_linear.arithmetic import Format, Operand
from approx_linear.arithmetic.fusing import Norm
from approx_linear.arithmetic.scales import Scales
from approx_linear.formats.codes import is_wide
from approx_linear.functional import operators
from approx_linear.functional.contraction import bind
from approx_linear.functional.geometry import arrange_conv
from approx_linear.functional.settings import Settings
from approx_linear.functional.window import Window
from approx_linear.models.fusion.obstacles import axes_of
from approx_linear.nn.ranges import scales_of_ranges


class Quantiser(NamedTuple):
    """An input's one scale and zero point, as numbers. Equal quantisers give equal codes."""

    name: str
    scale: float
    zero_point: int


class Frozen(NamedTuple):
    """All that the fused operator needs of a layer, or of several that share their input."""

    layers: tuple[nn.Module, ...]
    settings: Settings
    quantiser: Quantiser
    x_format: Format
    x_scales: Scales
    w: Operand
    """Codes [N, C / groups, kH, kW], with a scale for each row."""
    bias: Tensor | None
    axes: int
    """Those of the convolution. A linear layer has none."""
    window: Window

    @property
    def takes_codes(self) -> bool:
        return not is_wide(self.settings.arithmetic.effective_multiplier.bits)

    def with_norm(self, norm: Norm) -> "Frozen":
        assert self.w.scale is not None
        scale, bias = norm.fold(self.w.scale, self.bias)
        return self._replace(w=self.w._replace(scale=scale), bias=bias)


def frozen_of(layer: Any, bias: Tensor | None) -> Frozen:
    """Of a layer that can be fused."""
    state, axes = layer._approx, axes_of(layer)
    assert axes is not None
    arithmetic, frozen = state.effective.arithmetic, state.weight_codes
    w_format, w_scales, codes = frozen.format, frozen.scales, frozen.codes
    format = arithmetic.formats[0]
    if format._given is None:
        scales = scales_of_ranges(layer.ranges.to(codes.device), arithmetic)[0]
    else:
        scales = format._given.on(codes.device)
    assert scales is not None
    quantiser = Quantiser(format.name, float(scales[0]), 0 if scales[1] is None else int(scales[1]))

    window: Any = Window()
    if axes:
        sizes = (layer.stride, layer.padding, layer.dilation, layer.groups)
        window = arrange_conv(axes, layer.weight, layer.weight, None, *sizes).window
    else:
        codes = codes[:, :, None, None]
    bias = None if bias is None else bias.detach()
    bias = bias if state.adjustment is None else state.adjustment.shift(bias, codes)
    w = Operand(codes, w_format, w_scales[0], w_scales[1], codes)
    window = window._replace(channels_last=True)
    return Frozen((layer,), state.effective, quantiser, format, scales, w, bias, axes, window)


def joined(parts: Sequence[Frozen]) -> Frozen | None:
    """Linear layers of one input as a single one, if they differ only in their weights."""

    def kind(part: Frozen) -> object:
        m, lacks = part.settings.arithmetic.effective_multiplier, (part.bias, part.w.zero_point)
        formats = part.quantiser, part.w.format
        return m._circuit, part.settings.kernel, formats, [each is None for each in lacks]

    def join(tensors: Sequence[Any]) -> Any:
        return None if tensors[0] is None else torch.cat(list(tensors))

    if any(kind(part) != kind(parts[0]) for part in parts):
        return None
    columns = ((p.w.codes, p.w.scale, p.w.zero_point, p.bias) for p in parts)
    codes, scale, zero_point, bias = map(join, zip(*columns, strict=True))
    w = Operand(codes, parts[0].w.format, scale, zero_point, codes)
    layers = tuple(layer for part in parts for layer in part.layers)
    return parts[0]._replace(layers=layers, w=w, bias=bias)


class FusedLayer:
    def __init__(self, frozen: Frozen, dtype: torch.dtype, tail: operators.Tail) -> None:
        self.frozen, self.dtype, self.tail = frozen, dtype, tail
        self._bound: operators.Bound | None = None
        self._by_input: dict[torch.Size, tuple[tuple[int, ...], Tensor | None]] = {}
        self._terms: dict[torch.Size, Tensor] = {}

    def run(self, x: Tensor, residual: Tensor | None, non_finite: Tensor) -> list[Tensor]:
        """From values or codes in the layer's own shape, to what the tail keeps of its output."""
        frozen, tail, images = self.frozen, self.tail, self._as_images(x)
        bound = self._bound or self._bind(images)
        shape, terms = self._by_input.get(x.shape) or self._prepare(x.shape, images, bound)
        dtype, larger = self.dtype, None
        if residual is not None:
            if residual.shape != shape and torch.broadcast_shapes(residual.shape, shape) == shape:
                residual = residual.expand(shape)
            if residual.shape == shape:
                tail = operators.Tail(self._as_images(residual), *tail[1:])
            else:
                dtype, tail, larger = torch.float32, operators.Tail(), residual
        arguments = (frozen.bias, frozen.window, dtype, terms, tail, non_finite)
        outputs = operators.fused(bound, images, *arguments)
        outputs = outputs if frozen.axes == 2 else [out.view(shape) for out in outputs]
        return outputs if larger is None else self._apply_tail(outputs[0] + larger, non_finite)

    def _apply_tail(self, total: Tensor, non_finite: Tensor) -> list[Tensor]:
        """What the operator does after the add, which it cannot broadcast to a larger residual."""
        _, activation, keeps_values, format, scales = self.tail
        non_finite += (total * 0).sum()
        values = activation(total)
        outputs = [values.to(self.dtype)] if keeps_values else []
        if format is not None:
            codes = operators.quantize(Operand(values.reshape(1, -1), format, *scales))
            outputs.append(codes.view(values.shape))
        return outputs

    def _as_images(self, x: Tensor) -> Tensor:
        axes = self.frozen.axes
        return x if axes == 2 else x.unsqueeze(2) if axes else x.reshape(-1, x.shape[-1], 1, 1)

    def _bind(self, images: Tensor) -> operators.Bound:
        frozen = self.frozen
        bound = bind(Operand(images, frozen.x_format, *frozen.x_scales), frozen.w, frozen.settings)
        # Only binding counts products towards the proof that would speed the multiplier up.
        circuit = frozen.settings.arithmetic.effective_multiplier._circuit
        if not (images.is_cpu and circuit.products_before_proof):
            self._bound = bound
        return bound

    def _prepare(
        self, size: torch.Size, images: Tensor, bound: operators.Bound
    ) -> tuple[tuple[int, ...], Tensor | None]:
        """The output's shape, and the expanded weight, which all sizes with one tile share."""
        frozen, window = self.frozen, self.frozen.window
        channels, features, *taps = frozen.w.values.shape
        if not frozen.axes and size[-1] != features:
            raise ValueError(f"the input has {size[-1]} features, but the layer takes {features}")
        axes = zip(images.shape[2:], taps, *window[:4], strict=True)
        pixels = [(n + a + b - (k - 1) * gap - 1) // step + 1 for n, k, step, gap, a, b in axes]
        shape = (
            (size[0], channels, *pixels[-frozen.axes :]) if frozen.axes else (*size[:-1], channels)
        )
        if images.is_cuda and torch.cuda.is_current_stream_capturing():
            return shape, None  # Nothing would be expanded until the graph is replayed.
        with torch.inference_mode(False):
            terms = operators.expand_weight(bound, images, window, self.dtype)
        shared = self._terms.setdefault(terms.shape, terms) if terms.numel() else None
        self._by_input[size] = shape, shared
        return shape, shared
