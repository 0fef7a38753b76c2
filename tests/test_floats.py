"""Multipliers on floats: their products against a definition in plain Python, and every plan."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch
from plans import assert_every_plan, every_plan, integers
from test_operators import CONVOLUTIONS, values

import approx_linear as al
from approx_linear import reference
from approx_linear.functional import linear, matmul
from approx_linear.multipliers.state import from_state, to_state

MANTISSAS = {"float32": 23, "bfloat16": 7, "float16": 10, "float8_e4m3fn": 3, "float8_e5m2": 2}
KINDS = ["float_mitchell", "lmul", "float_truncated", "table"]


def random_entries(bits):
    side = 1 << bits
    return integers(0, side - 1, side, side) + 128 * integers(0, 1, side, side, seed=1)


@functools.cache
def make(kind, format="bfloat16", mantissa=None, subnormals=False):
    mantissa = mantissa or min(MANTISSAS[format], 7 if kind == "table" else 23)
    if kind == "table":
        entries = random_entries(mantissa)
        return al.Multiplier.from_mantissa_table(entries, format, subnormals=subnormals)
    return al.multiplier(f"{kind}:format={format},mantissa={mantissa},subnormals={subnormals}")


def operands(tensor, format, mantissa, subnormals):
    """Python floats: rounded by torch, flushed, and cut to the mantissa."""
    dtype = getattr(torch, format)
    if format == "float8_e4m3fn":
        tensor = tensor.clamp(-448, 448).where(tensor.isfinite(), math.nan)

    def cut(value):
        if not math.isfinite(value):
            return value
        if abs(value) < torch.finfo(dtype).tiny and not subnormals:
            return math.copysign(0, value)
        fraction, exponent = math.frexp(value)
        whole = math.trunc(fraction * 2 ** (mantissa + 1))
        return math.copysign(math.ldexp(whole, exponent - mantissa - 1), value)

    return [cut(value) for value in tensor.to(dtype).float().tolist()]


def definition(kind, mantissa):
    """The product of two operands, before it is rounded to float32."""
    entries = random_entries(mantissa).tolist() if kind == "table" else None
    exponent_of_offset = mantissa if mantissa <= 3 else 3 if mantissa == 4 else 4

    def product(x, w):
        if kind == "float_truncated" or x * w == 0 or not math.isfinite(x * w):
            return x * w
        (a, a_exponent), (b, b_exponent) = math.frexp(abs(x)), math.frexp(abs(w))
        a, b, exponent = 2 * a - 1, 2 * b - 1, a_exponent + b_exponent - 2
        if kind == "table":
            carry, bits = divmod(entries[int(a * 2**mantissa)][int(b * 2**mantissa)], 128)
            fraction = bits / 2**mantissa
        else:
            carry, fraction = divmod(a + b + (kind == "lmul") * 2**-exponent_of_offset, 1)
        size = 0 if exponent < -149 else (1 + fraction) * 2 ** (exponent + carry)
        return math.copysign(size, x * w)

    return product


def check_products(xs, ws, kind, format, mantissa, subnormals, device):
    m, product = make(kind, format, mantissa, subnormals), definition(kind, mantissa)
    x, w = (operands(v, format, mantissa, subnormals) for v in (xs, ws))
    expected = torch.tensor([[product(a, b) for b in w] for a in x], dtype=torch.float64).float()
    found = m(xs[:, None], ws)
    assert torch.equal(found.isnan(), expected.isnan())
    bits = [v.masked_fill(v.isnan(), 0).view(torch.int32) for v in (found, expected)]
    assert torch.equal(*bits)
    x, w = xs[:, None].to(device), ws[:, None].to(device)
    assert_every_plan(lambda: linear(x, w, None, m), expected, device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("subnormals", [False, True])
def test_every_pair_of_fp8_values(kind, format, subnormals, device):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, format)).float()
    check_products(every, every, kind, format, MANTISSAS[format], subnormals, device)


def awkward_values(format, seed):
    """Special values, the format's ends, ties, any bit patterns and ordinary numbers."""
    info, step = torch.finfo(getattr(torch, format)), 2.0 ** -MANTISSAS[format]
    special = [0, math.inf, math.nan, 1e-45, 1e-39, 3.4e38, 2.0**-75, 1.75 * 2.0**-75, 2.0**-74]
    special += [info.max, info.max * (1 + step / 8), info.max * (1 + step / 2), 1.5 * 2.0**63]
    special += [info.tiny * f for f in (1, 1 - step / 4, 1 - step, step, step / 2, 1.5 * step)]
    special += [1, 1 + step / 2, 1 + 1.5 * step, 2 - step, 2 - step / 2]
    patterns = integers(-(2**31), 2**31 - 1, 50, seed=seed).int().view(torch.float32)
    ordinary = values(50, device="cpu", seed=seed)
    return torch.cat([torch.tensor(special), -torch.tensor(special), patterns, ordinary])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("format", "mantissa", "subnormals"),
    [
        *((format, mantissa, False) for format, mantissa in MANTISSAS.items()),
        ("float32", 4, False),
        ("float16", 5, True),
        ("float8_e4m3fn", 1, True),
    ],
)
def test_special_values_and_samples(kind, format, mantissa, subnormals, device):
    mantissa = min(mantissa, 7) if kind == "table" else mantissa
    xs, ws = awkward_values(format, 0), awkward_values(format, 1)
    check_products(xs, ws, kind, format, mantissa, subnormals, device)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_ordinary_values_alone(kind, device):
    """A GPU has a shorter way for tiles whose values are all far from float32's ends."""
    ends = torch.tensor([0, -0.0, 2.0**-50, -1.99 * 2.0**-50, 1.99 * 2.0**49])
    xs, ws = (torch.cat([ends, values(140, device="cpu", seed=seed)]) for seed in (0, 1))
    check_products(xs, ws, kind, "float32", 23, False, device)


