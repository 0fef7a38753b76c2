"""convert: what it replaces, what it keeps, and how it is told where."""

import copy
import itertools
import pickle
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from interrupts import interrupted
from release import DATA
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from toy_models import ZERO, Centred, Mixer, cnn, images, mixed, relative_error, tokens

import approx_linear as al
from approx_linear.models.sites import product_names, products
from approx_linear.models.snapshot import Snapshot

DRUM = al.multiplier("drum:k=4")


def names_of_multipliers(model):
    return {name: layer.multiplier.name for name, layer in products(model).items()}


def test_a_converted_layer_follows_the_reference(device):
    model, x = cnn().to(device), images(device)
    assert al.convert(model, DRUM) is model
    conv = model.features[0]
    assert type(conv) is al.ApproxConv2d
    assert type(model.fc) is al.ApproxLinear
    assert torch.equal(conv(x), al.reference.conv2d(x, conv.weight, conv.bias, DRUM))


def test_parameters_hooks_and_optimisers_survive(device):
    model = cnn().to(device)
    before, calls = dict(model.named_parameters()), []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    model.fc.register_forward_hook(lambda *_: calls.append(1))
    al.convert(model, DRUM)
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(before[n])) for n in before]
    weight = model.fc.weight.detach().clone()
    model(images(device)).sum().backward()
    optimiser.step()
    assert calls == [1]
    assert not torch.equal(model.fc.weight, weight)


def test_the_last_glob_wins_and_a_module_covers_its_children():
    model = al.convert(cnn(), {"*": "mitchell", "features": DRUM, "*.0": None})
    assert names_of_multipliers(model) == {"features.3": "drum:k=4", "fc": "mitchell"}
    al.convert(model, {"f?": ZERO})
    assert names_of_multipliers(model) == {"features.3": "drum:k=4", "fc": "zero"}


