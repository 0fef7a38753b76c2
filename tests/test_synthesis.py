"""Area, delay and energy, and the Verilog of built-ins."""

import gzip
import itertools
import pickle
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import approx_linear as al
from approx_linear.analysis import additions
from approx_linear.analysis.synthesis import Flow
from approx_linear.arithmetic.sums import integer_step
from approx_linear.formats.cells import liberty as liberty_files
from approx_linear.formats.cells.logic import truth_table
from approx_linear.formats.codes import all_pairs, edge_case_codes
from approx_linear.multipliers.state import from_state, to_state
from approx_linear.toolchain import child

OSU = Path("/usr/share/qflow/tech/osu018/osu018_stdcells.lib")
ONE_NAND = (
    "module m(input [1:0] x, w, output [3:0] p); assign p = {3'b0, ~(x[0] & w[0])}; endmodule"
)

# An inverter, a NAND, and smaller cells that may not be used. In ps, fF and V.
LIBRARY = r"""/* A { comment */
library ("tiny") {
  time_unit : "1ps" ; capacitive_load_unit (1, ff); nom_voltage : 2.0
  lu_table_template (t) { variable_1 : total_output_net_capacitance; index_1 ("0, 10");
                          variable_2 : input_net_transition; index_2 ("0, 100"); }
  cell (inv) { area : 2;
    pin (A) { direction : input; capacitance : 1; }
    pin (Y) { direction : output; function : "A'";
      timing () { related_pin : "A";
        cell_rise (scalar) { values ("5"); } rise_transition (scalar) { values ("50"); } } } }
  cell (nand) { area : 3; // }
    pin (A, B) { direction : input; capacitance : 1.5; }
    pin (Y) { direction : output; function : "!(A B)";
      timing () { related_pin : "A B";
        cell_rise (t) { values ("10, 20", \
                                "110, 120"); }
        cell_fall (scalar) { values ("7"); }
        rise_transition (scalar) { values ("9"); } fall_transition (scalar) { values ("9"); } }
      internal_power () { related_pin : "A";
        rise_power (scalar) { values ("6"); } fall_power (scalar) { values ("4"); } } } }
  cell (weak) { area : 1; dont_use : true;
    pin (A, B) { direction : input; capacitance : 1; }
    pin (Y) { direction : output; function : "!A | !B"; } }
  cell (flop) { area : 1; ff (IQ, IQN) { next_state : "D"; }
    pin (D) { direction : input; } pin (Q) { direction : output; function : "IQ"; } }
}
"""
NAND_ONLY = """library (one) { cell (nand2) {
  pin (A) { direction : input; } pin (B) { direction : input; }
  pin (Y) { direction : output; function : "!(A B)"; } } }
"""


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.lib").write_text(LIBRARY)
    return tmp_path / "tiny.lib"


@pytest.fixture(scope="module")
def nand():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is far from a multiplier.
        return al.load(ONE_NAND, signed=False)


def test_one_gate_costs_what_its_library_says(nand, tiny):
    cost = al.synthesize(nand, tiny, ([0, 1, 1, 1, 1], [1, 1, 1, 0, 0]))
    assert (cost.cells, cost.area) == ({"nand": 1}, 3)
    assert cost.delay == pytest.approx((10 + 100 * 1 / 10 + 10 * 50 / 100) / 1000)
    # Each input toggles once and the output twice, in four steps.
    assert cost.energy == pytest.approx((2 * 1.5 * 4 / 2 + 2 * (1 * 4 / 2 + 5)) / 4)
    assert cost.units == {"area": "um2", "delay": "ns", "energy": "fJ"}
    assert "on tiny, switching under the given operands" in cost.method


def test_the_generic_units_are_a_nand_and_an_inverter(nand):
    cost = al.synthesize(nand)
    assert (cost.area, cost.delay) == (1, pytest.approx((2 + 1) / 5))
    assert cost.energy == pytest.approx((2 * 4 / 3 / 2 + (2 + 1) * 3 / 8) / 2, rel=0.01)
    assert "area=1 GE, delay=0.6 FO4" in repr(cost)


