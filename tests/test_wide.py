"""Integer multipliers of 9 to 16 bits: their products, and every plan against the reference."""

import functools
import pickle

import numpy as np
import plans
import pytest
import torch
from layers import quantize
from plans import assert_every_plan, integers
from test_operators import CONVOLUTIONS, check_conv, check_linear, values

import approx_linear as al
from approx_linear import reference
from approx_linear.formats.codes import code_range
from approx_linear.functional import int_linear
from approx_linear.multipliers.state import from_state, to_state

# One for each functor. The tables are asymmetric, and give no 0 for a code of 0.
NAMES = [
    "table_signed",
    "table_unsigned",
    *plans.HOSTILE_LIMBS,
    "truncated:bits=16",
    "exact_uint16",
    "mitchell:bits=16",
    "kulkarni:bits=16,signed=false",
    "drum:bits=16,signed=(false,true)",
    "truncated:bits=12x9,signed=(true,false)",
    "drum:bits=16x9,k=5",
    "perforated:bits=12x4",
    "perforated:bits=9x14,first_row=1 swapped",
    "broken_array:bits=16,columns=13,signed=false",
    "broken_array:bits=13x10 swapped",
]
TYPICAL = [
    "table_unsigned",
    "mitchell:bits=16",
    "limbs_with_offsets",
    "broken_array:bits=16,columns=13,signed=false",
]


@functools.cache
def wide(name):
    if name in plans.HOSTILE_LIMBS:
        return plans.hostile(name)
    if name.startswith("table"):
        shape = (1024, 16) if name == "table_signed" else (64, 512)
        table = integers(-(2**31), 2**31 - 1, *shape)
        return al.Multiplier.from_table(table, name == "table_signed")
    m = al.multiplier(name.removesuffix(" swapped"))
    return m.swapped() if name.endswith("swapped") else m


def codes(m, operand, *shape):
    """Starts with both ends of the range and 0."""
    drawn = plans.codes(m, operand, *shape)
    drawn.view(-1)[:3] = torch.tensor([*code_range(m.bits[operand], m.signs[operand]), 0])[
        : drawn.numel()
    ]
    return drawn


def check_sums(x, w, m, device, **caps):
    expected = reference.int_linear(x, w, m)
    x, w = x.to(device), w.to(device)
    assert_every_plan(lambda: int_linear(x, w, m, out_dtype=torch.int64), expected, device, **caps)


def mitchell(x, w):
    if x == 0 or w == 0:
        return 0
    logs = [abs(v).bit_length() - 1 for v in (x, w)]
    fractions = abs(x) / 2 ** logs[0] + abs(w) / 2 ** logs[1] - 2
    size = 2 ** sum(logs) * (1 + fractions if fractions < 1 else 2 * fractions)
    return int(size) * (1 if (x < 0) == (w < 0) else -1)


def drum(value, k):
    dropped = max(abs(value).bit_length() - k, 0)
    return (abs(value) >> dropped | (dropped > 0)) * 2**dropped * (1 if value > 0 else -1)


def kulkarni(x, w):
    digits = [(x >> i & 3, w >> j & 3, i + j) for i in range(0, 16, 2) for j in range(0, 16, 2)]
    return sum((7 if a == b == 3 else a * b) << shift for a, b, shift in digits)


def array(x, w, bits, rows, columns):
    def weighed(value, width):
        return [(value >> i & 1) * (-(2**i) if i == width - 1 else 2**i) for i in range(width)]

    xs, ws = enumerate(weighed(x, bits[0])), list(enumerate(weighed(w, bits[1])))
    return sum(a * b for i, a in xs for j, b in ws if j >= rows and i + j >= columns)


DEFINITIONS = {
    "exact_uint16": lambda x, w: x * w,
    "mitchell:bits=16": mitchell,
    "mitchell:bits=16,signed=false": mitchell,
    "drum:bits=16,k=6": lambda x, w: drum(x, 6) * drum(w, 6),
    "kulkarni:bits=16,signed=false": kulkarni,
    "truncated:bits=16,columns=29": lambda x, w: array(x, w, (16, 16), 0, 29),
    "broken_array:bits=13x10": lambda x, w: array(x, w, (13, 10), 2, 6),
    "broken_array:bits=13x10 swapped": lambda x, w: array(w, x, (13, 10), 2, 6),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_built_ins_follow_their_definitions(name):
    m = wide(name)
    xs, ws = codes(m, 0, 40), codes(m, 1, 40)
    expected = [[DEFINITIONS[name](x, w) for w in ws.tolist()] for x in xs.tolist()]
    assert m(xs[:, None], ws).tolist() == expected
    assert m(int(xs[5]), int(ws[5])).item() == expected[5][5]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (131, 70, 257), (2, 3, 9001)], ids=str)
def test_raw_sums(name, shape, device):
    m, (rows, columns, depth) = wide(name), shape
    check_sums(codes(m, 0, rows, depth), codes(m, 1, columns, depth), m, device)


@pytest.mark.parametrize("name", ["table_signed", "limbs_with_offsets"])
def test_batches_strides_and_slices(name, device):
    m = wide(name)
    x, w = codes(m, 0, 3, 48, 21).short().mT, codes(m, 1, 3, 5, 49).short()[..., 1:]
    check_sums(x, w, m, device)
    check_sums(
        codes(m, 0, 40, 300).short().T, codes(m, 1, 270, 40), m, device, scratch_bytes=20_000
    )


