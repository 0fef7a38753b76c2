"""calibrate and freeze."""

import re
import sys

import pytest
import torch
from layers import quantize
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toy_models import Mixer, cnn, images, tokens

import approx_linear as al
from approx_linear.models import progress
from approx_linear.models.statistics import Statistics


def layer(multiplier="exact_int8", device="cpu"):
    return al.convert(nn.Linear(4, 2, device=device), multiplier)


DATA = torch.arange(-8.0, 24).view(8, 4)
LABELS = torch.arange(8)
LOADERS = {
    "one tensor": DATA,
    "tensors": DataLoader(DATA, 3),
    "tuples": DataLoader(TensorDataset(DATA, LABELS), 3),
    "named inputs": DataLoader([{"input": row, "labels": 0, "id": "a"} for row in DATA], 3),
    "other names": DataLoader([{"image": row, "label": 0} for row in DATA], 3),
    "dict and label": DataLoader([({"input": row}, 0) for row in DATA], 3),
}


@pytest.mark.parametrize("batches", LOADERS.values(), ids=LOADERS)
def test_batches_come_as_they_are(batches, device):
    assert al.calibrate(layer(device=device), batches).ranges.tolist() == [[-8, 23]]


def test_a_tuple_fills_every_required_argument():
    model, x = al.convert(nn.MultiheadAttention(8, 2), "drum"), tokens()
    al.calibrate(model, [(x, 2 * x, 3 * x, LABELS)])
    assert torch.equal(model.v_proj.ranges[0], torch.stack((3 * x).aminmax()))


