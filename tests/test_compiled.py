"""C functions of 9 to 16 bits and on floats, which are compiled into the kernels."""

import ctypes
import functools
import pickle
import shutil
import subprocess

import numpy as np
import pytest
import torch
from plans import assert_every_plan, integers
from test_operators import CONVOLUTIONS, check_conv, check_linear, values

import approx_linear as al
from approx_linear.formats.codes import check_signs, code_range
from approx_linear.functional import int_linear
from approx_linear.multipliers import compiled, state
from approx_linear.multipliers.headers import read_header, write_header
from approx_linear.toolchain import child

# Each is asymmetric, and none gives 0 for an operand of 0.
SIGNED_16 = """
#include <assert.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static const uint8_t correction[2][4] = {{1, 3, 5, -1}, {0, 2, 4, 6}};

static inline uint32_t leading_bits(uint32_t v, int kept) {
  const int dropped = v ? 32 - __builtin_clz(v) - kept : 0;
  return dropped > 0 ? v >> dropped << dropped : v;
}

int32_t f(int16_t x, int16_t w) {
  assert(x >= INT16_MIN);
  const bool xor = (x < 0) != (w < 0);
  register int32_t size = leading_bits(abs(x), 7) * leading_bits(abs(w), 9);
  return (xor ? -size : size) + correction[x & 1][w & 3] + __builtin_popcount(w & 7);
}

int main(void) { FILE* out = stdout; fprintf(out, "%d\\n", f(3, 4)); }
"""
UNSIGNED_16 = "uint32_t f(uint16_t x, uint16_t w) { return (uint32_t)(x & ~5) * w + 9; }"
MIXED_16 = "int32_t f(uint16_t x, int16_t w) { return (x & ~5) * w + 9; }"
MIXED_PATTERNS = "int32_t f(uint16_t x, uint16_t w) { return (int16_t)(x & ~5) * (w & 63) + 9; }"
PATTERNS_12 = """
static int value(unsigned bits, int width) { return bits - (bits >> (width - 1) << width); }
uint32_t f(uint16_t x, uint16_t w) {
  return (value(x & 0xffc, 12) * value(w & 0xfff, 12) + 3) & 0xffffff;
}
"""
FILLS_A_TABLE = """
#include <math.h>
#include <stdlib.h>
uint64_t f(uint64_t x, uint64_t w) {
  static uint32_t* halves = NULL;
  if (halves == NULL) {
    halves = malloc(256 * sizeof *halves);
    for (int i = 0; i < 256; ++i) halves[i] = i * pow(2, 8) + 128;
  }
  return halves[x >> 8 & 255] * (w & 0x3ff) + 1;
}
"""
GATES = "".join(
    f"p += (x >> {i} & w >> {j} & 1) << {i + j};" for i in range(13) for j in range(2, 13)
)
LARGE = f"uint64_t f(uint64_t x, uint64_t w) {{ uint64_t p = 5; {GATES} return p; }}"
ON_FLOATS = """
#include <math.h>
#include <string.h>
float f(float x, float w) {
  union { float value; uint32_t bits; } cut = {.value = x};
  uint32_t bits;
  if (isnan(x) || isinf(w)) return signbit(w) ? -INFINITY : NAN;
  cut.bits &= 0xfff00000;
  memcpy(&bits, &w, sizeof bits);
  return cut.value * copysignf(fabsf(w), bits >> 31 ? -1 : 1) + 0.25f;
}
"""

# The source, its C types, and its widths and signs.
INTEGER = {
    "signed_16": (SIGNED_16, ctypes.c_int16, ctypes.c_int32, (16, 16), True),
    "unsigned_16": (UNSIGNED_16, ctypes.c_uint16, ctypes.c_uint32, (16, 16), False),
    "mixed_16": (MIXED_16, ctypes.c_int32, ctypes.c_int32, (16, 16), (False, True)),
    "mixed_patterns": (MIXED_PATTERNS, ctypes.c_uint16, ctypes.c_int32, (16, 6), (True, False)),
    "patterns_12": (PATTERNS_12, ctypes.c_uint16, ctypes.c_uint32, (12, 12), True),
    "fills_a_table": (FILLS_A_TABLE, ctypes.c_uint64, ctypes.c_uint64, (16, 10), False),
    "large": (LARGE, ctypes.c_uint64, ctypes.c_uint64, (13, 13), False),
}

