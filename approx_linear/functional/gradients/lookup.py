"""Gradient tables of high rank, in which every product is looked up."""

import torch
from torch import Tensor
from torch.nn.functional import fold, pad

from approx_linear.arithmetic import Operand
from approx_linear.functional.gradients.elements import Gradients
from approx_linear.functional.operators import lookup_gradient, quantize
from approx_linear.functional.window import Window
from approx_linear.multipliers.gradients import Tables

# The kernel reads the codes of a row in runs of this many.
_RUN = 16

# A convolution takes as many images at a time as have so many unfolded codes and outputs.
_ELEMENTS_AT_ONCE = 1 << 26


def linear(
    grad: Tensor, x: Operand, w: Operand, tables: Tables, needs: tuple[bool, bool]
) -> Gradients:
    groups = w.values.shape[0] if w.values.dim() == 3 else 1
    rows = x.values.shape[1] if w.values.dim() == 3 else x.values.shape[:-1].numel()
    columns, depth = w.values.shape[-2:]
    grad_x, grad_w = _products(
        grad.reshape(groups, rows, columns),
        _in_rows(x, groups, rows, depth),
        _in_rows(w, groups, columns, depth),
        tables,
        needs,
    )
    return (
        None if grad_x is None else grad_x.reshape(x.values.shape),
        None if grad_w is None else grad_w.reshape(w.values.shape),
    )


def conv2d(
    grad: Tensor,
    x: Operand,
    w: Operand,
    tables: Tables,
    window: Window,
    needs: tuple[bool, bool],
) -> Gradients:
    stride, dilation, groups = window.stride, window.dilation, window.groups
    taps = (w.values.shape[2], w.values.shape[3])
    images, channels, pixels = grad.shape[0], grad.shape[1], grad.shape[2] * grad.shape[3]
    columns, depth = channels // groups, w.values.shape[1:].numel()
    codes = quantize(x._replace(values=window.pad(x.values)))
    weights = w._replace(codes=quantize(w).reshape(groups, columns, depth))

    def by_patch_row(by_image: Tensor | None, part: slice) -> Tensor | None:
        """Each image's own scale or zero point, for every patch of it in every group."""
        if by_image is None or len(by_image) == 1:
            return by_image
        return by_image[None, part, None].repeat(groups, 1, pixels).flatten()

    grad_x = grad.new_empty(codes.shape, dtype=x.values.dtype) if needs[0] else None
    grad_w = grad.new_zeros(w.values.shape, dtype=torch.float32) if needs[1] else None
    step = max(_ELEMENTS_AT_ONCE // (pixels * groups * (depth + _RUN + columns)), 1)
    for first in range(0, images, step):
        count = min(step, images - first)
        part = slice(first, first + count)
        outputs = grad[part].reshape(count, groups, columns, pixels).permute(1, 2, 0, 3)
        patches = x._replace(
            codes=window.patches(codes[part], taps).flatten(4).flatten(1, 3),
            scale=by_patch_row(x.scale, part),
            zero_point=by_patch_row(x.zero_point, part),
        )
        by_patch, by_weight = _products(outputs.flatten(2).mT, patches, weights, tables, needs)
        if grad_x is not None and by_patch is not None:
            by_patch = by_patch.unflatten(1, (count, pixels)).permute(1, 0, 3, 2).flatten(1, 2)
            grad_x[part] = fold(by_patch, codes.shape[2:], taps, dilation, 0, stride)
        if grad_w is not None and by_weight is not None:
            grad_w += by_weight.reshape(grad_w.shape)
    return None if grad_x is None else window.crop(grad_x), grad_w


def _in_rows(operand: Operand, groups: int, rows: int, depth: int) -> Operand:
    """The operand with its codes as [G, rows, K]."""
    codes = quantize(operand._replace(values=operand.values.reshape(groups * rows, depth)))
    return operand._replace(codes=codes.view(groups, rows, depth))


def _products(
    grad: Tensor, x: Operand, w: Operand, tables: Tables, needs: tuple[bool, bool]
) -> Gradients:
    """The float32 gradients of the codes x[G, M, K] and w[G, N, K], from grad[G, M, N]."""
    assert x.codes is not None
    assert w.codes is not None
    p, q, depth = x.codes, w.codes, x.codes.shape[2]
    if depth % _RUN:
        p, q = pad(p, (0, -depth % _RUN)), pad(q, (0, -depth % _RUN))
    grad, x, w = grad.float(), x._replace(codes=p), w._replace(codes=q)
    return (
        lookup_gradient(grad.mT, p, w, tables[0].mT)[..., :depth] if needs[0] else None,
        lookup_gradient(grad, q, x, tables[1])[..., :depth] if needs[1] else None,
    )
