"""Products whose formats have blocks or floats, against the reference."""

import copy
import io

import pytest
import torch
from torch import nn

import approx_linear as al
from approx_linear import _C, reference
from approx_linear import functional as AF
from approx_linear.arithmetic import Operand
from approx_linear.formats.narrow_floats import NARROW_FLOATS
from approx_linear.functional.codes import encode_blocks
from approx_linear.functional.contraction import scales_of

W4A8 = "mitchell; input_format=int8:per=row; weight_format=int4:block=32"
MXFP4 = "exact; input_format=mxfp4; weight_format=mxfp4"
NVFP4 = "float_mitchell; input_format=nvfp4; weight_format=nvfp4"
# Integer sums, and float sums that float32 holds in any order.
TO_THE_BIT = [
    W4A8,
    MXFP4,
    NVFP4,
    "exact; input_format=mxint8; weight_format=mxint8",
    "exact; input_format=int8:block=16; weight_format=int4:block=64",
    "truncated:columns=3; input_format=mxint8; weight_format=int8:block=32",
    "truncated:columns=2; input_format=int8:block=32; weight_format=int8",
    "exact; input_format=uint8:block=32; weight_format=uint4:block=32",
    "drum:k=4; input_format=int8:asymmetric=true; weight_format=int4:block=48",
    "drum:k=4; input_format=int8:block=7; weight_format=int5:block=21",
    "mitchell:bits=12; input_format=int12:block=16; weight_format=int4:block=16",
    "exact; input_format=uint16:block=32; weight_format=uint16",
    "exact; input_format=mxfp6; weight_format=uint4:block=32",
    "lmul:format=e4m3; input_format=mxfp6; weight_format=e2m1:per=row",
    f"{W4A8}; accumulator=saturate:bits=11",
    "exact; input_format=uint8; weight_format=int4:block=32; accumulator=loa:low=3,chunk=8",
    f"{W4A8}; accumulator=float:format=bfloat16",
    "float_mitchell; input_format=mxfp8; weight_format=mxfp4; accumulator=float:format=float16",
]
TO_ROUNDING = [
    "exact; input_format=e4m3; weight_format=e5m2",
    "exact; input_format=mxfp8; weight_format=e3m2:block=64",
    "exact; input_format=bfloat16; weight_format=int4",
    "exact; input_format=float32; weight_format=float16",
    "float_mitchell; input_format=float16; weight_format=e2m1:block=128",
    "float_mitchell:format=float16; weight_format=mxfp4",
    "lmul:format=bfloat16,mantissa=2; weight_format=e4m3",
    "float_truncated:format=bfloat16; input_format=e5m2:per=row; weight_format=mxfp6",
]


def operands(device, rows=9, columns=11, depth=144):
    torch.manual_seed(0)
    x = torch.randn(rows, depth) * torch.logspace(-1, 1, depth)
    w = torch.randn(columns, depth) * torch.logspace(1, -2, depth)
    return x.to(device), w.to(device), torch.randn(columns).to(device)


def on_cpu(function, *arguments, **options):
    moved = (each.cpu() if isinstance(each, torch.Tensor) else each for each in arguments)
    return function(*moved, **options)


def assert_close(found, expected, tolerance=1e-5):
    assert (found.cpu() - expected.cpu()).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_native_quantiser_equals_the_plain_one(device, dtype):
    torch.manual_seed(0)
    values = torch.cat([torch.randn(90, 300), torch.randint(-64, 64, (90, 300)) / 8])
    values *= 2.0 ** torch.linspace(-140, 120, 90).round().repeat(2)[:, None]
    values = values.to(dtype).nan_to_num(0, 0, 0)
    names = ["mxfp8", "mxfp6", "mxfp4", "mxint8", "nvfp4", "nvfp4:per=row", "e5m2:per=row"]
    for name in [*names, "e3m2:block=128", "uint4:block=32", "int12:block=5", "e4m3"]:
        format, own = al.Format(name), values.to(device)
        found = encode_blocks(Operand(own, format, *scales_of(own, format, 1, "x")))
        expected = format.quantize(values)
        assert torch.equal(found.codes.cpu().int(), expected.codes.int()), name
        assert (found.scale.cpu() == expected.step).all(), name


@pytest.mark.parametrize("text", TO_THE_BIT)
def test_every_kernel_equals_the_reference(device, text):
    for depth in (144, 37):
        x, w, bias = operands(device, depth=depth)
        expected = on_cpu(reference.linear, x, w, bias, text)
        for kernel in [None, *al.kernels(text, device)]:
            found = AF.linear(x, w, bias, text, kernel=kernel)
            assert torch.equal(found.cpu(), expected), (kernel, depth)


