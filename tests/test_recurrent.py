"""The recurrent layers, their cells, and the bilinear layer."""

import copy
import pickle

import pytest
import torch
from layers import assert_same, both_signs, calibrated, noisy, ranges_of, repeatable, values  # noqa: F401
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import approx_linear as al
from approx_linear import reference
from approx_linear.functional import operators

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = [
    ("RNN", {"nonlinearity": "relu", "num_layers": 2}),
    ("RNN", {"bias": False, "bidirectional": True}),
    ("GRU", {"batch_first": True, "bidirectional": True}),
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3, "batch_first": True}),
]
CELLS = [("RNNCell", {"nonlinearity": "relu"}), ("GRUCell", {"bias": False}), ("LSTMCell", {})]
FINE = [({}, 1e-4), ({"multiplier": "exact_uint14"}, 5e-3)]


def twins(kind, arguments, device="cpu", **options):
    sizes = (5, 5, 4) if kind == "Bilinear" else (5, 6)
    plain = getattr(nn, kind)(*sizes, **arguments, device=device)
    layer = getattr(al, f"Approx{kind}")(*sizes, **arguments, device=device, **options)
    layer.load_state_dict(plain.state_dict())
    return layer, plain


def floats(outputs):
    return [t for t in tree_leaves(outputs) if t is not None and t.is_floating_point()]


def step(module, *inputs, call=None):
    outs = floats((call or module)(*inputs))
    return outs, torch.autograd.grad(sum(o.sin().sum() for o in outs), [*module.parameters()])


@pytest.mark.parametrize(("kind", "arguments"), LAYERS + CELLS, ids=str)
@pytest.mark.parametrize(("options", "tolerance"), FINE)
def test_outputs_and_gradients_follow_torch(kind, arguments, options, tolerance, device):
    layer, plain = twins(kind, arguments, device, **options)
    x = values(4, 3, 5, device=device)
    packed = pack_sequence([x[:2, 0], x[:, 1], x[:3, 2]], enforce_sorted=False)
    for input in [x[0], x[0, 0]] if "Cell" in kind else [x, x[:, 0], packed]:
        with torch.no_grad():
            state = plain(input) if "Cell" in kind else plain(input)[1]
        for inputs in ((input,), (input, state)):
            found, expected = step(layer, *inputs), step(plain, *inputs)
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@both_signs
def test_each_product_equals_the_reference(m, device):
    layer, _ = twins("LSTM", {"proj_size": 3}, device, multiplier=m)
    x, outs = values(4, 2, 5, device=device), []
    h, c = x.new_zeros(2, 3), x.new_zeros(2, 6)
    for gates in reference.linear(x, layer.weight_ih_l0, layer.bias_ih_l0, m):
        gates = gates + reference.linear(h, layer.weight_hh_l0, layer.bias_hh_l0, m)
        i, f, g, o = gates.chunk(4, 1)
        c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
        h = reference.linear(o.sigmoid() * c.tanh(), layer.weight_hr_l0, None, m)
        outs.append(h)
    assert_same(layer(x), (torch.stack(outs), (h[None], c[None])))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_layer_is_its_cell_step_by_step(kind):
    options = {"multiplier": noisy(False), "per_token": True}
    layer, cell = twins(kind, {}, **options)[0], twins(f"{kind}Cell", {}, **options)[0]
    cell.load_state_dict({n.removesuffix("_l0"): p for n, p in layer.named_parameters()})
    x, state = values(5, 2, 5), None
    for own, out in zip(x, layer(x)[0], strict=True):
        state = cell(own, state)
        assert_same(out, floats(state)[0])


def test_weights_are_quantised_once_a_sequence_or_once_if_frozen(monkeypatch):
    (layer, _), x, seen = twins("GRU", {}, multiplier="drum"), values(9, 2, 5), []
    originals = {"scales": operators.scales, "quantize": operators.quantize}
    for name in originals:

        def spy(first, *rest, name=name):
            tensor = first if name == "scales" else first.values
            seen.extend([name] * (tensor.shape == (18, 6)))
            return originals[name](first, *rest)

        monkeypatch.setattr(operators, name, spy)
    expected = layer(x)
    assert seen == ["scales", "quantize"]
    layer.freeze()
    layer.weight_hh_l0.data.neg_()
    assert_same(layer(x), expected)
    assert seen == ["scales", "quantize"] * 2


def test_ranges_move_once_a_sequence_and_are_recalled(device):
    layer = calibrated(twins("GRU", {}, device, multiplier=noisy(True), range_momentum=0.5)[0])
    twin, x = copy.deepcopy(layer), values(70, 2, 5, device=device)
    expected = step(twin, x)
    states = expected[0][0][:-1]
    target = torch.stack(states.aminmax())
    torch.testing.assert_close(twin.hh_l0.ranges[0], (target + x.new_tensor([-1.5, 2])) / 2)
    found = step(layer, x, call=lambda x: checkpoint(layer, x, use_reentrant=False))
    torch.testing.assert_close((found, ranges_of(layer)), (expected, ranges_of(twin)))


