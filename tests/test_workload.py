"""Histograms of operands, and the metrics that they weight."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from layers import Network, both_signs, calibrated, noisy, quantize, repeatable, values  # noqa: F401
from torch import nn
from torch.nn import functional as F

import approx_linear as al
from approx_linear import reference
from approx_linear.analysis import codes, histograms
from approx_linear.multipliers.metrics import measure


def assert_counts(histogram, x, w, m):
    """Against every product of the codes x[G, M, K] by w[G, N, K], one by one."""
    x, w = (t.flatten().cpu() for t in torch.broadcast_tensors(x[:, :, None], w[:, None]))
    rows, columns = (1 << bits for bits in m.bits)
    pairs = (x % rows * columns + w % columns).bincount(minlength=rows * columns).view(rows, -1)
    assert histogram.pairs.equal(pairs)
    assert histogram.x.equal(pairs.sum(1))
    assert histogram.w.equal(pairs.sum(0))
    expected = dataclasses.asdict(measure(m(x, w).numpy(), (x * w).numpy()))
    # NMED divides by the largest product that the circuit takes, be it in the workload or not.
    expected["nmed"] = expected["mae"] * m.metrics().nmed / m.metrics().mae
    assert dataclasses.asdict(histogram.metrics(m)) == pytest.approx(expected)


@both_signs
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_convolution_counts_every_product_with_its_padding(m, in_parts, monkeypatch, device):
    if in_parts:
        monkeypatch.setattr(codes, "_CODES_AT_ONCE", 1)
        monkeypatch.setattr(histograms, "_BINS_AT_ONCE", 1)
    window = {"stride": (2, 1), "padding": (2, 1), "dilation": (1, 2)}
    layer = calibrated(al.ApproxConv2d(4, 6, (3, 2), groups=2, multiplier=m, **window)).to(device)
    input = values(5, 4, 5, 6, device=device)
    patches = F.unfold(input, (3, 2), **window).mT.reshape(-1, 2, 12).transpose(0, 1)
    x = quantize(patches, m.bits[0], m.signed, 0, layer.ranges).codes
    w = quantize(layer.weight, m.bits[1], m.signed, 1).codes.view(2, 3, 12)
    assert_counts(al.workload(layer, input.split(3))[""], x, w, m)


@both_signs
@pytest.mark.parametrize("per_token", [False, True])
def test_a_linear_layer_and_a_matmul_count_every_product(m, per_token, device):
    a, b = values(2, 5, 7, device=device), values(2, 3, 7, device=device, seed=1)
    x = quantize(a, m.bits[0], m.signed, 2 * per_token).codes
    layer = al.ApproxLinear(7, 3, multiplier=m, per_token=per_token).to(device)
    w = quantize(layer.weight, m.bits[1], m.signed, 1).codes
    assert_counts(al.workload(layer, a)[""], x.view(1, 10, 7), w[None], m)

    product = al.ApproxMatmul(multiplier=m, per_token=per_token).to(device)
    product.ranges = (
        None
        if per_token
        else torch.cat([reference.ranges(a), torch.tensor([[-1, 1]], device=device)])
    )
    w_range = None if per_token else product.ranges[1]
    w = quantize(b, m.bits[1], m.signed, 2 * per_token, w_range).codes
    assert_counts(al.workload(product, [(a, b.mT)])[""], x, w, m)


def test_the_counts_add_up_to_the_coverage_and_nothing_changes(device):
    model = calibrated(Network(multiplier=noisy(False))).to(device)
    input = values(3, 2, 4, 4, device=device)
    found = al.workload(model, iter([input, input, input]), max_batches=2)
    macs = {row.name: 2 * row.macs for row in al.coverage(model, input).rows}
    assert {name: histogram.macs for name, histogram in found.items()} == macs
    errors = [h.metrics(noisy(False)).mae * h.macs for h in found.values()]
    assert found.metrics(noisy(False)).mae == pytest.approx(sum(errors) / sum(macs.values()))
    assert (model.training, model.head.ranges.tolist()) == (True, [[-1.5, 2]])
    assert f"head: Histogram(unsigned 6x5, {macs['head']:,} MACs)" in repr(found)


def test_weighted_metrics_tell_operand_orders_apart():
    m = al.Multiplier.from_function(lambda x, w: x * w - 50 * (x < 0))
    found = al.workload(al.ApproxLinear(16, 8, multiplier="exact_int8"), values(9, 16).relu())
    assert m.metrics() == m.swapped().metrics()
    assert found.metrics(m) == al.Metrics(0, 0, 0, 0, 0, 0)
    assert found.metrics(m.swapped()).mae > 15


def test_wide_codes_have_a_histogram_for_each_operand(device):
    layer = al.ApproxLinear(64, 32, multiplier="drum:k=4,bits=16").to(device)
    m, input = layer.multiplier, values(50, 64, device=device)
    histogram = al.workload(layer, input)[""]
    x = quantize(input.cpu(), 16, m.signed).codes
    w = quantize(layer.weight.cpu(), 16, m.signed, 1).codes
    assert histogram.pairs is None
    assert histogram.x.equal(32 * (x.flatten() % 65536).bincount(minlength=65536))
    assert histogram.w.equal(50 * (w.flatten() % 65536).bincount(minlength=65536))
    error = m(x[:, None], w) - x[:, None] * w
    assert histogram.metrics(m).mae == pytest.approx(error.abs().double().mean().item(), rel=0.05)


def test_a_file_keeps_every_count(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    al.convert(model, {"0": noisy(False), "1": "exact", "2": "drum:k=4,bits=12"})
    found, path = al.workload(model, values(3, 4)), tmp_path / "workload.npz"
    found.save(path)
    loaded = al.Workload.load(path)
    assert list(loaded) == ["0", "2"]
    for name, histogram in found.items():
        torch.testing.assert_close(vars(loaded[name]), vars(histogram), rtol=0, atol=0)
    with np.load(path) as file:
        header = json.loads(str(file["header"]))
        assert file["pairs_0"].sum() == 48
    sums = {"outputs": 12, "bits": found.sum_bits["0"], "overflows": {}}
    assert header["layers"][0] == {"name": "0", "signed": False, "bits": [6, 5], "sums": sums}

    np.savez(path, header=json.dumps(header | {"version": 99}))
    with pytest.raises(ValueError, match="format 99.*upgrade"):
        al.Workload.load(path)
    path.write_text("something else")
    with pytest.raises(ValueError, match="holds no workload"):
        al.Workload.load(path)
    with pytest.raises(ValueError, match="ends in .npz"):
        found.save(tmp_path / "workload.csv")


def test_the_first_format_still_loads():
    """Each layer met the codes (1, -1) with the weights (1, 0), in units of its greatest code."""
    found = al.Workload.load(Path(__file__).parent / "data" / "workload_v1.npz")
    narrow, wide = found["narrow"], found["wide"]
    assert (narrow.signed, narrow.bits, narrow.macs) == (True, (3, 2), 2)
    assert narrow.pairs.nonzero().tolist() == [[3, 1], [5, 0]]
    assert (wide.bits, wide.pairs) == ((9, 9), None)
    assert wide.x.nonzero().tolist() == [[255], [257]]
    assert wide.w.nonzero().tolist() == [[0], [255]]


def test_mistakes_are_named():
    model, input = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), values(3, 4)
    with pytest.raises(ValueError, match="call approx_linear.convert"):
        al.workload(model, input)
    with pytest.raises(ValueError, match="no batch reached an integer multiplier"):
        al.workload(al.convert(model, "exact"), input)
    found = al.workload(al.convert(model, {"0": "exact_int8", "1": "exact_uint8"}), input)
    with pytest.raises(ValueError, match="which are signed 8x8"):
        found["0"].metrics("exact_uint8")
    with pytest.raises(ValueError, match="both signed 8x8 and unsigned 8x8"):
        found.metrics("exact_int8")


def test_the_second_format_still_loads():
    """One layer met the codes (7, 0) with the weights (1, -1)."""
    (found,) = al.Workload.load(Path(__file__).parent / "data" / "workload_v2.npz").values()
    assert (found.signs, found.bits) == ((False, True), (3, 2))
    assert found.pairs.nonzero().tolist() == [[0, 3], [7, 1]]