@pytest.mark.parametrize("text", TO_ROUNDING)
def test_float_sums_are_the_reference_to_rounding(device, text):
    x, w, bias = operands(device)
    expected = on_cpu(reference.linear, x, w, bias, text)
    for kernel in [None, *al.kernels(text, device)]:
        assert_close(AF.linear(x, w, bias, text, kernel=kernel), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("text", "kernel"),
    [(text, None) for text in TO_THE_BIT[:9] + TO_THE_BIT[12:14]]
    + [(text, "panel") for text in (W4A8, *TO_THE_BIT[7:9])],
)
@pytest.mark.parametrize("scratch_bytes", [1 << 28, 1 << 20])
def test_many_tiles_and_slices_equal_the_cpu(text, kernel, scratch_bytes):
    x, w, bias = operands("cuda", 2 * (2101 if kernel else 401), 2 * 275, 816)
    x, w = x.bfloat16(), w.bfloat16()
    batches = x.view(2, -1, 816), w.view(2, 275, -1).mT
    _C.set_limits(scratch_bytes=scratch_bytes)
    try:
        found = (
            AF.linear(x, w, bias.bfloat16(), text, kernel=kernel),
            AF.matmul(*batches, text, kernel=kernel),
        )
    finally:
        _C.set_limits()
    assert torch.equal(found[0].cpu(), on_cpu(AF.linear, x, w, bias.bfloat16(), text))
    assert torch.equal(found[1].cpu(), on_cpu(AF.matmul, *batches, text))


@pytest.mark.parametrize("spread", [0, 1 << 9, 1 << 15, 1 << 20])
def test_tables_with_offsets_or_without_structure(device, spread):
    torch.manual_seed(1)
    codes = torch.arange(256).to(torch.int8).long()
    table = codes[:, None] * codes + codes[:, None] ** 2 - 3 * codes + 5
    m = al.Multiplier.from_table(table + torch.randint(spread + 1, (256, 256)), signed=True)
    for formats in (
        ("mxint8", "mxint8"),
        ("int8:asymmetric=true", "int4:block=64,asymmetric=true"),
    ):
        a = al.Arithmetic(m, input_format=formats[0], weight_format=formats[1])
        x, w, bias = operands(device, 70, 37)
        expected = on_cpu(reference.linear, x, w, bias, a)
        for kernel in al.kernels(a, device):
            assert torch.equal(AF.linear(x, w, bias, a, kernel=kernel).cpu(), expected), kernel


def test_it_is_the_product_of_the_dequantised_operands():
    x, w, _ = operands("cpu")
    for first, second in (("mxint8", "uint4:block=64"), ("nvfp4", "mxfp8"), ("e4m3", "float16")):
        found = AF.linear(x, w, None, input_format=first, weight_format=second)
        a, b = al.Format(first).quantize(x), al.Format(second).quantize(w)
        assert_close(found, a.dequantize() @ b.dequantize().T)


def test_a_table_over_floats_and_a_c_function(device):
    x, w, bias = operands(device)
    formats = {"input_format": "e5m2:per=row", "weight_format": "mxfp8"}
    first, second = (NARROW_FLOATS[name].decode(torch.arange(256)) for name in ("e5m2", "e4m3"))
    mitchell = al.multiplier("float_mitchell")
    table = al.Multiplier.from_float_table(mitchell(first[:, None], second), ("e5m2", "e4m3"))
    expected = AF.linear(x, w, bias, mitchell, **formats)
    assert_close(AF.linear(x, w, bias, table, **formats), expected)
    assert_close(on_cpu(reference.linear, x, w, bias, al.Arithmetic(table, **formats)), expected)
    if device.type == "cpu":
        model = al.load("float mul(float x, float w) { return 2 * x * w; }")
        assert_close(AF.linear(x, w, None, model, **formats), 2 * AF.linear(x, w, **formats))


@pytest.mark.parametrize(
    "text",
    [
        W4A8,
        NVFP4,
        "exact; input_format=uint8; weight_format=mxint8",
        f"{W4A8}; accumulator=exact:order=channels_last",
        f"{MXFP4}; accumulator=float:format=bfloat16,order=channels_last",
    ],
)
def test_convolutions_and_matmul(device, text):
    torch.manual_seed(0)
    x, w = torch.randn(2, 12, 5, 6, device=device), torch.randn(4, 6, 3, 3, device=device)
    bias, window = torch.randn(4, device=device), ((2, 1), (1, 2), (1, 2), 2)
    pairs = [
        (AF.conv2d(x, w, bias, *window, text), (reference.conv2d, x, w, bias, text, *window)),
        (
            AF.conv3d(x[:, None], w[:, None], bias, multiplier=text),
            (reference.conv3d, x[:, None], w[:, None], bias, text),
        ),
        (
            AF.conv_transpose2d(x, w.view(12, 2, 3, 3), bias, 2, 1, groups=2, multiplier=text),
            (reference.conv_transpose, x, w.view(12, 2, 3, 3), bias, text, (2, 2), (1, 1), None, 2),
        ),
        (AF.matmul(x.flatten(1, 2).mT, x[0].flatten(0, 1), text), None),
    ]
    for found, call in pairs:
        call = call or (reference.matmul, x.flatten(1, 2).mT, x[0].flatten(0, 1), text)
        assert torch.equal(found.cpu(), on_cpu(*call))


