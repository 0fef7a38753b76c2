"""Formats in the layers and the functions."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layers import assert_same, repeatable, values  # noqa: F401
from plans import assert_every_plan, hostile
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import approx_linear as al
from approx_linear import reference

DATA = Path(__file__).parent / "data"
ROWS, COLUMNS = 5, 6


def given(name, count, zero_point):
    scale = torch.linspace(0.02, 0.05, count)
    return al.Format(name, scale=scale, zero_point=zero_point + torch.arange(count))


CASES = {
    "asymmetric signed": ("four_terms", "int8:asymmetric=true", "int8:asymmetric=true"),
    "symmetric unsigned": ("two_terms", "uint8:asymmetric=false", "uint8:per=tensor"),
    "one zero point": ("residual_mixed", "uint8:per=row", "int8"),
    "the other zero point": ("three_terms_mixed", "int8", "uint8"),
    "narrower": ("random_signed", "uint7", "int4:asymmetric=true"),
    "given": ("residual_signed", "int8:scale=0.03,zero_point=-20", "int8:scale=0.02"),
    "given by row": ("random_unsigned", given("uint8", ROWS, 90), given("uint8", COLUMNS, 120)),
    "wide": ("mitchell:bits=12", "int12:asymmetric=true", given("int6", COLUMNS, -3)),
    "exact": ("exact", "uint8", "int4"),
}
every_case = pytest.mark.parametrize("case", CASES)


def arithmetic_of(case):
    m, x, w = CASES[case]
    m = m if m == "exact" or ":" in m else hostile(m)
    return al.Arithmetic(m, input_format=x, weight_format=w)


@every_case
def test_every_plan_of_a_linear_layer(case, device):
    a, x = arithmetic_of(case), values(ROWS, 70, device=device)
    w, bias = values(COLUMNS, 70, device=device, seed=1), values(COLUMNS, device=device)
    expected = reference.linear(x, w, bias, a)
    assert_every_plan(lambda: al.functional.linear(x, w, bias, a), expected, device)


@every_case
@pytest.mark.parametrize("groups", [1, 3])
def test_every_plan_of_a_convolution(case, groups, device):
    a, x = arithmetic_of(case), values(ROWS, 3, 6, 5, device=device)
    w = values(COLUMNS, 3 // groups, 3, 2, device=device, seed=1)
    geometry = ((1, 2), (1, 1), (1, 1), groups)
    expected = reference.conv2d(x, w, None, a, *geometry)
    assert_every_plan(lambda: al.functional.conv2d(x, w, None, *geometry, a), expected, device)


@every_case
def test_matmul(case, device):
    a, x, y = arithmetic_of(case), values(1, ROWS, 9), values(1, 9, COLUMNS, seed=1)
    found = al.ApproxMatmul(multiplier=a)(x.to(device), y.to(device))
    assert_same(found.cpu(), reference.matmul(x, y, a))


def test_exact_multiplies_the_codes_of_its_formats(device):
    x, w = values(ROWS, 40, device=device), values(COLUMNS, 40, device=device, seed=1)
    formats = al.Format("uint6"), al.Format("int3:per=row")
    found = al.functional.linear(x, w, input_format=formats[0], weight_format=formats[1])
    rounded = [f.quantize(t).dequantize().double() for f, t in zip(formats, (x, w), strict=True)]
    torch.testing.assert_close(found, F.linear(*rounded).float())


@every_case
def test_gradients_pass_straight_through_the_formats(case, device):
    a = arithmetic_of(case)
    x = (3 * values(ROWS, 20, device=device)).requires_grad_()
    w = values(COLUMNS, 20, device=device, seed=1).requires_grad_()
    grad = values(ROWS, COLUMNS, device=device, seed=2)
    al.functional.linear(x, w, None, a).backward(grad)
    p, q = (f.quantize(t.detach()) for f, t in zip(a.formats, (x, w), strict=True))
    for own, codes, expected in ((x, p, grad @ q.dequantize()), (w, q, grad.T @ p.dequantize())):
        is_kept = (own / codes.scale).round() + codes.zero_point == codes.codes
        torch.testing.assert_close(own.grad, expected * is_kept)


@every_case
def test_freezing_copying_and_saving_keep_the_formats(case, device):
    a, x = arithmetic_of(case), values(ROWS, 9, device=device)
    layer = al.ApproxLinear(9, COLUMNS, device=device, multiplier=a)
    expected = reference.linear(x, layer.weight, layer.bias, a)
    loaded = al.ApproxLinear(9, COLUMNS, device=device, weight_format="int2", multiplier="drum")
    loaded.load_state_dict(layer.state_dict())
    layer.freeze()
    for twin in (layer, loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.arithmetic == a
        assert_same(twin(x), expected)


@pytest.mark.parametrize("case", ["asymmetric signed", "given by row"])
def test_compiling_and_exporting(case, device):
    layer = al.ApproxLinear(9, COLUMNS, device=device, multiplier=arithmetic_of(case)).eval()
    x = values(ROWS, 9, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_same(compiled, layer(x))
    assert_same(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_nothing_moves_a_given_scale():
    layer = al.ApproxLinear(9, 4, multiplier="drum", input_format="int8:scale=0.01")
    x = values(5, 9)
    before = layer(x)
    al.calibrate(layer, [100 * x])
    layer.train()(7 * x)
    assert_same(layer(x), before)


def test_a_multiplier_keeps_the_formats_and_an_arithmetic_replaces_them():
    layer = al.ApproxLinear(4, 4, multiplier="drum", weight_format="int4", per_token=True)
    layer.multiplier = "mitchell"
    assert (layer.weight_format, layer.per_token) == (al.Format("int4"), True)
    layer.arithmetic = al.Arithmetic("mitchell")
    assert (layer.weight_format, layer.per_token) == (None, False)


def test_the_format_of_weights_does_not_reach_attention():
    layer = al.ApproxMultiheadAttention(4, 2, multiplier="drum", weight_format="int4")
    assert [m.weight_format for m in (layer.q_proj, layer.qk)] == [al.Format("int4"), None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_format": given("int8", 5, 0)}, "5 scales, but the weight has 4 rows; give"),
        ({"weight_format": "uint8"}, "'uint8'.*'drum' takes int8.*choose"),
        ({"input_format": "int8:scale=0"}, "scale is 0; give a positive"),
        ({"input_format": "int8:scale=1,zero_point=128"}, "zero_point is 128; give a code"),
    ],
)
def test_a_format_that_does_not_fit_is_refused_at_once(options, message):
    model = nn.Sequential(nn.Linear(3, 4))
    with pytest.raises(ValueError, match=message):
        al.convert(model, "drum", **options)
    assert type(model[0]) is nn.Linear
    with pytest.raises(ValueError, match=message):
        al.ApproxLinear(3, 4, multiplier="drum", **options)


def second_format():
    """The model behind checkpoint_v2.safetensors and model_v2.pt."""
    m = al.Multiplier.from_function(lambda x, w: x * w + x + 1, bits=(4, 3), signed=(False, True))
    a = al.Arithmetic(m, input_format="uint3:per=row", weight_format=given("int3", 2, -1))
    layer = al.ApproxLinear(3, 2, multiplier=a)
    layer.load_state_dict({"weight": torch.arange(6.0).view(2, 3) / 40, "bias": torch.ones(2)})
    return al.freeze(layer)


def test_the_second_format_still_loads():
    expected, loaded = second_format(), al.ApproxLinear(3, 2)
    loaded.load_state_dict(load_file(DATA / "checkpoint_v2.safetensors"))
    for layer in (loaded, torch.load(DATA / "model_v2.pt", weights_only=False)):
        assert layer.arithmetic == expected.arithmetic
        assert_same(layer(values(4, 3)), expected(values(4, 3)))


NEW_FIELD = """
import importlib.machinery