load = functools.cache(al.load)


def called_directly(folder, source, operand, result):
    """The function from a plain build that the package has no part in."""
    command = ["cc", "-w", "-shared", "-fPIC", "-include", "stdint.h", "-x", "c", "-", "-lm", "-o"]
    subprocess.run([*command, folder / "direct.so"], input=source, text=True, check=True)
    function = ctypes.CDLL(str(folder / "direct.so")).f
    function.argtypes, function.restype = [operand, operand], result
    on_arrays = np.errstate(all="ignore")(np.vectorize(function))
    return lambda x, w: torch.tensor(on_arrays(x.numpy(), w.numpy()))


def codes(m, operand, *shape):
    least, greatest = code_range(m.bits[operand], m.signs[operand])
    drawn = integers(least, greatest, *shape, seed=operand)
    drawn.view(-1)[:3] = torch.tensor([least, greatest, 0])
    return drawn


def check_sums(m, products, device, shape=(5, 35, 263)):
    x, w = codes(m, 0, shape[0], shape[2]), codes(m, 1, shape[1], shape[2])
    expected = products(x[:, None], w)
    x, w = x.to(device), w.to(device)
    assert torch.equal(m(x[:, None], w), expected.to(device))
    assert_every_plan(lambda: int_linear(x, w, m, out_dtype=torch.int64), expected.sum(-1), device)


@pytest.mark.parametrize("name", INTEGER)
def test_sums_are_those_of_the_function_called_directly(name, device, tmp_path):
    source, operand, result, bits, signed = INTEGER[name]
    m = load(source)
    assert (m.bits, m.signs) == (bits, check_signs(signed))
    assert isinstance(m._circuit, compiled.Compiled)
    assert m._circuit.model.function.is_large == (name in ("large", "fills_a_table"))
    direct = called_directly(tmp_path, source, operand, result)
    if name == "patterns_12":
        check_sums(m, lambda x, w: direct(x, w) << 40 >> 40, device)
    else:
        check_sums(m, direct, device)


def test_layers_take_a_compiled_function(device):
    m = load(UNSIGNED_16)
    x, w, bias = (values(*shape, device=device) for shape in ((9, 67), (35, 67), (35,)))
    check_linear(x, w, bias, m)
    for x_shape, w_shape, options in CONVOLUTIONS["grouped"], CONVOLUTIONS["depthwise"]:
        x, w = values(*x_shape, device=device), values(*w_shape, device=device, seed=1)
        check_conv(x, w, None, m, **options)


def test_wrappers(device):
    m = load(FILLS_A_TABLE)
    wrapped = m.sign_magnitude().skip_zeros().swapped()
    assert (wrapped.bits, wrapped.signed) == ((10, 16), True)
    check_sums(wrapped, lambda x, w: m(w.abs(), x.abs()) * x.sign() * w.sign(), device)
    assert wrapped == m.swapped().skip_zeros().sign_magnitude() != m.swapped().sign_magnitude()
    assert m.swapped().swapped() == m != m.swapped()


def test_mixed_signs_swap_with_the_operands_and_are_stored(device, tmp_path):
    m = load(MIXED_16).swapped()
    assert m.signs == (True, False)
    check_sums(m, lambda x, w: (w & ~5) * x + 9, device)
    m.save(tmp_path / "m.npz")
    assert al.load(tmp_path / "m.npz", signed=(True, False)) == pickle.loads(pickle.dumps(m)) == m


def test_a_function_whose_table_would_overflow_is_refused():
    with pytest.raises(ValueError, match=r"holds 4294967296 at \[0, 0\]"):
        al.load("long mul9x2u(int x, int w) { return x * w + (1L << 32); }", signed=False)


def test_a_function_that_has_a_table_equals_it():
    m = load("int mul10x6s(int x, int w) { return (x & ~3) * w; }")
    table = al.Multiplier.from_function(lambda x, w: (x & ~3) * w, (10, 6))
    assert isinstance(m._circuit, compiled.Compiled)
    assert (m, m.swapped(), m.metrics()) == (table, table.swapped(), table.metrics())
    x, w = torch.full((1, 1 << 17), -512), torch.full((1, 1 << 17), -32)
    assert int_linear(x[:, 1:], w[:, 1:], m) == 2**31 - 2**14
    with pytest.raises(ValueError, match="torch.int64"):
        int_linear(x, w, m)


