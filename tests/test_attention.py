"""The product of two activations, and the attention that is built from it."""

import pytest
import torch
from layers import DTYPES, ZERO, assert_same, both_signs, noisy, quantize, repeatable, values  # noqa: F401
from torch import nn
from torch.nn import functional as F

import approx_linear as al
from approx_linear import reference
from approx_linear.functional import linear, matmul
from approx_linear.functional import scaled_dot_product_attention as attention
from approx_linear.nn.observers import observe

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")

MATRICES = [
    ((5, 7), (7, 3)),
    ((2, 5, 7), (7, 3)),
    ((5, 7), (2, 7, 3)),
    ((2, 1, 5, 7), (3, 7, 4)),
]
OTHERS = [((7,), (7,)), ((7,), (2, 7, 3)), ((2, 5, 7), (7,)), ((0, 5, 7), (1, 7, 3))]


@both_signs
@pytest.mark.parametrize("shapes", MATRICES)
def test_matmul_equals_the_reference(m, shapes, device):
    a, b = values(*shapes[0], device=device), values(*shapes[1], device=device, seed=1)
    assert_same(matmul(a, b, m), reference.matmul(a, b, m))
    layer = al.ApproxMatmul(multiplier=m).eval()
    layer.ranges = [(-1, 2), (-0.5, 1)]
    assert_same(layer(a, b), reference.matmul(a, b, m, *layer.ranges.to(device)))


@pytest.mark.parametrize("shapes", MATRICES + OTHERS)
def test_matmul_has_torchs_shapes_and_gradients(shapes, device):
    a, b = (values(*shape, device=device).requires_grad_() for shape in shapes)
    a_hat, b_hat = (quantize(t, 8, False).dequantize().requires_grad_() for t in (a, b))
    for name, operands in (("exact", (a, b)), ("exact_uint8", (a_hat, b_hat))):
        out, expected = matmul(a, b, name), torch.matmul(*operands)
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(
            torch.autograd.grad(out.sum(), (a, b)), torch.autograd.grad(expected.sum(), operands)
        )


@both_signs
def test_matmul_per_token_gives_rows_and_columns_their_own_ranges(m, device):
    a, b = values(2, 5, 7, device=device), values(2, 7, 3, device=device, seed=1)
    expected = [linear(x, w.T, None, m, per_token=True) for x, w in zip(a, b, strict=True)]
    assert_same(matmul(a, b, m, per_token=True), torch.stack(expected))
    assert_same(al.ApproxMatmul(multiplier=m, per_token=True)(a, b), torch.stack(expected))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [(((5, 7), (3, 7)), r"\[5, 7\] and \[3, 7\]; transpose"), (((2, 5, 7), (3, 7, 4)), "or 1")],
)
def test_matmul_errors(shapes, message):
    with pytest.raises(ValueError, match=message):
        matmul(torch.ones(shapes[0]), torch.ones(shapes[1]), "exact_int8")


def qkv(device, dtype=torch.float32, heads=4):
    shapes = [(2, 4, 5, 8), (2, heads, 6, 8), (2, heads, 6, 3)]
    return [
        values(*shape, device=device, dtype=dtype, seed=seed).requires_grad_()
        for seed, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("case", ["plain", "causal", "scale", "bool", "float", "grouped"])
def test_attention_follows_torch(case, device):
    keywords = {
        "plain": {},
        "causal": {"is_causal": True},
        "scale": {"scale": 0.1},
        "bool": {"attn_mask": values(2, 1, 5, 6, device=device) > 0},
        "float": {"attn_mask": values(5, 6, device=device)},
        "grouped": {"enable_gqa": True},
    }[case]
    operands = qkv(device, heads=2 if case == "grouped" else 4)
    expected = F.scaled_dot_product_attention(*operands, **keywords)
    torch.testing.assert_close(attention(*operands, **keywords), expected)
    out = attention(*operands, **keywords, multiplier="exact_uint8")
    assert 0 < (out - expected).abs().max() < 0.06


@both_signs
def test_attention_with_no_mask_is_two_matrix_products(m, device):
    q, k, v = qkv(device)
    expected = reference.matmul(reference.matmul(q * 0.25, k.mT, m).softmax(-1), v, m)
    assert_same(attention(q, k, v, scale=0.25, multiplier=m), expected)


@both_signs
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fully_masked_row_gives_zeros_and_disturbs_nothing(m, dtype, device):
    operands = qkv(device, dtype)
    mask = torch.zeros(5, 6, device=device, dtype=dtype)
    mask[:, 1:] = -torch.inf
    unmasked = attention(*operands, mask, multiplier=m)
    mask[2] = -torch.inf
    for form in (mask, mask == 0):
        out = attention(*operands, form, multiplier=m)
        assert_same(out, unmasked.index_fill(2, torch.tensor([2], device=device), 0))
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), operands))


