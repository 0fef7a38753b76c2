"""A circuit whose pins are not what they seem is never read as garbage without a word."""

import pytest
import torch
from hdl import advice, design, load_as_advised, needs_yosys

import approx_linear as al

pytestmark = pytest.mark.filterwarnings("error")


def exact(x, w):
    return x * w


def saturated(bits):
    least = 1 - (1 << bits - 1)
    return lambda x, w: x.clamp(min=least) * w.clamp(min=least)


def check(m, function):
    x, w = (
        torch.cat(
            [torch.arange(low, high, max((high - low) // 61, 1)), torch.tensor([0, high - 1])]
        )
        for bits, signed in zip(m.bits, m.signs, strict=True)
        for low, high in [(-(1 << bits - 1), 1 << bits - 1) if signed else (0, 1 << bits)]
    )
    assert torch.equal(m(x[:, None], w).long(), function(x[:, None], w))


@needs_yosys
@pytest.mark.parametrize(
    ("body", "outputs", "arguments", "function"),
    [
        ("assign p = 10'd1 * x * w >> 5;", "[4:0] p", {"shift": 5}, lambda x, w: x * w >> 5 << 5),
        ("assign p = x * w * 8;", "[12:0] p", {"shift": -3}, exact),
        (
            "assign p = {x[4] ^ w[4], 8'd1 * x[3:0] * w[3:0]};",
            "[8:0] p",
            {"encoding": "sign_magnitude"},
            saturated(5),
        ),
        (
            "wire [9:0] q = $signed(x) * $signed(w); assign p = {x[0], q};",
            "[10:0] p",
            {"signed": True, "product_bits": 10},
            exact,
        ),
        (
            "wire [9:0] q = x * w; for (genvar i = 0; i < 10; i++) assign p[i] = q[9 - i];",
            "[9:0] p",
            {"reverse": "product"},
            exact,
        ),
        ("assign {h, l} = x * w;", "[4:0] l, h", {"ports": ("x", "w", "{h, l}")}, exact),
    ],
)
def test_the_error_names_the_reading_of_a_design(body, outputs, arguments, function):
    m, advised = load_as_advised(design(body, f"input [4:0] x, w, output {outputs}"))
    assert advised == arguments
    check(m, function)


REVERSE = """static unsigned flip(unsigned v, int n) {
    unsigned r = 0; while (n--) r = r << 1 | (v & 1), v >>= 1; return r; }
"""


@pytest.mark.parametrize("bits", [6, 13])
@pytest.mark.parametrize(
    ("source", "arguments", "function"),
    [
        ("int f(int x, int w) { return x * w >> 4; }", {"shift": 4}, lambda x, w: x * w >> 4 << 4),
        (
            "int f(int x, int w) { int m = (1 << N - 1) - 1;"
            "return (x & m) * (w & m) | ((x ^ w) >> N - 1 & 1) << 2 * N - 1; }",
            {"encoding": "sign_magnitude"},
            None,
        ),
        (
            REVERSE + "int f(int x, int w) { return flip(flip(x, N) * flip(w, N), 2 * N); }",
            {"reverse": "both"},
            exact,
        ),
    ],
    ids=["shift", "sign and magnitude", "reverse"],
)
def test_the_error_names_the_reading_of_a_c_model(source, arguments, function, bits):
    # Reversed bits leave a product near, so that reading only warns, which is an error here.
    raises = UserWarning if "reverse" in arguments else ValueError
    m, advised = load_as_advised(f"#define N {bits}\n{source}", raises, bits=bits, function="f")
    assert advised.items() >= arguments.items()
    check(m, function or saturated(bits))


@needs_yosys
def test_a_lost_carry_is_pointed_out_though_the_rest_is_near():
    source = design("assign {c, p} = x * w;", "input [3:0] x, w, output [6:0] p, output c")
    with pytest.warns(UserWarning, match="far from the exact product") as caught:
        assert al.load(source)(15, 15) == 225 - 128
    assert advice(caught[0].message) == {"ports": ("x", "w", "{c, p}")}
    assert al.load(source, **advice(caught[0].message)) == al.multiplier("exact_uint4")


def test_a_circuit_that_is_still_far_gives_a_warning():
    source = "uint8_t f(uint8_t x, uint8_t w) { return x * w >> 8; }"
    with pytest.warns(UserWarning, match="far from the exact product") as caught:
        al.load(source, signed=False)
    assert advice(caught[0].message) == {"shift": 8}
    with pytest.warns(UserWarning, match="far from the exact product.*pass shift=8"):
        al.load(source, shift=2)
    with pytest.warns(UserWarning, match="no other reading"):
        al.load(source.replace("*", "^"), signed=False, bits=8)


@pytest.mark.parametrize("format", ["float16", "bfloat16", "float8_e4m3fn"])
def test_a_model_on_the_patterns_of_floats(format):
    dtype = getattr(torch, format)
    bits = 8 * dtype.itemsize
    integer = getattr(torch, f"int{bits}")
    one = int(torch.ones((), dtype=dtype).view(integer))
    source = f"uint{bits}_t f(uint{bits}_t x, uint{bits}_t w) {{ return x + w - {one}; }}"
    m, advised = load_as_advised(source)
    assert advised == {"format": format}
    assert m(1.5, -1.5) == -2
    every = torch.arange(1 << bits).to(integer).view(dtype).float()
    torch.testing.assert_close(m(every, torch.ones(())), every, rtol=0, atol=0, equal_nan=True)


@needs_yosys
def test_a_design_on_float32():
    source = design("assign p = x + w - 32'h3f800000;", "input [31:0] x, w, output [31:0] p")
    m, advised = load_as_advised(source)
    assert (advised, m(1.5, -3.0), m(1e-40, 1.0)) == (
        {"format": "float32"},
        -4,
        torch.tensor(1e-40),
    )


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"encoding": "ones"}, ValueError),
        ({"reverse": True}, ValueError),
        ({"shift": 1.5}, TypeError),
        ({"product_bits": 65}, ValueError),
        ({"parameters": ["N"]}, TypeError),
        ({"tie": {"a": 1}}, ValueError),
    ],
)
def test_bad_arguments_are_named(arguments, error):
    with pytest.raises(error, match=f"{next(iter(arguments))} is"):
        al.load("int mul8s(int x, int w) { return x * w; }", **arguments)
