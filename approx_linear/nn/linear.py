"""The linear layer."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from approx_linear.nn.arguments import check_positional
from approx_linear.nn.base import ApproxModule, LayerOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ApproxLinear(ApproxModule, nn.Linear):
    """An `nn.Linear` with `multiplier=` in every product. docs/layers.md lists the options."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: "Unpack[LayerOptions]",
    ) -> None:
        check_positional(super().__init__, (in_features, out_features, bias))
        super().__init__(in_features, out_features, bias, device, dtype)
        self._init_approx(**options)

    def forward(self, input: Tensor) -> Tensor:
        return self._linear(input, self.weight, self.bias)
