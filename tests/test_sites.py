"""Sites by observation: each product in a model's own code reaches the site that is its own."""

import copy
import json
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from toy_models import ZERO, Mixer, relative_error, tokens

import approx_linear as al
from approx_linear.models.sites import product_names, products

# Neither is symmetric, so they tell the operands apart as well as the products.
FIRST, SECOND = al.multiplier("perforated:rows=3"), al.multiplier("perforated:rows=2,signed=false")
linear, matmul = al.functional.linear, al.functional.matmul

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="eager")


def calibrate(model, *batches):
    return al.calibrate(model, batches, progress=False).eval()


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.register_buffer("rates", 0.1 ** torch.arange(8.0))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        turn = (torch.arange(5.0, device=x.device)[:, None] @ self.rates[None]).cos()
        return ((q * turn) @ (k * turn).mT).softmax(-1) @ v


def test_angles_are_no_scores(device):
    model, x = Rotary().to(device), tokens(device)
    al.convert(model, {}, attention=FIRST, example=x)
    assert product_names(model) == ["qk", "pv", "matmul_0", "qkv"]
    rows = al.coverage(model, x).rows
    assert [row.name for row in rows if row.multiplier] == ["qk", "pv"]
    assert [row.macs for row in rows if row.name in ("", "qk")] == [5 * 8, 2 * 5 * 5 * 8]


@pytest.mark.parametrize(
    "arguments",
    [
        {"multiplier": {}, "matmul": ZERO},
        {"multiplier": {"*.matmul_?": ZERO}},
        {"multiplier": {"0.matmul_0": ZERO}},
    ],
)
def test_other_products_wait_for_matmul_or_a_glob(arguments):
    model = al.convert(nn.Sequential(Rotary()), {"*": FIRST}, attention=FIRST, example=tokens())
    assert "0.matmul_0" not in products(model)
    assert al.convert(model, **arguments)[0].matmul_0.multiplier == ZERO
    with pytest.raises(ValueError, match="pass example="):
        al.convert(nn.Sequential(Rotary()), {}, matmul={"0.matmul_0": ZERO})


class Gram(nn.Module):
    def forward(self, x):
        x = (x @ x.mT) @ x
        return (x @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize("build", [Rotary, Gram])
def test_an_unknown_role_gives_one_warning(build):
    model = al.convert(nn.Sequential(build(), build()), {}, attention=FIRST)
    with pytest.warns(UserWarning, match="example=") as caught:
        model(model(tokens()).tanh())
    assert len(caught) == 1
    calibrate(model, tokens())(tokens())


class Heads(nn.Module):
    def forward(self, x):
        weights = [(head @ head.mT).softmax(-1) for head in x]
        return torch.stack([p @ head for p, head in zip(weights, x, strict=True)])


@pytest.mark.parametrize("example", [None, tokens()])
def test_a_loop_over_one_call_is_one_site(example):
    model = al.convert(Heads(), {}, attention={"qk": FIRST, "pv": "exact_int8"}, example=example)
    heads = [matmul(matmul(h, h.mT, FIRST).softmax(-1), h, "exact_int8") for h in tokens()]
    assert list(products(model)) == ["qk", "pv"]
    assert torch.equal(model(tokens()), torch.stack(heads))
    assert torch.equal(compiled(model)(tokens()), torch.stack(heads))


def attend(q, k):
    return (q @ k.mT).softmax(-1) @ k


class Twice(nn.Module):
    def forward(self, x):
        x = attend(x, x) + attend(x, 9 * x)
        return F.scaled_dot_product_attention(x, x, x)


def test_calls_from_two_places_have_ranges_of_their_own():
    model = calibrate(al.convert(Twice(), {}, attention={"qk": FIRST, "pv": SECOND}), tokens())
    found = {name: layer.multiplier for name, layer in products(model).items()}
    assert found == {k + n: m for n in ("", "_1", "_2") for k, m in (("qk", FIRST), ("pv", SECOND))}
    torch.testing.assert_close(model.qk_1.ranges[1], 9 * model.qk.ranges[1])
    assert torch.equal(compiled(model)(tokens()), model(tokens()))


class ValuesFirst(nn.Module):
    def forward(self, x):
        scores = (x @ x.mT).masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf)
        return (x.mT @ scores.softmax(-1).mT).mT


