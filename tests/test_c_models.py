"""C models of up to 8 bits, written in the styles that circuit libraries and people use."""

import pytest
import torch

import approx_linear as al

LOPSIDED = "int16_t lopsided(int8_t x, int8_t w) { return (x & ~3) * w; }"


def lopsided(bits=8, signed=True):
    return al.Multiplier.from_function(lambda x, w: (x & ~3) * w, bits, signed)


def test_a_file_gives_its_products_name_and_costs(tmp_path):
    costs = "// PDK45_PWR = 0.311 mW\n// PDK45_AREA = 508.3 um2\n/* delay: 1390 ps */\n"
    (tmp_path / "my model.C").write_text(costs + LOPSIDED, encoding="utf-8-sig")
    m = al.load(tmp_path / "my model.C")
    assert m == lopsided()
    assert (m.name, m.power_mw, m.area_um2) == ("lopsided", 0.311, 508.3)
    assert m.delay_ns == pytest.approx(1.39)
    assert al.load(tmp_path / "my model.C", name="mine", power_mw=1).power_mw == 1


@pytest.mark.parametrize(
    ("source", "bits", "signed"),
    [
        (LOPSIDED, 8, True),
        ("uint16_t f(uint8_t x, uint8_t w) { return (x & ~3) * w; }", 8, False),
        ("int16_t f(uint8_t x, uint8_t w) { return (x & ~3) * w; }", 8, False),
        ("uint16_t f(uint8_t x, uint8_t w) { return (int8_t)(x & ~3) * (int8_t)w; }", 8, True),
        ("uint64_t f(uint64_t x, uint64_t w) { return (x & 124) * (w & 31); }", (7, 5), False),
        ("int16_t f(uint8_t x, int8_t w) { return (x & ~3) * w; }", 8, (False, True)),
        ("int16_t f(int8_t x, uint8_t w) { return (x & ~3) * w; }", 8, (True, False)),
        ("uint16_t f(uint8_t x, uint8_t w) { return (x & ~3) * (int8_t)w; }", 8, (False, True)),
        ("int mult6(unsigned char x, int w) { return (x & ~3) * w; }", 6, False),
        ("int mul8x4u_A1(int x, int w) { return (x & ~3) * w; }", (8, 4), False),
        ("int mult6(const int x /* , */, register int w) { return (x & ~3) * w; }", 6, True),
        (
            "static inline int64_t value(int64_t v) { return (v & 15) - (v & 16); }\n"
            "int64_t f(int64_t x, int64_t w) { return value(x & ~3) * value(w) & 1023; }",
            5,
            True,
        ),
    ],
)
def test_widths_and_sign_are_found(source, bits, signed):
    assert al.load(source) == lopsided(bits, signed)


def test_what_cannot_be_found_is_asked_for():
    wide = "int f(int x, int w) { return (x & ~3) * w; }"
    with pytest.raises(ValueError, match="pass bits="):
        al.load(wide)
    assert al.load(wide, bits=6) == lopsided(6)
    assert al.load(wide, bits=6, signed=False) == lopsided(6, False)
    assert al.load(wide, bits=6, signed=(False, True)) == lopsided(6, (False, True))

    zero = "uint16_t f(uint8_t x, uint8_t w) { return 0; }"
    with pytest.raises(ValueError, match="signed=True or signed=False"):
        al.load(zero)
    with pytest.warns(UserWarning, match="far from the exact product"):
        m = al.load(zero, signed=False)
    assert torch.equal(m.table(), torch.zeros(256, 256, dtype=torch.long))


def test_a_wrong_sign_is_obeyed_with_a_warning():
    with pytest.warns(UserWarning, match="far nearer.*signed=True"):
        assert not al.load(LOPSIDED, signed=False).signed
    with pytest.warns(UserWarning, match=r"far nearer.*signed=\(False, True\)"):
        assert al.load(LOPSIDED.replace("int8_t x", "uint8_t x"), signed=True).signs == (True, True)


