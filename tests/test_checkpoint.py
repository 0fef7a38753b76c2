"""What `state_dict` carries, and what loading it restores."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from layers import (
    ZERO,
    Network,
    assert_same,
    calibrated,
    layers_of,
    noisy,
    ranges_of,
    repeatable,  # noqa: F401
    values,
)
from safetensors.torch import load_file, save_file
from torch import nn

import approx_linear as al
from approx_linear import reference
from approx_linear.multipliers.state import from_state, to_state

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def through_torch(state, path):
    torch.save(state, path)
    return torch.load(path, weights_only=True, map_location="cpu")


def through_safetensors(state, path):
    save_file(state, path)
    return load_file(path)


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
def test_loading_restores_multipliers_ranges_and_options(store, tmp_path, device):
    m = noisy(False).replace(name="mine", power_mw=0.3)
    tables = (values(64, 32), values(32, 64, seed=1).T)
    saved = calibrated(Network(multiplier=m, gradient=tables, per_channel=False)).to(device).eval()
    saved.flat.configure(multiplier="exact", gradient=None)
    saved.head.configure(per_token=True, range_momentum=0.5, gradient="slope")
    saved.square.ranges = None

    loaded = calibrated(Network(multiplier=ZERO)).to(device).eval()
    loaded.load_state_dict(store(saved.state_dict(), tmp_path / "model"))
    x = values(3, 2, 4, 4, device=device)
    assert {ranges.device for ranges in loaded.buffers()} == {x.device}  # As DDP needs them.
    assert_same(loaded(x), saved(x))
    assert_same(ranges_of(loaded), ranges_of(saved))
    assert_same(loaded.attention.pv.gradient, tables)
    head = loaded.head
    assert (head.multiplier, head.multiplier.name, head.multiplier.power_mw) == (m, "mine", 0.3)
    assert (head.gradient, head.range_momentum) == ("slope", 0.5)
    assert head.multiplier._circuit is loaded.square.multiplier._circuit


def test_a_loaded_model_shares_no_ranges_with_the_checkpoint():
    state = calibrated(Network(multiplier=ZERO)).state_dict()
    model = Network()
    model.load_state_dict(state)
    model(values(3, 2, 4, 4))
    assert state["head.approx_ranges"].tolist() == [[-1.5, 2]] != model.head.ranges.tolist()


def test_a_float_checkpoint_loads_strictly_and_changes_only_parameters():
    plain = nn.ModuleList([nn.Linear(3, 2), nn.Conv2d(1, 2, 3), nn.MultiheadAttention(4, 2)])
    model = nn.ModuleList(
        [
            al.ApproxLinear(3, 2, multiplier=ZERO),
            al.ApproxConv2d(1, 2, 3, multiplier=ZERO),
            al.ApproxMultiheadAttention(4, 2, multiplier=ZERO),
        ]
    )
    for layer in layers_of(calibrated(model)):
        layer.freeze()
    model.load_state_dict(plain.state_dict(), strict=True)
    assert_same(dict(model.named_parameters()), dict(plain.named_parameters()))
    for layer in layers_of(model):
        assert (layer.multiplier, layer.ranges[0].tolist()) == (ZERO, [-1.5, 2])
        assert not layer.frozen

    state = model.state_dict()
    ignored = plain.load_state_dict(state, strict=False).unexpected_keys
    assert sorted(ignored) == sorted(key for key in state if ".approx_" in key)


def test_loading_into_a_model_on_the_meta_device(device):
    saved = calibrated(Network(multiplier=noisy(True))).to(device).eval()
    with torch.device("meta"):
        loaded = Network().eval()
    loaded.load_state_dict(saved.state_dict(), assign=True)
    x = values(3, 2, 4, 4, device=device)
    assert_same(loaded(x), saved(x))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_run_on_the_meta_device_leaves_the_ranges_their_values(backend):
    layer = calibrated(al.nn.ApproxMatmul(multiplier=ZERO))
    call = torch.compile(layer, fullgraph=True, backend=backend) if backend else layer
    x = torch.empty(2, 2, device="meta")
    assert call(x, x).is_meta
    assert layer.ranges.tolist() == [[-1.5, 2]] * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_frozen_too_and_stands_alone(clone, device):
    model, x = calibrated(Network(multiplier=noisy(True))), values(3, 2, 4, 4, device=device)
    model.to(device)(x).sum().backward()
    for layer in layers_of(model):
        layer.freeze()
    twin, out, ranges = clone(model), model(x), copy.deepcopy(ranges_of(model))
    twin.head.weight.data.neg_()
    twin.attention.in_proj_weight.data.neg_()
    assert_same(twin(x), out)
    assert not twin.train()(x).equal(out)
    assert twin.attention.q_proj._own_weight() is twin.attention.in_proj_weight
    assert_same((model(x), ranges_of(model)), (out, ranges))


def test_a_multiplier_keeps_its_gradient_tables():
    m = noisy(True).with_gradients(values(64, 32), values(64, 32, seed=1)).swapped()
    loaded = from_state(to_state(m))
    assert (loaded, loaded.name) == (m, m.name)
    assert_same(loaded.gradients, m.gradients)


def rewritten(**fields):
    def rewrite(header):
        text = json.dumps(json.loads(bytes(header.tolist())) | fields)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return rewrite


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("header", rewritten(version=99), "format 99.*upgrade"),
        ("header", rewritten(gradient="steep"), "'steep'"),
        ("header", lambda header: header.half(), "header of the layer is damaged"),
        ("header", lambda header: header[:-3], "header of the layer is damaged"),
        ("multiplier_header", rewritten(version=99), "format 99.*upgrade"),
        ("multiplier_header", rewritten(kind="optical"), "kind 'optical'.*upgrade"),
        ("multiplier_table", lambda table: table[:3], r"shape \(3, 16\)"),
        ("multiplier_table", None, "lacks 'table'"),
        ("ranges", lambda ranges: ranges * torch.nan, "finite"),
        ("ranges", None, "lacks 'ranges'"),
        ("calibrated", lambda share: -share, "damaged"),
        ("calibrated", None, "lacks 'calibrated'"),
    ],
)
def test_a_damaged_checkpoint_is_refused(key, damage, message):
    model = calibrated(nn.Sequential(al.ApproxLinear(3, 2, multiplier=ZERO)))
    state = model.state_dict()
    tensor = state.pop(f"0.approx_{key}")
    if damage:
        state[f"0.approx_{key}"] = damage(tensor)
    with pytest.raises(RuntimeError, match=rf'"0.approx_\*", .*{message}'):
        model.load_state_dict(state)


def test_the_first_format_still_loads():
    model = nn.ModuleList([al.ApproxLinear(3, 2), al.ApproxMatmul(), al.ApproxConv1d(1, 1, 1)])
    model.load_state_dict(load_file(Path(__file__).parent / "data/checkpoint_v1.safetensors"))
    linear, product, conv = model.eval()
    m = al.Multiplier.from_function(lambda x, w: x * w + x + 1, bits=(3, 2), signed=False)
    assert (linear.multiplier.name, linear.multiplier.power_mw) == ("first", 0.25)
    assert (linear.gradient, linear.range_momentum, linear.per_channel) == ("slope", 0.125, False)
    x, w = values(4, 3), torch.arange(6.0).view(2, 3)
    expected = reference.linear(
        x, w, torch.ones(2), m, torch.tensor([-1, 2.5]), reference.ranges(w)
    )
    assert_same(linear(x), expected)
    assert (product.multiplier, product.ranges.tolist()) == (m, [[0, 1], [-2, 3]])
    assert_same(product.gradient, (torch.ones(8, 4), torch.zeros(8, 4)))
    assert_same(product.multiplier.gradients, (torch.zeros(8, 4), torch.ones(8, 4)))
    assert (conv.multiplier, conv.ranges, conv.per_token) == (al.multiplier("exact"), None, True)
