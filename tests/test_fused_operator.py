"""The operator behind a fused model's layers, against plain PyTorch."""

import pytest
import torch
from layers import values
from plans import assert_every_plan, every_plan, hostile
from torch.nn import functional as F

import approx_linear as al
from approx_linear import _C, reference
from approx_linear.arithmetic import Operand, activation
from approx_linear.functional import operators
from approx_linear.functional.window import Window

ACTIVATIONS = {
    "none": (activation.IDENTITY, lambda x: x),
    "relu6": (activation.Activation("clamp", (0.0, 6.0)), F.relu6),
    "hardswish": (activation.HARDSWISH, F.hardswish),
    "silu": (activation.SILU, F.silu),
    "gelu": (activation.GELU, F.gelu),
    "gelu_tanh": (activation.GELU_TANH, lambda x: F.gelu(x, approximate="tanh")),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_within_1e_5_of_torchs(name):
    ours, theirs = ACTIVATIONS[name]
    x = torch.cat([torch.linspace(-20, 20, 100_001), torch.tensor([-1e9, 1e9])])
    torch.testing.assert_close(ours(x), theirs(x.double()).float(), rtol=1e-7, atol=1e-5)


class Layer:
    def __init__(self, device, name, outputs, groups=1, dtype=torch.float32):
        m = hostile(name)
        x_format = al.Format("int8" if m.signs[0] else "uint8", scale=0.03, zero_point=17)
        a = al.Arithmetic(m, input_format=x_format)
        self.x = values(3, 12, 9, 7, device=device, dtype=dtype)
        w = values(outputs, 12 // groups, 3, 3, device=device, seed=1)
        # The outputs are brought to where the activations bend.
        raw = reference.conv2d(self.x.float(), w, None, a, padding=(1, 1), groups=groups)
        gain = 3 / raw.std((0, 2, 3))
        w, self.bias, self.dtype = w * gain.view(-1, 1, 1, 1), -gain * raw.mean((0, 2, 3)), dtype
        self.window = Window((1, 1), (1, 1), (1, 1), (1, 1), groups, True)
        self.expected = reference.conv2d(
            self.x.float(), w, self.bias, a, padding=(1, 1), groups=groups
        )
        self.codes = x_format.quantize(self.x).codes.contiguous(memory_format=torch.channels_last)

        first = Operand(self.x, a.formats[0], *x_format._given.on(device))
        second = Operand(w, a.formats[1], *operators.scales(w, 1, a.formats[1]))
        self.bound = operators.bind(first, second._replace(codes=operators.quantize(second)), m)
        self.non_finite = torch.zeros(1, device=device)

    def __call__(self, x, tail, terms=None):
        arguments = (x, self.bias, self.window, self.dtype, terms, tail, self.non_finite)
        return operators.fused(self.bound, *arguments)


@pytest.mark.parametrize(
    ("table", "outputs", "groups", "dtype", "name"),
    [
        ("four_terms", 136, 1, torch.float32, "gelu"),
        ("one_term", 40, 2, torch.float16, "relu6"),
        ("two_terms", 64, 1, torch.bfloat16, "silu"),
        ("three_terms_mixed", 7, 1, torch.float32, "hardswish"),
        ("four_terms", 12, 12, torch.float16, "relu6"),
        ("two_terms", 12, 12, torch.float32, "gelu_tanh"),
        ("three_terms_mixed", 12, 12, torch.bfloat16, "silu"),
        ("four_terms", 24, 12, torch.float32, "none"),
        ("nine_terms", 260, 1, torch.bfloat16, "relu6"),
        ("residual_signed", 8, 1, torch.float16, "none"),
    ],
)
def test_every_plan_gives_the_values_and_the_codes(table, outputs, groups, dtype, name, device):
    layer, act = Layer(device, table, outputs, groups, dtype), ACTIVATIONS[name][0]
    residual = values(*layer.expected.shape, device=device, dtype=dtype, seed=2)
    expected = act(layer.expected + residual)
    format = al.Format("uint8", scale=0.04, zero_point=100)
    tail = operators.Tail(residual, act, True, format, format._given.on(device))
    terms = operators.expand_weight(layer.bound, layer.codes, layer.window, dtype)

    assert_every_plan(lambda: layer(layer.x, tail)[0], expected.to(dtype), device)
    only_codes, codes = tail._replace(keeps_values=False), format.quantize(expected).codes
    assert_every_plan(lambda: layer(layer.codes, only_codes, terms)[0], codes, device)
    assert layer.non_finite == 0


@pytest.mark.parametrize("place", ["input", "residual"])
def test_a_non_finite_value_is_reported(place, device):
    layer = Layer(device, "four_terms", 8)
    residual = torch.zeros_like(layer.expected)
    (layer.x if place == "input" else residual)[2, 3, 4, 5] = -torch.inf
    tail = operators.Tail(residual, ACTIVATIONS["relu6"][0])
    for plan, _ in every_plan(lambda: layer(layer.x, tail), device):
        assert layer.non_finite.isnan(), plan
        layer.non_finite.zero_()


@pytest.mark.gpu
def test_weights_are_expanded_for_a_plan_that_reads_them():
    layer = Layer(torch.device("cuda", 0), "four_terms", 136)
    x = layer.codes.repeat(200, 1, 1, 1)
    terms = operators.expand_weight(layer.bound, x, layer.window, layer.dtype)
    assert torch.equal(layer(x, operators.Tail(), terms)[0][-3:], layer.expected)
    assert not torch.equal(layer(x, operators.Tail(), terms.zero_())[0][-3:], layer.expected)
    with pytest.raises(ValueError, match="fuse the model again"):
        layer(x, operators.Tail(), terms[:, 1:].contiguous())


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [4, 140])
def test_the_depthwise_form_covers_many_channels_and_rows(channels):
    m, window = hostile("two_terms"), Window((2, 1), (1, 2), (2, 1), (2, 1), channels, True)
    x, w = (
        values(40, channels, 31, 30, device="cuda"),
        values(channels, 1, 5, 2, device="cuda", seed=1),
    )
    a = al.Arithmetic(m, per_token=True)
    first, second = (
        Operand(t, f, *operators.scales(t, 1, f)) for t, f in zip((x, w), a.formats, strict=True)
    )
    expected = operators.contract(first, second, None, window, m, x.dtype)
    arguments = (x, None, window, x.dtype, None, operators.Tail(), x.new_zeros(1))
    assert torch.equal(operators.fused(operators.bind(first, second, m), *arguments)[0], expected)
    assert "depthwise" in repr(_C.last_choice().plan)