def test_one_mapping_of_full_names_reaches_every_product():
    model = mixed()
    names = product_names(model)
    assert names[:4] == ["0.qk", "0.pv", "0.qkv", "0.out"]
    assert "2.self_attn.q_proj" in names
    assert set(names) - set(product_names(model, attention=False)) == {
        f"{owner}.{key}" for owner in ("0", "2.self_attn", "3") for key in ("qk", "pv")
    }
    al.convert(model, dict.fromkeys(names, DRUM))
    assert names_of_multipliers(model) == dict.fromkeys(names, "drum:k=4")
    assert product_names(model) == names


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"multiplier": {"*": DRUM, "2.linaer1": DRUM}},
            ValueError,
            "nearest names are '2.linear1'",
        ),
        ({"multiplier": {"*": DRUM, "out_proj": None}}, ValueError, "'2.self_attn.out_proj'"),
        ({"multiplier": {"*.pv": DRUM}}, ValueError, "put it in attention="),
        ({"multiplier": DRUM, "attention": {"1": DRUM}}, ValueError, "matches no attention"),
        ({"multiplier": {"0": DRUM, "3": "drumm"}}, ValueError, "drumm"),
        ({"multiplier": {nn.Linear: DRUM}}, TypeError, "names or globs"),
        ({"multiplier": DRUM, "gradient": "steep"}, ValueError, "steep"),
        ({"multiplier": DRUM, "per_row": True}, TypeError, "no option 'per_row'"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(arguments, error, message):
    model = mixed()
    with pytest.raises(error, match=message):
        al.convert(model, **arguments)
    assert not products(model)


def test_a_lazy_layer_must_run_first():
    with pytest.raises(ValueError, match="run the model once"):
        al.convert(nn.Sequential(nn.LazyLinear(3)), DRUM)


def test_options_reach_every_product_and_stay():
    model = al.convert(mixed(), DRUM, attention=DRUM, gradient="slope", per_token=True)
    al.convert(model, "mitchell", attention="mitchell")
    found = {(p.multiplier.name, p.gradient, p.per_token) for p in products(model).values()}
    assert found == {("mitchell", "slope", True)}


def test_ranges_outlive_other_multipliers_and_float(device):
    model, x = mixed().to(device), tokens(device)
    al.calibrate(al.convert(model, DRUM, attention=DRUM), [x])
    expected = model(3 * x)
    for between in ("exact_uint8", None):
        al.convert(model, between, attention=between)
        assert not torch.equal(model(3 * x), expected)
        assert torch.equal(al.convert(model, DRUM, attention=DRUM)(3 * x), expected)


@torch.no_grad()
def test_none_gives_back_the_float_model():
    model, plain = mixed(), mixed()
    al.convert(al.freeze(al.convert(model, DRUM, attention=DRUM)), None)
    for module, twin in zip(model.modules(), plain.modules(), strict=True):
        assert type(module) is type(twin)
        assert vars(module).keys() == vars(twin).keys()
        assert not module._forward_pre_hooks
        assert not module._load_state_dict_pre_hooks
    assert model[2].activation_relu_or_gelu == plain[2].activation_relu_or_gelu
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert torch.equal(model(tokens()), plain(tokens()))


class Form(nn.Module):
    def forward(self, x, weight):
        return nn.functional.bilinear(x, x, weight)


def test_layers_left_exact_are_named_in_one_warning():
    def build():
        return nn.ModuleDict({"a": Form(), "b": FunctionalAttention(4, 2), "fc": nn.Linear(4, 4)})

    model = build()
    with pytest.warns(UserWarning, match=r"a \(Form\), b \(FunctionalAttention\)") as caught:
        al.convert(model, DRUM)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        al.convert(model, "mitchell")
        al.convert(build(), {"*": DRUM, "a": None, "b": None})
    with pytest.raises(ValueError, match=r"only a \(Form\), which cannot be converted"):
        al.convert(model, {"a": DRUM})


def test_the_warning_waits_for_the_call_that_names_the_layer():
    model = al.convert(nn.Sequential(nn.Linear(4, 4), Form()), {"0": DRUM})
    with pytest.warns(UserWarning, match=r"1 \(Form\)"):
        al.convert(model, DRUM)


def test_a_name_before_a_wider_glob_is_pointed_out():
    with pytest.warns(UserWarning, match=r"'fc' has no effect, since '\*' comes later"):
        al.convert(cnn(), {"fc": ZERO, "*": DRUM})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        al.convert(nn.Sequential(nn.Linear(2, 2)), {"*": DRUM, "0": ZERO})


class FunctionalAttention(nn.MultiheadAttention):
    def forward(self, *arguments):
        return nn.functional.multi_head_attention_forward(*arguments)


def mixer_with(**attributes):
    module = Mixer()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    "module",
    [
        FunctionalAttention(4, 2),
        mixer_with(config=SimpleNamespace(_attn_implementation="flash_attention_2")),
    ],
)
def test_products_out_of_reach_are_named(module):
    with pytest.warns(UserWarning, match=rf"stay exact: 0 \({type(module).__name__}\)\."):
        al.convert(nn.Sequential(module), DRUM, attention=DRUM)


def by_hand(parent, name):
    old = getattr(parent, name)
    layer = al.ApproxLinear(old.in_features, old.out_features, multiplier=ZERO)
    layer.load_state_dict(old.state_dict())
    setattr(parent, name, layer)


def alone(parent, name):
    al.convert(getattr(parent, name), ZERO)


