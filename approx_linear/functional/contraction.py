"""The general path from real operands to a native operator, and back for their gradients.

linear.py, conv.py and matmul.py only arrange their arguments as a `Contraction`. A function then
hands it to `contract`, and so does a layer, with the scales and codes that it has stored.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import functional as F

from approx_linear.arithmetic import Arithmetic, Format, Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional import blocks, gradients, lowering, operators
from approx_linear.functional.settings import Settings
from approx_linear.functional.window import AnyWindow, Transposed, is_planar, swap_channels
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import ExactFloat

# With more rows than this, torch's matmul is faster than the reduce kernel on exact floats.
_MOST_EXACT_ROWS = 4
_PLAIN = (Tensor, nn.Parameter)


class Contraction(NamedTuple):
    """A call's tensors as the operators take them.

    These are x[..., K] and w[N, K]; or x[G, M, K] and w[G, N, K]; or, with a window, x[B, C, H, W]
    and w[N, C / groups, kH, kW], each with a depth before its height if the window has three axes.
    """

    x: Tensor
    w: Tensor
    bias: Tensor | None = None
    window: AnyWindow | None = None
    restore: Callable[[Tensor], Tensor] | None = None
    """From the operator's output to what the caller expects, where those differ."""


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class takes a second."""
    return hasattr(type(tensor), "redistribute")


def check_whole(contraction: Contraction) -> None:
    x, w = contraction.x, contraction.w
    if (type(x) not in _PLAIN and is_distributed(x)) or (
        type(w) not in _PLAIN and is_distributed(w)
    ):
        raise NotImplementedError(
            "an operand is a DTensor, and approximate products do not support tensor parallelism, "
            "which would split their scales and sums; shard with fully_shard, and call the "
            "module that it was applied to"
        )


def contract(contraction: Contraction, settings: Settings) -> Tensor:
    check_whole(contraction)
    x, w = operands_of(contraction, settings.arithmetic)
    out = multiply(x, w, contraction.bias, contraction.window, settings)
    return out if contraction.restore is None else contraction.restore(out)


def operands_of(
    contraction: Contraction,
    arithmetic: Arithmetic,
    x_scales: Scales | None = None,
    w_scales: Scales | None = None,
    w_codes: Tensor | None = None,
) -> tuple[Operand, Operand]:
    """Both operands with their scales: those passed, or else their formats', or else their own."""
    x, w, _, window, _ = contraction
    formats = arithmetic._formats
    if formats is None:
        return Operand(x), Operand(w)
    if arithmetic._is_blocked and isinstance(window, Transposed):
        w_scales = w_codes = None  # Its blocks depend on which taps reach an output.
    if x_scales is None:
        x_scales = scales_of(x, formats[0], x.dim() - 1 if window is None else 1, "the input")
    if w_scales is None:
        w_scales = scales_of(w, formats[1], 2 if w.dim() == 3 else 1, "the weight")
    return Operand(x, formats[0], *x_scales), Operand(w, formats[1], *w_scales, w_codes)


def scales_of(values: Tensor, format: Format, row_dims: int, name: str) -> Scales:
    """The format's given scales, or those that fit the values. `row_dims` dimensions count rows."""
    dims = row_dims if format.per == "row" else 0
    if format._given is None:
        return operators.scales(values, dims, format)
    if format._varies_by_row:
        format._check_rows(values.shape[:row_dims].numel(), name, values.shape[row_dims:].numel())
    return format._given.on(values.device)


