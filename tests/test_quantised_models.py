"""`convert` keeps the scales of torch's QAT, torchao's PT2E and Brevitas."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.nn import functional as F

import approx_linear as al
from approx_linear.models.sites import product_names, products

# The libraries warn of their own deprecations. Any warning of convert's is an error.
pytestmark = pytest.mark.filterwarnings("ignore", "error:these layers", "error:.*stays exact")

ROUGH = "drum:k=3"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.add = tq.QuantStub(), torch.ao.nn.quantized.FloatFunctional()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.main, self.skip = nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.Conv2d(4, 6, 1)
        self.drop, self.fc = nn.Dropout(0.0), nn.Linear(96, 5)

    def forward(self, x, scale=None):
        x = F.max_pool2d(self.stem(self.quant(x if scale is None else x * scale)), 2)
        x = self.add.add(self.main(x), self.skip(x)).relu_()
        return self.fc(self.drop(x.view(x.size(0), -1)))


class Untraceable(Net):
    def forward(self, x):
        assert x.dim() == 4
        return super().forward(x)


def inputs(device="cpu"):
    return torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(1)).to(device)


def prepare_qat(model, backend="x86", version=1):
    model.qconfig = tq.get_default_qat_qconfig(backend, version)
    return tq.prepare_qat(model.train())


def settled(model, x):
    model.to(x.device)(x)
    return model.apply(tq.disable_observer).eval()


def eager(backend="x86", kind=Net, device="cpu"):
    model = kind()
    tq.fuse_modules_qat(model, [["stem.0", "stem.1", "stem.2"]], inplace=True)
    return settled(prepare_qat(model, backend), inputs(device))


def plain():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        nn.Linear(64, 5),
    )


def fx_mode():
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    mapping = tq.get_default_qat_qconfig_mapping("qnnpack")
    return settled(prepare_qat_fx(plain(), mapping, (inputs(),)), inputs())


def pt2e(model=None, is_qat=False, is_dynamic=False):
    from torchao.quantization.pt2e import disable_observer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(is_qat, is_dynamic)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    quantizer._annotate_conv2d_fusion_pattern = quantizer._annotate_conv2d  # Fusions take seconds.
    graph = torch.export.export((model or plain()).eval(), (inputs(),)).module()
    graph = prepare_pt2e(graph, quantizer)
    graph(inputs())
    return graph.apply(disable_observer) if is_qat else convert_pt2e(graph)


def brevitas(passes_scales=False):
    from brevitas import nn as qnn
    from brevitas import quant

    passing = {"return_quant_tensor": passes_scales}
    model = nn.Sequential(
        qnn.QuantIdentity(bit_width=6, **passing),
        qnn.QuantConv2d(
            *(3, 4, 3),
            padding=1,
            weight_bit_width=4,
            weight_scaling_per_output_channel=True,
            bias_quant=quant.Int32Bias if passes_scales else None,
            **passing,
        ),
        qnn.QuantReLU(**passing),
        nn.MaxPool2d(2),
        qnn.QuantConvTranspose2d(4, 3, 2, weight_scaling_per_output_channel=True),
        qnn.QuantConv2d(
            *(3, 4, 2),
            input_quant=quant.ShiftedUint8ActPerTensorFloat,
            weight_quant=quant.SignedBinaryWeightPerTensorConst,
            output_quant=quant.Int8ActPerTensorFloat,
        ),
        nn.Flatten(),
        qnn.QuantLinear(64, 5, weight_quant=quant.ShiftedUint8WeightPerTensorFloat),
    )
    model(inputs())
    return model.eval()


def brevitas_layer():
    from brevitas import nn as qnn
    from brevitas import quant

    model = nn.Sequential(qnn.QuantConv2d(3, 4, 3, input_quant=quant.Int8ActPerTensorFloat))
    model(inputs())
    return model.eval()


MODELS = {
    "eager": eager,
    "eager_qnnpack": lambda: eager("qnnpack"),
    "fx": fx_mode,
    "pt2e": pt2e,
    "pt2e_qat": lambda: pt2e(is_qat=True),
    "brevitas": brevitas,
    "brevitas_quant_tensors": lambda: brevitas(passes_scales=True),
}
# Every walk over a model takes its time for Brevitas, whose layers have some 60 modules each.
SMALL = {"brevitas_layer": brevitas_layer}
_built = {}


def build(name):
    if name not in _built:
        torch.manual_seed(0)
        _built[name] = (MODELS | SMALL)[name]()
    return copy.deepcopy(_built[name])


@pytest.fixture(params=MODELS)
def model(request):
    return build(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same(found, expected):
    """Only float rounding may differ, which is far less than a code."""
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def formats(model):
    return {name: [f.name for f in m.arithmetic.formats] for name, m in products(model).items()}


def test_an_exact_multiplier_changes_no_output(model):
    x, original = inputs() * 0.8, copy.deepcopy(model)
    for multiplier in ("exact_int8", "exact", al.Arithmetic("exact_uint8")):
        al.convert(model, multiplier)
        assert all(f._given for m in products(model).values() for f in m.arithmetic.formats)
        assert_same(model(x), original(x))
    assert str(al.coverage(model, x)).endswith("(100%), 0 exact")
    assert (al.convert(model, ROUGH)(x) - original(x)).abs().max() > 1e-3
    assert torch.equal(al.convert(model, None)(x), original(x))
    assert not products(model)
    hooks = [sum(len(m._forward_hooks) for m in each.modules()) for each in (model, original)]
    assert hooks[0] == hooks[1]


@pytest.mark.parametrize("name", ["eager", "pt2e", "brevitas_layer"])
def test_a_study_keeps_the_scales_and_the_model(name):
    model, x = build(name), inputs()
    expected = model(x).detach()
    options = {"example": x, "store": False, "progress": False, "higher_is_better": False}
    result = al.sweep(
        model, [ROUGH, "drum:k=2,bits=3"], lambda m: (m(x) - expected).abs().max(), **options
    )
    rows = {row.name: row for row in result.rows}
    assert rows["float"].score == 0
    assert rows["exact_int8"].score < 1e-5 < 1e-3 < rows[ROUGH].score
    assert "brings its own formats" in result.rows[-1].error
    assert all(macs > 0 for macs in result.setup.macs.values())
    assert torch.equal(model(x), expected)
    assert not products(model)


@pytest.mark.parametrize("name", ["eager", "fx", "pt2e", "pt2e_qat", "brevitas_layer"])
def test_a_copy_is_a_model_of_its_own(name):
    model = build(name)
    expected = al.convert(model, ROUGH)(inputs())
    other = copy.deepcopy(model)
    al.convert(model, None)
    assert torch.equal(other(inputs()), expected)


@pytest.mark.parametrize(
    ("name", "multiplier", "expected"),
    [
        ("eager", ROUGH, dict.fromkeys(["stem.0", "main", "skip", "fc"], ("uint7", "int8"))),
        ("pt2e", "exact", dict.fromkeys(["0.0.conv2d", "2.linear"], ("uint8", "int8"))),
        ("pt2e", ROUGH, dict.fromkeys(["0.0.conv2d", "2.linear"], ("int8", "int8"))),
        (
            "brevitas",
            "exact",
            {"1": ("int6", "int4"), "4": ("uint8", "int8"), "5": ("uint8", "int2")}
            | {"7": ("int8", "uint8")},
        ),
    ],
)
def test_the_formats_are_those_of_the_quantisers(name, multiplier, expected):
    found = formats(al.convert(build(name), multiplier))
    assert {site: tuple(pair) for site, pair in found.items()} == expected


def test_the_circuit_gets_the_codes_of_torchs_integer_model(device):
    layers = nn.Sequential(tq.QuantStub(), nn.Linear(8, 5, bias=False))
    x = inputs().flatten(0, 2)
    # The fused quantisers of version 1, and observers on a GPU, train with a slightly other scale
    # than they convert with. That moves the largest weight, which lies halfway between two codes.
    model = settled(prepare_qat(layers, "qnnpack", version=0), x)
    stub, layer = tq.convert(copy.deepcopy(model))
    codes, weight = stub(x), layer.weight()
    m = al.multiplier("exact:signed=(False,True)")
    m = al.Multiplier.from_table(m.table() + torch.arange(256)[:, None] % 7, m.signs)
    sums = al.reference.int_linear(codes.int_repr(), weight.int_repr(), m)
    sums -= codes.q_zero_point() * weight.int_repr().sum(1)
    model[1].activation_post_process.disable_fake_quant()
    found = al.convert(model.to(device), m)(x.to(device))
    assert_same(found.cpu(), sums * codes.q_scale() * weight.q_scale())


@pytest.mark.parametrize("name", ["eager", "brevitas_quant_tensors"])
def test_the_formats_follow_training(name):
    original = build(name).train().apply(tq.enable_observer)
    model = al.convert(copy.deepcopy(original), "exact_int8")
    before = [layer.arithmetic for layer in products(model).values()]
    for step in range(3):
        outputs = [each(inputs() * (2 + step)) for each in (model, original)]
        assert_same(*outputs)
        for out in outputs:
            out.square().sum().backward()
        for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
            if ours.dim() > 1:
                assert F.cosine_similarity(ours.grad.flatten(), theirs.grad.flatten(), 0) > 0.999
                ours.data *= 1.1
                theirs.data *= 1.1
    assert all(m.arithmetic != old for m, old in zip(products(model).values(), before, strict=True))


def test_training_resumes_from_a_checkpoint_or_a_pickle(device):
    x = inputs(device)
    model = al.convert(eager(device=device).train().apply(tq.enable_observer), ROUGH)
    model(3 * x)
    resumed = al.convert(eager(device=device).train(), "exact_int8")
    resumed.load_state_dict(model.state_dict())
    for module in model.modules():  # Pickle refuses the closures in torch's own configuration.
        vars(module).pop("qconfig", None)
    unpickled = pickle.loads(pickle.dumps(model))
    expected = model(5 * x)
    assert torch.equal(resumed(5 * x), expected)
    assert torch.equal(unpickled(5 * x), expected)


def test_a_stated_format_replaces_the_models():
    model = al.convert(build("eager"), {"fc": ROUGH}, weight_format="int4")
    given = al.Format("int8", scale=0.5)
    al.convert(model, {"main": ROUGH}, per_token=True).main.weight_format = given
    model.apply(tq.enable_observer)(3 * inputs())
    assert model.fc.weight_format == al.Format("int4")
    assert model.fc.input_format.scale == model.add.activation_post_process.scale
    assert (model.main.per_token, model.main.weight_format) == (True, given)
    assert al.convert(model, {"main": "float_mitchell"}, weight_format=None).main.per_token


def test_calibrating_moves_no_scale():
    model, x = al.convert(build("eager"), ROUGH), inputs()
    expected = model(x)
    assert torch.equal(al.calibrate(model, [x / 9], progress=False)(x), expected)


def test_an_example_shows_what_tracing_cannot():
    original, x = eager(kind=Untraceable), inputs()
    with pytest.warns(
        UserWarning, match=r"stem.0, main, skip, fc will quantise the input.*example="
    ):
        al.convert(copy.deepcopy(original), "exact_int8")
    model = al.convert(copy.deepcopy(original), "exact_int8", example=x)
    assert_same(model(x), original(x))
    assert_same(al.convert(al.convert(model, None), "exact_uint8")(x), original(x))


@pytest.mark.parametrize("name", ["eager", "brevitas", "brevitas_quant_tensors"])
def test_an_example_and_a_trace_agree(name):
    traced, run = al.convert(build(name), ROUGH), al.convert(build(name), ROUGH, example=inputs())
    arithmetics = [{n: m.arithmetic for n, m in products(each).items()} for each in (traced, run)]
    assert arithmetics[0] == arithmetics[1]
    assert product_names(run) == list(arithmetics[0])


class Between(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.quant, self.step, self.conv = tq.QuantStub(), step, nn.Conv2d(3, 2, 1)

    def forward(self, x):
        return self.conv(self.step(self.quant(x)))


def _doubled_in_place(x):
    x.mul_(2)
    return x


@pytest.mark.parametrize("example", [None, inputs()], ids=["traced", "run"])
@pytest.mark.parametrize(
    ("step", "warning"),
    [
        (lambda x: torch.cat([x[..., ::2], F.pad(x, (1, 1)).flip(0)], -1), None),
        (lambda x: F.interpolate(x, scale_factor=2), None),
        (nn.AvgPool2d(2), "conv will round an averaged or clipped input"),
        (lambda x: F.pad(x, (1, 1), value=0.3), "conv will quantise the input anew"),
        (lambda x: torch.cat([x, x.exp()]), "conv will quantise the input anew"),
        (_doubled_in_place, "conv will quantise the input anew"),
    ],
)
def test_only_steps_that_keep_the_values_keep_the_scale(step, warning, example):
    model, x = settled(prepare_qat(Between(step)), inputs()), inputs()
    expected = model(x)
    if warning is None:
        assert_same(al.convert(model, "exact_int8", example=example)(x), expected)
    else:
        with pytest.warns(UserWarning, match=warning):
            al.convert(model, "exact_int8", example=example)
    assert (model.conv.input_format is None) == ("anew" in (warning or ""))
    assert torch.equal(model.conv.weight_format.scale, model.conv.weight_fake_quant.scale)


def test_what_keeps_no_scale_is_named():
    from brevitas import nn as qnn
    from brevitas.quant.experimental.float import Fp8e4m3WeightPerTensorFloat

    def warning(model):
        with pytest.warns(UserWarning, match="these layers") as caught:
            al.convert(model, "exact_int8")
        return " ".join(str(each.message) for each in caught)

    floats = qnn.QuantLinear(4, 4, weight_quant=Fp8e4m3WeightPerTensorFloat)
    model = nn.Sequential(qnn.QuantLinear(8, 4), qnn.QuantReLU(), floats).eval()
    original = copy.deepcopy(model)
    text = warning(model)
    assert "0 will quantise the input anew" in text
    assert "2 will quantise the weight anew, since its WeightFloatQuantProxyFromInjector" in text
    torch.testing.assert_close(model(inputs()), original(inputs()), rtol=0, atol=0.05)
    assert_same(al.convert(model, "exact")(inputs()), original(inputs()))

    assert "rnn (QuantLSTM)" in warning(nn.ModuleDict({"rnn": qnn.QuantLSTM(4, 4)}))
    assert "stay exact: stem.0 (ConvReLU2d), main (Conv2d)" in warning(tq.convert(build("eager")))
    assert "the graph computes its scale" in warning(pt2e(nn.Linear(8, 2), is_dynamic=True))


def test_a_model_that_its_library_has_converted_is_named():
    from torch.ao.quantization.quantize_fx import convert_to_reference_fx
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    with pytest.warns(UserWarning, match="0.0.0, 2 will quantise the weight anew, since torch has"):
        al.convert(convert_to_reference_fx(build("fx")), ROUGH)

    for example in (None, inputs()):
        model = plain()
        quantize_(model, Int8WeightOnlyConfig())
        expected = model[2](inputs()[:, 0].flatten(1))
        with pytest.warns(UserWarning, match=r"stay exact: 2 \(Linear\)"):
            al.convert(model, ROUGH, example=example)
        assert torch.equal(model[2](inputs()[:, 0].flatten(1)), expected)
        report = al.coverage(model, inputs())
        assert (report.approximate_macs, report.exact_macs) == (8 * 64 * 4 * 27, 8 * 64 * 5)


def test_a_model_may_hold_scripted_modules():
    class Scripted(torch.jit.ScriptModule):  # As Brevitas's modules are under BREVITAS_JIT=1.
        def __init__(self):
            super().__init__()
            self.inner = nn.ReLU()

        @torch.jit.script_method
        def forward(self, x):
            return self.inner(x)

    model = nn.Sequential(build("eager"), Scripted())
    expected = model(inputs())
    assert_same(al.convert(model, "exact_int8", example=inputs())(inputs()), expected)


def test_a_failed_conversion_leaves_a_graph_as_it_was():
    model = build("pt2e")
    code, expected = model.code, model(inputs())
    with pytest.raises(ValueError, match="in 2.linear, which brings its own formats.*'uint8'"):
        al.convert(model, {"0": ROUGH, "2": "drum:k=3,bits=6"})
    assert model.code == code
    assert torch.equal(model(inputs()), expected)
    al.convert(model, {"2": ROUGH})
    assert al.coverage(model, inputs()).approximate_macs == 8 * 64 * 5
