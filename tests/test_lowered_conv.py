"""3-D and transposed convolutions, which run as 2-D ones."""

import copy

import pytest
import torch
from layers import DTYPES, assert_same, both_signs, noisy, repeatable, unused, values  # noqa: F401
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import approx_linear as al
from approx_linear import reference

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CASES = [
    ("Conv3d", (4, 5, 4), {"kernel_size": 3, "padding": 1}),
    (
        "Conv3d",
        (7, 5, 6),
        {
            "kernel_size": (2, 3, 1),
            "stride": (2, 1, 3),
            "padding": (2, 0, 1),
            "dilation": (3, 1, 1),
            "groups": 2,
        },
    ),
    ("Conv3d", (3, 4, 4), {"kernel_size": (1, 2, 2), "groups": 4, "bias": False}),
    ("ConvTranspose1d", (6,), {"kernel_size": 7, "stride": 3, "padding": 2, "output_padding": 2}),
    ("ConvTranspose1d", (2,), {"kernel_size": 5, "stride": 4, "dilation": 6, "output_padding": 5}),
    ("ConvTranspose1d", (1,), {"kernel_size": 2, "stride": 5, "bias": False}),
    ("ConvTranspose2d", (3, 4), {"kernel_size": 4, "stride": 2, "padding": 1}),
    ("ConvTranspose2d", (3, 2), {"kernel_size": 2, "stride": 2, "groups": 4}),
    (
        "ConvTranspose2d",
        (3, 3),
        {
            "kernel_size": (3, 2),
            "stride": (1, 3),
            "padding": (1, 0),
            "dilation": (2, 2),
            "groups": 2,
        },
    ),
    (
        "ConvTranspose3d",
        (2, 2, 3),
        {
            "kernel_size": (3, 2, 2),
            "stride": (2, 2, 1),
            "padding": (1, 0, 0),
            "output_padding": (1, 0, 0),
            "groups": 2,
        },
    ),
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)
each_kind = pytest.mark.parametrize("case", [CASES[1], CASES[3], CASES[8], CASES[9]], ids=str)


def twins(case, device="cpu", dtype=torch.float32, **options):
    """The approximate layer, torch's with the same parameters, and an input."""
    kind, size, arguments = case
    plain = getattr(nn, kind)(4, 8, **arguments, device=device, dtype=dtype)
    layer = getattr(al, f"Approx{kind}")(4, 8, **arguments, device=device, dtype=dtype, **options)
    layer.load_state_dict(plain.state_dict())
    return layer, plain, values(2, 4, *size, device=device, dtype=dtype)


def expected_of(layer, x):
    names = ["stride", "padding", "dilation", "groups"] + ["output_padding"] * layer.transposed
    function = reference.conv_transpose if layer.transposed else reference.conv3d
    arguments = {name: getattr(layer, name) for name in names}
    return function(
        x, layer.weight, layer.bias, layer.arithmetic, **arguments, input_range=layer.ranges
    )


@both_signs
@each_case
def test_layers_equal_the_reference(m, case, device):
    layer, _, x = twins(case, device, multiplier=m)
    expected = expected_of(layer, x)
    assert_same(layer(x), expected)
    assert layer(x).is_contiguous()
    assert layer(x[:0]).shape == (0, *expected.shape[1:])
    layer.configure(per_token=True, per_channel=False)
    expected = expected_of(layer, x)
    assert_same(layer(x), expected)
    assert_same(layer(x[1]), expected[1])
    layer.configure(per_token=False, per_channel=True)
    layer.ranges = (-1, 2)
    layer.freeze()
    expected = expected_of(layer, x)
    with torch.no_grad():
        layer.weight.data.neg_()  # Which the frozen codes do not follow.
        assert_same((layer(x), layer(x)), (expected, expected))


@each_kind
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_dtypes_and_wide_codes(case, dtype, device):
    name = "truncated:bits=16,columns=9,signed=false"
    layer, _, x = twins(case, device, dtype, multiplier=name)
    assert_same(layer(x), expected_of(layer, x))


@each_kind
def test_float_multipliers_layouts_and_nan(case, device):
    layer, _, x = twins(case, device, multiplier="lmul")
    torch.testing.assert_close(layer(x), expected_of(layer, x))
    layer.multiplier = noisy(False)
    x[1, 3, 1] = torch.inf
    out = layer(x)
    assert_same(out, expected_of(layer, x))
    assert 0 < out.isnan().sum() < out[1].numel()
    if x.dim() > 3:
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        last = layer(x.contiguous(memory_format=layout))
        assert_same(last, out)
        assert last.is_contiguous(memory_format=layout)


@each_case
@pytest.mark.parametrize("options", [{}, {"kernel": "reduce"}, {"multiplier": "exact_uint14"}])
def test_outputs_and_gradients_follow_torch(case, options, device):
    layer, plain, x = twins(case, device, **options)
    results = []
    for module in (layer, plain):
        out = module(x.requires_grad_()).sin_()
        results.append((out, torch.autograd.grad(out.sum(), [x, *module.parameters()])))
    torch.testing.assert_close(*results, rtol=5e-3, atol=5e-3)