@pytest.mark.parametrize("position", [0, 20, 39])
def test_a_subnormal_product_survives_in_a_sum(position, device):
    m, x = make("lmul"), torch.zeros(1, 40, device=device)
    x[0, position] = 2.0**-70
    assert_every_plan(lambda: linear(x, x, None, m), torch.tensor([[1.0625 * 2.0**-140]]), device)


def test_known_products():
    mitchell = al.multiplier("float_mitchell:format=bf16")
    assert mitchell([1.5, 1.25, 0], [1.5, -3.0, 4]).tolist() == [2.0, -3.5, 0]
    assert al.multiplier("lmul")(1, 1).item() == 1.0625
    assert al.multiplier("lmul:format=e4m3")(3.0, 1.25).item() == 3.75
    assert al.multiplier("float_truncated:mantissa=1")(1.9, -3.9).item() == -4.5


def summable(*shape, device, seed=0):
    """Halves and whole numbers up to 3.5, whose products sum exactly in any order."""
    return (integers(-7, 7, *shape, seed=seed) / 2).to(device)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("shape", [(3, 5, 7), (131, 70, 257), (70, 260, 16), (2, 3, 4099)], ids=str)
def test_linear(kind, shape, device):
    m, (rows, columns, depth) = make(kind), shape
    x, w = summable(rows, depth, device=device), summable(columns, depth, device=device, seed=1)
    bias = summable(columns, device=device)
    assert_every_plan(lambda: linear(x, w, bias, m), reference.linear(x, w, bias, m), device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_dtypes_and_batches(dtype, device):
    m = make("table")
    a, b = summable(3, 9, 40, device=device), summable(3, 40, 21, device=device, seed=1)
    expected = m(a[..., None], b[:, None]).sum(2).to(dtype)
    assert_every_plan(lambda: matmul(a.to(dtype), b.to(dtype), m), expected, device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scratch_bytes", [1 << 28, 1 << 18])
def test_narrow_floats_in_rounds(kind, scratch_bytes, device):
    m = make(kind, "float8_e4m3fn")
    x, w = summable(70, 700, device=device), summable(44, 700, device=device, seed=1)
    expected = reference.linear(x, w, None, m)
    assert_every_plan(lambda: linear(x, w, None, m), expected, device, scratch_bytes=scratch_bytes)


def test_sums_of_any_values_are_as_close_as_float32_allows(device):
    m, x, w = make("lmul", "float32"), values(9, 700, device=device), values(5, 700, device=device)
    products = m(x[:, None], w).double()
    for plan, result in every_plan(lambda: linear(x, w, None, m), device):
        assert ((result - products.sum(-1)).abs() < 1e-5 * products.abs().sum(-1)).all(), plan


@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolution(case, layout, device):
    m, (x_shape, w_shape, options) = make("table"), CONVOLUTIONS[case]
    x = summable(*x_shape, device=device).contiguous(memory_format=layout)
    w, bias = summable(*w_shape, device=device, seed=1), summable(w_shape[0], device=device)
    x[0, 0, 0, 0], w[1, 0, 0, 0] = math.nan, math.inf
    expected = reference.conv2d(x, w, bias, m, **options)
    assert_every_plan(
        lambda: al.functional.conv2d(x, w, bias, multiplier=m, **options), expected, device
    )


def test_a_layer_needs_no_calibration_and_has_the_exact_gradients(device):
    layer = al.ApproxLinear(6, 4, multiplier="lmul:format=e5m2").to(device)
    x = values(3, 6, device=device).requires_grad_()
    out = layer(x)
    torch.testing.assert_close(out, reference.linear(x, layer.weight, layer.bias, layer.multiplier))
    out.sum().backward()
    torch.testing.assert_close(x.grad[0], layer.weight.sum(0))
    torch.testing.assert_close(layer.weight.grad[0], x.sum(0))
    layer.freeze()
    assert torch.equal(layer(x), out)


def test_a_table_of_mitchell_equals_the_built_in():
    total = np.add.outer(np.arange(128), np.arange(128))
    m = al.Multiplier.from_mantissa_table(total, torch.bfloat16)
    assert m == al.multiplier("float_mitchell:format=bfloat16")
    assert m != al.multiplier("float_mitchell:mantissa=7")
    assert m != al.multiplier("lmul:format=bfloat16")
    assert (m.is_float, m.bits, m.terms) == (True, (16, 16), None)


def test_swapping_pickling_and_checkpoints():
    m, x, w = make("table"), values(99, device="cpu"), values(99, device="cpu", seed=1)
    assert m.swapped() != m
    assert torch.equal(m.swapped()(x, w), m(w, x))
    for each in (m, make("lmul", "float16", 4, True)):
        assert pickle.loads(pickle.dumps(each)) == each
        assert torch.equal(from_state(to_state(each))(x, w), each(x, w))


def test_metrics():
    # Mitchell's worst error is at 1.5 * 1.5, and its mean relative error is 3.85%.
    assert al.multiplier("float_mitchell:format=e4m3").metrics().wce == 0.25
    assert al.multiplier("float_mitchell").metrics().mre == pytest.approx(0.0385, abs=2e-4)
    assert al.multiplier("float_truncated:format=bf16,mantissa=7").metrics().ep == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: al.multiplier("lmul:format=bfloat"), "did you mean 'bfloat16'"),
        (lambda: al.multiplier("lmul:format=e5m2,mantissa=3"), "from 1 to 2"),
        (lambda: al.multiplier("lmul:subnormals=true"), "float32 always count as zero"),
        (lambda: al.multiplier("lmul").table(), "no table"),
        (lambda: al.Multiplier.from_mantissa_table(np.zeros((4, 8), int)), r"shape \(4, 8\)"),
        (lambda: al.Multiplier.from_mantissa_table([[0, 1], [2, 128]]), r"holds 2 at \[1, 0\]"),
        (lambda: al.Multiplier.from_mantissa_table(random_entries(4), "e4m3"), "reads 4 bits"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