def test_a_library_reads_alike_however_it_was_saved(nand, tiny):
    head, *cells = LIBRARY.rstrip().removesuffix("}").split("  cell (")
    saved = {
        "packed.lib.gz": gzip.compress(LIBRARY.encode()),
        "mac.lib": LIBRARY.replace("\n", "\r").encode(),
        "windows.lib": b"\xef\xbb\xbf" + LIBRARY.replace("\n", "\r\n").encode(),
        **{f"{i}.lib": f"{head} cell ({cell}}}".encode() for i, cell in enumerate(cells)},
    }
    for name, data in saved.items():
        tiny.with_name(name).write_bytes(data)
    expected = al.synthesize(nand, tiny)
    for names in ["packed.lib.gz"], ["windows.lib"], ["mac.lib"], ["0.lib", "1.lib", "2.lib"]:
        cost = al.synthesize(nand, [tiny.with_name(name) for name in names])
        assert (cost.area, cost.delay, cost.energy) == (3, expected.delay, expected.energy)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no library group"),
        ("\0\1", "binary, like a compiled .db"),
        (LIBRARY[:600], "it ends inside"),
        (LIBRARY.replace("nom_voltage", "other"), "has no nom_voltage"),
        (LIBRARY.replace('"1ps"', "long"), "'long' is no unit"),
        (LIBRARY.replace("!(A B)", "!(A C)"), "in the cell nand, the function .* has 'C'"),
        (LIBRARY.replace('"A B"', '"A"'), "the pin B has no tables of delay"),
        (LIBRARY.replace("110, ", ""), "do not fit its indices"),
        (LIBRARY.replace("area : 2;", "dont_use : true;"), "lacks a usable inverter"),
    ],
    ids=lambda text: text[:30] if text[:2] != "/*" else "",
)
def test_a_bad_library_is_named(tiny, text, message):
    tiny.write_text(text)
    with pytest.raises(ValueError, match=message):
        al.synthesize("exact_uint2", tiny)


def test_a_library_is_bounded_packed_or_not(tiny, monkeypatch):
    monkeypatch.setattr(liberty_files, "LIBERTY", liberty_files.LIBERTY._replace(mib=1))
    padded = LIBRARY.encode() + b" " * (9 << 20)
    for data, message in [
        (padded, "takes 9,43.* the limit is 1 MiB"),
        (gzip.compress(padded), "unpacked start of .* takes 1,048,577 bytes"),
        (gzip.compress(LIBRARY.encode())[:-20], "damaged gzip"),
    ]:
        tiny.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            al.synthesize("exact_uint2", tiny)


def test_a_netlist_finds_its_cells_in_a_packed_library(tmp_path):
    (tmp_path / "tiny.lib.gz").write_bytes(gzip.compress(NAND_ONLY.encode()))
    (tmp_path / "m.v").write_text(
        "module m(input [1:0] x, w, output [3:0] p); wire n; nand2 u(.A(x[0]), .B(w[0]), .Y(n));"
        "assign p = x * w & 14 | {3'b0, ~n}; endmodule"
    )
    assert al.load(tmp_path / "m.v") == al.multiplier("exact_uint2")


@pytest.mark.parametrize(
    ("function", "python"),
    [
        ("A + B C", lambda a, b, c: a | b & c),
        ("A B ^ C", lambda a, b, c: a & (b ^ c)),
        ("(A|B)' * !C", lambda a, b, c: ~(a | b) & ~c),
        ("!A (B+C) & 1", lambda a, b, c: ~a & (b | c)),
    ],
)
def test_liberty_functions_bind_as_the_standard_says(function, python):
    assert truth_table(function, "ABC") == python(0b10101010, 0b11001100, 0b11110000) & 255


@pytest.mark.skipif(not OSU.exists(), reason="needs qflow-tech-osu018")
def test_a_real_library_ranks_as_the_generic_one():
    names = ["exact_uint3", "truncated:bits=6,signed=false", "exact_uint6"]
    for liberty in None, OSU:
        costs = [al.synthesize(name, liberty) for name in names]
        for small, large in itertools.pairwise(costs):
            assert 0 < small.area < large.area
            assert 0 < small.energy < large.energy
            assert 0 < small.delay < large.delay