get_data = importlib.machinery.SourceFileLoader.get_data

def get_code(self, name):
    source = get_data(self, self.path).decode()
    if name == "approx_linear.arithmetic.spec":
        last = "    weight_format: Format | None = field("
        new = "    extra: Format | None = field(default=None, metadata=_kind(Format, format_of))"
        source = source.replace(last, new + chr(10) + last)
        return compile(source, self.path, "exec")
    return importlib.machinery.SourceFileLoader.__mro__[2].get_code(self, name)

importlib.machinery.SourceFileLoader.get_code = get_code

import pickle, torch
import approx_linear as al

model = al.convert(torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1)), "drum", extra="int5")
fresh = torch.nn.Sequential(al.ApproxConv1d(1, 1, 1, extra="int6"))
fresh.load_state_dict(model.state_dict())
a = fresh[0].arithmetic
assert fresh[0].extra == al.Format("int5")
assert a == al.Arithmetic(str(a)) == pickle.loads(pickle.dumps(a)) != al.Arithmetic("drum")
assert al.Assignment.load(al.Assignment({"0": a}).to_json())["0"] == a
al.functional.linear(torch.ones(1), torch.ones(1, 1), extra="int5")
"""


def test_a_new_field_needs_nothing_but_its_definition():
    """One line is added to the class as it is imported."""
    result = subprocess.run([sys.executable, "-c", NEW_FIELD], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
