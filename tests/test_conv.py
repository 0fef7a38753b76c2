"""The convolutions, as functions and as layers."""

import pytest
import torch
from layers import DTYPES, ZERO, assert_same, both_signs, noisy, quantize, repeatable, values  # noqa: F401
from torch import nn
from torch.nn import functional as F

import approx_linear as al
from approx_linear import reference
from approx_linear.functional import conv1d, conv2d, linear

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

ARGUMENTS = [
    {"kernel_size": 3},
    {"kernel_size": 1, "stride": 2, "bias": False},
    {"kernel_size": (2, 3), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
    {"kernel_size": 3, "padding": 1, "groups": 2},
    {"kernel_size": 3, "padding": 2, "stride": 2, "groups": 4},
    {"kernel_size": (4, 2), "padding": "same", "dilation": (1, 3)},
    {"kernel_size": 2, "padding": "valid"},
    {"kernel_size": 3, "padding": (1, 2), "padding_mode": "reflect"},
    {"kernel_size": 3, "padding": 1, "padding_mode": "replicate"},
    pytest.param(
        {"kernel_size": 2, "padding": "same", "padding_mode": "circular"},
        marks=pytest.mark.not_under("initcheck", reason="torch's padding copies unwritten corners"),
    ),
]
every_argument = pytest.mark.parametrize("arguments", ARGUMENTS, ids=str)


def along_one_axis(arguments):
    return {
        key: value[1] if isinstance(value, tuple) else value for key, value in arguments.items()
    }


def expected_of(layer, x):
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x, w = F.pad(x, layer._reversed_padding_repeated_twice, mode), layer.weight
    stride, dilation = (1, *layer.stride)[-2:], (1, *layer.dilation)[-2:]
    images, taps = (t.unsqueeze(2) if t.dim() == 3 else t for t in (x, w))
    m = layer.multiplier
    out = reference.conv2d(images, taps, layer.bias, m, stride, (0, 0), dilation, layer.groups)
    return out.squeeze(2) if x.dim() == 3 else out


@both_signs
@every_argument
def test_layers_equal_the_reference(m, arguments, device):
    flat = al.ApproxConv1d(4, 8, **along_one_axis(arguments), device=device, multiplier=m)
    square = al.ApproxConv2d(4, 8, **arguments, device=device, multiplier=m)
    for layer, shape in ((flat, (2, 4, 11)), (square, (2, 4, 7, 9))):
        x = values(*shape, device=device)
        assert_same(layer(x), expected_of(layer, x))
        assert_same(layer(x[0]), expected_of(layer, x[:1])[0])
        assert layer(x[:0]).shape == (0, *layer(x).shape[1:])
        layer.freeze()
        assert_same(layer(x), expected_of(layer, x))


@every_argument
def test_exact_is_torchs_convolution(arguments, device):
    pairs = [
        (al.ApproxConv1d, nn.Conv1d, along_one_axis(arguments), (2, 4, 11)),
        (al.ApproxConv2d, nn.Conv2d, arguments, (2, 4, 7, 9)),
    ]
    for approx, plain, keywords, shape in pairs:
        layer, twin = (cls(4, 8, **keywords).to(device, torch.float64) for cls in (approx, plain))
        layer.load_state_dict(twin.state_dict())
        x = values(*shape, device=device, dtype=torch.float64).requires_grad_()
        for layer.kernel in (None, "reduce"):
            results = []
            for module in (layer, twin):
                out = module(x)
                results.append(
                    (out, torch.autograd.grad(out.sin().sum(), (x, *module.parameters())))
                )
            torch.testing.assert_close(*results)


@pytest.mark.parametrize(("taps", "groups"), [(1, 1), (3, 1), (3, 4)])
def test_exact_uint8_is_a_fake_quantised_convolution(taps, groups, device):
    shapes = [(2, 4, 6, 5), (4, 4 // groups, taps, taps), (4,)]
    x, w, bias = (values(*shape, device=device).requires_grad_() for shape in shapes)
    x_hat = quantize(x, 8, False).dequantize().requires_grad_()
    w_hat = quantize(w, 8, False, 1).dequantize().requires_grad_()
    out = conv2d(x, w, bias, 1, 1, 1, groups, "exact_uint8")
    expected = F.conv2d(x_hat, w_hat, bias, 1, 1, 1, groups)
    torch.testing.assert_close(out, expected, rtol=1e-5, atol=1e-4)
    grad = values(*out.shape, device=device, seed=1)
    torch.testing.assert_close(
        torch.autograd.grad(out, (x, w, bias), grad),
        torch.autograd.grad(expected, (x_hat, w_hat, bias), grad),
    )


@both_signs
def test_one_tap_equals_the_linear_layer(m, device):
    x, w = values(2, 7, 3, 5, device=device), values(6, 7, device=device, seed=1)
    expected = linear(x.movedim(1, -1), w, None, m).movedim(-1, 1)
    assert_same(conv2d(x, w[..., None, None], multiplier=m), expected)
    assert_same(conv1d(x.flatten(2), w[..., None], multiplier=m), expected.flatten(2))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
def test_dtype_and_memory_format_follow_torch(dtype, input_format, weight_format, device):
    layer = al.ApproxConv2d(4, 6, 3, multiplier=noisy(False))
    layer.to(device, dtype, memory_format=weight_format)
    x = values(2, 4, 6, 7, device=device, dtype=dtype).contiguous(memory_format=input_format)
    out = layer(x.requires_grad_())
    assert_same(out, expected_of(layer, x))
    assert out.stride() == F.conv2d(x.float(), layer.weight.float()).stride()
    out.sum().backward()
    assert x.grad.isfinite().all()


@both_signs
@pytest.mark.parametrize("padding", [0, (1, 0), (0, 1)])
@pytest.mark.parametrize("width", [3, 9, 11])
def test_patches_with_their_channels_last(m, padding, width, device):
    layer = al.ApproxConv2d(3, 4, (2, 3), (1, 3), padding, device=device, multiplier=m)
    layer.to(memory_format=torch.channels_last)
    x = values(2, 3, 4, width, device=device).contiguous(memory_format=torch.channels_last)
    x[1, 2, 3, 2] = torch.nan
    assert_same(layer(x), expected_of(layer, x))


def test_any_strides(device):
    layer = al.ApproxConv2d(3, 4, 2, padding=1, device=device, multiplier=noisy(False))
    big = values(4, 7, 9, 9, device=device)
    for x in (big[:, 1:4].mT, big[::2, ::3, 1::2, 1:], big[:1, :1].expand(2, 3, 9, 9)):
        assert_same(layer(x), expected_of(layer, x))


@both_signs
def test_range_options(m, device):
    x, w = values(2, 4, 5, 5, device=device), values(6, 2, 3, 3, device=device, seed=1)
    x[1] *= 9
    out = conv2d(x, w, groups=2, multiplier=m, per_token=True, per_channel=False)
    for image, result in zip(x.split(1), out.split(1), strict=True):
        expected = reference.conv2d(image, w, None, m, groups=2, weight_range=reference.ranges(w))
        assert_same(result, expected)


def test_nothing_skips_the_multiplier(device):
    layer = al.ApproxConv2d(4, 4, 3, padding=1, groups=4, device=device, multiplier=ZERO)
    out = layer(values(2, 4, 5, 5, device=device))
    assert_same(out, layer.bias[:, None, None].expand(2, 4, 5, 5))


def test_a_nan_spoils_only_the_windows_that_hold_it(device):
    x, w = values(2, 3, 7, 7, device=device), values(4, 3, 3, 3, device=device)
    x[1, 2, 3, 0] = torch.nan
    out = conv2d(x, w, padding=1, multiplier=noisy(True))
    assert int(out.isnan().sum()) == 4 * 3 * 2
    assert_same(out, reference.conv2d(x, w, None, noisy(True), padding=(1, 1)))


@pytest.mark.parametrize(
    ("shape", "keywords", "message"),
    [
        ((5, 5), {}, r"shape \[5, 5\].*\[B, C, H, W\]"),
        ((1, 3, 5, 5), {}, "has 3 channels.*takes 4"),
        ((1, 4, 2, 5), {}, "spans 3 pixels.*only 2"),
        ((1, 4, 5, 5), {"stride": 0}, "stride 0.*positive"),
        ((1, 4, 5, 5), {"stride": (1, 1, 1)}, r"stride is \(1, 1, 1\); pass one number"),
        ((1, 4, 5, 5), {"padding": "full"}, "'full'; pass 'same'"),
        ((1, 4, 5, 5), {"padding": "same", "stride": 2}, "stride of 2; pass it as numbers"),
        ((1, 16, 5, 5), {"groups": 4}, "groups is 4; choose a divisor"),
    ],
)
def test_errors_name_the_value_and_the_remedy(shape, keywords, message):
    with pytest.raises(ValueError, match=message):
        conv2d(torch.ones(shape), torch.ones(6, 4, 3, 3), multiplier="exact_int8", **keywords)