def test_the_lowest_float16_as_a_mask_does_not_overflow(device):
    q = torch.full((1, 3, 4), 5.0, device=device, dtype=torch.float16)
    mask = torch.full_like(q[..., :3], torch.finfo(torch.float16).min)
    assert attention(q, -q, q, mask, multiplier="exact_int8").isfinite().all()


def test_dropout_drops_probabilities(device):
    q, identity = torch.zeros(64, 8, device=device), torch.eye(8, device=device)
    out = attention(q, identity, identity, dropout_p=0.5, multiplier="exact_int8")
    torch.testing.assert_close(out.unique().cpu(), torch.tensor([0, 0.25]))
    assert 0.4 < (out == 0).float().mean() < 0.6


def twins(device, **keywords):
    plain = nn.MultiheadAttention(8, 2, device=device, **keywords)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.3)
    layer = al.ApproxMultiheadAttention(8, 2, device=device, **keywords)
    layer.load_state_dict(plain.state_dict())
    return layer, plain


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 3, "vdim": 5},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
    ids=str,
)
def test_multihead_attention_follows_torch(keywords, batched, device):
    layer, plain = twins(device, **keywords)
    sizes = [(4, 8), (6, plain.kdim), (6, plain.vdim)]
    inputs = [values(3, *size, device=device, seed=seed) for seed, size in enumerate(sizes)]
    inputs = [x.transpose(0, int(not plain.batch_first)) if batched else x[0] for x in inputs]
    padding = torch.arange(6, device=device) >= torch.tensor([[4], [6], [2]], device=device)
    padding = padding if batched else padding[0]
    future = torch.ones(4, 6, dtype=torch.bool, device=device).triu(1)
    for call in [
        {},
        {"need_weights": False},
        {"key_padding_mask": padding, "attn_mask": future, "average_attn_weights": False},
        {"attn_mask": values(6 if batched else 2, 4, 6, device=device)},
        {"attn_mask": future, "is_causal": True},
    ]:
        results = []
        for module in (layer, plain):
            out, weights = module(*inputs, **call)
            results.append((out, weights, torch.autograd.grad(out.sum(), [*module.parameters()])))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    layer.configure(multiplier="exact_uint8", attention="exact_uint8")
    assert 0 < (layer(*inputs)[0] - plain(*inputs)[0]).abs().max() < 0.05


def test_multihead_attention_drops_only_in_training(device):
    layer, _ = twins(device, dropout=0.5)
    x = values(6, 8, device=device)
    assert (layer(x, x, x, average_attn_weights=False)[1] == 0).any()
    assert (layer.eval()(x, x, x, average_attn_weights=False)[1] > 0).all()


def test_multihead_attention_runs_six_products(device):
    layer = al.ApproxMultiheadAttention(8, 2, device=device, multiplier=ZERO, attention="exact")
    x, macs = values(5, 3, 8, device=device), {}
    with observe(layer.children(), lambda child, product: macs.update({child: product.macs})):
        layer(x, x, x)
    seen = {name: (child.multiplier.name, macs[child]) for name, child in layer.named_children()}
    projections = dict.fromkeys(["q_proj", "k_proj", "v_proj", "out_proj"], ("zero", 15 * 8 * 8))
    assert seen == projections | dict.fromkeys(["qk", "pv"], ("exact", 15 * 5 * 8))

    layer.multiplier, layer.attention, layer.per_token = "mitchell", ZERO, True
    assert [child.multiplier.name for child in layer.children()] == ["mitchell"] * 4 + ["zero"] * 2
    assert all(child.per_token for child in layer.children())


