"""coverage: its counts equal those made by formula, in every grad mode."""

import copy

import pytest
import torch
from torch import nn
from toy_models import STYLES, Mixer, cnn, images, mixed, tokens

import approx_linear as al
from approx_linear.analysis.coverage import product_macs
from approx_linear.models.sites import product_names, products

ROWS = 2 * 5  # Of `tokens`, which has 8 features.
ENCODER = ROWS * (4 * 8 * 8 + 2 * 5 * 8 + 2 * 8 * 16)
FLOAT_MODELS = {
    "lstm": pytest.param(
        lambda: nn.LSTM(8, 6, 2, bidirectional=True),
        ROWS * 2 * 4 * 6 * (8 + 6 + 12 + 6),
        marks=pytest.mark.not_under("initcheck", "racecheck", reason="they report cuDNN's LSTM"),
    ),
    "gru": (lambda: nn.GRU(8, 6), ROWS * 3 * 6 * (8 + 6)),
    "transposed": (lambda: nn.ConvTranspose1d(5, 4, 3, stride=2), ROWS * 8 * 4 * 3),
    "grouped": (lambda: nn.Conv1d(5, 10, 3, groups=5), 2 * 10 * 6 * 3),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), ENCODER),
    **{
        style.__name__: (lambda style=style: Mixer(style), ROWS * (8 * 18 + 2 * 5 * 6 + 6 * 8))
        for style in STYLES
    },
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("build", "macs"), FLOAT_MODELS.values(), ids=FLOAT_MODELS)
def test_exact_macs_follow_their_formula(build, macs, mode, device):
    model = build().to(device)
    with mode():
        report = al.coverage(model, tokens(device))
    assert (report.approximate_macs, report.exact_macs) == (0, macs)


def test_a_bilinear_layer_is_counted():
    assert al.coverage(nn.Bilinear(8, 8, 3), tokens(), tokens()).exact_macs == ROWS * 8 * 8 * 3


def test_rows_and_table(device):
    model = cnn().to(device)
    al.convert(model, {"features.0": "drum", "features.3": "exact"})
    al.convert(model, {"features.0": "drum"}, kernel="panel")
    report = al.coverage(model, images(device))
    assert (report.approximate_macs, report.exact_macs) == (2 * 16 * 8 * 27, 1024 + 640)
    assert str(report).splitlines() == [
        "Layer       Type     MACs  Multiplier     Kernel  Formats",
        "features.0  Conv2d  6,912  drum           panel   int8:per=tensor x int8:per=row",
        "features.3  Conv2d  1,024  exact (float)  -       -",
        "fc          Linear    640  exact (float)  -       -",
        "6,912 approximate MACs (80.59%), 1,664 exact",
    ]


class Functional(nn.Module):
    def forward(self, x, *, multiplier):
        return al.functional.matmul(x[0, :2], x[0].T, multiplier)


def test_functions_are_counted_too():
    assert al.coverage(Functional(), tokens(), multiplier="drum").approximate_macs == 2 * 8 * 5
    assert al.coverage(Functional(), tokens(), multiplier="exact").exact_macs == 2 * 8 * 5


def test_it_changes_nothing():
    model = al.calibrate(al.convert(cnn(), "drum"), [images()]).train()
    model.fc.eval().freeze()
    state = copy.deepcopy(model.state_dict())
    al.coverage(model, 5 * images())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module for module in model.modules() if not module.training] == [model.fc]
    assert model.fc.frozen
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_macs_by_product_need_no_conversion():
    model = mixed()
    macs = product_macs(model, tokens())
    assert not products(model)
    assert list(macs) == product_names(model)
    assert macs["2.self_attn.qk"] == ROWS * 5 * 8
    assert sum(macs.values()) == al.coverage(model, tokens()).exact_macs
    assert product_macs(al.convert(model, "drum"), tokens()) == macs


def test_a_model_on_the_meta_device_is_counted_without_kernels():
    model = al.convert(nn.Linear(4, 3, device="meta"), "drum")
    (row,) = al.coverage(model, torch.empty(2, 4, device="meta")).rows
    assert (row.macs, row.multiplier, row.kernel) == (24, "drum", None)