@pytest.mark.parametrize("place", [by_hand, alone])
@pytest.mark.parametrize("path", ["linear1", "linear2", "self_attn.out_proj"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_torchs_own_parents_never_skip_a_layer(place, path, padded):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    expected = copy.deepcopy(model)
    expected.layers[0].get_submodule(path).weight.zero_()
    parent, _, name = path.rpartition(".")
    place(model.layers[0].get_submodule(parent), name)
    mask = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    for each in (model, copy.deepcopy(model)):
        found, wanted = (m(tokens(), src_key_padding_mask=mask)[:, :3] for m in (each, expected))
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("step", ["convert", "calibrate"])
@torch.no_grad()
def test_ctrl_c_leaves_the_model_before_or_after(step):
    def call(model):
        if step == "convert":
            return al.convert(model, DRUM, attention=DRUM, example=x)
        return al.calibrate(model, [2 * x], progress=False)

    x, source = tokens(), mixed()[2:]
    source = source if step == "convert" else al.convert(source, DRUM, attention=DRUM)
    outputs = source(x), call(copy.deepcopy(source))(x)
    for at in (round(20 * 1.6**n) for n in itertools.count()):
        model = copy.deepcopy(source)
        if not interrupted(partial(call, model), at):
            break
        assert torch._C._len_torch_function_stack() == 0
        assert any(torch.equal(model(x), output) for output in outputs)
    assert at > 5000


NEW_LAYERS = {
    "Conv3d": (lambda: nn.Conv3d(2, 3, 2), [(1, 2, 3, 3, 3)]),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(2, 3, 3, 2), [(1, 2, 3, 3)]),
    "LSTM": (lambda: nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2), [(5, 2, 4)]),
    "GRUCell": (lambda: nn.GRUCell(4, 3), [(2, 4)]),
    "Bilinear": (lambda: nn.Bilinear(4, 3, 2), [(2, 4), (2, 3)]),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", NEW_LAYERS)
def test_layers_that_format_1_left_exact(name):
    build, shapes = NEW_LAYERS[name]
    plain = nn.ModuleDict({"new": build(), "linear": nn.Linear(12, 8)}).eval()
    model, inputs = al.convert(copy.deepcopy(plain), DRUM), [torch.randn(s) for s in shapes]
    assert type(model.new) is getattr(al.nn, f"Approx{name}")
    assert al.coverage(al.calibrate(model.new, [inputs]), *inputs).exact_macs == 0

    old = load_file(DATA / "models/per_token.safetensors")
    old = {f"linear{key[1:]}": tensor for key, tensor in old.items() if key.startswith("0.")}
    model.load_state_dict(plain.state_dict() | old)
    assert al.coverage(model.new, *inputs).approximate_macs == 0
    assert type(al.convert(model, None).new) is type(plain.new)
    torch.testing.assert_close(model.new(*inputs), plain.new(*inputs), rtol=0, atol=0)

    saved = al.Assignment({"*": DRUM}).to_json()
    assert list(products(al.convert(model, saved | {"version": 1}))) == ["linear"]
    assert al.coverage(al.convert(model, saved).new, *inputs).exact_macs == 0


class OwnCell(nn.RNNCell):
    def forward(self, x):
        return nn.functional.linear(x, self.weight_ih)


class Decoder(nn.Conv1d):
    def forward(self, x):
        return nn.functional.conv_transpose1d(super().forward(x), self.weight)


@pytest.mark.parametrize("build", [lambda: OwnCell(8, 3), lambda: Decoder(5, 5, 3)])
def test_subclasses_that_use_their_weights_otherwise(build):
    torch.manual_seed(0)
    model = build()
    expected = model(tokens())
    al.freeze(al.convert(model, "exact_int8", example=tokens()))
    assert al.coverage(model, tokens()).exact_macs == 0
    assert 1e-3 < relative_error(model(tokens()), expected) < 0.03


def test_a_module_registered_twice_answers_to_both_names():
    shared = nn.Linear(4, 4)
    model = al.convert(nn.Sequential(shared, nn.ReLU(), shared), {"2": ZERO})
    assert model[0] is model[2]
    assert torch.equal(model(torch.randn(4)), shared.bias)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ByOperator(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Borrower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 3)

    def forward(self, x):
        return x @ self.layer.weight.t()


SPECIAL = {
    "own weight and padding": lambda: Centred(5, 4, 3),
    "super().forward": lambda: Doubled(8, 3),
    "matmul on its weight": lambda: ByOperator(8, 3),
    "matmul on a child's weight": Borrower,
    "parametrised": lambda: parametrizations.weight_norm(nn.Linear(8, 3)),
    "parametrised subclass": lambda: parametrizations.weight_norm(Centred(5, 4, 3)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(8, 3), "weight", 0.5),
}


@pytest.mark.parametrize("build", SPECIAL.values(), ids=SPECIAL)
def test_subclasses_and_parametrisations_keep_their_behaviour(build, device):
    torch.manual_seed(0)
    model, x = build().to(device), tokens(device)
    expected, macs = model(x), al.coverage(model, x).exact_macs
    al.convert(model, "exact_int8")
    assert 1e-3 < relative_error(model(x), expected) < 0.02
    assert relative_error(al.freeze(model)(x), expected) < 0.02
    report = al.coverage(model, x)
    assert (report.approximate_macs, report.exact_macs) == (macs, 0)
    assert al.coverage(al.convert(model, "exact"), x).exact_macs == macs
    assert torch.equal(al.convert(model, None)(x), expected)


def test_a_parametrisation_can_be_removed_afterwards():
    layer = al.convert(parametrizations.weight_norm(nn.Linear(8, 3)), DRUM)
    expected = layer(tokens())
    assert torch.equal(copy.deepcopy(layer)(tokens()), expected)
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is al.ApproxLinear
    assert torch.equal(layer(tokens()), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("chosen", ["*", "*.linear2", "*.out_proj", "*.v_proj"])
def test_transformer_layers_never_take_a_fused_path(chosen, training, mode, device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device)
    # Zero products are zero weights, in a float model that training keeps off the fused path.
    expected = copy.deepcopy(model)
    al.convert(model, {chosen: ZERO}).train(training)
    for block in expected.layers:
        attention = block.self_attn
        weights = {
            "*.linear2": block.linear2.weight,
            "*.out_proj": attention.out_proj.weight,
            "*.v_proj": attention.in_proj_weight[16:],
        }
        for name in weights if chosen == "*" else [chosen]:
            weights[name].detach().zero_()
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with mode():
        found = model(tokens(device), src_key_padding_mask=padding)
    torch.testing.assert_close(found, expected(tokens(device), src_key_padding_mask=padding))


def converted(device):
    model = al.convert(mixed().to(device), DRUM, attention="mitchell")
    return al.calibrate(model, [tokens(device) / 2])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_independent(clone, device):
    model, x = al.freeze(converted(device)), tokens(device)
    expected, other = model(x), clone(model)
    al.convert(model, None)
    assert torch.equal(other(x), expected)
    assert torch.equal(al.convert(other, None)(x), model(x))


def test_it_compiles_into_one_graph(device):
    model, x = converted(device), tokens(device).requires_grad_()
    found, expected = torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (found, expected))
    )


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict, device):
    model, x = converted(device), tokens(device)
    exported = torch.export.export(model, (x,), strict=strict)
    torch.testing.assert_close(exported.module()(x), model(x))


