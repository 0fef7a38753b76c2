"""`Arithmetic` and `Format` as values: their text, their checks and their quantiser."""

import copy
import dataclasses
import pickle

import pytest
import torch
from layers import assert_same, values

import approx_linear as al
from approx_linear import Arithmetic, Format
from approx_linear.arithmetic import state

ROWS = Format("uint8", scale=[0.5, 0.25, 2.0], zero_point=[0, 128, 255])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (Format("INT4 : per = row"), "int4:per=row"),
        (Format("uint8", asymmetric=True), "uint8"),
        (Format("uint8", asymmetric=False, per="tensor"), "uint8:asymmetric=false,per=tensor"),
        (Format(Format("int16"), asymmetric=True), "int16:asymmetric=true"),
        (Format(per="row"), "auto:per=row"),
        (Format("uint8", scale=0.02, zero_point=128), "uint8:scale=0.02,zero_point=128"),
        (Format("int8", scale=torch.tensor([1 / 255]), zero_point=0), "int8:scale=0.003921569"),
    ],
)
def test_a_format_prints_as_text_that_parses_back(format, text):
    assert (str(format), repr(format)) == (text, f"Format({text!r})")
    assert Format(text) == format == pickle.loads(pickle.dumps(format))
    assert hash(Format(text)) == hash(format)


def test_formats_differ_by_every_parameter():
    texts = ["int8", "uint8", "int7", "int8:per=row", "int8:asymmetric=true", "int8:scale=1"]
    texts += ["int8:scale=2", "int8:scale=1,zero_point=3"]
    assert len({*map(Format, texts), ROWS, Format("uint8", scale=[0.5, 0.25, 3.0])}) == 10


def test_given_numbers_are_copied_in_and_out():
    scale = torch.tensor([[0.5], [0.25]], dtype=torch.bfloat16, requires_grad=True)
    format = Format("int8", scale=scale, zero_point=torch.tensor(-3.0))
    scale.data.zero_()
    format.scale.zero_()
    assert (format.scale.tolist(), format.zero_point.tolist()) == ([0.5, 0.25], [-3, -3])
    assert (format.per, format.asymmetric) == ("row", True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        format.per = "tensor"
    with pytest.raises(ValueError, match="pass scale= to Format"):
        Format(str(format))


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("int1", {}, "no format 'int1'; pass 'int2' to 'int16'"),
        ("int17", {}, "no format 'int17'"),
        ("int8:pre=row", {}, "'pre=row'.*asymmetric, per, block, scale, zero_point"),
        ("int8:per=row", {"per": "tensor"}, "sets per twice"),
        ("int8:asymmetric=true", {"asymmetric": True}, "sets asymmetric twice"),
        ("int8:asymmetric=maybe", {}, "maybe; set it to true or false"),
        ("int8", {"per": "channel"}, "'channel'; pass 'tensor' or 'row'"),
        ("int8", {"scale": 0}, "scale is 0; give a positive, finite number"),
        ("int8", {"scale": -0.5}, "scale is -0.5; give a positive"),
        ("int8", {"scale": [1, float("nan")]}, r"scale\[1\] is nan; give a positive"),
        ("int8:scale=inf", {}, "scale is inf"),
        ("int8", {"scale": 1e-50}, "scale is 1e-50"),
        ("int8", {"scale": 1e39}, r"scale is 1e\+39"),
        ("int8", {"scale": torch.ones(2, 3)}, r"shape \[2, 3\]; give one number, or one for each"),
        ("int8", {"scale": torch.ones(1, 3)}, r"shape \[1, 3\]"),
        ("int8", {"scale": []}, r"shape \[0\]"),
        ("int8", {"scale": 1, "zero_point": 128}, "zero_point is 128; .* from -128 to 127"),
        ("uint4", {"scale": 1, "zero_point": [3, -1]}, r"zero_point\[1\] is -1; .* 0 to 15"),
        ("uint8", {"scale": 1, "zero_point": 0.5}, "zero_point is 0.5; .*whole number"),
        ("int8", {"scale": [1, 2], "zero_point": [1, 2, 3]}, "2 scales and 3 zero points"),
        ("int8", {"zero_point": 1}, "without a scale"),
        ("auto", {"scale": 1}, "name one"),
        ("uint8:asymmetric=true", {"scale": 1}, "pass zero_point="),
        ("uint8:asymmetric=false", {"scale": 1, "zero_point": 3}, "leave one of them out"),
        ("int8:per=tensor", {"scale": [1, 2]}, "2 scales are given"),
        ("int8:per=row", {"scale": 1}, "one scale is given"),
    ],
)
def test_a_bad_format_names_the_value_and_the_remedy(name, keywords, message):
    with pytest.raises(ValueError, match=message):
        Format(name, **keywords)