@pytest.mark.parametrize("example", [None, tokens()])
def test_attention_in_own_code_is_causal(example):
    wrong_at_zero = al.Multiplier.from_function(lambda a, b: a * b + (b & 31))
    model = al.convert(ValuesFirst(), {}, attention=wrong_at_zero, per_token=True, example=example)
    changed = torch.cat([tokens()[:, :3], 7 * tokens()[:, 3:].flip(2)], 1)
    assert torch.equal(model(changed)[:, :3], model(tokens())[:, :3])


class Product(nn.Module):
    def forward(self, a, b):
        return a @ b


class InModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.softmax, self.mix = Product(), nn.Softmax(-1), Product()

    def forward(self, x):
        return self.mix(self.softmax(self.scores(x, x.mT)), x)


def test_roles_are_followed_across_modules():
    model = al.convert(InModules(), {}, attention=FIRST, example=tokens())
    assert list(products(model)) == ["scores.qk", "mix.pv"]
    assert al.coverage(model, tokens()).exact_macs == 0
    model = InModules()
    model.mix = model.scores
    with pytest.warns(UserWarning, match="gives scores and also takes probabilities"):
        al.convert(model, {}, attention=FIRST, example=tokens())


OUTSIDE = Product()


class WithOutsider(nn.Module):
    def forward(self, x):
        return OUTSIDE(OUTSIDE(x, x.mT).softmax(-1), x)


def test_a_module_outside_the_model_counts_as_a_function():
    model = al.convert(WithOutsider(), {}, attention={"qk": FIRST, "pv": SECOND}, example=tokens())
    assert al.coverage(model, tokens()).exact_macs == 0
    assert torch.equal(compiled(model)(tokens()), model(tokens()))


def test_per_channel_between_activations_is_pointed_out():
    with pytest.warns(UserWarning, match="per_channel has no effect"):
        al.ApproxMatmul(multiplier=FIRST, per_channel=True)


class Borrower(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.a, self.b, self.use = nn.Linear(8, 6), nn.Linear(8, 4), use
        self.register_buffer("turn", torch.linalg.qr(torch.randn(6, 6))[0])

    def forward(self, x):
        return self.use(self, x)


USES = {
    "function": (lambda m, x: F.linear(x, m.a.weight), lambda m: m.a.weight),
    "operator": (lambda m, x: x @ m.a.weight.T, lambda m: m.a.weight),
    "slice": (lambda m, x: x @ m.a.weight[2:5].t(), lambda m: m.a.weight[2:5]),
    "on the left": (lambda m, x: (m.a.weight @ x.mT).mT, lambda m: m.a.weight),
    "einsum": (lambda m, x: torch.einsum("oi,bti->bto", m.a.weight, x), lambda m: m.a.weight),
    "tensordot": (lambda m, x: torch.tensordot(x, m.a.weight.T, 1), lambda m: m.a.weight),
    "cast": (lambda m, x: F.linear(x, m.a.weight.double().to(x)), lambda m: m.a.weight),
    "rotated": (lambda m, x: F.linear(x, m.turn @ m.a.weight), lambda m: m.turn @ m.a.weight),
}


@pytest.mark.parametrize("name", USES)
def test_a_weight_is_known_by_its_origin(name, device):
    use, weight = USES[name]
    model, x = Borrower(use).to(device), tokens(device)
    expected = linear(x, weight(model), None, FIRST)
    assert torch.equal(al.convert(model, {"a": FIRST})(x), expected)
    assert torch.equal(al.freeze(calibrate(model, x))(x), expected)
    assert list(products(model)) == ["a"]
    if name in ("operator", "rotated"):
        assert torch.equal(compiled(model)(x), expected)


def test_each_part_of_a_concatenation_goes_through_its_layer():
    model = Borrower(lambda m, x: x @ torch.cat([m.a.weight, m.b.weight]).T)
    al.convert(model, {"a": FIRST, "b": SECOND})
    parts = (
        linear(tokens(), model.a.weight, None, FIRST),
        linear(tokens(), model.b.weight, None, SECOND),
    )
    assert torch.equal(model(tokens()), torch.cat(parts, -1))
    assert torch.equal(calibrate(model, tokens())(tokens()), torch.cat(parts, -1))
    model.use = lambda m, x: F.linear(x, m.a.weight[:4] + m.b.weight)
    with pytest.warns(UserWarning, match="mixes the weights of unlike layers"):
        model(tokens())


def pruned(model):
    prune.l1_unstructured(model.a, "weight", 0.3)
    return model


def parametrised(model):
    parametrizations.orthogonal(model.a)
    return model


def called_functionally(model):
    state = {name: p.detach() for name, p in model.named_parameters()}
    return lambda x: torch.func.functional_call(model, state, (x,))


def replicated(model):
    replica = model._replicate_for_data_parallel()
    replica._modules["a"] = model.a._replicate_for_data_parallel()
    replica.a.weight = model.a.weight * 1
    return replica


@pytest.mark.parametrize("change", [pruned, parametrised, called_functionally, replicated])
@pytest.mark.parametrize("use", ["function", "operator"])
def test_a_weight_that_is_not_the_parameter_itself(change, use):
    assert not change(al.convert(Borrower(USES[use][0]), ZERO))(tokens()).any()


def test_a_forward_set_on_the_module_is_routed():
    model = Borrower(USES["operator"][0])
    inner = model.forward
    model.forward = outer = lambda x: inner(x)
    assert not al.convert(model, ZERO)(tokens()).any()
    assert al.convert(model, None).forward is outer


def test_symbolic_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"torch\.export"):
        torch.fx.symbolic_trace(al.convert(Borrower(USES["function"][0]), ZERO))


