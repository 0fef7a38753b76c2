"""Any contraction whose formats have blocks or floats, as matrices, and its gradients.

A convolution's blocks run along its patches, so those are laid out first, by operations that
autograd follows. Each operand then travels as values and codes [G, rows, K], with scales that
broadcast to [G, rows, blocks].
"""

from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import Accumulator, Operand
from approx_linear.arithmetic.blocks import spread
from approx_linear.arithmetic.format import format_of
from approx_linear.formats.narrow_floats import NARROW_FLOATS
from approx_linear.functional import block_sums, gradients, lowering
from approx_linear.functional.codes import channel_axis, encode_blocks, repeated
from approx_linear.functional.gradients.elements import Gradients
from approx_linear.functional.gradients.estimators import resolve
from approx_linear.functional.settings import Settings
from approx_linear.functional.window import AnyWindow, Transposed, Window


def multiply(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    window: AnyWindow | None,
    settings: Settings,
    dtype: torch.dtype,
) -> Tensor:
    _check(x.values, w.values, bias, window)
    if window is not None:
        _check_scales(x, "a convolution's input, whose blocks run along its patches")
    if isinstance(window, Transposed):
        _check_scales(w, "a transposed convolution's weight, whose blocks differ between outputs")
        return lowering.transposed(x, w, bias, window, settings, dtype, multiply)
    first, second = matrices(x, w, window, settings.arithmetic.accumulator)
    is_recorded = any(t is not None and t.requires_grad for t in (x.values, w.values, bias))
    if is_recorded and torch.is_grad_enabled():
        pieces = (first.values, second.values, bias, *first[2:], *second[2:])
        out: Tensor = _Product.apply(*pieces, settings, dtype)
    else:
        out = block_sums.contract(first, second, bias, settings, dtype)
    if window is None:
        return out.view(*x.values.shape[:-1], w.values.shape[-2])
    sizes = window.outputs(x.values.shape[2:], w.values.shape[2:])
    out = out.movedim(0, 1).reshape(x.values.shape[0], *sizes, w.values.shape[0])
    return out.movedim(-1, 1).contiguous(memory_format=lowering.layout(window))


def matrices(
    x: Operand, w: Operand, window: Window | None, accumulator: Accumulator | None
) -> tuple[Operand, Operand]:
    """Both operands with their codes, and with K in the accumulator's order."""
    if window is None:
        groups, depth = (w.values.shape[0] if w.values.dim() == 3 else 1), w.values.shape[-1]
        rows = x.values.shape[1] if w.values.dim() == 3 else x.values.shape[:-1].numel()
        columns = w.values.shape[-2]
    else:
        groups, depth, taps = window.groups, w.values.shape[1:].numel(), w.values.shape[2:]
        patches = window.patches(window.pad(x.values), taps)
        pixels = patches.shape[2 : 2 + len(taps)].numel()
        rows, columns = x.values.shape[0] * pixels, w.values.shape[0] // groups
        if channel_axis(accumulator) == -1:
            patches = patches.movedim(2 + len(taps), -1)
            codes = None if w.codes is None else w.codes.movedim(1, -1)
            w = w._replace(values=w.values.movedim(1, -1), codes=codes)
        x = repeated(x, patches, pixels)
        if x.scale is not None and x.scale.numel() > 1:
            zero_point = None if x.zero_point is None else x.zero_point.repeat(groups)
            x = x._replace(scale=x.scale.repeat(groups), zero_point=zero_point)
    return _matrix(x, (groups, rows, depth)), _matrix(w, (groups, columns, depth))


def _matrix(operand: Operand, shape: tuple[int, int, int]) -> Operand:
    values = operand.values.reshape(shape)
    if operand.codes is None:
        operand = encode_blocks(operand._replace(values=values.flatten(0, 1)))
    assert operand.codes is not None
    scale, zero_point = (
        None if each is None else _by_row(each, shape)
        for each in (operand.scale, operand.zero_point)
    )
    return Operand(values, operand.format, scale, zero_point, operand.codes.reshape(shape))


