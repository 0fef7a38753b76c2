"""The formats with floats and blocks: their text, their codes and scales, and who takes them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import approx_linear as al
from approx_linear.formats.narrow_floats import NARROW_FLOATS

NAMES = [
    *NARROW_FLOATS,
    *("mxfp8", "mxfp6", "mxfp4", "mxint8", "nvfp4", "float16", "bfloat16", "float32"),
    *("nvfp4:per=row", "e4m3:per=row", "e2m1:block=128", "uint4:block=8", "auto:block=4"),
]


def edges():
    """Rows of 64: ties of every format, zeros, and the ends of float32's range."""
    torch.manual_seed(0)
    ties = torch.arange(-2048, 2048).view(-1, 64) / 256
    ties[:, ::16] = 7.99
    seeded = torch.randn(64, 64) * torch.logspace(-12, 12, 64)[:, None]
    powers = 2.0 ** torch.tensor([-149, -130, -127, -126, -124, -118, 0, 120, 127.0])
    return torch.cat(
        [ties, seeded, torch.zeros(1, 64), torch.linspace(-1, 1, 64) * powers[:, None]]
    )


def unpacked(pairs):
    pairs = pairs.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


@pytest.mark.parametrize("name", NAMES)
def test_text_and_pickles_give_the_format_back(name):
    format = al.Format(name)
    assert str(format) == name
    assert pickle.loads(pickle.dumps(format)) == format
    assert sum(format == al.Format(other) for other in NAMES) == 1


@pytest.mark.parametrize(
    ("name", "element"),
    [("mxfp8", torch.float8_e4m3fn), ("mxfp6", "fp6_e2m3"), ("mxfp4", torch.float4_e2m1fn_x2)],
)
def test_mx_equals_torchao(name, element):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    scale, codes = mx.to_mx(edges(), element, 32)
    found = al.Format(name).quantize(edges())
    assert torch.equal(found.codes, unpacked(codes) if name == "mxfp4" else codes.view(torch.uint8))
    assert torch.equal(found.scale, scale.float())


@pytest.mark.parametrize("rows", [slice(0, 64), slice(64, 100), slice(None)])
def test_nvfp4_equals_torchao(rows):
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    values = edges()[rows]
    outer = nv.per_tensor_amax_to_scale(values.abs().max())
    scale, codes = nv.nvfp4_quantize(values, 16, outer)
    found = al.Format("nvfp4").quantize(values)
    assert torch.equal(found.codes, unpacked(codes))
    assert found.tensor_scale == outer
    assert torch.equal(found.scale, scale.float() * outer)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")])
def test_scaled_fp8_equals_torch(name, dtype):
    values = edges()[64:128]
    found = al.Format(name, per="row").quantize(values)
    assert torch.equal(found.scale, values.abs().amax(1, True) / NARROW_FLOATS[name].largest)
    expected = (values / found.scale).to(getattr(torch, dtype))
    assert torch.equal(found.codes, expected.view(torch.uint8))
    assert torch.equal(found.dequantize(), expected.float() * found.scale)


def test_values_by_hand():
    found = al.Format("e2m1", scale=1).quantize(torch.tensor([0.25, 0.75, 2.5, -5.0, 99]))
    assert found.dequantize().tolist() == [0, 1, 2, -4, 6]
    found = al.Format("e3m2", scale=1).quantize(torch.tensor([0.0625, 1.125, 26, -99]))
    assert found.dequantize().tolist() == [0.0625, 1, 24, -28]
    found = al.Format("mxint8").quantize(torch.tensor([5.0, -1.0, 7.99]))
    assert (found.scale.tolist(), found.codes.tolist()) == ([4], [80, -16, 127])
    assert found.dequantize().tolist() == [5, -1, 127 / 16]
    found = al.Format("int4:block=2").quantize(torch.tensor([7.0, -3.0, 14.0, 5.0, -0.875]))
    assert (found.scale.tolist(), found.codes.tolist()) == ([1, 2, 0.125], [7, -3, 7, 2, -7])
    assert al.Format("nvfp4").quantize(torch.zeros(3)).dequantize().tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mxfp4:block=16", "takes no block"),
        ("float16:scale=2", "takes no scale"),
        ("e4m3:asymmetric=true", "takes no asymmetric"),
        ("int4:block=0", "at least 1"),
        ("int4:block=1.5", "whole number"),
        ("int4:block=8,per=row", "both per and block"),
    ],
)
def test_bad_formats(text, message):
    with pytest.raises(ValueError, match=message):
        al.Format(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mitchell; weight_format=mxfp4", "'mxfp4'.*'mitchell'"),
        ("lmul:format=e4m3; input_format=float16", "'float16'.*'lmul"),
        ("float_mitchell; weight_format=mxint8", "'float_mitchell'.*'mxint8'"),
        ("exact; input_format=mxfp4; weight_format=int4:block=48", "divides"),
    ],
)
def test_a_format_that_the_multiplier_cannot_take(text, message):
    with pytest.raises(ValueError, match=message):
        al.Arithmetic(text)


def test_per_token_leaves_blocks_alone_and_reaches_the_outer_scale():
    a = al.Arithmetic("exact", input_format="mxfp4", weight_format="nvfp4", per_token=True)
    assert tuple(map(str, a.formats)) == ("mxfp4", "nvfp4:per=tensor")
    a = a.replace(input_format="nvfp4", per_token=True, per_channel=True)
    assert tuple(map(str, a.formats)) == ("nvfp4:per=row", "nvfp4:per=row")
    assert al.Arithmetic(str(a)) == a


def test_a_table_over_floats(tmp_path):
    values = NARROW_FLOATS["e2m1"].decode(torch.arange(16))
    m = al.Multiplier.from_float_table(values[:, None] * values.abs(), "e2m1")
    assert (m(1.5, -3.0), m.swapped()(1.5, -3.0)) == (4.5, -4.5)
    ones = al.Multiplier.from_float_table(torch.ones(16, 16), "e2m1").skip_zeros()
    assert ones(torch.tensor([0.0, -0.0, 1]), 2.0).tolist() == [0, 0, 1]
    m.save(tmp_path / "m.npz")
    assert al.load(tmp_path / "m.npz") == m == pickle.loads(pickle.dumps(m))
    assert json.loads(np.load(tmp_path / "m.npz")["header"].tobytes())["version"] == 2
    assert al.Assignment({"fc": m}).to_json()["version"] == 2
    assert al.load(Path(__file__).parent / "data" / "float_table_v2.npz") == m
    with pytest.raises(ValueError, match="takes e2m1"):
        al.Arithmetic(m, weight_format="mxfp8")
    with pytest.raises(ValueError, match="shape"):
        al.Multiplier.from_float_table(torch.zeros(16, 16), ("e2m1", "e4m3"))
    with pytest.raises(ValueError, match="finite"):
        al.Multiplier.from_float_table(torch.full((16, 16), torch.nan), "e2m1")
