"""Small float models on stored values. Pickles name these classes, so they must stay here."""

import math

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from release import DATA


class Values:
    """Hands out the stored values in turn, which lie between -1 and 1."""

    def __init__(self, device="cpu"):
        self.rest = load_file(DATA / "values.safetensors")["values"].to(device)

    def __call__(self, *shape):
        taken, self.rest = self.rest[: math.prod(shape)], self.rest[math.prod(shape) :]
        return taken.reshape(shape).clone()

    def coarse(self, *shape):
        """Sixteenths, whose float sums are exact in any order, and so the same on any machine."""
        return (self(*shape) * 16).round() / 16


class Gated(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias).relu()


class Named(nn.Linear):
    """A subclass that keeps torch's forward."""


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out((q @ k.mT / 4).softmax(-1) @ v)


class FusedAttention(OwnAttention):
    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x)[0]


def _cnn(norm):
    stem = nn.Conv2d(2, 4, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, nn.Conv2d(4, 4, 2, groups=2), nn.Flatten(), nn.Linear(16, 3))


def _encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 1)


_MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3)), (6, 12)),
    "cnn": (lambda: _cnn(nn.Identity()), (3, 2, 6, 6)),
    "normed_cnn": (lambda: _cnn(nn.BatchNorm2d(4)), (3, 2, 6, 6)),
    "conv1d": (lambda: nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 2, 7)),
    "subclasses": (lambda: nn.Sequential(Gated(12, 8), Named(8, 3)), (6, 12)),
    "own_attention": (OwnAttention, (1, 4, 8)),
    "fused_attention": (FusedAttention, (1, 4, 8)),
    "multihead": (SelfAttention, (1, 4, 8)),
    "encoder": (_encoder, (1, 4, 8)),
}


def float_model(name):
    """The model in eval mode, and an input for it."""
    build, shape = _MODELS[name]
    model, values = build().eval(), Values()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(values.coarse(*parameter.shape))
    return model, values.coarse(*shape)
