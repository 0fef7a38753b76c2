"""What every layer keeps between calls: its multiplier, its ranges and its frozen weight."""

from pathlib import Path

import pytest
import torch
from layers import ZERO, assert_same, both_signs, noisy, repeatable, values  # noqa: F401
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils._python_dispatch import TorchDispatchMode

import approx_linear as al
from approx_linear import reference
from approx_linear.nn.observers import observe


@pytest.fixture
def layer(device):
    layer = al.ApproxLinear(9, 4, device=device, multiplier=noisy(False))
    layer.ranges = (-1, 1.001)
    return layer


@pytest.fixture
def x(device):
    return values(5, 9, device=device)


def expected_of(layer, x, weight=None):
    weight = layer.weight if weight is None else weight
    return reference.linear(x, weight, layer.bias, layer.multiplier, layer.ranges)


def operators_of(call):
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            names.append(function.__name__.split(".")[0])
            return function(*arguments, **keywords or {})

    with Recorder():
        call()
    return [name for name in names if name != "detach"]


def test_training_moves_stored_ranges_and_evaluation_does_not(layer, x):
    layer.range_momentum = 0.25
    moved = 0.75 * layer.ranges + 0.25 * reference.ranges(x)
    out = layer(x)
    torch.testing.assert_close(layer.ranges, moved)
    assert_same(out, expected_of(layer, x))
    layer(x[:0])
    assert_same(layer.eval()(x), out)
    layer.train().range_momentum = 0
    assert_same(layer(x), out)


def test_training_stores_no_ranges_by_itself(layer, x):
    layer.ranges = None
    assert_same(layer(x), expected_of(layer, x))
    assert layer.ranges is None


def test_non_finite_input_leaves_the_ranges_finite(layer, x):
    x[0, 0], x[1, 1] = torch.inf, torch.nan
    layer(x)
    assert layer.ranges.isfinite().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0])
def test_an_input_that_tells_of_no_scale_moves_no_range(value, x):
    layer = al.ApproxMatmul(multiplier=noisy(True), range_momentum=1)
    layer.ranges = [(-1, 1), (-1, 1)]
    layer(torch.full_like(x, value), x.T)
    assert layer.ranges.tolist() == [[-1, 1], *reference.ranges(x).tolist()]


def test_calibrating_on_nothing_finite_says_so_and_stores_nothing(layer, x):
    before = layer.ranges.clone()
    with pytest.warns(UserWarning, match="only NaN and Inf.*ApproxLinear"):
        al.calibrate(layer, [x * torch.nan], "mse", progress=False)
    assert_same(layer.ranges, before)
    al.calibrate(layer, [x * torch.inf, x], progress=False)
    assert_same(layer.ranges, reference.ranges(x))


def test_ranges_outlast_the_meta_device(layer, device):
    before = layer.ranges.clone()
    assert_same(layer.to("meta").to_empty(device=device).ranges, before)
    assert al.ApproxLinear(2, 2, device="meta").to_empty(device=device).ranges is None


def test_both_ranges_of_a_matmul_move(x):
    layer = al.ApproxMatmul(multiplier=noisy(True), range_momentum=1)
    layer.ranges = [(-1, 1), (-1, 1)]
    layer(x, 2 * x.T)
    assert_same(layer.ranges, torch.cat([reference.ranges(x), reference.ranges(2 * x)]))


@pytest.mark.parametrize("training", [True, False])
def test_backward_uses_the_ranges_of_its_own_forward(training, layer, x):
    out = layer.train(training)(x.requires_grad_()).sum()
    before = torch.autograd.grad(out, (x, layer.weight), retain_graph=True)
    layer.train()(100 * x)
    assert_same(torch.autograd.grad(out, (x, layer.weight)), before)


@pytest.mark.parametrize("ranges", [(1, 2, 3), (2, 1), (0, torch.inf), (torch.nan, 1)])
def test_wrong_ranges_are_refused(ranges):
    with pytest.raises(ValueError, match=r"the ranges .*; give"):
        al.ApproxLinear(2, 2).ranges = ranges


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_touches_neither_ranges_nor_multiplier(dtype, layer, x):
    ranges = layer.ranges.clone()
    layer.eval().to(dtype)
    assert_same(layer.ranges, ranges)
    assert layer.multiplier is noisy(False)
    assert_same(layer(x.to(dtype)), expected_of(layer, x.to(dtype)))


@pytest.mark.parametrize("frozen", [False, True])
def test_swapping_the_multiplier_keeps_the_ranges(frozen, layer, x):
    ranges = layer.eval().ranges.clone()
    if frozen:
        layer.freeze()
    for m in (noisy(True), "exact", "mitchell", "drum:k=3", ZERO):
        layer.multiplier = m
        assert (layer.multiplier, layer.frozen) == (al.multiplier(m), frozen)
        torch.testing.assert_close(layer(x), expected_of(layer, x))
    assert_same(layer.ranges, ranges)


def test_a_refused_option_changes_nothing(layer):
    with pytest.raises(ValueError, match="'steep'"):
        layer.configure(multiplier=ZERO, range_momentum=0.5, gradient="steep")
    assert (layer.multiplier, layer.range_momentum) == (noisy(False), 0.01)


