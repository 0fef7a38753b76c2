"""The activations of a fused layer, in plain PyTorch. csrc/core/tail.h equals them to the bit."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_LOG2_E = 1 / math.log(2)
_POWER_OF_TWO = (1.0, 0.69312420, 0.24022649, 0.055906425, 0.0096663685)


class Activation(NamedTuple):
    """One of three forms, each a fixed sequence of float32 operations.

    "clamp" has the two bounds as its numbers, and "hardswish" has none. "gate" is
    `x / (1 + 2^(x * P(min(x^2, 32))))`, with P's five coefficients from the constant up.
    """

    kind: str = "clamp"
    numbers: tuple[float, ...] = (-math.inf, math.inf)

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind == "clamp":
            return x.clamp(self.numbers[0], self.numbers[1])
        if self.kind == "hardswish":
            return x * (x + 3).clamp(0, 6) * (1 / 6)
        exponent = (x * _polynomial(self.numbers, (x * x).clamp(max=32))).clamp(-60, 60)
        whole = exponent.round()
        power = _polynomial(_POWER_OF_TWO, exponent - whole).view(torch.int32) + (whole.int() << 23)
        return x / (1 + power.view(torch.float32))


IDENTITY = Activation()
HARDSWISH = Activation("hardswish", ())
SILU = Activation("gate", (-_LOG2_E, 0.0, 0.0, 0.0, 0.0))
_TANH = -2 * math.sqrt(2 / math.pi) * _LOG2_E
GELU_TANH = Activation("gate", (_TANH, 0.044715 * _TANH, 0.0, 0.0, 0.0))
# A minimax fit.
GELU = Activation("gate", (-2.3020432, -0.1052311, 0.00036265083, 8.7798734e-05, -3.2041404e-06))


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