def test_a_second_use_of_a_weight_is_a_second_site():
    model = Borrower(lambda m, x: 50 * m.a(x) @ m.a.weight)
    expected = model(tokens())
    al.freeze(calibrate(al.convert(model, {"a": "exact_int8"}), tokens()))
    assert list(products(model)) == ["a", "a.weight_product"]
    assert 1e-3 < relative_error(model(tokens()), expected) < 0.02


class Head(nn.Module):
    def forward(self, x, table):
        return x @ table.T


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 8), Head()
        self.mix, self.offset = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(5, 8))

    def forward(self, ids):
        return self.head((self.words(ids) + self.offset) @ self.mix, self.words.weight)


def ids(device="cpu"):
    return torch.arange(10, device=device).reshape(2, 5) % 9


@pytest.mark.parametrize("by", ["example", "calibrate"])
def test_own_parameters_and_an_embedding_are_weights(by, device):
    model, x = Tied().to(device), ids(device)
    al.convert(model, FIRST, per_token=True, example=x if by == "example" else None)
    if by == "calibrate":
        calibrate(model, x)
    assert product_names(model) == ["mix_product", "words.weight_product"]
    hidden = linear(model.words(x) + model.offset, model.mix.T, None, FIRST, per_token=True)
    expected = linear(hidden, model.words.weight, None, FIRST, per_token=True)
    assert torch.equal(model(x), expected)
    gradients = (torch.autograd.grad(y.sum(), [*model.parameters()]) for y in (model(x), expected))
    torch.testing.assert_close(*gradients)
    assert torch.equal(compiled(model)(x), expected)


def test_a_parameter_that_no_run_has_shown_warns():
    with pytest.warns(UserWarning, match=r"Tied\.mix at no known site.*example="):
        al.convert(Tied(), FIRST)(ids())


@torch.no_grad()
def test_a_frozen_parameter_is_quantised_once():
    model = al.freeze(al.convert(Tied(), FIRST, example=ids()))
    expected = model(ids())
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids()), expected)
    twin = copy.deepcopy(model)
    twin(ids())
    model.mix.data.neg_()
    twin.mix.neg_()
    assert torch.equal(model(ids()), expected)
    assert not torch.equal(model.train()(ids()), expected)
    assert torch.equal(twin(ids()), model(ids()))


