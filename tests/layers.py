"""Multipliers and checks that the tests of the layers share."""

import functools
import itertools

import pytest
import torch
from plans import integers
from torch import nn

import approx_linear as al
from approx_linear.arithmetic import Operand
from approx_linear.arithmetic.format import format_of as parse_format
from approx_linear.arithmetic.quantizer import fit_scales
from approx_linear.functional.window import Window

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
ZERO = al.Multiplier.from_function(lambda x, w: 0, bits=4, name="zero")

_offsets = itertools.count(1)


@functools.cache
def noisy(signed):
    """Asymmetric, of unequal widths, and not zero where an operand is."""
    noise = integers(1, 40, 64, 32)
    return al.Multiplier.from_function(lambda x, w: x * w + noise, bits=(6, 5), signed=signed)


def unused():
    """A multiplier that nothing has prepared yet."""
    offset = next(_offsets)
    return al.Multiplier.from_function(lambda x, w: x * w + offset, bits=4)


both_signs = pytest.mark.parametrize("m", [noisy(True), noisy(False)], ids=["signed", "unsigned"])


def values(*shape, device="cpu", dtype=torch.float32, seed=0):
    """Off centre, so that a zero point is neither 0 nor the middle code."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) + 0.5).to(device, dtype)


def format_of(bits, signed):
    return parse_format(f"{'' if signed else 'u'}int{bits}")


def quantize(values, bits, signed, dims=0, range=None):
    """The reference's quantiser, with int64 codes that can index a table."""
    found = al.reference.quantize(values, format_of(bits, signed), dims, range)
    return found._replace(codes=found.codes.long())


def operand_of(values, range, bits, signed):
    """As the operators take it, with the scales that fit the ranges."""
    format = format_of(bits, signed)
    scale, zero_point = fit_scales(range.view(-1, 2), format.limits, format.asymmetric)
    return Operand(values, format, scale, zero_point if format.asymmetric else None)


def operands_of(m, x, x_range, w, w_range):
    if m.is_float:
        return Operand(x), Operand(w)
    return tuple(map(operand_of, (x, w), (x_range, w_range), m.bits, m.signs))


def window_of(stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, channels_last=False):
    return Window(stride, dilation, padding, padding, groups, channels_last)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def repeatable():
    """Wherever it is imported, seeds the weights and keeps cuDNN deterministic and in float32."""
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class Network(nn.Module):
    """Every kind of layer, on input of shape [B, 2, 4, 4]."""

    def __init__(self, **options):
        super().__init__()
        self.square = al.ApproxConv2d(2, 4, 2, padding="same", **options)
        self.flat = al.ApproxConv1d(4, 4, 3, stride=3, groups=2, **options)
        self.attention = al.ApproxMultiheadAttention(4, 2, batch_first=True, **options)
        self.head = al.ApproxLinear(4, 3, **options)

    def forward(self, images):
        tokens = self.flat(self.square(images).relu().flatten(2)).mT
        return self.head(tokens + self.attention(tokens, tokens, tokens, is_causal=True)[0])


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, al.nn.ApproxModule)]


def calibrated(model):
    for layer in layers_of(model):
        layer.ranges = [(-1.5, 2)] * layer.activations
    return model


def ranges_of(model):
    return [layer.ranges for layer in layers_of(model)]
