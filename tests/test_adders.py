"""Adder circuits from C and Verilog."""

import pickle
import re

import pytest
import torch
from accumulation import lopsided, lopsided_source, lopsided_sum
from hdl import needs_yosys
from plans import integers

import approx_linear as al
from approx_linear.multipliers import compiled

# Each drops the two low bits of its first operand, so each has the error -(a & 3).
C_MODELS = {
    "carry": ("uint16_t f(uint8_t a, uint8_t b) { return (a & 252) + b; }", {}, 8, False),
    "signed types": ("int16_t f(int8_t a, int8_t b) { return (a & ~3) + b; }", {}, 8, True),
    "no carry": ("uint8_t f(uint8_t a, uint8_t b) { return (a & 252) + b; }", {}, 8, False),
    "sign extended": (
        "uint64_t add9se_X(uint64_t a, uint64_t b) {\n"
        "  return ((a & 508) + (a & 256) * 2 + (b & 511) + (b & 256) * 2) & 1023;\n}",
        {},
        9,
        True,
    ),
    "signed values": (
        "int f(int a, int b) { return a < -2048 || a > 2047 ? 0 : (a & ~3) + b; }",
        {"bits": 12, "signed": True},
        12,
        True,
    ),
    "wide, no carry": ("int16_t f(int16_t a, int16_t b) { return (a & ~3) + b; }", {}, 16, True),
}
DESIGN = """
// PDK45_PWR = 0.02 mW
module drop #(parameter N = 8) (input [N-1:0] a, b, input cin, output [N-1:0] sum, output {carry});
  assign {{{carry}, sum}} = {{a[N-1:2], 2'b00}} + b + cin;
endmodule
"""


def assert_drops_two_bits(adder, bits, signed):
    assert (adder.bits, adder.signed) == (bits, signed)
    least = -(1 << bits - 1) if signed else 0
    a, b = (integers(least, least + (1 << bits) - 1, 500, seed=seed) for seed in (0, 1))
    assert torch.equal(adder(a, b), (a & ~3) + b)
    assert torch.equal(adder._step(a * 77, b - 10**6), (a * 77 & ~3) + b - 10**6)


@pytest.mark.parametrize("case", C_MODELS)
def test_each_kind_of_output_gives_the_same_error(case):
    source, arguments, bits, signed = C_MODELS[case]
    assert_drops_two_bits(
        al.load_adder(f"#include <stdint.h>\n{source}", **arguments), bits, signed
    )


@needs_yosys
@pytest.mark.parametrize("bits", [8, 12])
def test_a_design_with_a_carry_of_its_own(bits):
    options = {"parameters": {"N": bits}, "tie": {"cin": 0}}
    adder = al.load_adder(DESIGN.format(carry="cout"), **options)
    assert (adder.name, adder.power_mw, adder._rtl.output_bits) == ("drop", 0.02, bits + 1)
    assert_drops_two_bits(adder, bits, False)


@needs_yosys
def test_an_output_that_may_be_the_carry_is_not_guessed():
    source, tie = DESIGN.format(carry="flag"), {"cin": 0}
    with pytest.raises(ValueError, match=r"sum, flag; pass ports=\('a', 'b', '\{carry, sum\}'\)"):
        al.load_adder(source, tie=tie)
    assert_drops_two_bits(al.load_adder(source, tie=tie, ports=("a", "b", "{flag, sum}")), 8, False)


def test_operands_in_the_other_order_are_pointed_out():
    with pytest.warns(UserWarning, match="the running sum is B and the product is A"):
        adder = al.load_adder("int add8u_X(int B, int A) { return (A & ~3) + B; }")
    assert_drops_two_bits(adder.swapped(), 8, False)


def test_metrics_and_swapping():
    adder = al.load_adder("int f(int a, int b) { return (a & ~3) + b; }", bits=6)
    found = adder.metrics()
    assert (found.mae, found.wce, found.ep, found.mse, found.bias) == (1.5, 3, 0.75, 3.5, -1.5)
    assert (adder(3, 1), adder.swapped()(3, 1)) == (1, 3)
    assert adder.swapped() != adder == adder.swapped().swapped()
    with pytest.raises(ValueError, match="64"):
        adder(64, 0)


def test_a_path_is_an_accumulators_text(tmp_path):
    path = tmp_path / "add5u_lopsided.c"
    path.write_text(lopsided_source(5).replace("lopsided", path.stem))
    a = al.Arithmetic("drum", accumulator=f"{path}:chunk=4")
    assert a.accumulator == lopsided(5).replace(chunk=4) == al.load_adder(path, chunk=4)
    assert al.Arithmetic(str(a)) == a != a.replace(accumulator=path)
    assert a.accumulator(0, 0) == lopsided_sum(5, 0, 0)


