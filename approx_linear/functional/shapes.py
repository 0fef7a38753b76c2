"""The shape function of each native operator, which tracing and the "meta" device run instead."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake


def _contraction(
    x: Tensor,
    x_scale: Tensor | None,
    x_zero_point: Tensor | None,
    x_format: str,
    w: Tensor,
    w_scale: Tensor | None,
    w_zero_point: Tensor | None,
    w_format: str,
    bias: Tensor | None,
    data: Tensor,
    spec: str,
    kernel: int,
    accumulator: str,
    adder: Tensor | None,
    dtype: torch.dtype,
    *window: Any,
) -> Tensor:
    # One operand on "meta" is enough to get here, and the result would hold no values.
    for name, operand in (("weight", w), ("bias", bias)):
        if operand is not None and operand.device != x.device:
            raise ValueError(
                f"the {name} is on {operand.device} but the input is on {x.device}; move both to "
                "one device with .to(), or load the weights of a model that was built on meta"
            )
    if window:
        return _convolution(x, w, dtype, *window)
    return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=dtype)


def _linear_per_token(x: Tensor, asymmetric: bool, *others: Any) -> Tensor:
    return _contraction(x, None, None, *others)


def _convolution(
    x: Tensor,
    w: Tensor,
    dtype: torch.dtype,
    stride: Sequence[int],
    dilation: Sequence[int],
    padding_before: Sequence[int],
    padding_after: Sequence[int],
    groups: int,
    channels_last: bool,
) -> Tensor:
    def outputs(axis: int) -> int:
        padded = padding_before[axis] + x.shape[2 + axis] + padding_after[axis]
        return (padded - (w.shape[2 + axis] - 1) * dilation[axis] - 1) // stride[axis] + 1

    return torch.empty(
        (x.shape[0], w.shape[0], outputs(0), outputs(1)),
        dtype=dtype,
        device=x.device,
        memory_format=torch.channels_last if channels_last else torch.contiguous_format,
    )


def _fused(*arguments: Any) -> list[Tensor]:
    *convolution, _, _, _, _, keeps_values, out_scale, _, out_format, _ = arguments
    values = _contraction(*convolution)
    outputs = [values] if keeps_values else []
    if out_scale is not None:
        dtype = torch.uint8 if out_format.startswith("u") else torch.int8
        outputs.append(torch.empty_like(values, dtype=dtype))
    return outputs


def _attention(*arguments: Any) -> Tensor:
    (batch, heads, queries, _), v, dtype = arguments[0].shape, arguments[8], arguments[-1]
    out: Tensor = v.new_empty((batch, queries, heads, v.shape[3]), dtype=dtype)
    return out.transpose(1, 2)


def _ranges(values: Tensor, dims: int) -> Tensor:
    return values.new_empty((math.prod(values.shape[:dims]), 2), dtype=torch.float32)


def _scales(values: Tensor, dims: int, format: str, asymmetric: bool) -> list[Tensor]:
    dtypes = [torch.float32, torch.int32] if asymmetric else [torch.float32]
    return [values.new_empty(math.prod(values.shape[:dims]), dtype=dtype) for dtype in dtypes]


def _scales_of_each(
    _: object, axes: tuple[int, ...], values: Tensor, *rest: object
) -> tuple[list[Tensor], list[int]]:
    """For vmap, whose own loop serves no operator that returns a list."""
    found = [torch.ops.approx_linear.scales(each, *rest) for each in values.unbind(axes[0])]
    return [torch.stack(column) for column in zip(*found, strict=True)], [0] * len(found[0])


def _quantize(values: Tensor, scale: Tensor, zero_point: Tensor | None, format: str) -> Tensor:
    unsigned, _, bits = format.partition("int")
    return torch.empty(
        values.shape,
        dtype=torch.int16 if int(bits) > 8 else torch.uint8 if unsigned else torch.int8,
        device=values.device,
        memory_format=torch.channels_last if values.dim() == 4 else torch.contiguous_format,
    )


def _quantize_blocks(values: Tensor, *others: Any) -> list[Tensor]:
    _, _, element, block, _, asymmetric = others
    is_wide = "int" in element and int(element.partition("int")[2]) > 8
    dtype = torch.int16 if is_wide else torch.int8 if element.startswith("int") else torch.uint8
    shape = (values.shape[0], (values.shape[1] + block - 1) // block)
    dtypes = [torch.float32, torch.int32] if asymmetric else [torch.float32]
    codes = values.new_empty(values.shape, dtype=dtype)
    return [codes, *(values.new_empty(shape, dtype=each) for each in dtypes)]


def _block_linear(*arguments: Any) -> Tensor:
    x, w = arguments[0], arguments[5]
    out: Tensor = x.new_empty((*x.shape[:2], w.shape[1]), dtype=arguments[-1])
    return out


def _in_place(*arguments: object) -> None:
    return None


def _stack_terms(values: Tensor, *others: Any) -> Tensor:
    *_, maps, dtype = others
    return values.new_empty((*values.shape, maps.shape[1]), dtype=dtype)


def _unstack_terms(stacked: Tensor, values: Tensor, *others: object) -> Tensor:
    return values.new_empty(values.shape)


def _lookup_gradient(grad: Tensor, p: Tensor, *others: object) -> Tensor:
    return grad.new_empty(p.shape)


register_fake("approx_linear::linear", _contraction)
register_fake("approx_linear::linear_per_token", _linear_per_token)
register_fake("approx_linear::conv2d", _contraction)
register_fake("approx_linear::fused", _fused)
register_fake("approx_linear::attention", _attention)
register_fake("approx_linear::ranges", _ranges)
register_fake("approx_linear::scales", _scales)
torch.library.register_vmap("approx_linear::scales", _scales_of_each)
register_fake("approx_linear::follow_range", _in_place)
register_fake("approx_linear::quantize", _quantize)
register_fake("approx_linear::dequantize", _in_place)
register_fake("approx_linear::mask_clipped", _in_place)
register_fake("approx_linear::stack_terms", _stack_terms)
register_fake("approx_linear::unstack_terms", _unstack_terms)
register_fake("approx_linear::lookup_gradient", _lookup_gradient)
register_fake("approx_linear::quantize_blocks", _quantize_blocks)
register_fake("approx_linear::add_blocks", _in_place)
register_fake("approx_linear::block_linear", _block_linear)
