"""coverage: its counts equal those made by formula, in every grad mode."""

import copy

import pytest
import torch
from torch import nn
from toy_models import STYLES, Mixer, cnn, images, tokens

import approx_linear as al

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


def test_a_model_on_the_meta_device_is_counted_without_kernels():
    model = al.convert(nn.Linear(4, 3, device="meta"), "drum")
    (row,) = al.coverage(model, torch.empty(2, 4, device="meta")).rows
    assert (row.macs, row.multiplier, row.kernel) == (24, "drum", None)


QUANTISED = {
    "linear": (lambda: nn.Linear(8, 6), ROWS * 8 * 6),
    "lstm": (lambda: nn.LSTM(8, 6, 2, bidirectional=True), ROWS * 2 * 4 * 6 * (8 + 6 + 12 + 6)),
    "gru": (lambda: nn.GRU(8, 6), ROWS * 3 * 6 * (8 + 6)),
    "cell": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.GRUCell(8, 6)), ROWS * 3 * 6 * (8 + 6)),
}


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize(("build", "macs"), QUANTISED.values(), ids=QUANTISED)
def test_torchs_dynamically_quantised_layers_are_counted(build, macs):
    report = al.coverage(torch.ao.quantization.quantize_dynamic(nn.Sequential(build())), tokens())
    assert (report.exact_macs, report.uncounted) == (macs, ())


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_torchs_quantised_convolutions_are_counted():
    layers = torch.ao.nn.quantized
    model = nn.Sequential(layers.Quantize(0.1, 0, torch.quint8), layers.Conv2d(3, 4, 3))
    assert al.coverage(model, images()).exact_macs == 2 * 16 * 4 * 27


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("function", [torch.mm, torch.sparse.mm])
def test_a_sparse_product_counts_its_stored_values(function, layout):
    model = al.convert(Calling(function), {}, matmul="drum")
    report = al.coverage(model, torch.eye(5).to_sparse(layout=layout), tokens()[0])
    assert (report.approximate_macs, report.exact_macs, report.uncounted) == (0, 5 * 8, ())


def test_operators_without_a_count_are_named():
    @torch.library.custom_op("approx_linear_tests::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x @ x.mT

    report = al.coverage(Calling(lambda x: torch.cdist(x, x).relu() + opaque(x)), tokens())
    assert report.uncounted == ("aten::_cdist_forward", "approx_linear_tests::opaque")
    assert str(report).endswith("may be lower: aten::_cdist_forward, approx_linear_tests::opaque")