def test_a_stored_wide_adder_holds_no_code(monkeypatch):
    stored = pickle.dumps(lopsided(12))
    monkeypatch.setattr(compiled, "_models", {})
    with pytest.raises(ValueError, match="first call approx_linear.load_adder on the same source"):
        pickle.loads(stored)


def test_a_damaged_stored_adder_is_refused():
    state = al.ApproxLinear(4, 4, multiplier="drum", accumulator=lopsided(5)).state_dict()
    state["approx_accumulator_table"][0, 0] = 30_000
    with pytest.raises(RuntimeError, match="the stored adder is damaged"):
        al.ApproxLinear(4, 4).load_state_dict(state)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("int f(int a, int b) { return a * b; }", {"bits": 8}, "far from the sum"),
        ("int f(int a, int b) { return a + b; }", {"bits": (8, 4)}, "one width"),
        ("int f(int a, int b) { return a + b; }", {"tree": 3}, "tree is 3"),
        ("float f(float a, float b) { return a + b; }", {}, "write an adder on integers"),
        (__file__.replace("test_adders.py", "data/workload_v1.npz"), {}, "holds no circuit"),
    ],
)
def test_what_is_no_adder_is_refused(source, arguments, message):
    with pytest.raises(ValueError, match=message):
        al.load_adder(source, **arguments)


MODULE = "module {}(input [3:0] a, b, output [4:0] s); assign s = a + b; endmodule\n"


@pytest.mark.parametrize(
    ("name", "text", "arguments", "message"),
    [
        ("a.c", "int f(int a) { return a; }", {}, "no function of two numbers"),
        ("a.c", "int f(int a, int b) { return a + b; }", {}, "pass bits="),
        ("a.c", "int f(int a, int b) { return a; } int g(int a, int b) { return b; }", {}, "f, g"),
        ("a.py", "def add(a, b): return a + b", {}, "give an adder as C"),
        ("a.v", MODULE.format("f"), {"ports": "a"}, "both inputs and the output"),
        pytest.param("a.v", MODULE.format("f") + MODULE.format("g"), {}, "top=", marks=needs_yosys),
        pytest.param("a.v", MODULE.format("f"), {"ports": [*"abc"]}, "new sum", marks=needs_yosys),
        pytest.param("a.v", "module f; endmodule", {}, "a testbench", marks=needs_yosys),
    ],
)
def test_errors_fit_an_adder(tmp_path, monkeypatch, name, text, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        al.load_adder(name, **arguments)
    assert not re.search("(?i)multipl|activation|products", str(caught.value))


def test_metrics_count_the_pairs_that_overflow():
    """It errs by 4 just where both operands are 64 to 127, so that their signed sum overflows."""
    body = "return a + b + 4 * (a >= 64 && b >= 64);"
    adder = al.load_adder(f"int8_t add8s_X(int8_t a, int8_t b) {{ {body} }}", signed=True)
    assert (adder.metrics().ep, adder.metrics().mae) == (1 / 16, 4 / 16)


@pytest.mark.skipif(not torch.version.cuda, reason="NVRTC comes with torch for CUDA")
def test_a_multiplier_and_an_adder_compile_together_for_a_gpu():
    m = al.load("int lopsided(short x, short w) { return (x & ~3) * w; }")
    image, kernels = compiled.ordered_kernels(m._circuit, lopsided(12)._circuit, 75)
    assert len(set(kernels)) == 3
    assert all(kernel.encode() in image for kernel in kernels)


@pytest.mark.parametrize(("kind", "low", "high"), [("uint8_t", 0, 255), ("int16_t", -32768, 32767)])
def test_a_circuit_that_saturates_is_refused(kind, low, high):
    clamp = f"s < {low} ? {low} : s > {high} ? {high} : s"
    with pytest.raises(ValueError, match="saturate:bits="):
        al.load_adder(f"{kind} f({kind} a, {kind} b) {{ int s = (a & ~3) + b; return {clamp}; }}")


def test_a_technology_keeps_its_spelling():
    made = al.Accumulator("wrap", bits=8, power_mw=1, technology="Nangate 45")
    layer = al.ApproxLinear(2, 2)
    layer.load_state_dict(al.ApproxLinear(2, 2, multiplier="drum", accumulator=made).state_dict())
    typed = al.Accumulator(" WRAP: Bits = 8, Technology = Nangate 45")
    spelt = al.Arithmetic(str(layer.arithmetic)).accumulator
    for each in (pickle.loads(pickle.dumps(made)), layer.accumulator, typed, spelt):
        assert (each, each.technology) == (made, "Nangate 45")