class Experts(nn.Module):
    """Token t goes to expert t % 3, as each of Hugging Face's implementations would send it."""

    def __init__(self, style):
        super().__init__()
        self.style, self.stack = style, nn.Parameter(torch.randn(4, 16, 8))

    def forward(self, x):
        chosen = torch.arange(6, device=x.device) // 2 + 0 * x[:, 0].long()
        if self.style == "loop":
            return torch.cat([F.linear(x[2 * e : 2 * e + 2], self.stack[e]) for e in range(3)])
        if self.style == "gathered":
            return torch.bmm(self.stack[chosen], x.unsqueeze(-1)).squeeze(-1)
        if self.style == "grouped":
            ends = torch.tensor([2, 4, 6, 6], dtype=torch.int32, device=x.device)
            return F.grouped_mm(x, self.stack.transpose(-2, -1), offs=ends)
        rows = F.pad(x, (0, 0, 0, 2)).view(4, 2, 8)
        return torch.einsum("etk,enk->etn", rows, self.stack).flatten(0, 1)[:6]


@pytest.mark.parametrize("style", ["loop", "gathered", "grouped", "batched"])
def test_each_expert_has_its_own_range(style, device):
    model = Experts(style).to(device)
    x = torch.randn(6, 8).to(device) * torch.tensor([1, 1, 9, 9, 80, 80], device=device)[:, None]
    parts = zip(x.split(2), model.stack, (FIRST, SECOND, FIRST), strict=False)
    expected = torch.cat([linear(rows, weight, None, m) for rows, weight, m in parts])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"no batch reached .*: stack_product\.3\.")
        calibrate(al.convert(model, FIRST), x)
    al.convert(model, {"stack_product.1": SECOND})
    assert torch.equal(model(x), expected)
    assert model.stack_product[1].ranges.tolist() == [[x[2:4].min(), x[2:4].max()]]
    assert torch.equal(al.freeze(model)(x), expected)
    if style in ("gathered", "grouped"):
        assert torch.equal(compiled(model)(x), expected)


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(4, 2))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) + x @ self.down.T @ self.up.T


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.step = nn.Parameter(torch.randn(1, 8)), nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        state = self.start.expand(2, 8)
        for token in x.unbind(1):
            state = (state @ self.step + token).tanh()
        return state


def test_a_learnt_initial_state_is_an_activation():
    report = al.coverage(al.convert(Recurrence(), FIRST, example=tokens()), tokens())
    assert [(row.name, row.macs) for row in report.rows] == [("step_product", 5 * 2 * 8 * 8)]


MODELS = {
    "layer": (Adapted, tokens()),
    "layer inside": (lambda: nn.Sequential(Adapted()), tokens()),
    "weights": (Tied, ids()),
    "experts": (lambda: Experts("batched"), tokens().flatten(0, 1)[:6]),
    "attention": (lambda: nn.Sequential(Rotary(), Twice()), tokens()),
}


@pytest.mark.parametrize(("build", "x"), MODELS.values(), ids=MODELS)
def test_a_checkpoint_lists_its_sites(build, x):
    source = al.convert(build(), FIRST, attention=SECOND, matmul=FIRST, example=x)
    state = calibrate(source, x).state_dict()
    model = al.convert(build(), ZERO).eval()
    model.load_state_dict(state)
    assert torch.equal(model(x), source(x))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(copy.deepcopy(model)(x), source(x))
    assert torch.equal(torch.export.export(al.freeze(model), (x,)).module()(x), source(x))
    assert al.convert(model, None).state_dict().keys() == build().state_dict().keys()


def stored_model():
    """The model behind sites_v2.safetensors."""
    return nn.Sequential(Tied(), nn.Linear(9, 8), Gram()).eval()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 describes places otherwise")
def test_format_2_still_loads():
    state = load_file(Path(__file__).parent / "data" / "sites_v2.safetensors")
    expected, model = state.pop("output"), al.convert(stored_model(), ZERO)
    model.load_state_dict(state)
    assert al.coverage(model, ids()).exact_macs == 0
    torch.testing.assert_close(model(ids()), expected)


def test_a_weights_data_is_the_weight_when_compiled():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 6, bias=False)

        def forward(self, x):
            return x @ self.fc.weight.data.T

    x = torch.randn(5, 8)
    model = al.convert(Model(), "drum:k=3", example=x)
    assert torch.equal(compiled(model)(x), model.fc(x))


class PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_view", [False, True])
def test_a_weight_is_followed_through_a_function_that_returns_it(mode, is_view):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 6, bias=False)

        def forward(self, x):
            if is_view:
                return x @ PassThrough.apply(self.fc.weight.T)
            return F.linear(x, 1 * PassThrough.apply(self.fc.weight))

    x = torch.randn(5, 8)
    model = al.convert(Model(), "drum:k=3", example=x)
    with mode():
        assert torch.equal(model(x), model.fc(x))