def test_forward_and_max_batches():
    batches = ({"a": rows, "b": rows} for rows in DATA.split(2))
    with pytest.raises(ValueError, match="pass forward="):
        al.calibrate(layer(), batches)
    model = al.calibrate(layer(), batches, max_batches=2, forward=lambda m, b: m(b["a"] + b["b"]))
    assert model.ranges.tolist() == [[0, 30]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "no batch reached"),
        ({"batches": DATA, "method": "entropy"}, "method is 'entropy'"),
        ({"batches": DATA, "percentile": 0.999}, "such as 99.99"),
        ({"batches": DATA, "max_batches": 0}, "at least 1"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        al.calibrate(layer(), **arguments)


@pytest.mark.parametrize("call", [al.freeze, lambda model: al.calibrate(model, DATA)])
def test_a_float_model_is_refused(call):
    with pytest.raises(ValueError, match="convert first"):
        call(nn.Linear(4, 2))


def test_ranges_are_those_of_the_float_model(device):
    model, x = Mixer().to(device), tokens(device)
    q, k, v = model.qkv(x).chunk(3, dim=-1)
    mixed = (q @ k.mT).softmax(-1) @ v
    al.calibrate(al.convert(model, "drum:k=2", attention="drum:k=2"), x.split(1))
    for found, operand in zip([*model.qk.ranges, *model.out.ranges], (q, k, mixed), strict=True):
        torch.testing.assert_close(found, torch.stack(operand.aminmax()))


def test_modes_and_batch_norm_are_left_as_found():
    model = al.convert(cnn(), "drum").train()
    model.fc.eval()
    al.calibrate(model, [images()])
    assert [module for module in model.modules() if not module.training] == [model.fc]
    assert model.features[1].num_batches_tracked == 0


def heavy_tailed(device="cpu"):
    torch.manual_seed(0)
    return (torch.randn(20_000, 4) * torch.randn(20_000, 4)).to(device)


def test_percentile_follows_the_quantile(device):
    x = heavy_tailed(device)
    limit = x.abs().quantile(0.99).item()
    spoilt = torch.tensor([[torch.nan, torch.inf, -torch.inf, 0]], device=device)
    model = al.calibrate(
        layer(device=device), [*x.split(3000), spoilt], "percentile", percentile=99
    )
    assert model.ranges[0].tolist() == pytest.approx([-limit, limit], rel=0.01)
    al.calibrate(model, x, "percentile", percentile=100)
    assert torch.equal(model.ranges[0], torch.stack(x.aminmax()))


@pytest.mark.parametrize(("name", "least"), [("exact_int4", -torch.inf), ("exact_uint4", 0)])
def test_mse_is_near_the_least_error(name, least, device):
    x, m = heavy_tailed(device).clamp(min=least), al.multiplier(name)

    def error(limits):
        return (quantize(x, 4, m.signed, range=limits).dequantize() - x).square().mean()

    full = torch.stack(x.aminmax())
    best = min(error(full * share) for share in torch.linspace(0.1, 1, 46).tolist())
    found = error(al.calibrate(layer(m, device), x.split(3000), "mse").ranges)
    assert found < 1.03 * best < 0.8 * error(full)


@pytest.mark.parametrize("method", ["max", "percentile", "mse"])
def test_an_input_of_zeros_gives_an_empty_range(method):
    assert al.calibrate(layer(), torch.zeros(3, 4), method).ranges.tolist() == [[0, 0]]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_goes_to_stderr(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    pause = "_TERMINAL_PAUSE" if is_terminal else "_LOG_PAUSE"
    monkeypatch.setattr(progress, pause, 3600)
    al.calibrate(layer(), DATA.split(2))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, pause, 0)
    al.calibrate(layer(), DATA.split(2), progress=False)
    assert capsys.readouterr().err == ""
    al.calibrate(layer(), DATA.split(2))
    assert re.search(r"Calibrating: +50%.* 2/4", capsys.readouterr().err)
    al.calibrate(layer(), iter(DATA.split(2)))
    assert "Calibrating: 4it" in capsys.readouterr().err


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_first_rank_shows_progress(rank, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_PAUSE", 0)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    assert list(progress.progress(range(3), "Sweep")) == [0, 1, 2]
    assert ("3/3" in capsys.readouterr().err) == (rank == 0)


@pytest.mark.parametrize("undo", [nn.Module.train, lambda m: m.load_state_dict(m.state_dict())])
def test_freezing_holds_the_weights_until_undone(undo, device):
    model, x = al.convert(cnn().to(device), "drum"), images(device)
    expected = model(x)
    assert not al.freeze(model.train()).training
    assert torch.equal(model(x), expected)
    model.fc.weight.data.mul_(2)
    assert torch.equal(model(x), expected)
    undo(model)
    torch.testing.assert_close(model.eval()(x), 2 * expected - model.fc.bias)


def test_a_frozen_model_can_swap_multipliers(device):
    model, x = al.freeze(al.convert(cnn().to(device), "drum")), images(device)
    al.convert(model, "exact_uint4")
    assert model.fc.frozen
    assert torch.equal(model(x), al.convert(cnn().to(device), "exact_uint4")(x))


class Skipped(nn.Linear):
    def forward(self, x):
        return x


def test_products_that_never_ran_are_named():
    model = al.convert(nn.Sequential(nn.Linear(4, 2), Skipped(2, 2)), "drum")
    with pytest.warns(UserWarning, match=r"not calibrated: 1\. "):
        al.calibrate(model, DATA)


@pytest.mark.parametrize("name", ["calibrate", "freeze", "coverage", "workload", "recover"])
def test_a_layer_put_into_a_transformer_by_hand_is_not_fused_away(name, device):
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model.linear2 = al.ApproxLinear(16, 8, multiplier="drum:k=3")
    model, x = model.to(device).eval(), tokens(device)
    getattr(al, name)(*([model] if name == "freeze" else [model, x]))
    expected = model(x)  # Gradients rule the fused kernel out.
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-3)


def test_a_histogram_keeps_only_the_bins_that_were_hit():
    statistics = Statistics(torch.device("cpu"), histogram=True)
    statistics.add(torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)))
    held = sum(value.nbytes for value in vars(statistics).values() if torch.is_tensor(value))
    assert held < 64 << 10
    assert statistics.percentile_range(95.45).tolist() == pytest.approx([-2, 2], abs=0.03)
