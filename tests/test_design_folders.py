"""Designs as people keep them: with helpers, parameters, clocks, libraries or other languages."""

import pytest
from hdl import design, load_as_advised, needs_ghdl, needs_yosys

import approx_linear as al
from approx_linear.cli import main
from approx_linear.study.candidates import gather

pytestmark = [needs_yosys, pytest.mark.filterwarnings("error")]

CUT = "module cut(input [3:0] a, output [3:0] b); assign b = a & 14; endmodule\n"
TOP = design("wire [3:0] y; cut c(x, y); assign p = y * w;")
BENCH = """module bench; reg [3:0] x, w; wire [7:0] p; event done; m dut(x, w, p);
    initial forever begin wait (x); -> done; end endmodule"""


def even(bits=4, signed=False):
    return al.Multiplier.from_function(lambda x, w: (x & ~1) * w, bits, signed)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_helpers_are_found_and_other_files_do_no_harm(tmp_path):
    write(
        tmp_path,
        {
            "m.v": TOP + BENCH,
            "parts/all.v": CUT + design("assign p = 0;") + "module broken(; endmodule",
            "notes.v": "not Verilog at all",
        },
    )
    (tmp_path / "m.v").write_text(TOP.replace(" ", "\xa0") + BENCH, encoding="utf-16")
    assert al.load(tmp_path / "m.v") == al.load(tmp_path) == even()
    write(tmp_path, {"parts/all.v": CUT.replace("14", "15")})
    assert al.load(tmp_path / "m.v") == al.multiplier("exact_uint4")


def test_a_helper_with_two_definitions_is_not_guessed(tmp_path):
    write(tmp_path, {"rtl/m.v": TOP, "rtl/a.v": CUT, "rtl/b.v": CUT.replace("14", "12")})
    with pytest.raises(ValueError, match="cut is defined differently in .*a.v, .*b.v"):
        al.load(tmp_path / "rtl/m.v")
    assert al.load([tmp_path / "rtl/m.v", tmp_path / "rtl/a.v"]) == even()


def test_a_netlist_beside_its_source_lends_it_no_helpers(tmp_path):
    write(tmp_path, {"m.v": TOP, "parts.v": CUT, "netlist.v": TOP + CUT.replace("14", "15")})
    assert al.load(tmp_path / "m.v") == even()
    assert al.load(tmp_path / "netlist.v") == al.multiplier("exact_uint4")


def test_a_helper_gets_a_row_only_if_it_multiplies(tmp_path):
    def module(name, body):
        return design(body).replace("module m", f"module {name}")

    top = design("wire [7:0] q; core a(x, w, p); row b(x, w, q);")
    core, row = module("core", "assign p = x * w;"), module("row", "assign p = x * (w & 9);")
    write(tmp_path, {"m.v": top, "core.v": core, "row.v": row})
    assert al.load(tmp_path / "row.v").metrics().mae > 0
    assert [found.name for found in gather(tmp_path)] == ["core", "m"]


def test_a_listed_folder_holds_helpers_and_data(tmp_path):
    rom = """module cut(input [3:0] a, output [3:0] b); reg [3:0] rom [0:15];
        initial $readmemh("C:/Users/me/cut.mem", rom); assign b = rom[a]; endmodule"""
    data = "\n".join(f"{a & 14:x}" for a in range(16))
    write(tmp_path, {"rtl/m.v": TOP, "common/cut.v": rom, "common/cut.mem": data})
    assert al.load([tmp_path / "rtl/m.v", tmp_path / "common"]) == even()


def test_a_study_passes_over_helpers_and_testbenches(tmp_path):
    broken = design("assign p = ;").replace("module m", "module bad")
    write(tmp_path, {"m.v": TOP, "cut.v": CUT, "bench.v": BENCH, "bad.v": broken})
    write(tmp_path, {"run.tcl": "read_verilog m.v", "m.vcd": "$date", "sim.log": "PASS"})
    assert [(found.name, found.value) for found in gather(tmp_path)] == [
        ("bad.v", None),
        ("m", even()),
    ]


def test_the_command_line_takes_the_same_arguments(tmp_path):
    source = """module m #(N = 20) (input [N-1:0] x, w, input low, output [2*N-2:0] p);
        assign p = 16'd1 * (x & ~{7'b0, low}) * w >> 1; endmodule"""
    write(tmp_path, {"m.v": source})
    options = ["--parameters", "N=4", "--tie", "low=1", "--shift", "1"]
    main(["export", str(tmp_path), str(tmp_path / "m.npz"), *options])
    assert al.load(tmp_path / "m.npz") == even()


