"""A layer's short path in training, against the general one."""

import copy
import gc
import weakref

import pytest
import torch
from layers import assert_same, noisy, repeatable, values  # noqa: F401

import approx_linear as al
from approx_linear.functional import training

LAYERS = {
    "linear": (al.ApproxLinear, (6, 5), (2, 3, 6)),
    "one row": (al.ApproxLinear, (6, 5, False), (6,)),
    "conv1d": (al.ApproxConv1d, (4, 6, 3, 2, 1), (4, 9)),
    "conv2d": (al.ApproxConv2d, (4, 6, (3, 2), (1, 2), (2, 1), (2, 1), 2), (2, 4, 6, 7)),
    "uneven": (al.ApproxConv2d, (4, 6, 2, 1, "same"), (2, 4, 6, 7)),
}
OPTIONS = {
    "signed": {"multiplier": noisy(True)},
    "unsigned": {"multiplier": noisy(False)},
    "rows": {"multiplier": noisy(True), "input_format": "int6:per=row,asymmetric=true"},
    "tensors": {"multiplier": noisy(True), "weight_format": "int5:per=tensor,asymmetric=true"},
    "difference": {"multiplier": noisy(False), "gradient": "difference"},
    "saturating": {"multiplier": noisy(True), "accumulator": "saturate:bits=11"},
    "held": {"multiplier": noisy(False), "range_momentum": 0},
}


def step(layer, x, needs_x=True, autocast=False):
    x = x.detach().requires_grad_(needs_x)
    with torch.autocast(x.device.type, torch.bfloat16, autocast):
        out = layer(x)
    out.backward(values(*out.shape, device=x.device, dtype=out.dtype, seed=1))
    grads = [x.grad, *(each.grad for each in layer.parameters())]
    layouts = [grad.stride() for grad in grads if grad is not None]
    return out.grad_fn, [out, *grads, layer.ranges, layouts]


def assert_as_general(layer, x, monkeypatch, **how):
    twin = copy.deepcopy(layer)
    node, found = step(layer, x, **how)
    monkeypatch.setattr(training, "multiply", lambda *_: None)
    other, expected = step(twin, x, **how)
    assert_same(found, expected)
    if not isinstance(layer, al.ApproxConv1d):  # Its output is a view.
        assert "Shortcut" in node.name()
        assert "Shortcut" not in other.name()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("ranges", [None, (-1, 1.5)])
def test_it_gives_the_same_bits(kind, options, ranges, device, monkeypatch):
    cls, sizes, shape = LAYERS[kind]
    layer = cls(*sizes, device=device, **OPTIONS[options])
    layer.ranges = ranges
    assert_as_general(layer, values(*shape, device=device), monkeypatch)


@pytest.mark.parametrize("kind", ["linear", "conv2d"])
@pytest.mark.parametrize("case", ["autocast", "eval", "strided", "empty", "first", "fixed weight"])
def test_it_does_so_however_it_is_called(kind, case, device, monkeypatch):
    cls, sizes, shape = LAYERS[kind]
    layer = cls(*sizes, device=device, multiplier=noisy(False)).train(case != "eval")
    layer.ranges = (-1, 1.5)
    layer.weight.requires_grad_(case != "fixed weight")
    x = values(*shape, device=device)
    x = {"strided": x.movedim(1, -1).contiguous().movedim(-1, 1), "empty": x[:0]}.get(case, x)
    assert_as_general(layer, x, monkeypatch, needs_x=case != "first", autocast=case == "autocast")


def test_it_keeps_nothing_of_a_layer_alive():
    layer = al.ApproxLinear(6, 5, multiplier=noisy(True))
    step(layer, values(3, 6))
    settings = weakref.ref(layer._approx.effective)
    assert settings() in training._known
    del layer
    gc.collect()
    assert settings() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_call_takes_the_general_path():
    layer, x = al.ApproxLinear(6, 5, multiplier=noisy(True)).eval(), values(3, 6)
    layer.ranges = (-1, 1.5)
    assert_same(torch.jit.trace(layer, x, check_trace=False)(2 * x), layer(2 * x))