@pytest.mark.parametrize("formats", [W4A8, "exact; input_format=mxint8; weight_format=int8"])
def test_a_frozen_weight_follows_the_order_of_the_sum(device, formats):
    torch.manual_seed(0)
    layer = al.ApproxConv2d(12, 4, 3, multiplier=formats, device=device)
    x = torch.randn(2, 12, 4, 4, device=device)
    first = al.freeze(layer)(x)
    layer.accumulator = "exact:order=channels_last"
    expected = on_cpu(reference.conv2d, x, layer.weight, layer.bias, layer.arithmetic)
    assert torch.equal(layer(x).cpu(), expected)
    assert not torch.equal(layer(x), first)


def test_given_scales_must_belong_to_the_blocks_of_the_sum():
    x, w = torch.ones(1, 4, 2, 2), torch.ones(4, 4, 2, 2)
    of_x, of_w = (al.Format("int8", block=8, scale=torch.ones(rows, 2)) for rows in (1, 4))
    with pytest.raises(ValueError, match="a convolution's input"):
        AF.conv2d(x, w, multiplier="exact_int8", input_format=of_x)
    with pytest.raises(ValueError, match="a transposed convolution's weight"):
        AF.conv_transpose2d(x, w, multiplier="exact_int8", weight_format=of_w)


@pytest.mark.parametrize(
    "text",
    [
        W4A8,
        MXFP4,
        f"{NVFP4}; per_token=true",
        "exact; input_format=e2m3; weight_format=e2m3",
        "mitchell:signed=false; input_format=uint8:per=row; weight_format=uint4:block=32",
        "drum:k=4; input_format=mxint8; weight_format=int8:asymmetric=true,per=tensor",
    ],
)
def test_attention(device, text):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 48, 40, device=device)
    found = AF.scaled_dot_product_attention(q, k, v, is_causal=True, multiplier=text)
    expected = reference.scaled_dot_product_attention(q, k, v, text, is_causal=True)
    assert torch.equal(found, expected)
    if al.Arithmetic(text).per_token and "per=tensor" not in text:
        later = torch.stack([q, k, v])
        later[..., 21:, :] *= -50
        changed = AF.scaled_dot_product_attention(*later, is_causal=True, multiplier=text)
        assert torch.equal(changed[..., :21, :], found[..., :21, :])


@pytest.mark.parametrize("format", ["mxint8", "uint8:block=16", "uint8:per=tensor"])
def test_attention_has_gradients_and_refuses_what_a_mask_would_not_hide(format):
    torch.manual_seed(0)
    tokens, grad = torch.randn(3, 2, 40, 40, requires_grad=True), torch.randn(2, 40, 40)
    fine = {"input_format": "mxint8", "weight_format": format, "is_causal": True}
    (found,) = torch.autograd.grad(AF.scaled_dot_product_attention(*tokens, **fine), tokens, grad)
    exact = nn.functional.scaled_dot_product_attention(*tokens, is_causal=True)
    assert_close(found, torch.autograd.grad(exact, tokens, grad)[0], 0.03)
    with pytest.raises(ValueError, match="masked key"):
        AF.scaled_dot_product_attention(
            *tokens, **fine | {"input_format": "int8:block=16,asymmetric=true"}
        )


@pytest.mark.parametrize(
    ("first", "second", "gradient"),
    [
        ("mxfp8", "nvfp4", None),
        ("mxint8", "uint4:block=64", None),
        ("int8", "mxint8", "difference"),
    ],
)
def test_gradients_pass_straight_through(device, first, second, gradient):
    x, w, bias = (each.requires_grad_() for each in operands(device))
    m = "exact_int8" if gradient else "exact"
    out = AF.linear(x, w, bias, m, input_format=first, weight_format=second, gradient=gradient)
    grad = torch.randn_like(out)
    out.relu_().backward(grad)
    grad = grad * (out > 0)
    assert_close(x.grad, grad @ al.Format(second).quantize(w).dequantize(), 1e-3)
    assert_close(w.grad, grad.T @ al.Format(first).quantize(x).dequantize(), 1e-3)
    assert_close(bias.grad, grad.sum(0))


