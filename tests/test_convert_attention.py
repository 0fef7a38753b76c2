"""attention=: products that a model computes in its own code."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_models import STYLES, ZERO, Mixer, tokens

import approx_linear as al
from approx_linear.models.einsum import contract, parse
from approx_linear.models.sites import product_names
from approx_linear.nn.intercept import is_intercepted

# Neither is symmetric, so they tell the operands apart as well as the products.
FIRST, SECOND = al.multiplier("perforated:rows=3"), al.multiplier("perforated:rows=2,signed=false")


@pytest.mark.parametrize("style", STYLES)
def test_both_products_get_their_multiplier(style, device):
    model, x = Mixer(style).to(device), tokens(device)
    q, k, v = model.qkv(x).chunk(3, dim=-1)
    scores = al.functional.matmul(q, k.mT, FIRST)
    expected = model.out(al.functional.matmul(scores.softmax(-1), v, SECOND))
    al.convert(model, {}, attention={"qk": FIRST, "pv": SECOND})
    assert torch.equal(model(x), expected)


def test_attention_stays_float_unless_asked_for():
    model = al.convert(Mixer(), FIRST)
    assert [row.name for row in al.coverage(model, tokens()).rows if not row.multiplier] == [""]
    al.convert(model, FIRST, attention={"pv": FIRST})
    assert [row.name for row in al.coverage(model, tokens()).rows if not row.multiplier] == ["qk"]
    al.convert(model, FIRST, attention=None)
    assert [name for name, _ in model.named_children()] == ["qkv", "out"]


def test_a_childs_weight_goes_through_that_child(device):
    model = al.convert(Mixer().to(device), {"out": ZERO})
    assert torch.equal(model(tokens(device)), model.out.bias.expand(2, 5, 8))


class Rotate(nn.Module):
    def forward(self, x):
        return x @ torch.eye(8).flip(0)


class LinearAttention(nn.Module):
    """No softmax, a child under a product's name, and matrix products that are no attention."""

    def __init__(self):
        super().__init__()
        self.qk, self.rotate, self.mix = nn.Linear(8, 8), Rotate(), nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        q = self.rotate(self.qk(x)) @ self.mix.T
        return q @ (x.mT @ x)


def test_products_without_a_softmax_take_turns():
    model = LinearAttention()
    assert product_names(model) == ["approx_qk", "pv", "qk"]
    al.convert(model, FIRST, attention=FIRST, example=tokens())
    rows = al.coverage(model, tokens()).rows
    assert [(row.name, row.macs, row.multiplier is not None) for row in rows] == [
        ("qk", 640, True),
        ("rotate", 640, False),
        ("mix_product", 640, True),
        ("approx_qk", 640, True),
        ("pv", 640, True),
    ]


class SigmoidAttention(nn.Module):
    def forward(self, x):
        return (x @ x.mT).sigmoid() @ x


@pytest.mark.parametrize("how", ["read", "example", "calibrated", "compiled"])
def test_attention_without_a_softmax_gets_both_multipliers(how):
    x, by_name = tokens(), {"qk": "drum:k=3", "pv": "mitchell"}
    example = x if how == "example" else None
    model = al.convert(SigmoidAttention(), {}, attention=by_name, example=example).eval()
    ranges = [(), ()]
    if how == "calibrated":
        al.calibrate(model, [x], progress=False)
        ranges = [model.qk.ranges, model.pv.ranges]
    weights = al.reference.matmul(x, x.mT, "drum:k=3", *ranges[0]).sigmoid()
    run = torch.compile(model, fullgraph=True, backend="eager") if how == "compiled" else model
    assert torch.equal(run(x), al.reference.matmul(weights, x, "mitchell", *ranges[1]))


def test_plain_layers_run_under_no_mode_and_an_error_leaves_none():
    model, seen = nn.Sequential(nn.Linear(8, 8), Mixer(), nn.Linear(8, 8)), []
    al.convert(model, FIRST, attention=FIRST)
    for layer in (model[0], model[1].qkv, model[2]):
        layer.register_forward_hook(lambda *_: seen.append(is_intercepted()))
    model(tokens())
    assert seen == [False, True, False]
    with pytest.raises(ValueError, match="7"):
        model[1](torch.ones(2, 5, 7))
    assert not is_intercepted()


def test_checkpointing_repeats_the_same_products(device):
    model, x = al.convert(Mixer().to(device), FIRST, attention=SECOND), tokens(device)
    found, expected = (
        torch.autograd.grad(y.square().sum(), list(model.parameters()))
        for y in (checkpoint(model, x, use_reentrant=False), model(x))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("ibnd,jbnd->bnij", (2, 3, 4, 5), (6, 3, 4, 5)),
        ("bhwc,hkc->bhwk", (2, 3, 4, 5), (3, 6, 5)),
        ("...pd,...qd->...pq", (2, 1, 4, 5), (3, 6, 5)),
        ("abcd,dce->eba", (2, 3, 4, 5), (5, 4, 6)),
        ("kj,ji", (2, 3), (3, 4)),
        ("i,i->", (3,), (3,)),
    ],
)
def test_an_einsum_is_a_matrix_product(equation, a, b):
    a, b = torch.randn(a), torch.randn(b)
    found = contract(parse(equation, a, b), a, b, lambda x, rows: x @ rows.mT)
    torch.testing.assert_close(found, torch.einsum(equation, a, b))


@pytest.mark.parametrize("equation", ["ij,kl->ijkl", "ij,ij->ij", "ii,ij->j", "ij,jk->k"])
def test_other_einsums_are_left_to_torch(equation):
    assert parse(equation, torch.ones(3, 3), torch.ones(3, 3)) is None


def test_hooks_and_parametrisations_of_children_multiply_in_float():
    model, seen = Mixer(), []
    weight = nn.utils.parametrizations.orthogonal(model.qkv).weight
    model.qkv.register_forward_hook(lambda layer, _, out: seen.extend([layer.weight, out.mT @ out]))
    model(tokens())
    al.convert(model, {}, attention=ZERO)(tokens())
    torch.testing.assert_close(seen[2:], [weight, seen[1]])
