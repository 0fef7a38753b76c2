"""A small model, and scores of it, for the tests of the studies."""

import torch
from torch import nn

import approx_linear as al

NAMES = ["drum:k=3", "truncated:columns=6", "perforated"]
LAYERS = ("0", "3", "5")
MACS = {"0": 96, "3": 192, "5": 64}


def network(device="cpu"):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 16), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(16, 4)).to(device).eval()


def inputs(device="cpu"):
    return torch.randn(32, 8, generator=torch.Generator().manual_seed(1)).to(device)


class Closeness:
    """Minus the relative error against the float model. It counts its calls, and can fail."""

    def __init__(self, device="cpu"):
        self.x, self.calls = inputs(device), 0
        with torch.no_grad():
            self.y = network(device)(self.x)

    def __call__(self, model):
        self.calls += 1
        return -((model(self.x) - self.y).norm() / self.y.norm()).item()


def by_hand(assignment, device="cpu"):
    with torch.no_grad():
        return Closeness(device)(al.convert(network(device), assignment))


def masking(bits, **options):
    """Clears the low bits of each product."""
    name = f"mask{bits}"
    return al.Multiplier.from_function(lambda x, w: x * w >> bits << bits, name=name, **options)