def _by_row(numbers: Tensor, shape: tuple[int, int, int]) -> Tensor:
    if numbers.numel() == 1:
        return numbers.view(1, 1, 1)
    return numbers.view(*shape[:2], numbers.numel() // max(shape[0] * shape[1], 1))


def _check(x: Tensor, w: Tensor, bias: Tensor | None, window: AnyWindow | None) -> None:
    """What the operators would say, if they saw the operands before they are rearranged."""
    for name, tensor in (("weight", w), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise ValueError(
                f"the {name} is on {tensor.device} but the input is on {x.device}; move both to "
                "one device with .to()"
            )
    if bias is not None and bias.shape != w.shape[:1]:
        raise ValueError(
            f"the bias has shape {list(bias.shape)}, expected [{w.shape[0]}]: give one value for "
            "each output channel"
        )
    if window is None and (x.dim() == 0 or x.shape[-1] != w.shape[-1]):
        raise ValueError(
            f"the input has shape {list(x.shape)} and the weight {list(w.shape)}; their last "
            "dimensions must match, so transpose a weight stored as [K, N]"
        )
    if isinstance(window, Window):
        window.check(x, w)


def _check_scales(operand: Operand, role: str) -> None:
    format = operand.format
    assert format is not None
    if not format._takes_per and format._given is not None and format._given.count > 1:
        raise ValueError(f"'{format}' gives each block's scale to {role}; leave scale out")


class _Product(torch.autograd.Function):
    """The operands come in pieces, since autograd sees only the tensors that are arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        x_scale: Tensor,
        x_zero_point: Tensor | None,
        x_codes: Tensor,
        w_scale: Tensor,
        w_zero_point: Tensor | None,
        w_codes: Tensor,
        settings: Settings,
        dtype: torch.dtype,
    ) -> Tensor:
        saved = (x, x_scale, x_zero_point, x_codes, w, w_scale, w_zero_point, w_codes)
        ctx.save_for_backward(*saved)
        ctx.settings = settings
        return block_sums.contract(*_assemble(settings, saved), bias, settings, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings, needs = ctx.settings, ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"a product by '{settings.arithmetic}' has no second derivative; drop "
                "create_graph=True, or keep this layer in float"
            )
        (x, w), m = _assemble(settings, ctx.saved_tensors), settings.arithmetic._effective
        estimator = resolve(settings.gradient, m).name
        if estimator == "ste":
            grad_x = grad @ block_sums.dequantized(w).to(grad.dtype) if needs[0] else None
            grad_w = grad.mT @ block_sums.dequantized(x).to(grad.dtype) if needs[1] else None
        elif estimator == "approximate":
            bare = Operand(x.values), Operand(w.values)
            grad_x, grad_w = gradients.backward(grad, *bare, None, m, settings.gradient, needs)
        else:
            grad_x, grad_w = _through_tables(grad, x, w, settings, needs)
        grad_bias = grad.sum(1).flatten() if ctx.needs_input_grad[2] else None
        return _masked(grad_x, x), _masked(grad_w, w), grad_bias, *[None] * 8


def _assemble(settings: Settings, saved: Any) -> tuple[Operand, Operand]:
    formats = settings.arithmetic._formats
    assert formats is not None
    return Operand(saved[0], formats[0], *saved[1:4]), Operand(saved[4], formats[1], *saved[5:])


def _through_tables(
    grad: Tensor, x: Operand, w: Operand, settings: Settings, needs: tuple[bool, bool]
) -> Gradients:
    """Each block is an ordinary product with a scale for each row."""

    def part(operand: Operand, span: block_sums.Span) -> Operand:
        """With the values of its codes, so that none of them clips."""
        assert operand.format is not None
        scale, zero_point = (
            None if each is None else span.numbers(operand, each).flatten() for each in operand[2:4]
        )
        values = span.codes(operand)[0]
        return Operand(values, format_of(operand.format._scheme.element), scale, zero_point)

    m, grad = settings.arithmetic._effective, grad.float()
    x, w = (o._replace(codes=block_sums.dequantized(o)) for o in (x, w))
    parts = [
        gradients.backward(grad, part(x, span), part(w, span), None, m, settings.gradient, needs)
        for span in block_sums.spans(x, w, 1)
    ]
    by_operand: list[Any] = list(zip(*parts, strict=True))
    grad_x, grad_w = (
        torch.cat(g, 2) if n else None for g, n in zip(by_operand, needs, strict=True)
    )
    return grad_x, grad_w


def _masked(grad: Tensor | None, operand: Operand) -> Tensor | None:
    """Zero where a value clips. A scale that follows its own block clips nothing that counts."""
    values, format, scale, zero_point, _ = operand
    assert format is not None
    assert scale is not None
    if grad is None or format._scheme.rule != "given":
        return None if grad is None else grad.to(values.dtype)
    steps = values.float() / spread(scale, format.block, values.shape[2])
    if narrow := NARROW_FLOATS.get(format.name):
        # Half of the spacing of its largest values.
        slack = 2.0 ** (int(narrow.largest).bit_length() - 2 - narrow.mantissa)
        clips = steps.abs() > narrow.largest + slack
    else:
        zero = 0 if zero_point is None else spread(zero_point, format.block, values.shape[2])
        codes, (least, greatest) = steps.round() + zero, format.limits
        clips = (codes < least) | (codes > greatest)
    return grad.masked_fill(clips, 0).to(values.dtype)