def test_dropout_acts_between_layers_in_training():
    layer, plain = twins("GRU", {"num_layers": 2, "dropout": 1.0})
    x = values(4, 2, 5)
    for training in (True, False):
        torch.testing.assert_close(layer.train(training)(x), plain.train(training)(x))


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_autocast_and_empty_batches(kind, device):
    layer, plain = twins(kind, {"bidirectional": True}, device, multiplier="exact_int8")
    x = values(4, 3, 5, device=device)
    packed = pack_sequence([x[:, 0], x[:2, 1]])
    with torch.autocast(device.type, torch.bfloat16):
        outs, _ = step(layer, packed)
    assert {out.dtype for out in outs} == {torch.bfloat16}
    torch.testing.assert_close(outs, floats(plain(packed)), rtol=0, atol=0.03, check_dtype=False)
    assert layer(x[:, :0])[0].shape == (4, 0, 12)


@both_signs
@pytest.mark.parametrize("per_token", [False, True])
def test_bilinear_equals_the_reference(m, per_token, device):
    a = al.Arithmetic(m, per_token=per_token)
    layer = al.ApproxBilinear(3, 5, 4, device=device, multiplier=a)
    for lead in ((2, 6), ()):
        x, y = values(*lead, 3, device=device), values(*lead, 5, device=device, seed=1)
        expected = reference.bilinear(x, y, layer.weight, layer.bias, a)
        assert_same(layer(x, y), expected)
        assert_same(al.functional.bilinear(x, y, layer.weight, layer.bias, a), expected)


@pytest.mark.parametrize(("options", "tolerance"), FINE)
def test_bilinear_follows_torch(options, tolerance, device):
    layer, plain = twins("Bilinear", {}, device, **options)
    x, y = values(2, 3, 5, device=device)
    torch.testing.assert_close(step(layer, x, y), step(plain, x, y), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("kind", "arguments"), [LAYERS[4], CELLS[1], ("Bilinear", {})], ids=str)
def test_calibration_counts_recovery_and_storage(kind, arguments, tmp_path):
    layer, plain = twins(kind, arguments, multiplier=noisy(True))
    x = values(30, 5)
    inputs = {"Bilinear": (x, x.flip(0)), "GRUCell": (x, values(30, 6))}.get(kind, (x,))
    options = {"forward": lambda module, _: module(*inputs), "progress": False}
    al.calibrate(layer.eval(), [x], **options)
    assert all(ranges is not None for ranges in ranges_of(layer))
    counted = {name: h.macs for name, h in al.workload(layer, [x], **options).items()}
    assert counted == {row.name: row.macs for row in al.coverage(layer, *inputs).rows}
    assert sum(counted.values()) - counted.get("dot", 0) == al.coverage(plain, *inputs).exact_macs

    def error():
        return (floats(layer(*inputs))[0] - floats(plain(*inputs))[0]).norm()

    before = error()
    al.recover(layer, [x], **options)
    assert error() < 0.9 * before
    for name in counted:
        al.export_vectors(layer, name, x, tmp_path / name, forward=options["forward"])
        assert (tmp_path / name / "sums.hex").read_text()

    expected, loaded = layer(*inputs), twins(kind, arguments)[0].eval()
    loaded.load_state_dict(layer.state_dict())
    al.freeze(layer)
    for twin in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.float()):
        assert_same(twin(*inputs), expected)
        assert twin.frozen == (twin is not loaded)


def test_an_exported_layer_still_freezes_its_own_weights():
    layer, x = twins("LSTM", {}, multiplier="drum")[0].eval(), values(2, 2, 5)
    expected = layer(x)
    assert_same(torch.export.export(layer, (x,)).module()(x), expected)
    layer.freeze()
    layer.weight_hh_l0.data.neg_()
    assert_same(copy.deepcopy(layer)(x), expected)


def test_errors():
    lstm, x = al.ApproxLSTM(5, 6), torch.ones(4, 3, 5)
    with pytest.raises(ValueError, match=r"hx has shape \[1, 3, 6\];.*\[1, 3, 6\] and \[1, 3, 6\]"):
        lstm(x, torch.ones(1, 3, 6))
    with pytest.raises(ValueError, match="at least one step"):
        lstm(x[:0])
    with pytest.raises(AttributeError, match="set ih_l0.ranges"):
        lstm.ranges = (-1, 1)
    with pytest.raises(ValueError, match=r"reshape it to \[B, 5\]"):
        al.ApproxGRUCell(5, 6)(x)
    with pytest.raises(TypeError, match="by keyword"):
        al.ApproxGRUCell(5, 6, "drum")
    with pytest.raises(ValueError, match=r"\[4, 3, 5\] and \[3, 5\]"):
        al.ApproxBilinear(5, 5, 2)(x, x[0])
