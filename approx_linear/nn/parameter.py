"""Products with a weight that a module's own code hands over, in whatever form it has by then."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from approx_linear.functional.linear import arrange_linear
from approx_linear.functional.matmul import arrange_matmul
from approx_linear.nn.base import ApproxModule


class ApproxParameterProduct(ApproxModule):
    """`x @ rows.mT + bias`, where `rows` comes from a parameter of another module.

    Frozen, it keeps the codes of the first view of a parameter that it is called with.
    """

    _view: Tensor | None = None
    _keeps_view = True
    """False if the parameter is offloaded or sharded, so that a view would hold a whole copy."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._init_approx(**options)

    def forward(self, x: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        if rows.dim() > 2:
            out = self._contract(arrange_matmul(x, rows.mT), None)
            return out if bias is None else out + bias.to(out.dtype)
        return self._contract(arrange_linear(x, rows, bias), self._kept(rows))

    def freeze(self) -> None:
        self._view = None
        super().freeze()

    def unfreeze(self) -> None:
        self._view = None
        super().unfreeze()

    def _kept(self, weight: Tensor) -> Tensor:
        """The tensor that the frozen codes were made from, if `weight` is the same view."""
        if not (self._approx.is_frozen and self._keeps_view) or torch.compiler.is_compiling():
            return weight
        if not isinstance(weight if weight._base is None else weight._base, nn.Parameter):
            return weight
        view = self._view
        if view is None or view.untyped_storage().data_ptr() != weight.untyped_storage().data_ptr():
            view = self._view = weight.detach()
            super().freeze()
        return view if _has_the_layout_of(weight, view) else weight

    def _own_weight(self) -> Tensor | None:
        return self._view

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the view would not count the writes to the copy of the parameter."""
        super().__setstate__(state | {"_view": None})

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._view = None
        return super()._apply(fn, recurse)


def multiply_by_weight(site: ApproxModule, x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ rows.mT + bias` as the product of `site`, which may be the layer that has the weight."""
    if isinstance(site, ApproxParameterProduct):
        out: Tensor = site(x, rows, bias)
        return out
    if rows.dim() > 2:
        out = site._contract(arrange_matmul(x, rows.mT), None)
        return out if bias is None else out + bias.to(out.dtype)
    own = site._own_weight() if site.frozen else None
    is_own = (
        own is not None
        and (rows is own or rows._base is own)
        and _has_the_layout_of(rows, site._arrange(own))
    )
    return site._contract(arrange_linear(x, rows, bias), own if is_own else None)


def convolve(
    site: ApproxModule,
    x: Tensor,
    weight: Tensor,
    axes: int,
    is_transposed: bool,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Tensor:
    """One of torch's convolutions as the product of `site`."""
    if isinstance(site, ApproxParameterProduct) and not is_transposed:
        weight = site._kept(weight)
    elif getattr(site, "transposed", False) != is_transposed:
        weight = weight.view_as(weight)  # Frozen codes have the rows of the other direction.
    by = site._conv_transpose if is_transposed else site._conv
    return by(axes, x, weight, *arguments, **keywords)


def _has_the_layout_of(one: Tensor, other: Tensor) -> bool:
    is_alike = one.shape == other.shape and one.stride() == other.stride()
    # Dynamo does not trace the offset, which a view of the whole parameter shares with it anyway.
    return is_alike and bool(
        torch.compiler.is_dynamo_compiling() or one.storage_offset() == other.storage_offset()
    )