def test_a_clipped_value_has_no_gradient():
    x = torch.tensor([[1.0, 6.5, -7.5]], requires_grad=True)
    formats = {"input_format": "e2m1:scale=1", "weight_format": "float16"}
    AF.linear(x, torch.ones(1, 3), **formats).backward()
    assert x.grad.tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("text", [W4A8, MXFP4, NVFP4])
def test_nan_reaches_only_its_own_outputs_and_nothing_may_be_empty(device, text):
    x, w, bias = operands(device)
    x[2, 40], w[3, 100] = torch.nan, torch.inf
    expected = torch.zeros(9, 11, dtype=torch.bool)
    expected[2], expected[:, 3] = True, True
    assert torch.equal(AF.linear(x, w, bias, text).isnan().cpu(), expected)
    assert AF.linear(x[:0], w, bias, text).shape == (0, 11)
    trained = w.clone().requires_grad_()
    AF.linear(x[:0], trained, bias, text).sum().backward()
    assert not trained.grad.any()
    assert torch.equal(AF.linear(x[:, :0], w[:, :0], bias, text), bias.expand(9, -1))


def test_given_scales_for_each_block_give_the_codes_back():
    torch.manual_seed(0)
    scale, zero_point = torch.rand(4, 3) + 0.1, torch.randint(16, (4, 3))
    codes, x = torch.randint(16, (4, 20)), torch.randn(5, 20)
    format = al.Format("uint4", block=8, scale=scale, zero_point=zero_point)
    layer = al.ApproxLinear(20, 4, input_format="float32", weight_format=format)
    by_value = [each.repeat_interleave(8, 1)[:, :20] for each in (scale, zero_point)]
    layer.weight.data = by_value[0] * (codes - by_value[1])
    assert torch.equal(format.quantize(layer.weight).codes.long(), codes)
    assert_close(layer(x), nn.functional.linear(x, layer.weight, layer.bias))
    other = al.ApproxLinear(20, 4)
    other.load_state_dict(layer.state_dict())
    assert other.weight_format == format
    with pytest.raises(ValueError, match=r"needs \[4, 4\]"):
        AF.linear(torch.ones(30), torch.ones(4, 30), None, layer.arithmetic)


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 3, 2, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(192, 5)), torch.randn(6, 4, 6, 6)


@pytest.mark.filterwarnings("ignore:.*fuse")
@pytest.mark.parametrize("text", [W4A8, NVFP4, "exact; input_format=e4m3; weight_format=int4"])
def test_a_model_trains_freezes_and_is_stored(device, text):
    plain, x = (each.to(device) for each in network())
    model = al.convert(copy.deepcopy(plain), text)
    al.calibrate(model, [x], method="mse")
    model(x).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    expected = model.eval()(x)
    assert_close(expected, plain(x), 0.5)

    al.freeze(model)
    assert model[4]._approx.weight_codes.codes.element_size() == 1
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = al.convert(plain, "exact_int8").eval()
    loaded.load_state_dict(model.state_dict())
    with torch.no_grad():
        for each in (model, model, loaded, torch.load(file, weights_only=False), al.fuse(model, x)):
            assert torch.equal(each(x), expected)
    report = al.coverage(model, x)
    assert [row.macs for row in report.rows] == [6 * 16 * 8 * 36, 6 * 16 * 8 * 12, 6 * 192 * 5]
    assert all(row.multiplier for row in report.rows)
    assert not report.uncounted


def test_recurrent_layers_hold_their_codes():
    torch.manual_seed(0)
    rnn, x = al.convert(nn.RNN(40, 8, bias=False), MXFP4), torch.randn(1, 3, 40)
    assert torch.equal(rnn(x)[0], AF.linear(x, rnn.weight_ih_l0, None, MXFP4).tanh())


def test_studies_and_test_vectors(tmp_path):
    model, x = network()
    target = model(x).detach()
    result = al.sweep(model, [W4A8, MXFP4, NVFP4], lambda m: -(m(x) - target).abs().mean().item())
    assert any("mxfp4" in row.formats and -0.1 < row.score < 0 for row in result.rows)
    assert NVFP4.replace("float_mitchell", "exact") in [row.name for row in result.rows]
    al.convert(model, W4A8)
    assert sum(h.macs for h in al.workload(model, [x]).values()) == 27648 + 9216 + 5760
    al.export_vectors(model, "4", x, tmp_path)
    assert "BLOCKS = 6;" in (tmp_path / "vectors.vh").read_text()
    weights = al.Format("int4:block=32").quantize(model[4].weight).codes
    words = [int(word, 16) for word in (tmp_path / "w.hex").read_text().split()]
    assert words == weights.to(torch.uint8).flatten().tolist()


def test_it_compiles_as_one_graph(device):
    layer = al.ApproxLinear(144, 11, multiplier=W4A8, device=device)
    x = operands(device)[0]
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