def test_the_function_is_the_one_that_no_other_calls():
    source = """#include <stdint.h>
        #include <stdio.h>
        #include <stdlib.h>
        typedef int8_t code;
        uint8_t unused_gate(uint8_t a, uint8_t b) { return a & b; }
        static const int masks[2] = {~3, ~0};
        inline int multiply_part(int a, int b) { return a * b; }
        int multiply(code x, code w) { return multiply_part(x & masks[0], w); }
        int main(int count, char** words) { printf("}%d", multiply(1, 2)); }
    """
    assert al.load(source) == lopsided()
    assert al.load(source, function="multiply_part", bits=8) == al.multiplier("exact_int8")
    with pytest.raises(ValueError, match="function is 'absent'.*multiply_part, multiply"):
        al.load(source, function="absent")
    with pytest.raises(ValueError, match="each of lopsided, other.*function="):
        al.load(LOPSIDED + LOPSIDED.replace("lopsided", "other"))


@pytest.mark.parametrize(("own", "other"), [("mitchell", "mul"), ("shift_add", "exact_mul")])
def test_an_exact_reference_is_not_taken_for_the_multiplier(own, other):
    reference = f"int {other}(int8_t x, int8_t w) {{ return x * w; }}"
    with pytest.raises(ValueError, match=f"each of {own}, {other}.*function="):
        al.load(LOPSIDED.replace("lopsided", own) + reference)


def test_a_name_that_disagrees_with_the_widths_is_pointed_out():
    with pytest.warns(UserWarning, match="reads 8 x 8 bits.*suggests 6 x 6"):
        assert al.load(LOPSIDED.replace("lopsided", "mult6")) == lopsided()


def test_a_weight_named_first_is_pointed_out():
    with pytest.warns(UserWarning, match="activation is weight"):
        assert al.load(LOPSIDED.replace("x", "weight").replace(" w)", " v)").replace(" w;", " v;"))


def test_another_language_is_named(tmp_path):
    with pytest.raises(ValueError, match="is Chisel.*export it as Verilog"):
        al.load(tmp_path / "mul.scala")


