"""The arithmetic in slow, plain PyTorch. Every kernel must equal it to the bit."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, unfold

from approx_linear import multipliers
from approx_linear.formats.codes import code_range
from approx_linear.multipliers import Multiplier, MultiplierLike

__all__ = ["conv2d", "int_linear", "linear", "matmul"]

_PRODUCTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Quantized:
    """Codes, with a scale and a zero point that broadcast against them."""

    codes: Tensor
    scale: Tensor
    zero: Tensor

    def values(self) -> Tensor:
        return self.scale * (self.codes - self.zero).float()


def ranges(values: Tensor, dims: int = 0) -> Tensor:
    """The (low, high) of the finite values and 0, for each index of the first `dims` dimensions."""
    rows = values.detach().float().nan_to_num(0, 0, 0)
    rows = pad(rows.reshape(values.shape[:dims].numel(), values.shape[dims:].numel()), (0, 1))
    return torch.stack([rows.amin(1), rows.amax(1)], dim=1)


def quantize(
    values: Tensor, bits: int, signed: bool, dims: int = 0, range: Tensor | None = None
) -> Quantized:
    """Quantises with one range for each index of the first `dims` dimensions."""
    pairs = ranges(values, dims) if range is None else range
    pairs = pairs.reshape(*values.shape[:dims], *[1] * (values.dim() - dims), 2)
    low, high = pairs[..., 0].clamp(max=0), pairs[..., 1].clamp(min=0)
    least, greatest = code_range(bits, signed)
    # Divided by a tensor: on CUDA, torch divides by a number by multiplying with its reciprocal.
    scale = (torch.maximum(-low, high) if signed else high - low) / torch.full_like(low, greatest)
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    zero = torch.zeros_like(scale) if signed else (-low / scale).round()
    codes = ((values.detach().float() / scale).round() + zero).clamp(least, greatest)
    return Quantized(codes.nan_to_num(0).long(), scale, zero.long())


def int_linear(x: Tensor, w: Tensor, multiplier: MultiplierLike) -> Tensor:
    """The int64 sums of x[..., M, K] by w[..., N, K]."""
    multiplier = multipliers.multiplier(multiplier)
    if x.dim() == 1:
        return int_linear(x[None], w, multiplier)[..., 0, :]
    rows = max(1, _PRODUCTS_AT_ONCE // max(1, w.numel() * x.shape[:-2].numel()))
    parts = (multiplier(part[..., None, :], w[..., None, :, :]) for part in x.split(rows, dim=-2))
    return torch.cat([products.sum(-1) for products in parts], dim=-2)


def scaled_product(x: Quantized, w: Quantized, multiplier: Multiplier) -> Tensor:
    """The float32 values of x[..., M, K] by w[..., N, K]."""
    bracket = (
        int_linear(x.codes, w.codes, multiplier)
        - w.zero.mT * x.codes.sum(-1, keepdim=True)
        - x.zero * w.codes.sum(-1, keepdim=True).mT
        + x.codes.shape[-1] * x.zero * w.zero.mT
    )
    return x.scale * w.scale.mT * bracket.float()


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: MultiplierLike,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """A linear layer. A given range is one (low, high) pair, or one pair a row."""
    multiplier = multipliers.multiplier(multiplier)
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    if multiplier.is_float:
        wide = torch.promote_types(input.dtype, torch.float32)
        out = multiplier(rows.to(wide)[:, None], weight.to(wide)).sum(-1)
    else:
        x = _quantize_operand(rows, multiplier, 0, input_range)
        w = _quantize_operand(weight, multiplier, 1, weight_range)
        finite = rows.isfinite().all(1, keepdim=True) & weight.isfinite().all(1)
        out = scaled_product(x, w, multiplier).where(finite, torch.nan)
    out = out if bias is None else out + bias.to(out.dtype)
    return out.to(input.dtype).reshape(*input.shape[:-1], weight.shape[0])


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    multiplier: MultiplierLike,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    groups: int = 1,
    input_range: Tensor | None = None,
    weight_range: Tensor | None = None,
) -> Tensor:
    """A linear layer on every patch. The zero padding goes through the multiplier.

    A given range is one (low, high) pair.
    """
    multiplier = multipliers.multiplier(multiplier)
    if input_range is None and not multiplier.is_float:
        input_range = ranges(input)
    taps = (weight.shape[2], weight.shape[3])
    patches = unfold(input, taps, dilation, padding, stride).mT.chunk(groups, dim=-1)
    weights = weight.flatten(1).chunk(groups)
    biases = [None] * groups if bias is None else list(bias.chunk(groups))
    parts = zip(patches, weights, biases, strict=True)
    outs = [linear(x, w, b, multiplier, input_range, weight_range) for x, w, b in parts]
    out = torch.cat(outs, dim=-1)
    height = (input.shape[2] + 2 * padding[0] - dilation[0] * (taps[0] - 1) - 1) // stride[0] + 1
    return torch.unflatten(out.mT, -1, (height, -1))


def matmul(
    input: Tensor,
    other: Tensor,
    multiplier: MultiplierLike,
    input_range: Tensor | None = None,
    other_range: Tensor | None = None,
) -> Tensor:
    """input[..., M, K] by other[..., K, N], each with one range for all its matrices."""
    input_range = ranges(input) if input_range is None else input_range
    other_range = ranges(other) if other_range is None else other_range
    batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    stacks = (t.expand(*batch, -1, -1).reshape(-1, *t.shape[-2:]) for t in (input, other.mT))
    pairs = zip(*stacks, strict=True)
    out = torch.stack([linear(x, w, None, multiplier, input_range, other_range) for x, w in pairs])
    return out.reshape(*batch, *out.shape[1:])


def _quantize_operand(
    values: Tensor, multiplier: Multiplier, operand: int, range: Tensor | None
) -> Quantized:
    """Unless told otherwise, activations (0) have one range and weights (1) have one a row."""
    dims = operand if range is None else int(range.numel() != 2)
    return quantize(values, multiplier.bits[operand], multiplier.signs[operand], dims, range)