@pytest.mark.parametrize("m", [ZERO, "drum", Path("m.npz")], ids=["object", "name", "path"])
@pytest.mark.parametrize(
    ("cls", "before", "mistaken"),
    [
        (al.ApproxLinear, (8, 3), "bias"),
        (al.ApproxConv1d, (3, 8, 3), "stride"),
        (al.ApproxConv2d, (3, 8, 3, 1, "same", 1, 1), "bias"),
        (al.ApproxMultiheadAttention, (8, 2), "dropout"),
    ],
)
def test_a_multiplier_in_torchs_place_is_refused(cls, before, mistaken, m):
    with pytest.raises(TypeError, match=f"{mistaken} is .*multiplier="):
        cls(*before, m)


def test_each_mode_runs_few_operators(layer, x):
    training = ["ranges", "unbind", "follow_range", "scales", "scales", "linear"]
    assert operators_of(lambda: layer(x)) == training  # A dispatch mode sees no shortcut.
    layer.freeze()
    assert operators_of(lambda: layer(x)) == ["linear"]


@pytest.mark.parametrize("name", ["mitchell", "exact_uint8", "exact_int4", "drum:bits=12,k=4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("features", [9, 64, 2056])
@torch.no_grad()
def test_a_frozen_layer_fits_its_tokens_in_its_one_operator(name, dtype, features, device):
    layer = al.ApproxLinear(
        features, 5, device=device, dtype=dtype, multiplier=name, per_token=True
    )
    x = values(4, 3, features, device=device, dtype=dtype)
    x[0, 0], x[1, 1, -1], x[2, 2, 0] = 0, torch.inf, torch.nan
    inputs = [x, x[3, 0], x[:0], x.transpose(0, 1), x[1:], x[:1].expand(2, -1, -1)]
    expected = [layer(each) for each in inputs]
    layer.freeze()
    layer(x)
    assert operators_of(lambda: layer(x)) == ["linear_per_token"]
    assert_same([layer(each) for each in inputs], expected)


@pytest.mark.parametrize("momentum", [0.01, 0.5, 0.9, 1])
def test_ranges_move_as_by_lerp(momentum, layer, x):
    layer.range_momentum = momentum
    expected = layer.ranges.lerp(reference.ranges(x), momentum)
    layer(x)
    assert_same(layer.ranges, expected)


@pytest.mark.parametrize("undo", ["train", "unfreeze", "load_state_dict"])
def test_a_frozen_weight_holds_until_it_is_released(undo, layer, x):
    model = nn.Sequential(layer)
    out = model.eval()(x)
    layer.freeze()
    layer.weight.data.neg_()
    assert_same(model.eval()(x), out)
    if undo == "load_state_dict":
        model.load_state_dict(model.state_dict())
    else:
        model.train() if undo == "train" else layer.unfreeze()
    assert not layer.frozen
    assert_same(model(x), expected_of(layer, x))


@torch.no_grad()
def test_repeated_frozen_calls_follow_every_change(layer, x):
    layer.freeze()
    changes = [
        lambda: None,
        lambda: layer.ranges.mul_(3),
        lambda: setattr(layer, "ranges", (-2, 1)),
        lambda: setattr(layer, "multiplier", noisy(True)),
        lambda: layer.bias.add_(1),
        lambda: setattr(layer, "ranges", None),
    ]
    for change in changes:
        change()
        for input in (x, 2 * x[:3], x.half().float()):
            assert_same(layer(input), expected_of(layer, input))


@both_signs
def test_freezing_survives_a_move(m, x, device):
    layer = al.ApproxLinear(9, 4, multiplier=m)
    layer.ranges = (-1, 1)
    layer.freeze()
    layer.to(device, torch.bfloat16)
    x = x.bfloat16()
    assert operators_of(lambda: layer(x)) == ["linear"]
    assert_same(layer(x), expected_of(layer, x))


def test_a_frozen_layer_passes_gradients_to_its_input(layer, x):
    expected = torch.autograd.grad(layer.eval()(x.requires_grad_()).sum(), x)[0]
    with torch.inference_mode():
        layer.ranges = layer.ranges.clone()
        layer.freeze()
    layer(x).sum().backward()
    assert_same(x.grad, expected)
    assert layer.weight.grad is None
    layer.train()(x).sum().backward()
    assert layer.weight.grad.any()


def test_frozen_codes_never_stand_in_for_another_weight(layer, x):
    layer.freeze()
    other = layer.weight.flip(0)
    assert_same(
        torch.func.functional_call(layer, {"weight": other}, x), expected_of(layer, x, other)
    )
    weight_norm(layer).parametrizations.weight.original0.data.mul_(3)
    assert_same(layer(x), expected_of(layer, x))


def test_a_float_layer_becomes_approximate_in_place(x, device):
    layer = nn.Linear(9, 4, device=device)
    weight = layer.weight
    layer.register_forward_hook(lambda *call: -call[2])
    layer.__class__ = al.ApproxLinear
    layer._init_approx(multiplier=noisy(True))
    assert layer.weight is weight
    assert_same(layer(x), -expected_of(layer, x))


def test_an_observer_sees_each_product_and_may_run_it_in_float(device):
    layer = al.ApproxConv1d(4, 6, 3, groups=2, device=device, multiplier=ZERO)
    layer.ranges = (-1, 1)
    x, seen = values(4, 9, device=device), []
    with observe([layer], lambda _, product: seen.append(product), in_float=True):
        out = layer(x)
    torch.testing.assert_close(out, nn.functional.conv1d(x, layer.weight, layer.bias, groups=2))
    assert layer.ranges.tolist() == [[-1, 1]]
    assert_same(layer(x), layer.bias[:, None].expand(6, 7))
    assert [(p.x.values.shape, p.macs) for p in seen] == [((1, 4, 1, 9), 6 * 7 * 2 * 3)]
