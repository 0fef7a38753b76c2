"""A TFLite model under multipliers, in the studies, and from files that it must refuse."""

import copy
import json
import pickle
import random

import plans
import pytest
import safetensors.torch
import torch
from tflite_files import Net, classifier

import approx_linear as al
from approx_linear.cli import main

PRODUCTS = {"conv_2d_1": 81 * 8 * 27, "depthwise_conv_2d_2": 81 * 8 * 9, "fully_connected_9": 800}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return classifier().save(tmp_path_factory.mktemp("tflite") / "classifier.tflite")


@pytest.fixture
def model(path):
    return al.load_tflite(path)


@pytest.fixture
def codes():
    return plans.integers(-128, 127, 24, 8, 8, 3).to(torch.int8)


def distance_from(expected, codes):
    return lambda model: (model(codes).float() - expected).abs().mean()


def accumulators(layer, codes, m):
    """By the definition, with each tap's product on its own."""
    x_zero, w_zero = (int(f.zero_point.flatten()[0]) for f in layer.arithmetic.formats)
    x, w = codes.long(), layer.weight.long()
    if layer.window is not None:
        padded = layer.window.pad(x.movedim(3, 1), x_zero)
        x = layer.window.patches(padded, w.shape[1:3]).permute(1, 2, 3, 0, 5, 6, 4).flatten(4)
        x = x.repeat_interleave(len(w) // layer.window.groups, 3)
    else:
        x = x[:, None]
    x, w = torch.broadcast_tensors(x, w.flatten(1))
    return (m(x, w) - w_zero * x - x_zero * w + x_zero * w_zero).sum(-1) + layer.bias


@pytest.mark.parametrize(
    "name", ["random_signed", "two_planes", "nine_signed", "residual_signed", "mitchell:bits=12"]
)
@pytest.mark.parametrize(
    ("kind", "weight", "shape", "options"),
    [
        ("CONV_2D", [6, 3, 2, 16], [1, 4, 6, 6], {"StrideH": 2, "DilationWFactor": 2}),
        ("CONV_2D", [6, 1, 1, 16], [1, 7, 6, 6], {}),
        ("DEPTHWISE_CONV_2D", [1, 3, 3, 16], [1, 7, 6, 16], {}),
        ("FULLY_CONNECTED", [6, 672], [1, 6], {"per_channel": False, "w_zero": -3}),
    ],
)
def test_the_circuit_gets_the_stored_codes(tmp_path, device, name, kind, weight, shape, options):
    if name == "nine_signed":
        m = al.Multiplier.from_table(plans.hostile("nine_terms").table(), signed=True)
    else:
        m = plans.hostile(name) if name in plans.HOSTILE else al.multiplier(name)
    net = Net()
    net.product(kind, net.input([1, 7, 6, 16], zero_point=23), weight, shape, **options)
    (layer,) = al.convert(al.load_tflite(net.save(tmp_path / "net.tflite")), m).children()
    codes = plans.integers(-128, 127, 3, 7, 6, 16).to(torch.int8)
    codes = codes.flatten(1) if kind == "FULLY_CONNECTED" else codes
    expected = accumulators(layer, codes, m)
    layer, codes = layer.to(device), codes.to(device)
    plans.assert_every_plan(lambda: layer._accumulate(codes), expected, device)


@pytest.mark.parametrize("multiplier", [None, "drum:k=3"])
def test_no_device_batch_size_or_cast_changes_a_bit(model, codes, device, multiplier):
    al.convert(model, multiplier)
    expected = torch.cat([model(sample) for sample in codes.split(1)])
    assert (expected.dtype, expected.shape) == (torch.int8, (24, 10))
    model, codes = model.to(device, torch.bfloat16), codes.to(device)
    assert torch.equal(model(codes).cpu(), expected)
    assert torch.equal(model(codes.mT.contiguous().mT).cpu(), expected)
    assert model(codes[:0]).shape == (0, 10)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"])
def test_mlperf_tiny_on_a_gpu(reference_folder, name):
    model = al.load_tflite(reference_folder / "quantised" / f"{name}.tflite")
    codes = plans.integers(-128, 127, 4, *model.input_shapes[0][1:]).to(torch.int8)
    assert torch.equal(model(codes), model.cuda()(codes.cuda()).cpu())


def test_convert_keeps_the_formats_of_the_file(model, codes):
    exact, formats = model(codes), model.conv_2d_1.arithmetic.formats
    rough = al.convert(model, "drum:k=3")(codes)
    assert not torch.equal(rough, exact)
    for same in (al.Arithmetic("drum:k=3"), "drum:k=3; weight_format=int8"):
        assert torch.equal(al.convert(model, same)(codes), rough)
    al.freeze(al.calibrate(model, [codes // 8], progress=False))
    assert torch.equal(model(codes), rough)
    for same in (None, "exact_int8", al.multiplier("exact_uint8").sign_magnitude()):
        assert torch.equal(al.convert(model, same)(codes), exact)
        assert model.conv_2d_1.arithmetic.formats == formats


@pytest.mark.parametrize(
    ("multiplier", "message"),
    [
        ("exact_uint8", "'exact_uint8' cannot take the int8 codes.*sign_magnitude"),
        ("mitchell:bits=6", "cannot take the int8 codes"),
        ("float_mitchell", "cannot take the int8 codes"),
        ("drum; weight_format=int4", "weight_format is 'int4', but the TFLite file fixes it"),
        ("drum; per_token=true", "input_format is 'auto:per=row', but the TFLite file"),
    ],
)
def test_what_cannot_take_the_codes_is_refused(model, codes, multiplier, message):
    before = model(codes)
    with pytest.raises(ValueError, match=message):
        al.convert(model, {"conv*": "drum:k=3", "fully*": multiplier})
    assert torch.equal(model(codes), before)


def test_coverage_counts_only_converted_layers(model, codes, device):
    al.convert(model.to(device), {"depthwise*": "drum"})
    found = al.coverage(model, codes[:1].to(device))
    assert {row.name: row.macs for row in found.rows} == PRODUCTS
    assert found.approximate_macs == PRODUCTS["depthwise_conv_2d_2"]
    assert "float" not in str(found)
    assert not found.uncounted


def test_studies(model, codes, device):
    model, codes = model.to(device), codes.to(device)
    evaluate = distance_from(model(codes), codes)
    options = {"example": codes[:1], "higher_is_better": False, "store": False, "progress": False}
    sweep = al.sweep(model, ["drum:k=3", "exact_uint8"], evaluate, **options)
    rows = {row.name: row for row in sweep.rows}
    assert rows["float"].score == rows["exact_int8"].score == 0
    assert "sign_magnitude" in rows["exact_uint8"].error
    assert sweep.setup.macs == PRODUCTS
    by_layer = al.sensitivity(model, ["drum:k=3"], evaluate, **options)
    assert evaluate(model) == 0

    for row in by_layer.rows:
        assert row.score == evaluate(al.convert(copy.deepcopy(model), {row.layer: "drum:k=3"})) > 0
    assert rows["drum:k=3"].score == evaluate(al.convert(model, "drum:k=3")) > 0


def test_the_command_line(path, tmp_path, capsys):
    (tmp_path / "tiny.py").write_text(
        "import torch, approx_linear as al\n"
        "def build():\n"
        f"    model = al.load_tflite({str(path)!r})\n"
        "    codes = torch.arange(8 * 192).mul(37).to(torch.int8).view(8, 8, 8, 3)\n"
        "    return model, [(codes, model(codes))], lambda a, b: (a == b).float().mean()\n"
    )
    source = f"{tmp_path / 'tiny.py'}:build"
    main(["sweep", source, "drum:k=3", "--no-store", "--calibrate", "1", "--json"])
    scores = [row["score"] for row in json.loads(capsys.readouterr().out)["rows"]]
    assert scores[0] == scores[1] == 1 > scores[2]


def test_recover_takes_a_steady_error_into_the_bias(model, codes, device):
    model, codes = model.to(device), codes.to(device)
    evaluate = distance_from(model(codes), codes)
    table = al.multiplier("exact_int8").table() + 300
    assert evaluate(al.convert(model, al.Multiplier.from_table(table, signed=True))) > 1
    al.recover(model, [codes], swap=False, remap=False, progress=False)
    assert evaluate(model) == 0


def test_workload_and_vectors_hold_the_stored_codes(model, codes, tmp_path):
    al.convert(model, "drum")
    histogram = al.workload(model, [codes], progress=False)["conv_2d_1"]
    weight = model.conv_2d_1.weight.view(torch.uint8)
    assert torch.equal(histogram.w, weight.flatten().bincount(minlength=256) * 24 * 81)
    seen = []
    model.fully_connected_9.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    al.export_vectors(model, "fully_connected_9", codes, tmp_path)
    words = [int(word, 16) for word in (tmp_path / "x.hex").read_text().split()]
    assert words == seen[0].view(torch.uint8).flatten().tolist()


def test_it_is_saved_like_any_model(model, path, codes):
    expected = al.convert(model, {"conv*": "drum:k=3"})(codes)
    other = al.convert(al.load_tflite(path), "mitchell")
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert torch.equal(other(codes), expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(codes), expected)


def test_inputs_are_checked(model, codes, tmp_path):
    with pytest.raises(TypeError, match=r"torch.float32; pass .*input_formats\[0\].quantize"):
        model(codes.float())
    with pytest.raises(ValueError, match=r"\[24, 3, 8, 8\]; pass \[batch, 8, 8, 3\]"):
        model(codes.movedim(3, 1))
    with pytest.raises(TypeError, match="got 2 inputs; pass 1"):
        model(codes, codes)
    assert model.input_formats == (al.Format("int8", scale=0.05, zero_point=-7),)
    assert model.output_formats == (al.Format("int8", scale=1 / 256, zero_point=-128),)

    net = Net()
    x = net.add("RESHAPE", [net.input([1, 8, 8, 3])], [64, 3])
    net.add("MEAN", [x, net.constant([0])], [3])
    with pytest.raises(ValueError, match="mean_1 fixes the first axis"):
        al.load_tflite(net.save(tmp_path / "net.tflite"))(codes)


def test_other_models_are_refused_by_name(tmp_path):
    def refusal(net):
        with pytest.raises(ValueError, match="cannot load .*net.tflite") as caught:
            al.load_tflite(net.save(tmp_path / "net.tflite"))
        return str(caught.value)

    net = Net()
    net.add("my_op", [net.add("TANH", [net.input([1, 4])], [1, 4])], [1, 4])
    assert "uses TANH, my_op (custom);" in refusal(net)
    for dtype, scale in [("float32", ()), ("uint8", 1), ("int16", 1)]:
        net = Net()
        net.add("QUANTIZE", [net.input([1, 4], scale, dtype=dtype)], [1, 4], 0.1, 0)
        assert f"'t0' is {dtype}" in refusal(net)
    net = Net()
    net.product("FULLY_CONNECTED", net.input([1, 4]), [2, 4], [1, 2], FusedActivationFunction=4)
    assert "operator 0 (FULLY_CONNECTED), its fused activation is TANH" in refusal(net)
    net = Net()
    net.add("FULLY_CONNECTED", [net.input([1, 4]), net.input([2, 4], zero_point=0)], [1, 2])
    assert "'t1' is no constant" in refusal(net)
    net = Net()
    net.product("CONV_2D", net.input([1, 4, 4, 2]), [3, 2, 2, 2], [1, 3, 3, 3])
    assert "damaged (it gives [1, 4, 4, 3], not [1, 3, 3, 3])" in refusal(net)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_another_file_is_refused(tmp_path, content):
    (tmp_path / "net.tflite").write_bytes(content)
    with pytest.raises(ValueError, match="net.tflite: it starts with .* no TFLite model"):
        al.load_tflite(tmp_path / "net.tflite")


def test_a_damaged_file_is_refused_or_runs(path, tmp_path):
    """A flatbuffer has no checksum, so a changed weight is just another model."""
    content, file, draw = path.read_bytes(), tmp_path / "damaged.tflite", random.Random(0)
    for length in range(8, len(content) - 16, 97):
        file.write_bytes(content[:length])
        with pytest.raises(ValueError, match="damaged.tflite: the file is damaged"):
            al.load_tflite(file)
    refusals = []
    for _ in range(150):
        changed = bytearray(content)
        changed[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        file.write_bytes(changed)
        try:
            model = al.load_tflite(file)
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert model(torch.zeros(model.input_shapes[0], dtype=torch.int8)).dtype == torch.int8
    assert len(refusals) > 30
    assert all(text.startswith(f"cannot load {file}") for text in refusals)