def test_the_netlist_is_cached(monkeypatch):
    first = al.synthesize("exact_uint3")
    monkeypatch.setattr(child, "run", None)
    assert al.synthesize("exact_uint3") == first


def test_a_workload_gives_the_switching_of_its_operands():
    torch.manual_seed(0)
    layer = al.ApproxLinear(4096, 1, multiplier="exact_int4")
    x = torch.randn(16, 4096).relu()
    seen = al.workload(layer, [x], progress=False)
    codes = [al.Format("int4").quantize(each).codes for each in (x, layer.weight.detach())]
    in_order = al.synthesize("exact_int4", workload=tuple(torch.broadcast_tensors(*codes)))
    drawn = al.synthesize("exact_int4", workload=seen)
    assert drawn.energy == pytest.approx(in_order.energy, rel=0.03)
    assert drawn.energy < 0.7 * al.synthesize("exact_int4").energy
    assert al.synthesize("exact_int4", workload=seen[""]) == drawn
    assert al.synthesize("exact_int4", workload=([3, 3], [-2, -2])).energy == 0
    with pytest.raises(ValueError, match="has signed 4x4 codes, and the circuit takes signed 8x8"):
        al.synthesize("exact_int8", workload=seen)


def test_an_adder_switches_under_the_running_sum_of_a_workloads_products():
    adder = al.load_adder(
        "module add(input [5:0] a, b, output [6:0] s); assign s = a + b; endmodule"
    )
    layer = al.ApproxLinear(4, 1, multiplier="exact_int4")
    torch.nn.init.constant_(layer.weight, -1)
    x, w = (
        al.Format("int4").quantize(t).codes[0, 0].item()
        for t in (torch.ones(1, 4), layer.weight.detach())
    )
    sums = torch.arange(1 << 16) * x * w % 64
    expected = al.synthesize(adder, workload=(sums, torch.full_like(sums, x * w % 64)))
    found = al.synthesize(adder, workload=al.workload(layer, [torch.ones(1, 4)], progress=False))
    assert 0 < found.energy == expected.energy < al.synthesize(adder).energy


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("text", ["wrap:bits=6", "saturate:bits=6", "saturate:bits=9", "loa:low=3"])
def test_an_accumulators_gates_take_its_step(text, signed):
    accumulator, m = al.Accumulator(text), al.multiplier(f"exact:bits=4,signed={signed}")
    (gates,) = additions._parts(accumulator, m).values()
    width = gates.output_bits
    s, p = (c.ravel() for c in all_pairs((min(width, 9), 8), signed))
    found, _ = Flow(None).netlist(gates, text).run(s, p)
    expected = integer_step(accumulator, signed)(torch.from_numpy(s), torch.from_numpy(p))
    assert np.array_equal(found, expected.numpy() % (1 << width))


def test_a_loop_of_sums_costs_what_its_array_does():
    looped = al.load("""module m(input [4:0] x, w, output reg [9:0] p); integer i, j;
        always @* begin p = 0;
          for (i = 0; i < 5; i = i + 1) for (j = 0; j < 5; j = j + 1)
            p = p + ((x[i] & w[j]) << i + j);
        end endmodule""")
    assert al.synthesize(looped).area == pytest.approx(al.synthesize("exact_uint5").area, rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("exact",), ValueError, "has no format"),
        (("lmul", None, al.Workload({})), TypeError, "multiplies floats"),
        ((al.Multiplier.from_function(torch.mul, 2),), ValueError, "has no gates"),
        (("exact_int2", 45), TypeError, "liberty is 45"),
        (("exact_int2", "missing.lib"), FileNotFoundError, "missing.lib"),
        (("exact_int2", None, "real"), TypeError, "workload is a str"),
        (("exact_int2", None, ([1, 0], [1])), ValueError, "two sequences of one length"),
        (("exact_int2", None, ([1, 2], [1, 0])), ValueError, "x holds 2"),
    ],
)
def test_what_cannot_be_costed_says_why(arguments, error, message):
    with pytest.raises(error, match=message):
        al.synthesize(*arguments)