def test_calibration_sees_into_compiled_parts():
    model = al.convert(nn.Sequential(Twice()), {}, attention=FIRST)
    model[0].compile(backend="eager")
    assert len(products(calibrate(model, tokens()))) == 6


def test_a_call_that_the_example_missed_warns():
    model = Borrower(lambda m, x: x @ x.mT)
    al.convert(model, {"matmul_0": FIRST}, example=tokens())
    model.use = lambda m, x: x.mT @ x.relu()
    with pytest.warns(UserWarning, match="unknown role.*example="):
        model(tokens())


def test_a_part_of_a_checkpoint_loads_alone_and_damage_is_named():
    source = calibrate(al.convert(nn.Sequential(Twice()), {}, attention=FIRST), tokens())
    model = al.convert(nn.Sequential(Twice()), {}, attention=ZERO).eval()
    model[0].load_state_dict(source[0].state_dict())
    assert torch.equal(model(tokens()), source(tokens()))
    state = source.state_dict()
    fields = json.loads(bytes(state["0.approx_sites"].tolist()))
    next(iter(fields["calls"].values()))["keys"] = []
    state["0.approx_sites"] = torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="the list of sites is damaged"):
        model.load_state_dict(state)


SOURCE = """
class Edited(nn.Module):
    def forward(self, x):
        {}
        return (x @ x.mT) @ (x @ x.mT)
"""


def test_sites_outlive_edits_around_them():
    def build(source):
        scope = {"nn": nn}
        exec(source, scope)
        return al.convert(scope["Edited"](), {}, matmul=FIRST).eval()

    source = calibrate(build(SOURCE.format("pass")), tokens())
    assert product_names(source) == ["matmul_0", "matmul_1", "matmul_2"]
    model = build("\n\n" + SOURCE.format("len(x)\n").replace("(x @", "(\n  x  @"))
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(tokens()), source(tokens()))


class Broken(Twice):
    def forward(self, x):
        x = attend(x, x)
        torch._dynamo.graph_break()
        return attend(x, 9 * x)


def test_a_graph_break_keeps_the_sites():
    model = calibrate(
        al.convert(nn.Sequential(Broken(), Mixer()), FIRST, attention=FIRST), tokens()
    )
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="eager")(tokens()), model(tokens()))


def test_an_example_that_fails_changes_nothing():
    model = al.convert(Rotary(), {}, attention=FIRST)
    state = dict(vars(model))
    with pytest.raises(RuntimeError, match="shapes"):
        al.convert(model, FIRST, example=torch.ones(2, 5, 7))
    with pytest.raises(ValueError, match="matches no"):
        al.convert(model, {"missing": FIRST}, example=tokens())
    assert vars(model) == state
    assert list(products(model)) == ["qk", "pv"]


class Opaque(nn.Module):
    """Its product is outside torch."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(8, 3))

    def forward(self, x):
        return torch.from_numpy(x.numpy() @ self.kernel.detach().numpy())


@al.register(Opaque, weights="kernel")
def opaque_in_torch(self, x):
    return x @ self.kernel


def test_a_registered_module_is_converted():
    model, x = Opaque(), tokens()
    before, expected = model(x), linear(x, model.kernel.T, None, FIRST)
    assert torch.equal(al.convert(model, FIRST)(x), expected)
    assert torch.equal(calibrate(model, x)(x), expected)
    assert list(products(model)) == ["kernel_product"]
    assert model.kernel_product.ranges is not None
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)
    assert torch.equal(al.convert(model, None)(x), before)
    with pytest.raises(TypeError, match="pass a subclass"):
        al.register(model)


def test_analyses_and_studies_reach_observed_sites(tmp_path):
    model = al.convert(Tied(), "truncated:columns=5", example=ids())
    al.export_vectors(model, "mix_product", ids(), tmp_path)
    assert list(tmp_path.iterdir())
    al.recover(model, [ids()], progress=False)
    assert model.mix_product.adjustment.offset.shape == (8,)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = al.sweep(model, [ZERO], lambda m: m(ids()).abs().sum(), store=False, progress=False)
    assert found.rows[-1].score == 0