@pytest.mark.parametrize(
    "keywords", [{"name": 8}, {"scale": "1"}, {"scale": 1j}, {"asymmetric": 1}]
)
def test_a_format_refuses_other_types(keywords):
    with pytest.raises(TypeError, match="pass "):
        Format(**{"name": "int8", **keywords})


@pytest.mark.parametrize(
    ("text", "codes", "scale", "zero_point"),
    [
        ("int4", [-2, 0, 1, 7], 6 / 7, 0),
        ("uint4", [0, 4, 6, 15], 7.5 / 15, 3),
        ("int4:asymmetric=true", [-8, -4, -2, 7], 7.5 / 15, -5),
        ("uint4:asymmetric=false", [0, 1, 3, 15], 6 / 15, 0),
        ("uint16:scale=0.0001", [0, 4000, 12600, 60000], 0.0001, 0),
        ("int4:scale=0.25,zero_point=-3", [-8, -1, 2, 7], 0.25, -3),
    ],
)
def test_quantize(text, codes, scale, zero_point, device):
    found = Format(text).quantize(torch.tensor([-1.5, 0.4, 1.26, 6], device=device))
    assert (found.codes.tolist(), found.zero_point.item()) == (codes, zero_point)
    assert found.scale.item() == pytest.approx(scale, rel=1e-7)
    assert_same(found.dequantize(), found.scale * (torch.tensor(codes, device=device) - zero_point))


def test_rows_run_along_the_last_axis():
    x = values(2, 3, 5)
    found = Format("uint8:per=row").quantize(x)
    assert (found.scale.shape, found.codes.dtype) == ((2, 3, 1), torch.uint8)
    assert_same(found.codes[1, 2], Format("uint8").quantize(x[1, 2]).codes)
    assert ROWS.quantize(torch.ones(3, 1)).codes.tolist() == [[2], [132], [255]]
    with pytest.raises(ValueError, match="3 scales, but the tensor has 6 rows"):
        ROWS.quantize(x)
    with pytest.raises(ValueError, match="NaN or Inf"):
        Format("int8").quantize(x / 0)


@pytest.mark.parametrize(
    ("arithmetic", "text"),
    [
        (Arithmetic("drum:k=4"), "drum:k=4"),
        (Arithmetic("drum", per_token=False, per_channel=True), "drum"),
        (Arithmetic("drum; per_token=True"), "drum; input_format=auto:per=row"),
        (
            Arithmetic("exact:signed=(false,true)", weight_format="int4", per_channel=False),
            "exact:signed=(false,true); weight_format=int4:per=tensor",
        ),
        (
            Arithmetic(input_format=Format("uint8", scale=0.5), weight_format="int4"),
            "exact; input_format=uint8:scale=0.5; weight_format=int4",
        ),
    ],
)
def test_an_arithmetic_prints_as_text_that_parses_back(arithmetic, text):
    assert (str(arithmetic), repr(arithmetic)) == (text, f"Arithmetic({text!r})")
    assert Arithmetic(text) == arithmetic == pickle.loads(pickle.dumps(arithmetic))
    assert hash(Arithmetic(text)) == hash(arithmetic)
    assert copy.deepcopy(arithmetic) is arithmetic
    assert dataclasses.replace(arithmetic) == arithmetic


