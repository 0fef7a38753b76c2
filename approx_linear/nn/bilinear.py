"""The bilinear layer."""

from typing import Any

from torch import Tensor, nn

from approx_linear.functional.bilinear import by_two_products
from approx_linear.nn.composite import ApproxComposite, ApproxWeight
from approx_linear.nn.matmul import ApproxMatmul


class ApproxBilinear(ApproxComposite, nn.Bilinear):
    """An `nn.Bilinear` with `multiplier=` in every product.

    `proj` multiplies the second input by the weight, and `dot` the first input by the result.
    """

    @staticmethod
    def _product_names(module: Any) -> list[str]:
        return ["proj", "dot"]

    def _init_approx(self) -> None:
        self.proj = ApproxWeight(self, "weight", self.out_features * self.in1_features)
        self.dot = ApproxMatmul().to(next(self.parameters()).device).train(self.training)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return by_two_products(self.proj, self.dot, input1, input2, self.weight, self.bias)
