"""Fused models, against the reference and against the models that they came from."""

import copy
import pickle
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from layers import values
from torch import fx, nn
from torch.nn import functional as F

import approx_linear as al
from approx_linear.functional import operators


class Net(nn.Module):
    """Its forward is the function that it is given."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def prepared(model, x, multiplier="drum", **options):
    model.to(x.device)
    for index, norm in enumerate(m for m in model.modules() if hasattr(m, "running_var")):
        drawn = values(4, norm.num_features, device=x.device, seed=index)
        norm.running_mean, norm.running_var = 0.1 * drawn[0], drawn[1].abs() + 0.1
        norm.weight.data, norm.bias.data = drawn[2], drawn[3]
        norm.weight.data[0] = 0
    al.convert(model.to(x.dtype), multiplier, **options)
    return al.freeze(al.calibrate(model, x, progress=False)).requires_grad_(False)


def stated(layer, x, norm=None, residual=None, activation=None):
    names = ("stride", "padding", "dilation", "groups") if layer.weight.dim() == 4 else ()
    window = {name: getattr(layer, name) for name in names}
    operands = (x, layer.weight, layer.bias, layer.arithmetic, layer.ranges)
    return al.reference.fused(*operands, norm, residual, activation, **window)


@pytest.fixture
def calls(monkeypatch):
    """For each call of the fused operator: whether it read codes, and its tail."""
    seen, fused = [], operators.fused

    def record(bound, x, *rest):
        seen.append((not x.is_floating_point(), rest[-2]))
        return fused(bound, x, *rest)

    monkeypatch.setattr(operators, "fused", record)
    return seen


def _residual_block(net, x):
    x = net.stem(x)
    torch._assert(x.ndim == 4, "as in timm's norms")
    x = net.act(net.norm1(x))
    out = net.norm2(net.wide(net.drop(F.relu(net.depthwise(x), inplace=True))))
    out += x
    out = F.max_pool2d(out.relu(), 2)
    return net.head(out.view(out.size(0), 32))


def residual_net():
    return Net(
        _residual_block,
        stem=nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False),
        norm1=nn.BatchNorm2d(8),
        act=nn.SiLU(inplace=True),
        depthwise=nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
        drop=nn.Dropout(),
        wide=nn.Conv2d(8, 8, 1),
        norm2=nn.BatchNorm2d(8),
        head=nn.Linear(32, 5),
    )


def residual_net_by_hand(net, x):
    first = stated(net.stem, x, net.norm1, None, net.act)
    out = stated(net.depthwise, first, activation=nn.ReLU())
    out = stated(net.wide, out, net.norm2, first.to(x.dtype), nn.ReLU())
    return stated(net.head, F.max_pool2d(out, 2).flatten(1)).to(x.dtype)


@pytest.mark.parametrize(
    ("multiplier", "dtype"),
    [
        ("drum", torch.float32),
        ("mitchell:signed=false", torch.float16),
        ("exact_int8; input_format=uint4; weight_format=int4:per=tensor", torch.bfloat16),
        ("truncated:bits=12", torch.float32),
    ],
)
def test_a_model_equals_the_reference_at_any_batch_size(multiplier, dtype, device, calls):
    x = values(5, 3, 8, 8, device=device, dtype=dtype)
    net = prepared(residual_net(), x, multiplier)
    fused = al.fuse(net, x[:1])
    assert [read for read, _ in calls] == [False] + ["bits=12" not in multiplier] * 3
    assert fused.fused_layers == ["stem", "depthwise", "wide", "head"]
    assert torch.equal(fused(x), residual_net_by_hand(net, x))
    assert fused(x[:0]).shape == (0, 5)


def test_the_reference_is_the_layer_and_then_torchs_modules():
    x = values(2, 3, 8, 8)
    conv, norm = prepared(nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)), x)
    assert torch.equal(stated(conv, x), conv(x))
    expected = F.gelu(norm(conv(x)) + x)
    torch.testing.assert_close(stated(conv, x, norm, x, nn.GELU()), expected, rtol=1e-5, atol=2e-5)
    with pytest.raises(ValueError, match="Tanh.. is never fused"):
        stated(conv, x, activation=nn.Tanh())


def test_multipliers_are_swapped_without_tracing_again(device, monkeypatch):
    x = values(3, 3, 8, 8, device=device)
    net = prepared(residual_net(), x)
    unfused, fused = net(x), al.fuse(net, x)
    monkeypatch.setattr(fx.Tracer, "trace", None)
    assert torch.equal(net(x), unfused)
    al.convert(net, "mitchell")
    net.wide.ranges.mul_(0.5)
    assert torch.equal(fused(x), residual_net_by_hand(net, x))
    al.convert(net, {"wide": None})
    torch.testing.assert_close(fused(x), net(x), rtol=0, atol=0.05 * unfused.abs().max().item())
    assert fused.fused_layers == ["stem", "depthwise", "head"]


def test_a_study_traces_once_and_keeps_its_scores_apart(tmp_path, monkeypatch):
    x, names = values(4, 3, 8, 8, dtype=torch.bfloat16), ["drum", "mitchell"]
    traces, trace = [], fx.Tracer.trace
    net = prepared(residual_net(), x)

    def evaluate(model):
        return model(x).double().sum()

    def scores(**options):
        result = al.sweep(net, names, evaluate, store=tmp_path / "s", data="x", **options)
        return [row.score for row in result.rows if row.name in names]

    monkeypatch.setattr(fx.Tracer, "trace", lambda *given: traces.append(1) or trace(*given))
    unfused, fused = scores(), scores(fuse=True)
    assert len(traces) == 1
    assert fused == [evaluate(al.fuse(al.convert(net, name), x)).item() for name in names]
    assert fused != unfused


def _encoder(net, x):
    y = net.norm(x)
    x = x + net.attention(y, y, y, need_weights=False)[0]
    return x + net.down(net.up(x).relu())


@pytest.mark.parametrize(("k_proj", "count"), [("drum", 4), ("mitchell", 6)])
def test_attentions_projections_fuse(k_proj, count, device, calls):
    x, attention = values(2, 5, 16, device=device), nn.MultiheadAttention(16, 2, batch_first=True)
    nn.init.normal_(attention.in_proj_bias)
    layers = {"norm": nn.LayerNorm(16), "up": nn.Linear(16, 24), "down": nn.Linear(24, 16)}
    net = prepared(Net(_encoder, attention=attention, **layers), x, attention="drum")
    net.attention.k_proj.multiplier = k_proj
    fused = al.fuse(net, x)
    assert len(calls) == count
    assert sum(tail.residual is not None for _, tail in calls) == 2
    assert torch.equal(fused(x[:1, :3]), net(x[:1, :3]))


def _overwrites(net, x):
    y = net.first(x)
    z = net.body(y)
    return y.relu_() + z


def _adds_in_place(net, x):
    y = alias = net.first(x)
    y += net.body(y)
    return alias


def _keeps(net, x):
    net.kept = net.first(x)
    return net.body(net.kept)


def _branches(net, x):
    return net.body(x) if x.sum() > 0 else net.body(net.first(x))


@pytest.mark.parametrize("function", [_overwrites, _adds_in_place, _keeps, _branches])
def test_code_that_no_graph_repeats_runs_as_it_is_around_fused_children(function):
    x, body = values(4, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    net = nn.Sequential(Net(function, first=nn.Linear(8, 8), body=body), nn.Linear(8, 2))
    fused = al.fuse(prepared(net, torch.cat([x.abs(), -3 * x.abs()])), x.abs())
    assert {"0.body.0", "0.body.2"} <= set(fused.fused_layers)
    for input in (x.abs(), -x.abs()):
        assert torch.equal(fused(input), net(input))


def _doubles_in_place(net, x):
    alias = y = x.clone()
    alias *= 2
    return net.body(y)


def _catches_an_error(net, x):
    try:
        return net.body(x) * len(x)
    except RuntimeError:
        return net.body(x)


DECEIVING = {
    "*=": _doubles_in_place,
    "except": _catches_an_error,
    "isinstance": lambda net, x: net.body(x) * (x.shape[0] if isinstance(x, torch.Tensor) else 1),
    "is_tensor": lambda net, x: net.body(x) * (x.shape[0] if torch.is_tensor(x) else 1),
    "random": lambda net, x: net.body(x) * (random.random() < 0.8),
    "numpy.random": lambda net, x: net.body(x) * (np.random.rand() < 0.8),
    "torch.rand": lambda net, x: net.body(x) * bool(torch.rand(()) < 0.8),
    "as_strided": lambda net, x: net.body(x).as_strided((2,), (1,)),
    "view": lambda net, x: net.body(x).view(size=(-1,)),
}


@pytest.mark.parametrize("name", DECEIVING)
def test_code_that_a_graph_repeats_only_for_the_example_runs_as_it_is(name):
    x, body = values(3, 2, 4, 4), nn.Sequential(nn.Conv2d(2, 2, 1))
    net = prepared(nn.Sequential(Net(DECEIVING[name], body=body)), x)

    def seeded(model, input, seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return model(input)

    fused = seeded(lambda example: al.fuse(net, example), torch.zeros(1, 2, 1, 1), 1)
    assert fused.fused_layers == ["0.body.0"]
    assert all(torch.equal(seeded(fused, x, seed), seeded(net, x, seed)) for seed in range(16))


def test_an_assignment_that_nothing_else_sees_fuses(calls):
    def accumulates(net, x):
        x = net.first(x)
        x += net.second(x)
        return x

    x = values(3, 4)
    net = prepared(Net(accumulates, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), x)
    assert torch.equal(al.fuse(net, x)(x), net(x))
    assert calls[1][1].residual is not None


@pytest.mark.parametrize("holder", [{}, [None], SimpleNamespace()])
def test_an_activation_that_the_model_keeps_is_that_of_the_last_call(holder):
    store = vars(holder) if isinstance(holder, SimpleNamespace) else holder

    def keeps(net, x):
        store[0] = net.body(x)
        return store[0].relu()

    x, net = values(3, 4), Net(keeps, body=nn.Sequential(nn.Linear(4, 4)))
    net.holder = holder
    al.fuse(prepared(net, x), x[:1])(x)
    assert torch.equal(store[0], net.body(x))


def test_one_tensor_in_two_arguments_is_another_call():
    class Pair(nn.Sequential):
        def forward(self, x, y):
            return self[0](x) * (1 if x is y else 2)

    x = values(3, 4)
    net = Pair(prepared(nn.Linear(4, 4), x))
    assert torch.equal(al.fuse(net, x, -x)(x, x), net(x, x))


CHANGES = {
    "statistics": lambda net: net.norm.running_mean.add_(1),
    "a checkpoint": lambda net: net.norm.load_state_dict(nn.BatchNorm1d(4).state_dict()),
    "bias": lambda net: net.layer.bias.add_(1),
    "another bias": lambda net: setattr(net.layer, "bias", nn.Parameter(torch.ones(4))),
    "another weight": lambda net: setattr(net.layer, "weight", nn.Parameter(torch.eye(4))),
    "another buffer": lambda net: setattr(net, "gain", torch.tensor(3.0)),
    "dtype": lambda net: net.double(),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_it_follows_the_models_tensors(name):
    def forward(net, x):
        return net.norm(net.layer(x.to(next(net.parameters()).dtype))) * net.gain

    x, net = values(3, 4), Net(forward, layer=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))
    net.register_buffer("gain", torch.tensor(2.0))
    fused = al.fuse(prepared(net, x), x)
    CHANGES[name](net)
    torch.testing.assert_close(fused(x), net(x))


def test_gpt2s_transposed_layers_are_layers_like_any_other():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    x, net = values(2, 3, 4), nn.Sequential(conv1d(6, 4), nn.ReLU(), conv1d(5, 6))
    fused = al.fuse(prepared(net, x, example=x), x)
    assert [name for name, _ in net.named_modules()] == ["", "0", "1", "2"]
    assert fused.fused_layers == ["0", "2"]
    assert torch.equal(fused(x), net(x))


def _forks(net, x):
    y = net.first(x).relu()
    return {"sum": net.left(y) * net.right(y), "hidden": y, "nothing": None}


def test_readers_share_codes_and_others_get_the_values(calls):
    x, convs = values(2, 4, 9), {name: nn.Conv1d(4, 4, 3) for name in ("first", "left", "right")}
    net = prepared(Net(_forks, **convs), x)
    out, expected = al.fuse(net, x)(x), net(x)
    assert [read for read, _ in calls[:3]] == [False, True, True]
    torch.testing.assert_close(out, expected, rtol=0, atol=0)
    assert out["hidden"].is_contiguous()
    net.right.ranges = (0, 0.3)
    torch.testing.assert_close(al.fuse(net, x)(x), net(x), rtol=0, atol=0)


@pytest.mark.parametrize("option", [{"per_token": True}, {"accumulator": "saturate:bits=14"}])
def test_other_arithmetic_runs_as_before(option):
    x, net = values(4, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    prepared(net, x)[2].configure(**option)
    fused = al.fuse(net, x)
    assert fused.fused_layers == ["0"]
    assert torch.equal(fused(x), net(x))


def test_a_hook_that_comes_later_is_called():
    x, seen = values(2, 3, 8, 8), []
    net = prepared(residual_net(), x)
    fused = al.fuse(net, x)
    with net.norm1.register_forward_hook(lambda module, inputs, out: seen.append(out.shape)):
        fused(x)
    assert seen[-1] == (2, 8, 4, 4)
    assert torch.equal(fused(x), residual_net_by_hand(net, x))


def test_a_residual_may_broadcast_at_another_size():
    x = values(3, 4)
    smaller = prepared(Net(lambda net, x: net.layer(x) + x[:1], layer=nn.Linear(4, 4)), x)
    assert torch.equal(al.fuse(smaller, x[:1])(x), smaller(x))
    layers = {"layer": nn.Linear(4, 4), "last": nn.Linear(4, 4)}
    larger = Net(lambda net, x: (y := F.silu(net.layer(x[:1]) + x), net.last(y)), **layers)
    fused = al.fuse(prepared(larger, x), x[:1])
    hidden = stated(larger.layer, x[:1], residual=x, activation=nn.SiLU())
    assert fused.fused_layers == ["layer", "last"]
    assert all(map(torch.equal, fused(x), (hidden, stated(larger.last, hidden))))
    assert fused(x.index_fill(0, torch.tensor(2), torch.inf))[1].isnan().all()


def test_a_non_finite_input_gives_nan_and_a_mask_does_not(device):
    x = values(2, 3, 8, 8, device=device)
    fused, bad = al.fuse(prepared(residual_net(), x), x), x.clone()
    bad[0, 0, 0, 0] = torch.inf
    assert fused(bad).isnan().all()
    assert fused(x).isfinite().all()
    x = x[0, 0]
    masked = prepared(Net(lambda net, x: net.layer(x) + x.relu().log(), layer=nn.Linear(8, 8)), x)
    assert torch.equal(al.fuse(masked, x)(x), masked(x))


def test_it_is_copied_and_follows_autocast_and_inference_mode():
    x = values(2, 3, 8, 8)
    with torch.inference_mode():
        fused = al.fuse(prepared(residual_net(), x), x.clone())
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert torch.equal(other(x), fused(x))
    with torch.autocast("cpu"):
        assert fused(x).dtype is torch.bfloat16


def test_it_says_what_is_missing():
    x, net = values(2, 4), al.convert(nn.Sequential(nn.Linear(4, 4)), "drum")
    with pytest.raises(TypeError, match="pass an example"):
        al.fuse(net)
    with pytest.warns(UserWarning, match="no layer of this Sequential was fused"):
        fused = al.fuse(net, x)
    assert torch.equal(fused(x), net(x))
    with pytest.raises(ValueError, match="has 3 features, but the layer takes 4"):
        al.fuse(al.calibrate(net, x), x)(x[:, :3])
    with pytest.raises(RuntimeError, match="training mode"):
        fused.train()(x)


def _two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (_two_layers, {"per_token": True}, "'0' has a scale for each token (like 1 more)"),
        (
            _two_layers,
            {"per_token": True, "accumulator": "saturate:bits=14"},
            "'0' has its accumulator set (like 1 more); '0' has a scale for each token",
        ),
        (_two_layers, {"multiplier": "lmul"}, "'0' multiplies floats"),
        (_two_layers, {"weight_format": "int8:block=2"}, "'0' has block scales"),
        (lambda: nn.Linear(4, 4), {}, "it is inside no other module"),
        (
            lambda: Net(lambda net, x: net.layer(x) * bool(x.any()), layer=nn.Linear(4, 4)),
            {},
            "'layer' is inside a Net, which branches on a tensor",
        ),
    ],
)
def test_the_warning_names_its_causes(build, options, cause):
    x = values(2, 4)
    net = prepared(build(), x, **options)
    with pytest.warns(UserWarning, match=re.escape(f"runs as before: {cause}")):
        al.fuse(net, x)


def test_a_study_says_why_it_fused_nothing():
    x = values(2, 4)
    with pytest.warns(UserWarning, match="'0' has no stored range, which approx_linear.calibrate"):
        al.sweep(_two_layers(), ["drum"], lambda net: 9 + net(x).mean(), store=False, fuse=True)


def test_compiling_leaves_it_as_it_is():
    x = values(2, 3, 8, 8, dtype=torch.bfloat16)
    fused = al.fuse(prepared(residual_net(), x), x)
    assert torch.equal(torch.compile(fused, backend="eager")(x), fused(x))


@pytest.mark.gpu
def test_it_has_the_cpus_bits_in_a_cuda_graph():
    x = values(64, 3, 8, 8, dtype=torch.float16)
    fused = al.fuse(prepared(residual_net(), x), x)
    expected, static, graph = fused(x), torch.zeros_like(x, device="cuda"), torch.cuda.CUDAGraph()
    fused.cuda()(static)
    with torch.cuda.graph(graph):
        out = fused(static)
    for input in (x * torch.nan, x):
        static.copy_(input)
        graph.replay()
    assert torch.equal(out.cpu(), expected)