def multiply(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    window: AnyWindow | None,
    settings: Settings,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Runs the operator, and records it for autograd. By default `dtype` is the operands'."""
    if dtype is None:
        dtype = output_dtype(x.values, w.values)
    if settings.arithmetic._is_blocked:
        is_recorded(x.values, w.values, bias)  # It refuses a tangent.
        return blocks.multiply(x, w, bias, window, settings, dtype)
    if x.format is None or dtype is torch.float64:
        x, w = cast(x, dtype), cast(w, dtype)
        if x.format is None and _suits_torch(settings, x.values, w.values, window):
            return multiply_exactly(x.values, w.values, bias, window)
    if is_recorded(x.values, w.values, bias):
        stored = (x.scale, x.zero_point, w.scale, w.zero_point, w.codes)
        record = ContractionFunction.apply if is_compiling() else _record
        out: Tensor = record(x.values, w.values, bias, *stored, window, settings, dtype)
        return out
    return _run(x, w, bias, window, settings, dtype)


def _run(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    window: AnyWindow | None,
    settings: Settings,
    dtype: torch.dtype,
) -> Tensor:
    if window is None or is_planar(window):
        return bind(x, w, settings).run(x.values, bias, window, dtype)
    return lowering.convolve(x, w, bias, window, settings, dtype)


def is_recorded(x: Tensor, w: Tensor, bias: Tensor | None = None) -> bool:
    """Whether autograd must hear of a contraction of these."""
    if forward_ad._current_level >= 0:  # The operators would drop a tangent without a word.
        raise NotImplementedError(
            "approximate products have no forward-mode derivative; use backward() instead"
        )
    if not torch.is_grad_enabled():
        return False
    if torch._C._are_functorch_transforms_active() and any(map(_needs_gradient, (x, w, bias))):
        raise NotImplementedError(
            "approximate products give no gradients under vmap and the other transforms of "
            "torch.func; use a loop and backward(), or run vmap under torch.no_grad()"
        )
    return x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)


def _needs_gradient(tensor: Tensor | None) -> bool:
    """vmap's wrapper never says that it does, whatever it wraps."""
    functorch = torch._C._functorch
    while tensor is not None and not tensor.requires_grad:
        is_wrapped = functorch.is_functorch_wrapped_tensor(tensor)
        tensor = functorch.get_unwrapped(tensor) if is_wrapped else None
    return tensor is not None


def check_first_order(m: Multiplier) -> None:
    """For a backward pass, which autograd records only if it is to be differentiated."""
    if torch.is_grad_enabled() and not isinstance(m._circuit, ExactFloat):
        raise RuntimeError(
            f"a product by {m.name!r} has no second derivative; drop create_graph=True, or "
            "keep this layer in float"
        )


def is_batched(tensor: Tensor) -> bool:
    """Whether it is under vmap, or under the older one of `is_grads_batched`."""
    functorch = torch._C._functorch
    return bool(functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor))


def check_unbatched(grad: Tensor) -> None:
    """For quantised operands, whose gradients are masked in place."""
    if not is_compiling() and is_batched(grad):
        raise NotImplementedError(
            "quantised products give no gradients under vmap, which is_grads_batched=True and "
            "vectorize=True use too; run one backward pass for each gradient"
        )


def multiply_exactly(x: Tensor, w: Tensor, bias: Tensor | None, window: AnyWindow | None) -> Tensor:
    """The same contraction by torch's own float kernels."""
    if window is None:
        return F.linear(x, w, bias) if w.dim() == 2 else x @ w.mT
    is_volume = len(window.stride) == 3
    if isinstance(window, Transposed):
        transposed = F.conv_transpose3d if is_volume else F.conv_transpose2d
        sizes = (window.stride, window.padding, window.output_padding)
        w = swap_channels(w, window.groups)
        return transposed(x, w, bias, *sizes, window.groups, window.dilation)
    before, after = window.padding_before, window.padding_after
    if before != after:  # torch pads evenly, and "same" puts any odd pixel last.
        x = F.pad(
            x, [n for b, a in zip(before[::-1], after[::-1], strict=True) for n in (0, a - b)]
        )
    convolve = F.conv3d if is_volume else F.conv2d
    return convolve(x, w, bias, window.stride, before, window.dilation, window.groups)