def test_text_may_end_in_a_semicolon():
    assert Arithmetic("drum; weight_format=int4; ") == Arithmetic("drum", weight_format="int4")
    assert Arithmetic("drum;") == Arithmetic("drum")


def test_a_path_parses_back_even_with_a_semicolon(tmp_path):
    path = tmp_path / "drum;k=3.npz"
    al.multiplier("drum:k=3,bits=4").save(path)
    assert Arithmetic(str(path)).multiplier == al.multiplier("drum:k=3,bits=4")
    arithmetic = Arithmetic(path.rename(tmp_path / "mine.npz"), weight_format="int3")
    assert Arithmetic(str(arithmetic)) == arithmetic


def test_what_is_left_out_follows_the_multiplier():
    arithmetic = Arithmetic("exact_uint6xint4", input_format="auto:asymmetric=false")
    assert arithmetic.formats == (
        Format("uint6:asymmetric=false,per=tensor"),
        Format("int4:per=row"),
    )
    assert arithmetic.replace(multiplier="drum").formats[1] == Format("int8:per=row")
    assert arithmetic.replace(multiplier="lmul").formats is None
    codes = Arithmetic("exact", input_format="uint12", weight_format="int3")
    assert codes.effective_multiplier == al.multiplier("exact_uint12xint3")


def test_replace_keeps_what_it_is_not_given():
    first = Arithmetic("drum", weight_format="int4", per_token=True)
    assert first.replace(multiplier="mitchell").weight_format == Format("int4")
    assert first.replace(multiplier=Arithmetic("mitchell")) == Arithmetic("mitchell")
    assert first.replace(input_format="int6").input_format == Format("int6:per=row")
    assert first.replace(input_format="int6:per=tensor").per_token is False
    assert first.replace(input_format="int6:scale=2").per_token is False
    assert first.replace(per_token=False, weight_format=None) == Arithmetic("drum")


@pytest.mark.parametrize(
    ("multiplier", "fields", "message"),
    [
        ("drum", {"input_format": "uint8"}, "'uint8'.* 0 to 255.*'drum' takes int8.*signed=False"),
        ("exact_uint8", {"weight_format": "int4"}, "'int4'.*'exact_uint8' takes uint8"),
        ("drum:bits=8x4", {"weight_format": "int5"}, "'int5'.*takes int4.*bits=5"),
        ("lmul", {"weight_format": "int8"}, "'lmul' multiplies floats.*'int8'"),
        ("exact", {"weight_format": "int8"}, "give both input_format and weight_format"),
        ("drum", {"input_format": "int8:per=tensor", "per_token": True}, "leave per_token out"),
        ("drum; input_format=int8:scale=1", {"per_token": True}, "leave per_token out"),
        ("drum; weight=int4", {}, "no option 'weight'.*weight_format"),
        ("exact", {"input_format": "int4"}, r"Arithmetic\('exact'\) to drop the formats"),
        ("drum; int4", {}, "holds 'int4'; write key=value"),
        ("drum; weight_format: int4", {}, "holds 'weight_format: int4'; write key=value"),
        ("drum; weight_format=", {}, "holds 'weight_format='; write key=value"),
        ("drum; multiplier=exact", {}, "no option 'multiplier'"),
        ("drum; per_token=yes", {}, "per_token is 'yes'"),
    ],
)
def test_a_format_that_the_multiplier_cannot_take_is_refused(multiplier, fields, message):
    with pytest.raises(ValueError, match=message):
        Arithmetic(multiplier, **fields)


def test_fields_are_stored_with_their_numbers():
    arithmetic = Arithmetic("exact_uint8", input_format="uint4:per=row", weight_format=ROWS)
    fields, tensors = state.write_fields(arithmetic)
    assert Arithmetic("exact_uint8", **state.read_fields(fields, tensors)) == arithmetic
    assert pickle.loads(pickle.dumps(arithmetic)) == arithmetic
    del tensors["weight_format_zero_point"]
    with pytest.raises(KeyError):
        state.read_fields(fields, tensors)
