"""Modelled sums: the reference equals a plain loop, and every kernel equals the reference."""

import copy
import functools
import pickle

import pytest
import torch
from accumulation import lopsided, plain_sum
from plans import assert_every_plan, codes, hostile, integers, limits

import approx_linear as al
from approx_linear import _C, reference
from approx_linear import functional as F
from approx_linear.arithmetic.sums import accumulate

INTEGER = [
    "wrap:bits=15",
    "wrap:bits=13,chunk=12",
    "wrap:bits=40",
    "saturate:bits=16",
    "saturate:bits=17,chunk=20",
    "saturate:bits=15,tree=4",
    "saturate:bits=33",
    "loa:low=1",
    "loa:low=6",
    "loa:low=9,chunk=16,tree=8",
    "loa:low=31",
    "8",
    "5:chunk=7",
    "8:tree=128",
    "float:format=float16",
    "float:format=bfloat16,rounding=down,chunk=8,tree=2",
]
FLOAT = [
    "float:format=float16",
    "float:format=bfloat16,chunk=9",
    "float:format=float16,rounding=zero",
    "float:format=e5m2,rounding=down,tree=4",
    "float:format=float32",
    "float:format=float32,rounding=zero",
    "float:exponent=8,mantissa=22,rounding=down",
    "float:exponent=4,mantissa=23",
    "float:exponent=2,mantissa=1",
    "exact:chunk=8,tree=4",
]
C_PRODUCT = "int skewed(short x, short w) { return (x & ~3) * w + (w & 1); }"
C_FLOAT = "float halved(float x, float w) { return x * w * 0.5f; }"


def accumulator(text):
    """A number in place of the family is a lopsided circuit of so many bits."""
    head, _, rest = text.partition(":")
    if not head.isdigit():
        return al.Accumulator(text)
    items = (item.split("=") for item in rest.split(",") if item)
    return lopsided(int(head)).replace(**{k: int(v) if v.isdigit() else v for k, v in items})


