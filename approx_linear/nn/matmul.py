"""The product of two activations as a layer, which gives its ranges a place."""

import warnings
from typing import Any

import torch
from torch import Tensor

from approx_linear.functional import probabilities
from approx_linear.functional.contraction import output_dtype
from approx_linear.functional.matmul import arrange_matmul
from approx_linear.functional.site import Site
from approx_linear.nn.base import ApproxModule
from approx_linear.nn.frozen import is_capturing, keep_for_graph
from approx_linear.nn.intercept import unintercepted
from approx_linear.nn.state import LayerState

_ROLES = ("qk", "pv", None)


class ApproxMatmul(ApproxModule):
    """`functional.matmul` with a stored range for each operand.

    `role` is its place in attention, if it has one. With "pv" the first operand is probabilities:
    one that is exactly 0 contributes nothing, and `per_token` gives each key's value its own scale.
    """

    activations = 2
    role: str | None = None

    def __init__(self, *, role: str | None = None, **options: Any) -> None:
        if role not in _ROLES:
            raise ValueError(f"role is {role!r}; pass 'qk', 'pv' or None")
        super().__init__()
        self._init_approx(**options)
        if role is not None:
            self.role = role

    def forward(self, input: Tensor, other: Tensor) -> Tensor:
        if self.role == "pv":
            return unintercepted(self._weigh, input, other)
        return self._contract(arrange_matmul(input, other), None)

    def _configured(self, options: dict[str, Any]) -> LayerState:
        state = super()._configured(options)
        if options.get("per_channel") and not state.option("per_channel"):
            warnings.warn(
                "per_channel has no effect on a product of two activations; pass per_token=True to "
                "give each row and each column a scale",
                stacklevel=2,
            )
        return state

    def _weigh(self, input: Tensor, other: Tensor) -> Tensor:
        x, w, _, _, restore = arrange_matmul(input, other)
        site, dtype = self._site(), output_dtype(x, w)
        p, value = (x, w.mT) if w.dim() == 3 else (x[None].flatten(0, -2)[None], w.mT[None])
        p_scales, v_scales = probabilities.find_scales(site, p, value)
        probabilities.warn_if_diffuse(site, p, p_scales)
        values = probabilities.prepare(site, value, v_scales)
        out = probabilities.weigh(site, p, p_scales, values, dtype, may_be_negative=True)
        out = out if w.dim() == 3 else out.view(*x.shape[:-1], w.shape[0])
        return out if restore is None else restore(out)

    def _site(self) -> Site:
        observers, has_ranges = self._observers, self._stored_ranges() is not None
        ranges = self._buffers["_ranges"]
        if ranges.is_cuda and not torch.compiler.is_compiling() and is_capturing():
            keep_for_graph(self, self._approx, ranges)
        in_float = bool(observers) and any(observer.in_float for observer in observers)
        return Site(
            self._approx.effective,
            self._stored_scales if has_ranges else None,
            has_ranges and not in_float and self._moves_ranges(),
            self._report if observers else None,
            in_float,
        )

    def _has_hooks(self) -> bool:
        """Whether anything would miss it if attention used the layer without calling it."""
        hooks = self._forward_hooks, self._forward_pre_hooks, self._backward_hooks
        return any(len(each) for each in hooks) or type(self).forward is not ApproxMatmul.forward