def test_parameters():
    source = """`define LOW 3
        module m #(parameter N = 20, parameter [0:0] ON = 0, BIAS = 0, parameter MODE = "a,b")
            (input [N-1:0] x, w, output [2*N-1:0] p);
          localparam OFFSET = (1 + 1);
          assign p = (ON && OFFSET < 0 && MODE == "cut" ? x >> `LOW << `LOW : x) * w;
        endmodule"""
    assert load_as_advised(source) == (al.multiplier("exact_uint8"), {"parameters": {"N": 8}})
    values = {"N": 5, "ON": True, "OFFSET": -1, "MODE": "cut", "LOW": 1}
    assert al.load(source, parameters=values) == even(5)
    with pytest.raises(ValueError, match="names 'n', but those of m are LOW, N, ON, BIAS, MODE"):
        al.load(source, parameters={"n": 8})


@pytest.mark.parametrize("signed", [False, True])
def test_narrower_operands_run_in_the_low_bits(signed):
    ports = f"input {'signed' * signed} [17:0] x, w, output [35:0] p"
    assert al.load(design("assign p = (x & ~1) * w;", ports), bits=4) == even(4, signed)


def test_further_inputs_are_tied():
    source = design(
        "assign p = (x & ~low) * w;", "input [1:0] low, input [3:0] x, w, output [7:0] p"
    )
    assert load_as_advised(source) == (al.multiplier("exact_uint4"), {"tie": {"low": 0}})
    assert al.load(source, tie={"low": 1}) == even()
    with pytest.raises(ValueError, match="it has 2 bits"):
        al.load(source, tie={"low": 4})
    with pytest.raises(ValueError, match="tie names 'high', but its inputs are low, x, w"):
        al.load(source, tie={"high": 0})


def test_an_enable_that_chooses_between_two_multipliers_is_not_guessed():
    source = design(
        "assign p = (x & ~{3'b0, en}) * w;", "input en, input [3:0] x, w, output [7:0] p"
    )
    assert load_as_advised(source) == (even(), {"tie": {"en": [1]}})


@pytest.mark.parametrize(
    "body",
    [
        """reg [3:0] a, b;
        always @(posedge clk or negedge reset) if (!reset) {a, b} <= 0;
          else {a, b} <= {x & 4'he, w};
        always @(negedge clk) if (start) p <= a * b;""",
        """reg open; always @* if (!clk) open = start; wire gated = clk & open;
        always @(posedge gated) p <= (x & 14) * w;""",
        """reg [2:0] left; reg [7:0] a; reg [3:0] b;
        always @(posedge clk)
          if (reset) left <= 0;
          else if (start) begin left <= 4; a <= x & 14; b <= w; p <= 0; end
          else if (left) begin left <= left - 1; a <= a << 1; b <= b >> 1; p <= p + (b[0] ? a : 0);
        end""",
        """reg [1:0] left; wire gated = clk & (left != 0);
        always @(posedge clk) if (reset) left <= 2; else if (left != 0) left <= left - 1;
        always @(posedge gated) p <= left == 1 ? (x & 14) * w : 0;""",
    ],
    ids=["pipeline", "gated clock", "shift and add", "a clock that stops itself"],
)
def test_a_clocked_design_gives_the_product_that_it_settles_on(body):
    ports = "input clk, reset, start, input [3:0] x, w, output reg [7:0] p"
    assert al.load(design(body, ports)) == even()


def test_cells_come_from_a_verilog_or_a_liberty_library(tmp_path):
    netlist = design("wire [3:0] y; PICK u(.A(1'b0), .B(x[1]), .S(1'b1), .Z(y[1]));"
                     "assign y[3:2] = x[3:2], y[0] = 0, p = y * w;")  # fmt: skip
    models = """`celldefine
        module PICK(A, B, S, Z); input A, B, S; output Z; pick u(Z, A, B, S);
          specify if (S) (B => Z) = (0.1:0.2:0.3, 0.1); endspecify endmodule
        primitive pick(Z, A, B, S); output Z; input A, B, S;
          table 0 ? 0 : 0; 1 ? 0 : 1; ? 0 1 : 0; ? 1 1 : 1; 1 1 x : 1; endtable endprimitive"""
    pins = "".join(f"pin({name}) {{ direction : input; }}\n" for name in "ABS")
    liberty = f"""library(cells) {{ cell(PICK) {{ {pins}
        pin(Z) {{ direction : output; function : "(S & B) | (!S & A)"; }} }} }}"""
    write(tmp_path, {"a/m.v": netlist, "a/cells.v": models, "b/m.v": netlist, "b/c.lib": liberty})
    assert al.load(tmp_path / "a/m.v") == al.load(tmp_path / "b/m.v") == even()