@each_kind
@pytest.mark.parametrize("gradient", ["slope", "difference", "tables", "approximate"])
def test_every_estimator_of_an_exact_multiplier_is_straight_through(case, gradient, device):
    layer, _, x = twins(case, device, multiplier="exact_uint8", per_token=True)
    operands = [x.requires_grad_(), layer.weight]
    expected = torch.autograd.grad(layer(x).sin().sum(), operands)
    codes = torch.arange(256.0).expand(256, 256)
    # The noise gives the tables full rank, so that they are looked up.
    tables = tuple(table + 0.01 * torch.randn(256, 256) for table in (codes, codes.T))
    layer.gradient = tables if gradient == "tables" else gradient
    found = torch.autograd.grad(layer(x).sin().sum(), operands)
    for own, exact in zip(found, expected, strict=True):
        assert (own - exact).norm() < (0.05 if gradient == "approximate" else 0.002) * exact.norm()


def test_other_paddings_and_output_sizes(device):
    for arguments in ({"padding": "same"}, {"padding": 1, "padding_mode": "replicate"}):
        layer, plain, x = twins(("Conv3d", (3, 4, 4), {"kernel_size": 2, **arguments}), device)
        torch.testing.assert_close(layer(x), plain(x))
        layer.multiplier = "exact_int16"
        torch.testing.assert_close(layer(x), plain(x), rtol=0, atol=1e-3)
    layer, plain, x = twins(CASES[6], device, multiplier="exact_int16")
    torch.testing.assert_close(layer(x, (7, 9)), plain(x, (7, 9)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["conv3d", *(f"conv_transpose{n}d" for n in (1, 2, 3))])
def test_the_functions_take_torchs_arguments(name, device):
    axes, sizes = int(name[-2]), (2, 1, 1, 2, 2)[: 4 if name == "conv3d" else 5]
    x, w = values(2, 4, *[4] * axes, device=device), values(4, 2, *[2] * axes, device=device)
    found = getattr(al.functional, name)(x, w, None, *sizes, "exact_int16")
    torch.testing.assert_close(found, getattr(F, name)(x, w, None, *sizes), rtol=0, atol=2e-3)


@each_kind
def test_no_floats_are_unfolded(case):
    layer, _, x = twins(case, multiplier="drum")

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "unfold" in func.name() or "im2col" in func.name():
                unfolded.append(args[0].dtype)
            return func(*args, **kwargs or {})

    unfolded = []
    with Watch():
        layer(x)
    assert unfolded
    assert not any(dtype.is_floating_point for dtype in unfolded)


@each_kind
def test_calibration_counts_recovery_and_vectors(case, tmp_path):
    layer, plain, x = twins(case, multiplier=noisy(True))
    al.calibrate(layer, [x], progress=False)
    assert_same(layer.ranges, torch.stack(x.aminmax())[None])
    macs = al.coverage(plain, x).exact_macs
    assert [(row.macs, row.multiplier is None) for row in al.coverage(layer, x).rows] == [
        (macs, False)
    ]
    assert al.workload(layer, [x], progress=False).total().macs == macs

    before = (layer.eval()(x) - plain(x)).norm()
    al.recover(layer, [x], progress=False)
    assert (layer(x) - plain(x)).norm() < 0.9 * before
    twin = twins(case)[0].eval()
    twin.load_state_dict(layer.state_dict())
    assert_same(twin(x), layer(x))

    layer.adjustment = None
    al.export_vectors(layer, "", x, tmp_path, max_rows=3)
    lines = (tmp_path / "vectors.vh").read_text().splitlines()[1:]
    sizes = {line.split()[1]: int(line.split()[3][:-1]) for line in lines}
    codes, weights, sums = (
        torch.tensor([int(word, 16) for word in (tmp_path / f"{name}.hex").read_text().split()])
        for name in ("x", "w", "sums")
    )
    shape = (sizes["G"], -1, sizes["K"])
    products = noisy(True).table()[codes.view(shape)[:, :, None], weights.view(shape)[:, None]]
    assert_same(products.sum(-1).flatten() % 2 ** sizes["SUM_BITS"], sums)


@pytest.mark.parametrize("case", [CASES[1], CASES[3]], ids=str)
def test_a_compiled_layer_trains_as_the_eager_one(case):
    layer, _, x = twins(case, multiplier=unused())
    torch.compiler.reset()
    results = []
    for module in (torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager"), layer):
        out = module(x.requires_grad_())
        results.append((out, torch.autograd.grad(out.sin().sum(), [x, *module.parameters()])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("name", "shapes", "arguments", "message"),
    [
        (
            "conv3d",
            [(1, 3, 4, 4, 4), (2, 2, 1, 1, 1)],
            {},
            "has 3 channels, but the weight takes 2",
        ),
        ("conv3d", [(1, 2, 2, 4, 4), (2, 2, 3, 1, 1)], {}, r"spans \[3, 1, 1\].*\[2, 4, 4\]"),
        ("conv3d", [(1, 2, 2, 4, 4), (2, 2, 1, 1, 1)], {"stride": 0}, "a stride of 0"),
        ("conv_transpose1d", [(1, 4, 3), (4, 2, 3)], {"groups": 3}, "groups is 3"),
        ("conv_transpose1d", [(1, 4, 3), (4, 2, 3)], {"output_padding": 1}, "smaller than"),
        ("conv_transpose1d", [(1, 4, 3), (4, 2, 3)], {"padding": 3}, r"of size \[-1\]"),
        ("conv_transpose1d", [(1, 4, 3), (4, 2, 3), (4,)], {}, r"expected \[2\]"),
        ("conv_transpose2d", [(1, 4, 3), (4, 2, 3)], {}, r"\[C, N / groups, kH, kW\]"),
    ],
)
def test_errors(name, shapes, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(al.functional, name)(*map(torch.ones, shapes), **arguments, multiplier="drum")
