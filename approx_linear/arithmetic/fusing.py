"""What becomes of BatchNorm and of torch's activations in a fused layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from approx_linear.arithmetic.activation import GELU, GELU_TANH, HARDSWISH, SILU, Activation


class Norm(NamedTuple):
    """BatchNorm in eval mode, under the names of its module's attributes."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    @staticmethod
    def of(module: nn.Module) -> "Norm":
        return Norm(*(getattr(module, name) for name in Norm._fields))

    def fold(self, scale: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """A weight's scale and a bias for each channel, in float32, that have the norm in them."""

        def wide(tensor: Tensor | None, absent: float = 0) -> Tensor:  # The same for every device.
            return torch.as_tensor(absent if tensor is None else tensor).detach().cpu().double()

        gain = wide(self.weight, 1) / (wide(self.running_var) + self.eps).sqrt()
        shift = (wide(bias) - wide(self.running_mean)) * gain + wide(self.bias)
        return (wide(scale) * gain).float().to(scale.device), shift.float().to(scale.device)


def activation_of(module: nn.Module) -> Activation | None:
    """None for a module that no fused layer can apply."""
    if type(module) is nn.ReLU:
        return Activation("clamp", (0.0, math.inf))
    if type(module) is nn.ReLU6 or type(module) is nn.Hardtanh:
        return Activation("clamp", (float(module.min_val), float(module.max_val)))
    if type(module) is nn.GELU:
        return GELU_TANH if module.approximate == "tanh" else GELU
    others: dict[type, Activation] = {nn.Hardswish: HARDSWISH, nn.SiLU: SILU}
    return others.get(type(module))
