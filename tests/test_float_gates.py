"""Multipliers on floats as Verilog, and their costs."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from hdl import design, load_as_advised, needs_yosys
from toy_studies import LAYERS, Closeness, inputs, network

import approx_linear as al
from approx_linear.formats.float_patterns import FORMATS, FloatPatterns

FAMILIES = ("float_mitchell", "lmul", "float_truncated")


def patterns_of(format, count):
    """The special values, the ends of the exponent's range, and any."""
    known = FloatPatterns(format)
    random, ones = np.random.default_rng(0), (1 << known.mantissa) - 1
    top = (1 << known.bits - 1 - known.mantissa) - 1
    exponents = np.array([0, 1, known.bias - 12, known.bias - 1, known.bias, top - 1, top]) % (
        top + 1
    )
    edges = (exponents[:, None] << known.mantissa | np.array([0, 1, ones // 2 + 1, ones])).ravel()
    edges |= random.integers(2, size=len(edges)) << known.bits - 1
    return np.r_[edges, random.integers(1 << known.bits, size=count)]


def assert_same(found, expected, label=""):
    assert torch.equal(found.isnan(), expected.isnan()), label
    bits = (
        each.nan_to_num(0, torch.inf, -torch.inf).view(torch.int32) for each in (found, expected)
    )
    assert torch.equal(*bits), label


@pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")
@pytest.mark.parametrize("format", FORMATS)
def test_every_builtins_verilog_gives_its_products_in_a_simulator(format, tmp_path):
    known = FloatPatterns(format)
    settings = [f"mantissa={kept}" for kept in {1, min(4, known.mantissa), known.mantissa}]
    settings += [f"{each},subnormals=true" for each in settings if known.bias < 127]
    ms = [al.multiplier(f"{name}:format={format},{each}") for name in FAMILIES for each in settings]
    ms += [ms[0].skip_zeros(), ms[0].swapped()]
    codes = patterns_of(format, 12)
    for i, m in enumerate(ms):
        m.replace(name=f"m{i}").save(tmp_path / f"m{i}.v")
    (tmp_path / "codes.hex").write_text("\n".join(f"{code:x}" for code in codes))
    (tmp_path / "bench.v").write_text(f"""module bench; integer i, j;
        reg [{known.bits - 1}:0] x, w, codes [0:{len(codes) - 1}];
        {"".join(f"m{i} u{i} (.x(x), .w(w));" for i in range(len(ms)))}
        initial begin $readmemh("codes.hex", codes);
          for (i = 0; i < {len(codes)}; i = i + 1) for (j = 0; j < {len(codes)}; j = j + 1) begin
            x = codes[i]; w = codes[j];
            #1 $display({", ".join(f'u{i}.p, " "' for i in range(len(ms)))});
          end end endmodule""")
    subprocess.run(
        ["iverilog", "-g2001", "-o", "sim", *tmp_path.glob("*.v")], cwd=tmp_path, check=True
    )
    printed = subprocess.check_output(["vvp", "sim"], cwd=tmp_path, text=True).split()
    found = FloatPatterns("float32").decode(np.array(printed, np.int64)).view(-1, len(ms)).T
    values = known.decode(codes)
    for m, products in zip(ms, found, strict=True):
        assert_same(products, m(values[:, None], values).flatten(), m.name)


@pytest.mark.parametrize(
    "name", ["lmul", "float_truncated:format=fp16", "drum:bits=16,k=6", "kulkarni:bits=4"]
)
def test_an_unchanged_file_is_the_builtin_itself(name, tmp_path):
    file = tmp_path / "design.v"
    al.multiplier(name).save(file)
    file.write_text(file.read_text().replace("\n", "\r\n") + "// power = 2 mW")
    for m in al.load(file), al.multiplier(file):
        assert (m, m.name, m.power_mw) == (al.multiplier(name), name, 2)


@needs_yosys
@pytest.mark.parametrize(
    "name", ["lmul:format=e4m3,subnormals=true", "float_truncated:format=bf16"]
)
def test_an_edited_file_is_read_from_its_gates(name, tmp_path):
    m, file = al.multiplier(name), tmp_path / "design.v"
    m.save(file)
    file.write_text(file.read_text().replace("31'h0 :", "31'h3f800000 :"))
    values = FloatPatterns(m._rtl.format).decode(patterns_of(m._rtl.format, 999))
    found, expected = (each(values[:, None], values) for each in (al.load(file), m))
    is_zero = (m(values, 1.0)[:, None] == 0) | (m(values, 1.0) == 0)
    assert_same(
        found, expected.where(~is_zero | expected.isnan(), torch.ones(()).copysign(expected))
    )


@needs_yosys
def test_a_design_with_a_float32_output_loads_and_has_costs():
    body = "wire [15:0] sum = x + w - 16'h3f80; assign p = {sum, 16'b0};"
    m, advised = load_as_advised(design(body, "input [15:0] x, w, output [31:0] p"))
    assert (advised, m(1.5, -3.0)) == ({"format": "bfloat16"}, -4)
    operands = torch.tensor([0.0, -0.0, 1.5]), torch.tensor([3.0, 2.0, -0.0])
    assert al.synthesize(m.skip_zeros(), workload=operands).area > al.synthesize(m).area > 0


@needs_yosys
def test_adding_mantissas_costs_less_than_multiplying_them():
    added, multiplied = (
        al.synthesize(f"{name}:format=fp16,mantissa=6") for name in ("lmul", "float_truncated")
    )
    assert added.area < 0.7 * multiplied.area
    assert added.energy < 0.7 * multiplied.energy
    assert "under standard normal operands" in added.method


@needs_yosys
def test_a_study_costs_floats_under_the_models_values():
    m = al.multiplier("lmul:format=e5m2")
    quiet = {"store": False, "progress": False, "reference": "exact_int2"}
    energy = al.sweep(
        network(), m, Closeness(), synthesize=True, workload=[inputs()], **quiet
    ).setup.energy
    first = LAYERS[0]
    weight = network()[0].weight.detach().flatten()
    x, w = (v[torch.randint(len(v), (1 << 14,))] for v in (inputs().flatten(), weight))
    expected = al.synthesize(m, workload=(x, w)).energy
    assert energy.of(m, first) * energy.unit == pytest.approx(expected, rel=0.03)
    assert energy.of(m, "3") != pytest.approx(energy.of(m, first), rel=0.1)  # It follows a ReLU.