class ContractionFunction(torch.autograd.Function):
    """Saves what a float layer would, and the scales, which nobody may change afterwards.

    Autograd sees only the tensors that are arguments themselves, so the operands come in pieces.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        x_scale: Tensor | None,
        x_zero_point: Tensor | None,
        w_scale: Tensor | None,
        w_zero_point: Tensor | None,
        w_codes: Tensor | None,
        window: AnyWindow | None,
        settings: Settings,
        dtype: torch.dtype,
    ) -> Tensor:
        saved = (x, x_scale, x_zero_point, w, w_scale, w_zero_point)
        ctx.save_for_backward(*saved)
        ctx.settings, ctx.window = settings, window
        return _run(*_assemble(settings, saved, w_codes), bias, window, settings, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings, window = ctx.settings, ctx.window
        m = settings.arithmetic.effective_multiplier
        check_first_order(m)
        needs_x, needs_w, needs_bias = (*ctx.needs_input_grad, False)[:3]
        grad_x = grad_w = None
        if needs_x or needs_w:
            x, w = _assemble(settings, ctx.saved_tensors, None)
            if x.format is not None:
                check_unbatched(grad)
            needs = (needs_x, needs_w)
            grad_x, grad_w = gradients.backward(grad, x, w, window, m, settings.gradient, needs)
        return grad_x, grad_w, bias_gradient(grad, window) if needs_bias else None, *[None] * 8


def bias_gradient(grad: Tensor, window: AnyWindow | None) -> Tensor:
    if window is not None:
        return grad.sum((0, *range(2, grad.dim())))
    return grad.sum(tuple(range(grad.dim() - 1))) if grad.dim() > 1 else grad


# `apply` without its Python wrapper, which serves only the transforms that `is_recorded` refuses.
_record: Any = super(torch.autograd.Function, ContractionFunction).apply


def output_dtype(x: Tensor, w: Tensor) -> torch.dtype:
    """The operands' dtype, or autocast's."""
    dtype = x.dtype
    if not dtype.is_floating_point:
        raise ValueError(
            f"the input is {dtype}; convert it to a floating-point dtype with .to(), or give codes "
            "to int_linear"
        )
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and torch.float64 not in (dtype, w.dtype):
        return torch.get_autocast_dtype(device)
    if w.dtype is not dtype:
        raise ValueError(
            f"the input is {dtype} and the weight {w.dtype}; convert both to one floating-point "
            "dtype with .to()"
        )
    return dtype


def cast(operand: Operand, dtype: torch.dtype) -> Operand:
    """A float multiplier reads values of the output's dtype. Quantising is done in float32."""
    values = operand.values
    if operand.format is None:
        return operand if values.dtype is dtype else Operand(values.to(dtype))
    return operand._replace(values=values.float()) if dtype is torch.float64 else operand


def _suits_torch(settings: Settings, x: Tensor, w: Tensor, window: AnyWindow | None) -> bool:
    """Whether torch's own kernels give this contraction, and sooner."""
    is_exact = isinstance(settings.arithmetic.effective_multiplier._circuit, ExactFloat)
    if settings.kernel is not None or not is_exact or settings.arithmetic._modelled is not None:
        return False
    if window is not None:
        return True
    # Operands that do not fit go to the operator, whose error says what to do.
    fits = x.dim() > 0 and x.shape[-1] == w.shape[-1]
    return fits and (w.dim() == 3 or x.numel() > _MOST_EXACT_ROWS * x.shape[-1])


def _assemble(settings: Settings, saved: Any, w_codes: Tensor | None) -> tuple[Operand, Operand]:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point = saved
    x_format, w_format = settings.arithmetic.formats or (None, None)
    first = Operand(x, x_format, x_scale, x_zero_point)
    return first, Operand(w, w_format, w_scale, w_zero_point, w_codes)


def bind(x: Operand, w: Operand, settings: Settings) -> operators.Bound:
    arithmetic = settings.arithmetic
    return operators.bind(x, w, arithmetic._effective, settings.kernel_index, arithmetic._modelled)