def test_a_wider_function_is_sampled_and_bounded_by_its_type():
    m = load(UNSIGNED_16)
    assert m.metrics().bias == pytest.approx(-2.5 * 32767.5, rel=0.01)
    with pytest.raises(ValueError, match="too large"):
        m.table()
    with pytest.raises(ValueError, match="torch.int64"):
        int_linear(torch.ones(1, 1).int(), torch.ones(1, 1).int(), m)
    rare = UNSIGNED_16.replace("+ 9", "+ 9 + (x == 12345 && w == 54321)")
    assert al.load(rare) != m == al.load(f"\n{UNSIGNED_16} // The same.")


@pytest.mark.parametrize("format", ["float32", "float8_e4m3fn"])
def test_a_function_on_floats(format, device, tmp_path):
    m = load(ON_FLOATS, format=format)
    direct = called_directly(tmp_path, ON_FLOATS, ctypes.c_float, ctypes.c_float)

    def products(x, w):
        return direct(*(v.to(getattr(torch, format)).float() for v in (x, w))).float()

    special = torch.tensor([0, -0.0, 1e-40, 2**-8, 1.3, -77.7, torch.nan])
    if format == "float32":
        special = torch.cat([special, torch.tensor([3e38, torch.inf, -torch.inf])])
    expected = products(special[:, None], special)
    torch.testing.assert_close(
        m(special[:, None], special), expected, rtol=0, atol=0, equal_nan=True
    )
    column = special[:, None].to(device)
    assert_every_plan(lambda: al.functional.linear(column, column, multiplier=m), expected, device)

    # Sums of these are exact in any order.
    x, w = integers(-40, 40, 5, 263).float(), integers(-40, 40, 35, 263, seed=1).float()
    expected = products(x[:, None], w).sum(-1)
    x, w = x.to(device), w.to(device)
    assert_every_plan(lambda: al.functional.linear(x, w, multiplier=m), expected, device)


def test_wrappers_on_floats():
    m = load(ON_FLOATS, format="float32")
    assert (m(0.0, 2.0), m.skip_zeros()(0.0, 2.0)) == (0.25, 0)
    assert m.swapped()(1.3, 2.0) == m(2.0, 1.3) != m(1.3, 2.0)
    assert m != load(ON_FLOATS, format="float8_e4m3fn")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int mul16s(int x, int w) { if (w == 12345) abort(); return x * w; }", "crashed"),
        ("int mul16s(int x, int w) { if (x == w && x == -32768) abort(); return x * w; }", "crash"),
        ("int mul11s(int x, int w) { if (x == -77 && w == 99) abort(); return x * w; }", "-77, 99"),
        ("float f(float x, float w) { if (x != x) abort(); return x * w; }", "crashed"),
        ("int last; int mul16s(int x, int w) { last = x * w; return last; }", "make that variable"),
        (
            "#include <assert.h>\nint mul16s(int x, int w) { assert(x |= 1); return x * w; }",
            "when called alone and .* in the kernels",
        ),
        ("float f(int x, int w) { return x * w; }", "mixes floats and integers"),
    ],
)
def test_what_would_harm_the_kernels_is_caught_in_the_child(source, message):
    with pytest.raises(ValueError, match=message):
        al.load(f"#include <stdlib.h>\n{source}")


@pytest.mark.parametrize("source", [UNSIGNED_16, ON_FLOATS], ids=["integer", "float"])
def test_what_is_stored_refers_to_a_loaded_model_and_holds_no_code(source, monkeypatch, tmp_path):
    m = load(source).swapped().replace(name="mine", power_mw=2)
    pickled, layer = pickle.dumps(m), al.ApproxLinear(3, 2, multiplier=m).state_dict()
    m.save(tmp_path / "m.npz")
    readers = (
        lambda: pickle.loads(pickled),
        lambda: al.load(tmp_path / "m.npz"),
        lambda: (new := al.ApproxLinear(3, 2), new.load_state_dict(layer))[0].multiplier,
    )
    assert b"return" not in pickled
    monkeypatch.setattr(child, "run", lambda *_: pytest.fail("a tool ran"))
    for read in readers:
        assert (read(), read().name, read().power_mw) == (m, "mine", 2)
    monkeypatch.setattr(compiled, "_models", {})
    for read in readers:
        with pytest.raises((ValueError, RuntimeError), match="first call approx_linear.load"):
            read()


