"""The linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from approx_linear.nn.base import ApproxModule
from approx_linear.nn.options import check_positional


class ApproxLinear(ApproxModule, nn.Linear):
    """An `nn.Linear` with `multiplier=` in every product. docs/layers.md lists the options."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        check_positional(super().__init__, (in_features, out_features, bias))
        super().__init__(in_features, out_features, bias, device, dtype)
        self._init_approx(**options)

    def forward(self, input: Tensor) -> Tensor:
        own: dict[str, Any] = self._parameters
        if "weight" in own and "bias" in own:  # Module's `__getattr__` takes a microsecond.
            return self._linear(input, own["weight"], own["bias"])
        return self._linear(input, self.weight, self.bias)