def test_gates_survive_renaming_and_pickling_and_a_builtins_a_checkpoint(nand):
    again = pickle.loads(pickle.dumps(nand.skip_zeros().replace(name="other")))
    assert al.synthesize(again) == al.synthesize(nand.skip_zeros())
    assert al.synthesize(again).area > al.synthesize(nand).area
    restored = from_state(to_state(al.multiplier("exact_uint3")))
    assert al.synthesize(restored) == al.synthesize("exact_uint3")


FAMILIES = [
    *("exact:", "truncated:columns=3,", "perforated:first_row=1,rows=1,", "broken_array:"),
    *("mitchell:", "drum:k=2,", "drum:", "kulkarni:"),
]


@pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")
def test_every_builtins_verilog_gives_its_products_in_a_simulator(tmp_path):
    operands = itertools.product(("2", "3x5", "8", "16x7"), ("true", "false", "(false,true)"))
    ms = [al.multiplier(f"{f}bits={b},signed={s}") for b, s in operands for f in FAMILIES]
    unsigned = al.multiplier("perforated:bits=5x4,signed=false")
    ms += [unsigned.swapped(), unsigned.sign_magnitude(), al.multiplier("drum:k=2,bits=16")]
    bench, expected = ["module bench;"], []
    steps = []
    for i, m in enumerate(ms):
        m.replace(name=f"m{i}").save(tmp_path / f"m{i}.v")
        bench.append(f"reg [{m.bits[0] - 1}:0] x{i}; reg [{m.bits[1] - 1}:0] w{i};")
        bench.append(f"m{i} u{i} (.x(x{i}), .w(w{i}));")
        xs, ws = (
            edge_case_codes(b, s, 99)[np.r_[:5, -4:0] % min(99, 1 << b)]
            for b, s in zip(m.bits, m.signs, strict=True)
        )
        for x, w in itertools.product(xs, ws):
            steps.append(f'x{i} = {x}; w{i} = {w}; #1 $display("%0d", u{i}.p);')
        expected += [(m.name, p) for p in m(xs[:, None], ws).flatten().tolist()]
    (tmp_path / "bench.v").write_text("\n".join([*bench, "initial begin", *steps, "end endmodule"]))
    subprocess.run(
        ["iverilog", "-g2001", "-o", "sim", *tmp_path.glob("*.v")], cwd=tmp_path, check=True
    )
    found = subprocess.check_output(["vvp", "sim"], cwd=tmp_path, text=True).split()
    assert [(n, int(p)) for (n, _), p in zip(expected, found, strict=True)] == expected


@pytest.mark.parametrize(
    "name",
    [
        "broken_array",
        "mitchell:bits=7x5,signed=(true,false)",
        "drum:k=2,bits=6",
        "kulkarni:bits=9x4,signed=false",
        "exact_uint4xint3",
        "truncated:bits=4,columns=7",
    ],
)
def test_a_builtin_loads_back_equal(name, tmp_path):
    al.multiplier(name).replace(name="from_gates").save(tmp_path / "design.v")
    assert al.load(tmp_path / "design.v") == al.multiplier(name)


def test_a_loaded_design_saves_as_one_file(tmp_path):
    source = (
        "module m(input signed [3:0] a, b, output [9:0] y); assign y = (a | 4'sd1) * b; endmodule"
    )
    m = al.load(source).skip_zeros().replace(name="small")
    m.save(tmp_path / "out.v")
    assert al.load(tmp_path / "out.v") == m
    with pytest.raises(ValueError, match="has no gates"):
        al.Multiplier.from_table(m.table(), True).save(tmp_path / "table.v")
    assert not (tmp_path / "table.v").exists()


def test_nmed_divides_by_the_largest_exact_product():
    for signed, largest in (False, 15 * 15), (True, 8 * 8), ((False, True), 15 * 8):
        m = al.Multiplier.from_function(lambda x, w: x * w + 2, 4, signed)
        assert m.metrics().nmed == 2 / largest
        seen = al.workload(al.ApproxLinear(4, 2, multiplier=m), [torch.ones(1, 4)], progress=False)
        assert seen.metrics(m).nmed == pytest.approx(2 / largest)
    assert al.multiplier("exact").metrics().nmed == 0
