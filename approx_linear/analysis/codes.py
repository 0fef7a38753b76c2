"""The codes that a product gave its multiplier."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from approx_linear import reference
from approx_linear.functional.gradients.lookup import patches_of
from approx_linear.functional.product import input_ranges, weight_ranges
from approx_linear.nn import ApproxModule
from approx_linear.nn.observers import Product

_CODES_AT_ONCE = 1 << 22


class Codes(NamedTuple):
    """The operands of G matrix products, M x K by N x K, as int32 bit patterns.

    G counts a convolution's groups or an attention's matrices. A convolution has one row for each
    image and output position, and its K runs over channel, kernel row and kernel column.
    """

    patches: Tensor
    """The activations, as a view of shape [G, three axes for M, three axes for K]."""
    w: Tensor
    """[G, N, K]"""

    @property
    def rows(self) -> int:
        return self.patches.shape[1:4].numel()

    def x(self, rows: Tensor) -> Tensor:
        """Some rows of the activations, as [G, rows, K]."""
        first, second, third = torch.unravel_index(rows, self.patches.shape[1:4])
        return self.patches[:, first, second, third].flatten(2)

    def x_parts(self) -> Iterator[Tensor]:
        """All rows, a few at a time."""
        step = max(1, _CODES_AT_ONCE // max(1, self.patches[:, :1].numel()))
        return (part.flatten(4).flatten(1, 3) for part in self.patches.split(step, dim=1))


def codes_of(layer: ApproxModule, product: Product) -> Codes:
    """The intended codes, before any weight map. The layer must be in eval mode."""
    x, w, _, convolution, _ = product
    options, stored = layer._adjusted, layer._ranges_for(x, w)
    m = options.multiplier

    def quantize(values: Tensor, ranges: Tensor, bits: int) -> Tensor:
        dims = next(d for d in range(values.dim()) if values.shape[:d].numel() == len(ranges))
        codes = reference.quantize(values, bits, m.signed, dims, ranges).codes
        return codes.int() & ((1 << bits) - 1)

    frozen = layer._frozen
    if frozen is not None and _share_memory(frozen.source, w):
        w_codes = frozen.codes.int() & ((1 << m.bits[1]) - 1)
    elif stored is not None and layer.activations == 2:
        w_codes = quantize(w, stored[1:], m.bits[1])
    else:
        w_codes = quantize(w, weight_ranges(options, w), m.bits[1])
    x_range = input_ranges(options, x, convolution) if stored is None else stored[:1]

    if convolution is None:
        groups = len(w) if w.dim() == 3 else 1
        x_codes = quantize(x, x_range, m.bits[0])
        patches = x_codes.reshape(groups, -1, 1, 1, x.shape[-1], 1, 1)
        return Codes(patches, w_codes.reshape(groups, *w.shape[-2:]))
    (top, bottom, left, right), groups = convolution.window[4:], convolution.groups
    images = quantize(pad(x, (left, right, top, bottom)), x_range, m.bits[0])
    stride, dilation = convolution.window[:2], convolution.window[2:4]
    patches = patches_of(images, w.shape[2:], stride, dilation, groups)
    return Codes(patches, w_codes.flatten(1).unflatten(0, (groups, -1)))


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