def reals(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def awkward_floats(rows, depth):
    """Rows of many scales, with few significant bits so that ties occur, and some that overflow."""
    exponents = integers(-12, 12, rows, depth, seed=1) * integers(0, 3, rows, 1, seed=2)
    scales = torch.tensor([0, 0, -14, -24, 10, 100, -130])[integers(0, 6, rows, 1, seed=3)]
    digits = integers(-9, 9, rows, depth, seed=4) + reals(rows, depth) * integers(0, 1, rows, 1)
    values = (digits.double() * 2.0 ** (exponents + scales).double()).float()
    values[0, :3] = torch.tensor([1, 2**-11 + 2**-34, 0])  # Rounding twice would miss this tie.
    values[0, 3:] = 0
    values[1, :2], values[2, 5], values[3, 1] = 3e38, torch.inf, torch.nan
    return values


def same(found, expected):
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@functools.cache
def c_model(source):
    return al.load(source, bits=16) if source is C_PRODUCT else al.load(source)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("text", [*INTEGER, "12:tree=2"])
def test_the_reference_is_a_plain_loop_on_integers(text, signed):
    a = accumulator(text)
    products = integers(-20_000, 20_000, 6, 37) * torch.tensor([[1], [1], [3], [70_000], [1], [0]])
    expected = [plain_sum(row, a, signed) for row in products.tolist()]
    same(accumulate(products, a, signed).double(), torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize("text", FLOAT)
def test_the_reference_is_a_plain_loop_on_floats(text):
    a, products = accumulator(text), awkward_floats(24, 10)
    expected = [plain_sum(row, a, True) for row in products.tolist()]
    same(accumulate(products, a, True), torch.tensor(expected))


def test_sums_worked_by_hand():
    x = torch.tensor([[100, 100, -100]], dtype=torch.int8)
    w = torch.tensor([[2, 1, 1]], dtype=torch.int8)
    for text, expected in {
        "exact": 200,
        "wrap:bits=8": -56,
        "saturate:bits=8": 27,
        "saturate:bits=8,chunk=2": 27,
        "saturate:bits=8,chunk=1": 127,
        "saturate:bits=9": 155,
        "loa:low=3": 204,  # 200 + 100 = 300, and the two bits 2 of 300 and -100 stay and carry.
        "float:exponent=5,mantissa=2": 224,
    }.items():
        assert F.int_linear(x, w, "exact_int8", accumulator=text).item() == expected, text


@pytest.mark.parametrize("text", INTEGER)
@pytest.mark.parametrize(
    "name", ["random_signed", "random_unsigned", "any_int32", "four_terms", "two_terms", "narrow"]
)
def test_raw_sums_by_every_plan(device, name, text):
    a = al.Arithmetic(hostile(name), accumulator=accumulator(text))
    x, w = codes(a.multiplier, 0, 35, 77), codes(a.multiplier, 1, 37, 77)
    expected, (x, w) = reference.int_linear(x, w, a), (x.to(device), w.to(device))
    assert_every_plan(lambda: F.int_linear(x, w, a, None, torch.int64), expected, device)
    same(F.int_linear(x, w, a, "ordered", torch.int64), expected)


@pytest.mark.parametrize("text", ["wrap:bits=16", "saturate:bits=17,chunk=100", "loa:low=5", "8"])
@pytest.mark.parametrize("name", ["residual_unsigned", "three_terms_mixed"])
def test_layers_of_several_tiles_by_every_plan(device, name, text):
    a = al.Arithmetic(hostile(name), accumulator=accumulator(text), per_token=True)
    x, w, bias = reals(131, 270), reals(132, 270, seed=1), reals(132, seed=2)
    expected = reference.linear(x, w, bias, a)
    x, w, bias = x.to(device), w.to(device), bias.to(device)
    assert_every_plan(lambda: F.linear(x, w, bias, a), expected, device)


@pytest.mark.parametrize("text", ["wrap:bits=16", "saturate:bits=22"])
@pytest.mark.parametrize("name", ["two_planes", "nine_terms", "random_unsigned", "one_term"])
def test_deep_sums_whose_kernels_split_them(device, name, text):
    a = al.Arithmetic(hostile(name), accumulator=text)
    x, w = codes(a.multiplier, 0, 3, 2100), codes(a.multiplier, 1, 4, 2100)
    expected, (x, w) = reference.int_linear(x, w, a).int(), (x.to(device), w.to(device))
    assert_every_plan(lambda: F.int_linear(x, w, a), expected, device)


@pytest.mark.parametrize("text", ["wrap:bits=24", "saturate:bits=26,tree=2", "loa:low=12", "8"])
@pytest.mark.parametrize("name", ["mitchell:bits=16", "drum:bits=12,k=5,signed=false", "table"])
def test_wide_multipliers(device, name, text):
    is_table = name == "table"
    m = al.Multiplier.from_table(integers(-(10**7), 10**7, 512, 16), False) if is_table else name
    a = al.Arithmetic(m, accumulator=accumulator(text))
    x, w = reals(33, 41), reals(9, 41, seed=1)
    expected, (x, w) = reference.linear(x, w, None, a), (x.to(device), w.to(device))
    assert_every_plan(lambda: F.linear(x, w, None, a), expected, device)


@pytest.mark.parametrize(
    ("m", "text"),
    [
        ("exact_uint8", "12:chunk=16,tree=2"),
        (C_PRODUCT, "saturate:bits=30"),
        (C_PRODUCT, "16"),
        (C_FLOAT, "float:format=float16"),
    ],
    ids=["adder", "multiplier", "both", "floats"],
)
def test_compiled_multipliers_and_adders(device, m, text):
    a = al.Arithmetic(c_model(m) if "{" in m else m, accumulator=accumulator(text))
    x, w = reals(33, 41), reals(9, 41, seed=1)
    expected, (x, w) = reference.linear(x, w, None, a), (x.to(device), w.to(device))
    assert_every_plan(lambda: F.linear(x, w, None, a), expected, device)


@pytest.mark.parametrize("text", FLOAT)
def test_float_sums_round_once(device, text):
    a, x = al.Arithmetic("exact", accumulator=text), awkward_floats(300, 19)
    w = torch.tensor([[1.0], [-1.0], [0.3]]).expand(-1, 19)
    expected, (x, w) = reference.linear(x, w, None, a), (x.to(device), w.to(device))
    assert_every_plan(lambda: F.linear(x, w, None, a), expected, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["exact", "float_mitchell", "lmul:format=e4m3", "table"])
def test_float_multipliers_sum_alike_on_every_device(device, name, dtype):
    m = al.Multiplier.from_mantissa_table(integers(0, 255, 128, 128)) if name == "table" else name
    a = al.Arithmetic(m, accumulator="float:format=float16,chunk=32")
    x, w = reals(4, 5, 6, 6).to(dtype), reals(7, 5, 3, 3, seed=1).to(dtype)
    expected, (x, w) = reference.conv2d(x, w, None, a), (x.to(device), w.to(device))
    assert_every_plan(lambda: F.conv2d(x, w, multiplier=a), expected, device)


def test_a_float_sum_of_integers_overflows_to_infinity(device):
    a = al.Arithmetic("exact_int8", accumulator="float:format=float16,chunk=8")
    x = torch.tensor([[1.0] * 16, [-1.0] * 16, [1.0] * 8 + [-1.0] * 8], device=device)
    w = torch.ones(1, 16, device=device)
    same(F.linear(x, w, None, a), torch.tensor([[torch.inf], [-torch.inf], [torch.nan]]))
    raw = F.int_linear((127 * x).to(torch.int8), (127 * w).to(torch.int8), a)
    assert raw.flatten().tolist() == [2**31 - 1, 1 - 2**31, -(2**31)]


CONVOLUTIONS = {
    "padded": ((2, 5, 7, 6), (6, 5, 3, 3), {"padding": (1, 1)}),
    "strided": ((2, 4, 9, 8), (6, 2, 2, 3), {"stride": (2, 1), "dilation": (1, 2), "groups": 2}),
    "depthwise": ((2, 3, 6, 6), (3, 1, 3, 3), {"padding": (1, 0), "groups": 3}),
    "pointwise": ((2, 19, 5, 5), (4, 19, 1, 1), {"stride": (2, 2)}),
}


@pytest.mark.parametrize(
    "text",
    [
        "wrap:bits=15",
        "saturate:bits=15",
        "saturate:bits=15,order=channels_last",
        "8:tree=4,chunk=8",
    ],
)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions_by_every_plan(device, case, text):
    a = al.Arithmetic(hostile("residual_mixed"), accumulator=accumulator(text))
    x_shape, w_shape, window = CONVOLUTIONS[case]
    x, w, bias = reals(*x_shape), reals(*w_shape, seed=1), reals(w_shape[0], seed=2)
    expected = reference.conv2d(x, w, bias, a, **window)
    layout = torch.channels_last if case == "strided" else torch.contiguous_format
    x, w, bias = x.to(device, memory_format=layout), w.to(device), bias.to(device)
    assert_every_plan(lambda: F.conv2d(x, w, bias, multiplier=a, **window), expected, device)


@pytest.mark.parametrize(("order", "dims"), [("first", (0, 1, 2, 3)), ("last", (0, 2, 3, 1))])
def test_the_order_of_a_convolutions_products(order, dims):
    x, w = reals(4, 3, 2, 5), reals(6, 3, 2, 5, seed=1)
    rows = (each.permute(dims).flatten(1) for each in (x, w))
    text = f"saturate:bits=13,order=channels_{order}"
    found = F.conv2d(x, w, multiplier="exact_int8", accumulator=text)
    same(found.flatten(1), F.linear(*rows, None, "exact_int8", accumulator="saturate:bits=13"))


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
def test_volumes_and_transposed_convolutions(device, order):
    a = al.Arithmetic(hostile("residual_mixed"), accumulator=f"saturate:bits=14,order={order}")
    a = a.replace(per_token=True)
    x, w = reals(2, 4, 4, 5, 4), reals(4, 2, 2, 3, 2, seed=1)
    window = {"stride": (1, 2, 1), "padding": (1, 1, 0), "groups": 2}
    found = F.conv3d(x.to(device), w.to(device), multiplier=a, dilation=(2, 1, 2), **window)
    same(found, reference.conv3d(x, w, None, a, dilation=(2, 1, 2), **window))
    x = x[:, :, :2, :3, :2]
    found = F.conv_transpose3d(x.to(device), w.to(device), multiplier=a, **window)
    same(found, reference.conv_transpose(x, w, None, a, **window))


@pytest.mark.parametrize("text", ["saturate:bits=14", "5", "float:format=float16"])
@pytest.mark.parametrize("name", ["exact_int8", "exact_uint8", "residual_signed"])
def test_attention_keeps_masked_keys_out_of_a_modelled_sum(name, text):
    m = name if name.startswith("exact") else hostile(name)
    a = al.Arithmetic(m, accumulator=accumulator(text), per_token=True)
    query, key, value = (reals(2, 9, 4, seed=seed) for seed in range(3))
    found = F.scaled_dot_product_attention(query, key, value, is_causal=True, multiplier=a)
    same(found, reference.scaled_dot_product_attention(query, key, value, a, is_causal=True))
    value[:, 5:] *= -3
    later = F.scaled_dot_product_attention(query, key, value, is_causal=True, multiplier=a)
    same(later[:, :5], found[:, :5])


def test_no_sum_depends_on_the_batch_the_threads_or_the_slices(device):
    a = al.Arithmetic("mitchell", accumulator="saturate:bits=16")
    x, w = codes(a.multiplier, 0, 2, 300, 200).to(device), codes(a.multiplier, 1, 2, 140, 200)
    w, threads = w.to(device), torch.get_num_threads()
    whole = F.int_linear(x, w, a)
    same(whole[:, :9], reference.int_linear(x[:, :9].cpu(), w.cpu(), a).int())
    same(F.int_linear(x[1, 7], w[1], a), whole[1, 7])
    with limits(scratch_bytes=20_000):
        same(F.int_linear(x.mT.contiguous().mT, w, a), whole)
    try:
        torch.set_num_threads(3)
        same(F.int_linear(x, w, a), whole)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("m", "text", "is_ordered"),
    [
        ("exact_int8", "wrap:bits=12,tree=4", False),
        ("exact_int8", "wrap:bits=12,chunk=8", True),
        ("exact_int8", "saturate:bits=21", True),  # 64 products of 2^14 reach 2^20.
        ("exact_int8", "saturate:bits=22", False),
        ("exact_int8", "saturate:bits=20,chunk=16", False),
        ("exact_uint8", "saturate:bits=12", False),
        ("exact_int8", "exact:chunk=4", False),
    ],
)
def test_only_a_sum_whose_order_matters_leaves_the_fast_kernels(device, m, text, is_ordered):
    a = al.Arithmetic(m, accumulator=text)
    x = torch.full_like(codes(a.multiplier, 0, 2, 64), -128 if a.multiplier.signed else 200)
    same(F.int_linear(x.to(device), x.to(device), a), reference.int_linear(x, x, a).int())
    assert (_C.last_choice().plan.kernel == "ordered") == is_ordered


def test_the_backward_pass_takes_the_adder_as_exact(device):
    def gradients(**fields):
        x, w = (reals(5, 40, seed=seed).to(device).requires_grad_() for seed in (0, 1))
        F.linear(x, w, None, "drum", **fields).backward(reals(5, 5).to(device))
        return torch.cat([x.grad, w.grad])

    same(gradients(accumulator="saturate:bits=10"), gradients())


@pytest.mark.parametrize("text", ["saturate:bits=15,chunk=8,power_mw=0.02", "8:tree=2", "12"])
def test_a_layer_keeps_its_accumulator(text):
    a, x = accumulator(text), reals(3, 20)
    layer = al.ApproxLinear(20, 4, multiplier="mitchell", accumulator=a).eval()
    expected = reference.linear(x, layer.weight, layer.bias, layer.arithmetic)
    loaded = al.ApproxLinear(20, 4)
    loaded.load_state_dict(layer.state_dict())
    frozen = copy.deepcopy(layer)
    frozen.ranges = (x.min(), x.max())
    frozen.freeze()
    with torch.no_grad():
        for each in (layer, loaded, pickle.loads(pickle.dumps(layer)), frozen, frozen):
            assert (each.accumulator, each.accumulator.power_mw) == (a, a.power_mw)
            same(each(x), expected)
        layer.accumulator = "exact"
        assert layer.accumulator is None
        assert not torch.equal(layer(x), expected)


def test_convert_gives_every_layer_the_accumulator():
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    al.convert(model, "exact_int8", accumulator="saturate:bits=12")
    rows = al.coverage(model, reals(5, 2, 8)).rows
    assert {row.kernel for row in rows if row.multiplier} == {"ordered"}


def test_compiling_meets_an_accumulator_that_has_never_run():
    adder, x, w = lopsided(5).replace(chunk=3), reals(3, 20), reals(4, 20, seed=1)

    def both(x, w):
        first = F.linear(x, w, None, "exact_int8", accumulator="loa:low=7,chunk=5")
        return first + F.linear(x, w, None, "exact_int8", accumulator=adder)

    same(torch.compile(both, backend="eager", fullgraph=True)(x, w), both(x, w))


@pytest.mark.parametrize("text", [t for t in INTEGER + FLOAT if not t[0].isdigit()])
def test_text_parses_back(text):
    a = al.Arithmetic("exact" if text in FLOAT else "drum", accumulator=text)
    assert al.Arithmetic(str(a)) == a != a.replace(accumulator=None)
    assert hash(al.Accumulator(str(a.accumulator))) == hash(a.accumulator)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("clip:bits=8", "no accumulator 'clip'"),
        ("wrap", "needs bits"),
        ("wrap:bits=1", "bits is 1"),
        ("saturate:bits=65", "bits is 65"),
        ("saturate:bits=many", "bits is 'many'"),
        ("saturate:20", "holds '20'"),
        ("wrap:bits=8,bits=9", "sets bits twice"),
        ("loa:bits=8", "no parameter 'bits'"),
        ("loa:low=0", "low is 0"),
        ("loa:low=4,tree=3", "tree is 3"),
        ("loa:low=4,chunk=0", "chunk is 0"),
        ("loa:low=4,chunk=6,tree=4", "chunk is 6"),
        ("exact:order=rows", "order is 'rows'"),
        ("exact:power_mw=-1", "power_mw is -1"),
        ("float:format=int8", "format is 'int8'"),
        ("float:format=float16,mantissa=3", "format is given with"),
        ("float:exponent=5", "needs mantissa"),
        ("float:exponent=9,mantissa=3", "exponent is 9"),
        ("float:exponent=3,mantissa=5", "exponent is 3"),
        ("float:format=float16,rounding=up", "rounding is 'up'"),
    ],
)
def test_an_impossible_parameter_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        al.Arithmetic("exact_int8", accumulator=text)


def test_what_cannot_run_is_refused():
    x = torch.ones(2, 600, dtype=torch.int8)
    with pytest.raises(ValueError, match="adds integers, but 'float_mitchell' multiplies floats"):
        al.ApproxLinear(4, 4, multiplier="float_mitchell", accumulator="wrap:bits=20")
    with pytest.raises(TypeError, match="the accumulator is 20"):
        al.Arithmetic("drum", accumulator=20)
    with pytest.raises(ValueError, match=r"panel kernel cannot run .* with this accumulator"):
        F.int_linear(x, x, "exact_int8", "panel", accumulator="loa:low=3")
    with pytest.raises(ValueError, match=r"out_dtype=torch\.int64"):
        F.int_linear(x, x, "exact_int8", accumulator="loa:low=30")
    assert al.kernels("exact_int8; accumulator=loa:low=3") == ["ordered"]
