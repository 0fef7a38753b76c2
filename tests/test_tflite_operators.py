"""Every TFLite operator, and MLPerf Tiny's models, against LiteRT's reference kernels."""

import math

import numpy as np
import pytest
import torch
from tflite_files import Net, classifier

import approx_linear as al

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3
MLPERF_TINY = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"]


def litert(path, *inputs):
    """The outputs of the reference kernels, which run one sample at a time."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    runner = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    runner.allocate_tensors()
    rows, ends = [], (runner.get_input_details(), runner.get_output_details())
    for sample in zip(*(x.split(1) for x in inputs), strict=True):
        for details, codes in zip(ends[0], sample, strict=True):
            runner.set_tensor(details["index"], codes.numpy())
        runner.invoke()
        rows.append([torch.tensor(runner.get_tensor(details["index"])) for details in ends[1]])
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def assert_equals_litert(path, batch=64):
    model, generator = al.load_tflite(path), torch.Generator().manual_seed(0)
    inputs = [
        torch.randint(-128, 128, (batch, *shape[1:]), dtype=torch.int8, generator=generator)
        for shape in model.input_shapes
    ]
    found = model(*inputs)
    found = found if isinstance(found, tuple) else [found]
    for ours, theirs in zip(found, litert(path, *inputs), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert len(theirs.unique()) > 4


@pytest.fixture
def check(tmp_path):
    return lambda net, batch=64, outputs=None: assert_equals_litert(
        net.save(tmp_path / "net.tflite", outputs), batch
    )


@pytest.mark.parametrize(
    ("weight", "shape", "options"),
    [
        ([5, 3, 3, 4], [9, 8, 5], {}),
        ([5, 4, 2, 4], [5, 3, 5], {"StrideH": 2, "StrideW": 3, "FusedActivationFunction": RELU}),
        ([5, 3, 2, 4], [5, 5, 5], {"Padding": VALID, "DilationHFactor": 2, "DilationWFactor": 3}),
        ([5, 3, 3, 4], [9, 8, 5], {"DilationWFactor": 2, "FusedActivationFunction": RELU6}),
        ([5, 1, 1, 4], [5, 4, 5], {"StrideH": 2, "StrideW": 2, "per_channel": False}),
        ([6, 3, 3, 2], [9, 8, 6], {"FusedActivationFunction": RELU_N1_TO_1}),
        ([1, 3, 3, 4], [5, 4, 4], {"DepthMultiplier": 1, "StrideH": 2, "StrideW": 2}),
        ([1, 2, 3, 12], [8, 6, 12], {"DepthMultiplier": 3, "Padding": VALID}),
    ],
)
def test_convolution(check, weight, shape, options):
    net, kind = Net(), "DEPTHWISE_CONV_2D" if "DepthMultiplier" in options else "CONV_2D"
    net.product(kind, net.input([1, 9, 8, 4], 0.01), weight, [1, *shape], **options)
    check(net)


def test_sums_that_float32_cannot_hold(check):
    """The bias cancels sums of 2^26, and the output shows their last bits."""
    net, depth = Net(), 4096
    weights = np.full((4, 1, 1, depth), 127)
    weights[..., 0] = [[[1]], [[-1]], [[0]], [[1]]]
    padded = net.input([1, 1, 1, 1], 1, -128)
    sides, fill = [[0, 0]] * 3 + [[0, depth - 1]], net.constant(0, "int8", scale=1, zero_point=-128)
    x = net.add("PADV2", [padded, net.constant(sides), fill], [1, 1, 1, depth])
    bias = net.constant([-127 * 128 * (depth - 1) + n for n in (-128, 127, 3, -99)], scale=1)
    inputs = [x, net.constant(weights, "int8", scale=1), bias]
    net.add("CONV_2D", inputs, [1, 1, 1, 4], 1, 0, StrideH=1, StrideW=1)
    check(net)


@pytest.mark.parametrize(
    ("input", "shape", "options"),
    [
        ([1, 24], [1, 300], {}),
        ([1, 24], [1, 300], {"per_channel": False, "FusedActivationFunction": RELU}),
        ([1, 24], [1, 300], {"per_channel": False, "w_zero": 9, "bias": False}),
        ([1, 2, 3, 4], [1, 300], {}),
        ([1, 5, 24], [5, 300], {}),
        ([1, 5, 24], [1, 5, 300], {"KeepNumDims": True}),
    ],
)
def test_fully_connected(check, input, shape, options):
    net = Net()
    net.product("FULLY_CONNECTED", net.input(input), [300, 24], shape, **options)
    check(net)


@pytest.mark.parametrize("kind", ["CONV_2D", "FULLY_CONNECTED"])
@pytest.mark.parametrize("factor", [1 / 2, 1 / 4, 3 / 8, 1 / 6, 0.3, 1, 2.5])
def test_requantising_rounds_ties_as_litert(check, kind, factor):
    net, ones = Net(), [1, 1] if kind == "CONV_2D" else []
    x = net.input([1, *ones, 1], 1, 0)
    weight = net.constant(np.reshape([1, -1, 2, 3], [4, *ones, 1]), "int8", scale=1)
    options = {"StrideH": 1, "StrideW": 1} if ones else {}
    inputs = [x, weight, net.constant([0, 1, 2, 3], scale=1)]
    net.add(kind, inputs, [1, *ones, 4], 1 / factor, 1, **options)
    check(net, batch=512)


@pytest.mark.parametrize("other", [[1, 16, 16, 4], [1, 1, 1, 4], "constant"])
@pytest.mark.parametrize("activation", [0, RELU6])
def test_add(check, other, activation):
    net = Net()
    x = net.input([1, 16, 16, 4], 0.031, 12)
    y = net.codes([4], scale=0.07) if other == "constant" else net.input(other, 0.0173, -128)
    net.add("ADD", [x, y], [1, 16, 16, 4], 0.043, -30, FusedActivationFunction=activation)
    check(net)


@pytest.mark.parametrize("kind", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "shape", "activation"),
    [
        ((2, 2), (2, 2), VALID, (4, 4), 0),
        ((3, 2), (2, 1), SAME, (5, 8), 0),
        ((4, 5), (1, 3), SAME, (9, 3), RELU6),
        ((2, 11), (3, 1), SAME, (3, 8), RELU),
    ],
)
def test_pooling(check, kind, size, stride, padding, shape, activation):
    net = Net()
    names = ("FilterHeight", "FilterWidth", "StrideH", "StrideW", "FusedActivationFunction")
    options = dict(zip(names, (*size, *stride, activation), strict=True))
    net.add(kind, [net.input([1, 9, 8, 3])], [1, *shape, 3], Padding=padding, **options)
    check(net)


@pytest.mark.parametrize(("scale", "zero_point"), [(None, None), (0.013, 20), (0.11, -100)])
@pytest.mark.parametrize(
    ("axes", "keeps", "shape"),
    [
        ([1, 2], False, [1, 6]),
        ([2, 1], True, [1, 1, 1, 6]),
        ([-1], False, [1, 7, 4]),
        ([2, -2], True, [1, 7, 1, 6]),
    ],
)
def test_mean(check, axes, keeps, shape, scale, zero_point):
    net = Net()
    inputs = [net.input([1, 7, 4, 6]), net.constant(axes)]
    net.add("MEAN", inputs, shape, scale, zero_point, KeepDims=keeps)
    check(net)


@pytest.mark.parametrize("classes", [2, 12, 300])
@pytest.mark.parametrize(("scale", "beta"), [(0.004, 1), (0.06, 1), (0.15, 0.7), (0.9, 1)])
def test_softmax(check, classes, scale, beta):
    net, shape = Net(), [1, math.ceil(600 / classes), classes]
    shift = 0 if classes < 300 or scale > 0.01 else 3  # Or all would round to the same few codes.
    net.add("SOFTMAX", [net.input(shape, scale)], shape, 1 / 256, -128, Beta=beta * 4**shift)
    check(net)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("PAD", "int32"), ("PAD", "int64"), ("PADV2", "int32")]
)
def test_padding(check, kind, dtype):
    net = Net()
    inputs = [net.input([1, 3, 4, 2]), net.constant([[0, 0], [1, 2], [0, 3], [2, 0]], dtype)]
    fill = [net.constant(55, "int8", scale=0.05, zero_point=-7)] * (kind == "PADV2")
    net.add(kind, inputs + fill, [1, 6, 7, 4])
    check(net)


@pytest.mark.parametrize(("axis", "shape"), [(1, [1, 9, 2]), (-1, [1, 3, 6]), (0, [3, 3, 2])])
def test_concatenation_and_several_ends(check, axis, shape):
    net = Net()
    x, y = net.input([1, 3, 2]), net.input([1, 3, 2], 0.021, 30)
    y = net.add("QUANTIZE", [y], [1, 3, 2], 0.05, -7)
    joined = net.add("CONCATENATION", [x, y, x], shape, Axis=axis)
    check(net, batch=64 if axis else 1, outputs=[joined, y])


def test_a_reshape_whose_shape_is_computed(check, tmp_path):
    """As Keras writes a Flatten where the batch is open."""
    net = Net()

    def on_shapes(kind, inputs, shape, **options):
        net.operators.append((kind, inputs, net.tensor(shape, dtype="int32"), options))
        return net.operators[-1][2]

    x = net.input([1, 3, 4])
    shape = on_shapes("SHAPE", [x], [3], OutType=2)
    ends = [net.constant([n]) for n in (0, 1, 1)]
    batch = on_shapes("STRIDED_SLICE", [shape, *ends], [], ShrinkAxisMask=1)
    flat = on_shapes("PACK", [batch, net.constant(12)], [2], ValuesCount=2)
    rows = net.add("RESHAPE", [x, flat], [1, 12])
    check(net)

    net.add("PACK", [rows, rows], [2, 1, 12], ValuesCount=2)
    with pytest.raises(ValueError, match="it uses PACK;"):
        al.load_tflite(net.save(tmp_path / "packed.tflite"))


def test_a_network_of_every_operator(check):
    check(classifier())


@pytest.mark.parametrize("name", MLPERF_TINY)
def test_mlperf_tiny(reference_folder, name):
    """Noise drives a classifier to one answer, so every operator's output is compared too."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    path = reference_folder / "quantised" / f"{name}.tflite"
    model, seen = al.load_tflite(path), []
    noise = torch.randn(8, *model.input_shapes[0][1:], generator=torch.Generator().manual_seed(0))
    codes = (noise.transpose(0, -1) * torch.linspace(5, 90, 8)).transpose(0, -1)
    codes = codes.clamp(-128, 127).to(torch.int8).contiguous()
    for child in model.children():
        child.register_forward_hook(lambda _, __, out: seen.append(out))
    assert torch.equal(model(codes), *litert(path, codes))

    runner = Interpreter(
        str(path),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    runner.allocate_tensors()
    runner.set_tensor(runner.get_input_details()[0]["index"], codes[-1:].numpy())
    runner.invoke()
    for ours, operator in zip(seen, runner._get_ops_details(), strict=True):
        assert np.array_equal(ours[-1:], runner.get_tensor(operator["outputs"][0]))


def test_keyword_spotting_has_its_published_score(reference_folder):
    path = reference_folder / "quantised/kws_ref_model.tflite"
    with np.load(reference_folder / "quantised/kws_inputs.npz") as data:
        codes, labels = torch.tensor(data["codes"]), torch.tensor(data["labels"])
    codes = codes.view(-1, 49, 10, 1)
    scores = al.load_tflite(path)(codes)
    assert torch.equal(scores, *litert(path, codes))
    assert (scores.argmax(1) == labels).sum() == 901