def test_a_function_that_has_a_table_is_saved_as_one(monkeypatch, tmp_path):
    m = load("int mul10x6s(int x, int w) { return (x & ~3) * w; }")
    from_checkpoint = state.from_state(state.to_state(m))
    m.save(tmp_path / "m.npz")
    monkeypatch.setattr(compiled, "_models", {})
    loaded = al.load(tmp_path / "m.npz")
    assert pickle.loads(pickle.dumps(loaded)) == from_checkpoint


@pytest.mark.parametrize("wrappers", [["return 0;"], ["sign_magnitude"], "swapped", [[]]])
def test_a_damaged_description_is_refused(wrappers):
    fields = read_header(state.to_state(load(SIGNED_16))["header"], 1, "it")
    with pytest.raises(ValueError, match="damaged"):
        state.from_state({"header": write_header(1, fields | {"wrappers": wrappers})})


@pytest.mark.skipif(not shutil.which("yosys"), reason="needs Yosys")
@pytest.mark.parametrize("bits", [(10, 9), (16, 9)])
def test_wide_verilog(bits, device):
    m = load(
        f"module m(input signed [{bits[0] - 1}:0] x, input signed [8:0] w, output [24:0] p);"
        "assign p = (x >>> 6) * w * 64 + 1; endmodule"
    )
    assert (m.bits, m.signed) == (bits, True)
    check_sums(m, lambda x, w: (x & ~63) * w + 1, device)


@pytest.mark.skipif(not shutil.which("yosys"), reason="needs Yosys")
@pytest.mark.parametrize("bits", [(10, 9), (16, 9)])
def test_wide_verilog_with_mixed_signs(bits, device):
    m = load(
        f"module m(input [{bits[0] - 1}:0] x, input signed [8:0] w, output signed [24:0] p);"
        "assign p = $signed({1'b0, x >> 6}) * w * 64 + 1; endmodule"
    )
    assert (m.bits, m.signs) == (bits, (False, True))
    check_sums(m, lambda x, w: (x & ~63) * w + 1, device)


needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="NVRTC comes with torch for CUDA")


@needs_nvrtc
@pytest.mark.parametrize(
    ("source", "capability", "start"),
    [
        (SIGNED_16, 90, b"\x7fELF"),
        (LARGE, 80, b"\x7fELF"),
        (FILLS_A_TABLE, 90, b"\x7fELF"),
        (ON_FLOATS, 999, b"//"),
    ],
    ids=["cubin", "large", "loop", "ptx"],
)
def test_plain_c_compiles_for_a_gpu(source, capability, start):
    image, kernels = load(source)._circuit.for_gpu(capability)
    assert image.startswith(start)
    assert len(set(kernels)) == (5 if source is ON_FLOATS else 4)
    assert all(kernel.encode() in image for kernel in kernels)


@needs_nvrtc
def test_cpp_and_the_patterns_of_floats_compile_for_a_gpu():
    cpp = """#include <algorithm>
        #include <cstdint>
        #include <cstdlib>
        namespace n { int f(std::int16_t x, std::int16_t w) {
          const auto y = std::min<int>(x, std::abs(x)); return y * w; } }"""
    halves = "uint16_t f(uint16_t x, uint16_t w) { return x + w - 0x3c00; }"
    for m in al.load(cpp), al.load(halves, format="float16"):
        assert m._circuit.for_gpu(90)[0].startswith(b"\x7fELF")


@needs_nvrtc
def test_what_a_gpu_cannot_do_is_explained():
    m = al.load('#include <stdlib.h>\nint mul13s(int x, int w) { return x * w + !getenv("PATH"); }')
    with pytest.raises(ValueError, match="(?s)for the GPU failed.*getenv"):
        m._circuit.for_gpu(90)


@pytest.mark.gpu
def test_a_function_that_differs_on_the_gpu_is_refused():
    # x86 and Arm take a shift modulo 32, and a GPU shifts everything out.
    source = """
        unsigned shift(unsigned v, unsigned by) {
          volatile unsigned held = by;
          return v >> held;
        }
        int mul16s(int x, int w) { return x * w + shift(w & 255, x & 32); }"""
    one = torch.ones(1, 1, dtype=torch.int16, device="cuda")
    with pytest.raises(ValueError, match="on the CPU and .* on the GPU"):
        int_linear(one, one, al.load(source), out_dtype=torch.int64)
