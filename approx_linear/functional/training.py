"""The commonest call of a layer in training, in three operators of csrc/ops/training.h.

It gives what contraction.py would. A training step of a small model waits for the host, and that
path spends most of its time on Python that finds the same answers at every call.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from approx_linear.arithmetic.tracing import native, native_accumulator
from approx_linear.formats.codes import is_wide
from approx_linear.functional.contraction import (
    Contraction,
    ContractionFunction,
    bias_gradient,
    is_batched,
    is_recorded,
    output_dtype,
)
from approx_linear.functional.gradients.elements import laid_out
from approx_linear.functional.gradients.estimators import resolve
from approx_linear.functional.gradients.mapped import weight_gradient
from approx_linear.functional.operators import raise_if_out_of_memory
from approx_linear.functional.settings import Settings
from approx_linear.functional.window import Window, is_planar

# Nothing traces these calls, so they go without their Python wrappers.
_OPS = torch.ops.approx_linear
_fit_and_multiply = _OPS.fit_and_multiply.default._op
_dequantize_both, _mask_both = _OPS.dequantize_both.default._op, _OPS.mask_both.default._op
_convolution_backward = torch.ops.aten.convolution_backward.default._op
_count_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing

_PLAIN = (Tensor, nn.Parameter)
_NO_WINDOW = Window((), (), (), ())


class Shortcut(NamedTuple):
    """What a layer's settings come to on one device."""

    arguments: tuple[object, ...]
    formats: tuple[str, str]
    has_zero_points: tuple[bool, bool]
    is_straight: bool
    """Whether the gradient is "ste"."""


_known: weakref.WeakKeyDictionary[Settings, dict[torch.device, Shortcut | None]] = (
    weakref.WeakKeyDictionary()
)


def multiply(
    contraction: Contraction, settings: Settings, ranges: Tensor | None, momentum: float
) -> Tensor | None:
    """The output of an eager call with gradients, or None if it is not of the common kind."""
    x, w, bias, window, restore = contraction
    if type(x) not in _PLAIN or type(w) not in _PLAIN or _count_modes() or _is_tracing():
        return None
    device, by_device = x.device, _known.get(settings) or _known.setdefault(settings, {})
    if device not in by_device:
        by_device[device] = _shortcut_of(settings, device)
    shortcut = by_device[device]
    if (
        shortcut is None
        or not (w.dim() == 2 if window is None else is_planar(window))
        or w.device != device
        or (ranges is not None and ranges.device != device)
        or not is_recorded(x, w, bias)
        or (dtype := output_dtype(x, w)) is torch.float64
    ):
        return None
    out: Tensor = _record(x, w, bias, (shortcut, settings, ranges, momentum, window, dtype))
    return out if restore is None else restore(out)


def _shortcut_of(settings: Settings, device: torch.device) -> Shortcut | None:
    arithmetic = settings.arithmetic
    formats, m = arithmetic._formats, arithmetic._effective
    if formats is None or arithmetic._is_blocked or is_wide(m.bits) or device.type == "meta":
        return None
    x, w = formats
    if x._given is not None or w._given is not None:
        return None
    rules = [rule for f in formats for rule in (f.name, bool(f.asymmetric), f.per == "row")]
    adder = native_accumulator(arithmetic._modelled, m, device)
    return Shortcut(
        (*rules, *native(m, device), settings.kernel_index, *adder),
        (x.name, w.name),
        (bool(x.asymmetric), bool(w.asymmetric)),
        resolve(settings.gradient, m).name == "ste",
    )


class _ShortcutFunction(torch.autograd.Function):
    """Saves what `ContractionFunction` does, whose backward pass serves the other gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, call: Any) -> Tensor:
        ctx.shortcut, ctx.settings, ranges, momentum, ctx.window, dtype = call
        arguments, _, (x_has_zero, w_has_zero), _ = call[0]
        try:
            found: list[Tensor] = _fit_and_multiply(
                x, w, bias, ranges, momentum, *arguments, dtype, *ctx.window or _NO_WINDOW
            )
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise
        x_zero, w_zero = found[3] if x_has_zero else None, found[-1] if w_has_zero else None
        ctx.save_for_backward(x, found[1], x_zero, w, found[2], w_zero)
        return found[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (_, formats, _, is_straight), window = ctx.shortcut, ctx.window
        needs_x, needs_w, needs_bias, _ = ctx.needs_input_grad
        if (
            not (is_straight and needs_w)
            or (window is not None and window.padding_before != window.padding_after)
            or type(grad) is not Tensor
            or torch.is_grad_enabled()
            or is_compiling()
            or _count_modes()
            or is_batched(grad)
        ):
            return ContractionFunction.backward(ctx, grad)[:4]
        saved = ctx.saved_tensors
        try:
            x, w = _dequantize_both(*saved, *formats, grad.dtype)
            if window is None:
                grad_x, grad_w = grad @ w if needs_x else None, weight_gradient(grad, x)
            else:
                stride, dilation, padding, _, groups, _ = window
                sizes = (stride, padding, dilation, False, (0, 0), groups, (needs_x, True, False))
                grad_x, grad_w, _ = _convolution_backward(grad, x, w, None, *sizes)
            grad_x = None if grad_x is None else laid_out(grad_x, saved[0])
            grad_w = laid_out(grad_w, saved[3])
            _mask_both(*saved, *formats, grad_x, grad_w)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise
        return grad_x, grad_w, bias_gradient(grad, window) if needs_bias else None, None


# `apply` without its Python wrapper, which serves only the transforms that `is_recorded` refuses.
_record: Any = super(torch.autograd.Function, _ShortcutFunction).apply