def test_projections_and_attention_products_are_configured_apart():
    layer = al.ApproxMultiheadAttention(8, 2, multiplier=ZERO)

    def names():
        return [child.multiplier.name for child in layer.children()]

    assert names() == ["zero"] * 6
    layer.configure(multiplier="mitchell")
    assert names() == ["mitchell"] * 4 + ["zero"] * 2
    layer.configure(attention="exact")
    assert names() == ["mitchell"] * 4 + ["exact"] * 2
    with pytest.raises(TypeError, match="attention is None.*'exact'"):
        layer.configure(multiplier=ZERO, attention=None)
    assert (layer.multiplier.name, layer.attention.name) == ("mitchell", "exact")
    with pytest.raises(TypeError, match="attention is None"):
        al.ApproxMultiheadAttention(8, 2, multiplier=ZERO, attention=None)
    with pytest.raises(AttributeError, match="its own ranges"):
        layer.ranges = (-1, 1)


def test_frozen_multihead_attention_follows_its_parameters(device):
    layer, _ = twins("cpu")
    layer.configure(multiplier=noisy(True), attention=noisy(True))
    assert not layer.frozen
    layer.freeze()
    assert layer.frozen
    layer.to(device, torch.bfloat16)
    x = values(5, 8, device=device, dtype=torch.bfloat16)
    frozen = layer(x, x, x)
    layer.in_proj_weight.data.neg_()
    assert_same(layer(x, x, x), frozen)
    layer.in_proj_weight.data.neg_()
    layer.unfreeze()
    assert_same(layer(x, x, x), frozen)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_multihead_attention_takes_nested_tensors(layout, device):
    layer, plain = twins(device, batch_first=True)
    parts = list(values(7, 8, device=device).split([2, 5]))
    x = torch.nested.nested_tensor(parts, layout=layout)
    out, weights = layer(x, x, x)
    torch.testing.assert_close(out.unbind(), [plain(part, part, part)[0] for part in parts])
    torch.testing.assert_close(weights[0], F.pad(plain(*[parts[0]] * 3)[1], (0, 3, 0, 3)))
    assert (x + out).is_nested


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_an_encoder_does_not_fuse_the_layer_away(mode, training, device):
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, device=device)
    block.self_attn = al.ApproxMultiheadAttention(
        8, 2, batch_first=True, device=device, multiplier=ZERO
    )
    encoder = nn.TransformerEncoder(block, 1).train(training)
    x = values(2, 5, 8, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with mode():
        out = encoder(x, src_key_padding_mask=padding)
    hidden = block.norm1(x)  # The attention gives only its bias, which starts at zero.
    expected = block.norm2(hidden + block.linear2(block.linear1(hidden).relu()))
    torch.testing.assert_close(out[~padding], expected[~padding])


def test_attention_errors():
    layer, x = al.ApproxMultiheadAttention(8, 2), torch.ones(5, 3, 8)
    with pytest.raises(ValueError, match=r"key_padding_mask has shape \[5, 3\].*\[3, 5\]"):
        layer(x, x, x, key_padding_mask=torch.zeros(5, 3))
    with pytest.raises(ValueError, match=r"attn_mask has shape \[3, 5, 5\].*\[6, 5, 5\]"):
        layer(x, x, x, attn_mask=torch.zeros(3, 5, 5))
    with pytest.raises(ValueError, match=r"\[4, 3, 8\]; reshape them to \[L, B, 8\]"):
        layer(x, x, x[:4])
    with pytest.raises(ValueError, match="int64; convert it to torch.bool"):
        attention(x, x, x, torch.ones(3, 3, dtype=torch.int64))
    with pytest.raises(ValueError, match="5 heads, and the key or the value 2"):
        attention(x, x[:2], x[:2], enable_gqa=True)