@pytest.mark.parametrize("name", ["exact_int16", "limbs_in_three_groups"])
def test_a_run_whose_sum_passes_int32(name, device):
    m = wide(name)
    x, w = (codes(m, side, 3, 1).repeat(1, 140_000) for side in (0, 1))
    expected = 140_000 * m(x[:, :1], w[:, 0])
    x, w = x.to(device), w.to(device)
    found = int_linear(
        x, w, m, "factored" if "factored" in al.kernels(m, device) else None, torch.int64
    )
    assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.int32, torch.int64], ids=str)
def test_products_beyond_int32(dtype, device):
    x = torch.full((2, 5000), 65535).to(dtype).to(device)
    expected = torch.full((2, 2), 5000 * 65535**2)
    assert_every_plan(lambda: int_linear(x, x, "exact_uint16", None, torch.int64), expected, device)
    with pytest.raises(ValueError, match=r"4294836225.*torch\.int64"):
        int_linear(x[:, :1], x[:, :1], "exact_uint16")


def test_int32_sums_up_to_the_first_depth_that_can_overflow(device):
    x = torch.full((1, 512), -2048, dtype=torch.int16, device=device)
    expected = torch.tensor([[511 << 22]], dtype=torch.int32)
    assert_every_plan(lambda: int_linear(x[:, 1:], x[:, 1:], "exact_int12"), expected, device)
    with pytest.raises(ValueError, match=r"512.*torch\.int64"):
        int_linear(x, x, "exact_int12")
    with pytest.raises(ValueError, match=str(3072**2)):
        int_linear(x, x, "drum:bits=12,k=2")


@pytest.mark.parametrize(
    ("x", "name", "message"),
    [
        (torch.tensor([[2048]]), "exact_int12", "holds 2048"),
        (torch.tensor([[-1]], dtype=torch.int16), "exact_uint16", "holds -1"),
        (torch.tensor([[40000]], dtype=torch.uint16), "exact_int16", "holds 40000"),
        (torch.ones(1, 1), "exact_int16", "float32; pass integer codes"),
    ],
)
def test_codes_are_checked(x, name, message):
    with pytest.raises(ValueError, match=message):
        int_linear(x, x, name, out_dtype=torch.int64)


@pytest.mark.parametrize("name", TYPICAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_linear(name, dtype, device):
    x, w, bias = (values(*s, device=device, dtype=dtype) for s in ((2, 35, 131), (67, 131), (67,)))
    x[1, 3, 130] = torch.inf
    check_linear(x, w, bias, wide(name))


@pytest.mark.parametrize("name", TYPICAL[:3])
@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolution(name, case, layout, device):
    x_shape, w_shape, options = CONVOLUTIONS[case]
    x = values(*x_shape, device=device).contiguous(memory_format=layout)
    w = values(*w_shape, device=device, seed=1).contiguous(memory_format=layout)
    check_conv(x, w, values(w_shape[0], device=device), wide(name), **options)


def test_a_frozen_layer_follows_its_multiplier_across_code_widths(device):
    layer, x = al.ApproxConv2d(5, 3, 3).to(device).eval(), values(2, 5, 6, 6, device=device)
    layer.freeze()
    for name in ("exact_uint8", "exact:bits=12x8,signed=false", "exact_uint16", "exact_int9"):
        layer.multiplier = m = al.multiplier(name)
        assert torch.equal(layer(x), reference.conv2d(x, layer.weight, layer.bias, m))


def test_gradients_are_those_of_the_quantised_operands(device):
    x, w = values(4, 9, device=device).requires_grad_(), values(3, 9, device=device, seed=1)
    al.functional.linear(x, w, None, "mitchell:bits=16").sum().backward()
    torch.testing.assert_close(x.grad[0], quantize(w, 16, True, 1).dequantize().sum(0))


def test_a_function_a_table_and_a_built_in_are_equal():
    m = al.Multiplier.from_function(lambda x, w: x * (w & ~3), bits=(12, 4))
    assert m.bits == (12, 4)
    assert m.terms == 2
    assert m == al.multiplier("perforated:bits=12x4") != al.multiplier("exact:bits=12x4")
    assert m.swapped() == al.multiplier("perforated:bits=12x4").swapped()
    assert m.metrics() == al.multiplier("perforated:bits=12x4").metrics()
    assert al.multiplier("drum:bits=16,k=16") == al.multiplier("exact_int16")
    assert al.multiplier("drum:bits=16,k=14") != al.multiplier("exact_int16")


def test_the_largest_table(device):
    m = al.Multiplier.from_function(lambda x, w: x * w ^ x, bits=12)
    x, w = codes(m, 0, 5, 33).long(), codes(m, 1, 4, 33).long()
    expected = (x[:, None] * w ^ x[:, None]).sum(-1).int()
    assert torch.equal(int_linear(x.to(device), w.to(device), m).cpu(), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: al.Multiplier.from_function(lambda x, w: x * w, bits=(13, 12)),
        lambda: al.Multiplier.from_table(np.broadcast_to(0, (65536, 65536)), True),
        lambda: al.multiplier("exact_int16").table(),
    ],
)
def test_larger_tables_are_refused_before_they_are_made(make):
    with pytest.raises(ValueError, match="too large"):
        make()


def test_sampled_metrics_are_near_the_true_ones():
    # The error is -x times the weight's two lowest bits.
    metrics = al.multiplier("perforated:bits=16,signed=false").metrics()
    assert metrics.mae == -metrics.bias == pytest.approx(1.5 * 32767.5, rel=0.005)
    assert metrics.ep == pytest.approx(0.75, rel=0.005)


@pytest.mark.parametrize("name", ["table_signed", "perforated:bits=16x9 swapped"])
def test_pickling_and_checkpoints(name):
    assert from_state(to_state(wide(name))) == wide(name)
    assert pickle.loads(pickle.dumps(wide(name))) == wide(name)
