"""The product of two activations as a layer, which gives its ranges a place."""

from typing import Any

from torch import Tensor

from approx_linear.functional.matmul import arrange_matmul
from approx_linear.nn.base import ApproxModule


class ApproxMatmul(ApproxModule):
    """`functional.matmul` with a stored range for each operand."""

    activations = 2

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._init_approx(**options)

    def forward(self, input: Tensor, other: Tensor) -> Tensor:
        return self._contract(arrange_matmul(input, other), None)