def test_a_port_for_each_bit_and_parts_of_ports():
    ports = "input a2, a1, a0, b_0, b_1, b_2, output s5, s4, s3, s2, s1, s0"
    body = "assign {s5, s4, s3, s2, s1, s0} = {a2, a1, 1'b0} * {b_2, b_1, b_0};"
    assert al.load(design(body, ports)) == even(3)
    packed = design("assign o[0:7] = (i[9:6] & 14) * i[5:2];", "input [9:2] i, output [0:9] o")
    assert al.load(packed, ports=("i[9:6]", "i[5:2]", "o[0:7]")) == even()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "n.blif",
            ".model n\n.inputs z0 z1 \\\n k0 k1\n.outputs o0 o1 o2\n.names z0 k0 o0\n11 1\n"
            ".subckt both a=z1 b=k0 y=o1\n.names z1 k1 o2\n11 1\n.end\n"
            ".model both\n.inputs a b\n.outputs y\n.names a b y\n0- 0\n-0 0\n.end\n",
        ),
        ("n.aag", "aag 7 4 0 3 3\n2\n4\n6\n8\n10\n12\n14\n10 6 2\n12 6 4\n14 8 4\n"),
        ("spaced.aag", "aag 7 4 0 3 3 \n2 \n4\n6\n8\n10\n12\n14\n10 6 2\n12 6 4\n14 8 4\n \n\n"),
        ("n.aig", "aig 7 4 0 3 3\n10\n12\n14\n\4\4\6\2\6\4"),
        ("n.cgp", "{4,3,1,4,2,1,0}([6]2,4,2)([7]3,4,5)([8]7,7,1)([9]3,5,2)(6,8,9)"),
    ],
)
def test_netlists(name, text, tmp_path):
    write(tmp_path, {name: text})
    expected = al.Multiplier.from_function(lambda x, w: x * w - 2 * (x & 1) * (w >> 1), 2, False)
    assert al.load(tmp_path / name) == expected


@needs_ghdl
def test_vhdl_with_a_helper_and_a_generic(tmp_path):
    head = "library ieee; use ieee.std_logic_1164.all; use ieee.numeric_std.all;\n"
    top = """entity Mul is generic (N : integer := 20);
          port (x, w : in signed(N - 1 downto 0); p : out signed(2 * N - 1 downto 0)); end;
        architecture rtl of Mul is signal y : signed(N - 1 downto 0); begin
          u : entity work.cut generic map (N) port map (x, y);
          with w(1 downto 0) select p <= shift_right(y * w, 1) sll 1 when "00", w * y when "01",
            y * w + resize(y rem 2, 2 * N) + resize(maximum(y, x) - x, 2 * N) when others;
        end;"""
    cut = """entity cut is generic (N : integer); -- entity other is
          port (a : in signed(N - 1 downto 0); b : out signed(N - 1 downto 0)); end;
        architecture rtl of cut is begin
          b <= shift_left(resize(shift_right(resize(a, N + 1), 1), N), 1);
        end;"""
    write(
        tmp_path,
        {
            "top.vhd": "library xil_defaultlib; " + head + top.replace("work", "xil_defaultlib"),
            "parts.vhdl": head + cut,
            "other.vhd": "broken",
        },
    )
    m, arguments = load_as_advised(tmp_path / "top.vhd")
    assert (m, m.name, arguments) == (even(8, True), "Mul", {"parameters": {"N": 8}})
    write(tmp_path, {"top.vhd": head + top.replace("w * y", "w * z")})
    with pytest.raises(ValueError, match=r"(?s)GHDL failed.*top\.vhd:6"):
        al.load(tmp_path / "top.vhd")


@needs_ghdl
def test_signed_operations_and_long_constants_of_vhdl(tmp_path):
    text = """library ieee; use ieee.std_logic_1164.all; use ieee.numeric_std.all;
        entity m is port (x, w : in signed(4 downto 0); p : out signed(9 downto 0)); end;
        architecture rtl of m is
          constant k : signed(47 downto 0) := x"0000_3000_0005";
        begin
          p <= shift_right(x * w, 3) + x * w + x / 3 + x rem 3 + w mod 3 + abs(resize(w, 6))
            + resize(shift_right(k, to_integer(unsigned(w))) and to_signed(1, 48), 10);
        end;"""
    write(tmp_path, {"m.vhd": text})
    m = al.load(tmp_path / "m.vhd")
    for x in range(-16, 16):
        for w in range(-16, 16):
            third = int(x / 3)
            small = third + x - 3 * third + w % 3 + abs(w) + (0x30000005 >> w % 32 & 1)
            assert m(x, w) == (x * w >> 3) + x * w + small