def test_operands_named_b_then_a_keep_their_order_with_a_notice():
    with pytest.warns(UserWarning, match=r"activation is B.*\.swapped\(\)"):
        m = al.load("int f(const int8_t B, const int8_t A) { return (B & ~3) * A; }")
    assert m == lopsided()


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("return x * missing;", ValueError, "(?s)compiling.*<source>:4.*missing"),
        ("return x * w; } }", ValueError, "compiling"),
        ("if (x == 7 && w == 9) abort();", ValueError, r"(?s)crashed.*mul8s\(7, 9\)"),
        ("return x * w + rand() % 2;", ValueError, "two results for the operands"),
        ("assert(x != 5);", ValueError, "x != 5"),
        ("if (x == 3) exit(0);", ValueError, "ended the program"),
        ("for (volatile int i = x; i == 3;);", TimeoutError, r"(?s)in 2 s.*mul8s\(3, "),
    ],
)
def test_a_broken_model_raises_with_the_tools_message(body, error, message):
    includes = "#include <assert.h>\n#include <stdlib.h>\n\n"
    with pytest.raises(error, match=message):
        al.load(f"{includes}int mul8s(int x, int w) {{ {body} return x * w; }}", timeout=2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bits": (8, 4), "top": "t"}, ValueError, "top is 't', but a C model"),
        ({"order": "offset"}, ValueError, "not a table"),
        ({"timeout": 0}, ValueError, "timeout is 0"),
        ({"function": 3}, TypeError, "function is 3"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        al.load(LOPSIDED, **arguments)


def test_source_without_a_multiplier():
    with pytest.raises(ValueError, match="no function of two numbers"):
        al.load("int square(int x) { return x * x; }")


def test_a_missing_compiler_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(RuntimeError, match="apt install gcc"):
        al.load(LOPSIDED)


def test_a_helper_is_not_taken_for_the_multiplier(tmp_path):
    helper = "int mul(int8_t a, int8_t b) { return a * b; }\n"
    own = "int rough(int8_t x, int8_t w, int k) { return mul(x >> k << k, w); }"
    (tmp_path / "mul.c").write_text(f"static {helper}{own}")
    assert al.load(tmp_path / "mul.c", parameters={"k": 2}) == lopsided()
    with pytest.warns(UserWarning, match="taken to be mul, though rough calls it"):
        assert al.load(helper + own) == al.multiplier("exact_int8")


@pytest.mark.parametrize(
    ("product", "caller", "winner"),
    [
        ("a * b", "int outer(int8_t x, int8_t w) { return mul(x & ~3, w); }", "outer"),
        ("a ^ b", "int outer(int8_t x, int8_t w) { return mul(x & ~3, 0) * w; }", "outer"),
        ("(a & ~3) * b", "int outer(int8_t x, int8_t w) { return mul(x, w | 1); }", "mul"),
        ("(a & ~3) * b", "int mac(int s, int8_t x, int8_t w) { return s + mul(x, w); }", "mul"),
        ("a * b", "int error(int8_t x, int8_t w) { return mul(x, w) - x * w; }", "mul"),
    ],
)
def test_a_static_function_gives_way_only_if_it_approximates_nothing(
    product, caller, winner, tmp_path, recwarn
):
    file = tmp_path / "mul.c"
    file.write_text(f"static int mul(int8_t a, int8_t b) {{ return {product}; }}\n{caller}")
    m = al.load(file)
    assert ["taken to be mul" in str(each.message) for each in recwarn] == [True] * (
        winner == "mul"
    )
    assert (m.name, m) == (winner, al.load(file, function=winner))


def test_further_arguments_may_stand_anywhere():
    source = "int f(int k, int8_t x, int8_t w) { return (x >> k << k) * w; }"
    assert al.load(source, parameters={"k": 2}) == lopsided()
    with pytest.raises(ValueError, match="names 'K', but those of f are k, x, w"):
        al.load(source, parameters={"K": 2})


def test_own_definitions_of_the_standard_types():
    assert al.load("typedef char int8_t; typedef int int16_t;\n" + LOPSIDED) == lopsided()


CPP = """#include <algorithm>
    #include <cstdint>
    namespace lib::rough {
    using code = std::int16_t;
    template <int K> constexpr int cut(int v) { return v >> K << K; }
    template <int K, int Unused = 0>
    auto mul(const code& x, std::int16_t w, bool on = true) noexcept -> int {
      return std::max(cut<K>(x), -99999) * static_cast<int>(w) * on;
    }
    }
    int main() { return lib::rough::mul<2>(1, 2); }
"""


def test_cpp(tmp_path):
    (tmp_path / "model.hpp").write_text(CPP)
    assert al.load(tmp_path / "model.hpp", parameters={"K": 2}, bits=6) == lopsided(6)
    with pytest.raises(ValueError, match="takes K beside the operands x and w"):
        al.load(CPP)
    wide = al.load(CPP, parameters={"K": 2})
    assert (wide.bits, wide(-30001, 20000)) == ((16, 16), -30004 * 20000)


def test_a_wide_cpp_model_runs_in_the_kernels(device):
    m = al.load(
        """#include <algorithm>
        #include <cstdint>
        #include <cstdlib>
        namespace lab { template <int K> constexpr int cut(int v) { return v >> K << K; }
        template <int K> std::int32_t rough(std::int16_t x, std::int16_t w) {
          const auto size = static_cast<int>(std::max(std::abs(x), std::abs(w)));
          return (size > 255 ? cut<K>(x) : x) * w; } }""",
        parameters={"K": 3},
    )
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-(1 << 15), 1 << 15, (n, 40), generator=generator) for n in (5, 7))
    x[0], w[0] = x[0] >> 8, w[0] >> 8
    a = x[:, None]
    expected = (torch.where(a.abs().maximum(w.abs()) > 255, a >> 3 << 3, a) * w).sum(-1)
    found = al.functional.int_linear(x.to(device), w.to(device), m, out_dtype=torch.int64)
    assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize(
    ("format", "result", "product"),
    [
        ("float16", "uint16_t", "x + w - 0x3c00"),
        ("float8_e4m3fn", "uint8_t", "x + w - 0x38"),
        ("bfloat16", "uint32_t", "(uint32_t)(x + w - 0x3f80) << 16"),
    ],
)
def test_a_model_on_the_patterns_of_floats_runs_in_the_kernels(format, result, product, device):
    operand = "uint8_t" if "8" in format else "uint16_t"
    m = al.load(f"{result} f({operand} x, {operand} w) {{ return {product}; }}", format=format)
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(8, 32, (n, 40), generator=generator) / 8 for n in (5, 7))
    x[::2] *= -1
    # Adding the patterns is Mitchell's product, and these sums are exact in any order.
    expected = al.multiplier(f"float_mitchell:format={format}")(x[:, None], w).sum(-1)
    found = al.functional.linear(x.to(device), w.to(device), multiplier=m)
    assert torch.equal(found.cpu(), expected)
