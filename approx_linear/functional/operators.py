"""The native tensor operators, with the shape functions that tracing needs.

csrc/ops/ops.h describes their arguments.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

linear: Callable[..., Tensor] = torch.ops.approx_linear.linear.default
conv2d: Callable[..., Tensor] = torch.ops.approx_linear.conv2d.default
ranges: Callable[[Tensor, int], Tensor] = torch.ops.approx_linear.ranges.default
quantize: Callable[[Tensor, Tensor, int, bool], Tensor] = torch.ops.approx_linear.quantize.default


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """Restores the type of this one error, which the stable ABI cannot carry."""
    if str(error).startswith("out of memory"):
        raise torch.OutOfMemoryError(str(error)) from None


def _check_devices(x: Tensor, w: Tensor, bias: Tensor | None) -> None:
    """One operand on "meta" is enough to run a shape function, whose result holds no values."""
    for name, operand in (("weight", w), ("bias", bias)):
        if operand is not None and operand.device != x.device:
            raise ValueError(
                f"the {name} is on {operand.device} but the input is on {x.device}; move both to "
                "one device with .to(), or load the weights of a model that was built on meta"
            )


def _linear(
    x: Tensor,
    x_range: Tensor | None,
    w: Tensor,
    w_range: Tensor | None,
    bias: Tensor | None,
    data: Tensor,
    spec: str,
    kernel: int,
    dtype: torch.dtype,
) -> Tensor:
    _check_devices(x, w, bias)
    return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=dtype)


def _conv2d(
    x: Tensor,
    x_range: Tensor | None,
    w: Tensor,
    w_range: Tensor | None,
    bias: Tensor | None,
    data: Tensor,
    spec: str,
    kernel: int,
    dtype: torch.dtype,
    window: Sequence[int],
    groups: int,
    channels_last: bool,
) -> Tensor:
    _check_devices(x, w, bias)

    def outputs(axis: int) -> int:
        padded = x.shape[2 + axis] + window[4 + 2 * axis] + window[5 + 2 * axis]
        return (padded - (w.shape[2 + axis] - 1) * window[2 + axis] - 1) // window[axis] + 1

    return torch.empty(
        (x.shape[0], w.shape[0], outputs(0), outputs(1)),
        dtype=dtype,
        device=x.device,
        memory_format=torch.channels_last if channels_last else torch.contiguous_format,
    )


def _ranges(values: Tensor, dims: int) -> Tensor:
    return values.new_empty((math.prod(values.shape[:dims]), 2), dtype=torch.float32)


def _quantize(values: Tensor, range: Tensor, bits: int, signed: bool) -> Tensor:
    return torch.empty(
        values.shape,
        dtype=torch.int16 if bits > 8 else torch.int8 if signed else torch.uint8,
        device=values.device,
        memory_format=torch.channels_last if values.dim() == 4 else torch.contiguous_format,
    )


torch.library.register_fake("approx_linear::linear", _linear)
torch.library.register_fake("approx_linear::conv2d", _conv2d)
torch.library.register_fake("approx_linear::ranges", _ranges)
torch.library.register_fake("approx_linear::quantize", _quantize)