def test_checkpoints_load_strictly_before_any_forward(device):
    source, x = converted(device), tokens(device)
    model = al.convert(mixed().to(device), ZERO, attention=ZERO)
    model.load_state_dict(mixed().state_dict())
    model.load_state_dict(source.state_dict())
    assert names_of_multipliers(model) == names_of_multipliers(source)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_what_a_checkpoint_had_in_float_is_float_again(clone):
    source = al.convert(mixed(), {"*": DRUM, "1": None, "2.self_attn": None})
    model = nn.Sequential(clone(al.convert(mixed(), ZERO, attention=ZERO)))
    state = nn.Sequential(source).state_dict()
    model.load_state_dict({k: v for k, v in state.items() if k.startswith("0.0.")}, strict=False)
    assert (model[0][0].qk.multiplier.name, model[0][3].qk.multiplier) == ("exact", ZERO)
    model.load_state_dict(state)
    names = {k: v for k, v in names_of_multipliers(model[0]).items() if v != "exact"}
    assert names == names_of_multipliers(source)


def test_bfloat16_leaves_the_ranges_alone():
    model = converted("cpu")
    before = {name: layer.ranges.clone() for name, layer in products(model).items()}
    assert model.bfloat16()(tokens().bfloat16()).dtype == torch.bfloat16
    assert all(torch.equal(layer.ranges, before[n]) for n, layer in products(model).items())


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_snapshot_undoes_everything(is_converted, device):
    model = al.freeze(converted(device)) if is_converted else mixed().to(device)
    x, classes = tokens(device), [type(module) for module in model.modules()]
    expected, state = model(x), copy.deepcopy(model.state_dict())
    snapshot = Snapshot(model, parameters=True)
    for last in (None, {"0": None}):
        al.convert(model, "exact_uint8", attention=ZERO, range_momentum=0.5).train()(9 * x)
        al.convert(al.calibrate(model, [4 * x]), last)
        model[1].weight.data.mul_(2)
        snapshot.restore()
        assert [type(module) for module in model.modules()] == classes
        assert not model[0].training
        assert all(layer.frozen for layer in products(model).values())
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert torch.equal(model(x), expected)
