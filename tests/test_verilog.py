"""Verilog designs."""

import shutil
import sys

import pytest
import torch
from hdl import design, needs_slang, needs_yosys

import approx_linear as al

LOPSIDED = "module lopsided(input [7:0] x, w, output [15:0] p); assign p = (x & ~3) * w; endmodule"


def lopsided(bits=8, signed=False):
    return al.Multiplier.from_function(lambda x, w: (x & ~3) * w, bits, signed)


@needs_yosys
def test_a_file_gives_its_products_name_and_costs(tmp_path):
    (tmp_path / "my design.V").write_text("// PDK45_PWR = 0.25 mW\n" + LOPSIDED)
    m = al.load(tmp_path / "my design.V")
    assert (m, m.name, m.power_mw, m.area_um2) == (lopsided(), "lopsided", 0.25, None)


@needs_yosys
@pytest.mark.parametrize(
    ("body", "ports", "bits", "signed"),
    [
        ("assign p = (x & ~3) * w;", "input signed [5:0] x, w, output [11:0] p", 6, True),
        ("assign p = (x & ~3) * w;", "input signed [5:0] x, w, output [47:0] p", 6, True),
        (
            "assign p = $signed(x & 6'h3c) * $signed(w);",
            "output [9:0] p, input [5:0] x, input [3:0] w",
            (6, 4),
            True,
        ),
        (
            "assign p = $signed({1'b0, x & 4'hc}) * w;",
            "input [3:0] x, input signed [4:0] w, output signed [8:0] p",
            (4, 5),
            (False, True),
        ),
        (
            "assign p = $signed(x & 4'hc) * $signed({1'b0, w});",
            "input [3:0] x, w, output [7:0] p",
            4,
            (True, False),
        ),
        (  # One unsigned operand makes the whole expression unsigned.
            "assign p = (x & 4'hc) * w;",
            "input [3:0] x, input signed [3:0] w, output signed [7:0] p",
            4,
            False,
        ),
        (
            "always_comb begin p = 0; for (int i = 2; i < 6; i++) if (x[i]) p += w << i; end",
            "input logic clk, input logic [5:0] x, w, output logic [11:0] p",
            6,
            False,
        ),
        (
            "wire [5:0] logic = x & ~3; assign #2 p = logic * w;",
            "input [0:5] x, w, output [0:11] p",
            6,
            False,
        ),
        (
            "reg [5:0] rom [0:15]; integer i;"
            "initial for (i = 0; i < 16; i = i + 1) rom[i] = 4 * i;"
            "assign p = rom[x[5:2]] * w;",
            "input [5:0] x, w, output [11:0] p",
            6,
            False,
        ),
        (
            "always @* case (x[3:2]) 0: p = 0; 1: p = 4 * w; 2: p = 8 * w; 3: p = 12 * w; endcase",
            "input [3:0] x, w, output reg [7:0] p",
            4,
            False,
        ),
    ],
)
def test_styles_of_design(body, ports, bits, signed):
    assert al.load(design(body, ports)) == lopsided(bits, signed)


@needs_yosys
def test_standard_adder_cells_need_no_definition():
    body = """wire carry;
        AND2X1 u0(.A(x[0]), .B(w[0]), .Y(p[0]));
        HAX1 u1(.A(x[1] & w[0]), .B(x[0] & w[1]), .YS(p[1]), .YC(carry));
        FAX1 u2(.A(1'b0), .B(x[1] & w[1]), .C(carry), .YS(p[2]), .YC(p[3]));"""
    m = al.load(design(body, "input [1:0] x, w, output [3:0] p"))
    assert m == al.Multiplier.from_function(lambda x, w: x * w, 2, False)


@needs_yosys
def test_the_top_of_several_files_is_the_module_that_no_other_uses(tmp_path):
    files = tmp_path / "part.v", tmp_path / "whole.v"
    files[0].write_text(
        "module mul #(parameter N = 2) (input [N-1:0] a, b, output [2*N-1:0] p);"
        "assign p = a * b; endmodule"
    )
    files[1].write_text(
        design("mul #(6) u(x & 6'h3c, w, p);", "input [5:0] x, w, output [11:0] p")
        + "module bench; reg [5:0] x, w; wire [11:0] p; m u(x, w, p); endmodule"
    )
    assert al.load(files) == lopsided(6)
    assert al.load(files, top="mul").bits == (2, 2)
    with pytest.raises(ValueError, match="top is 'absent'.*mul"):
        al.load(files, top="absent")
    with pytest.raises(ValueError, match="each of .*top="):
        al.load(LOPSIDED + "\n" + design("assign p = x * w;"))
    assert al.load(files[1]) == al.load(tmp_path) == lopsided(6)


@needs_yosys
def test_a_byte_order_mark_is_skipped(tmp_path):
    (tmp_path / "body.vh").write_text("assign p = (x & ~3) * w;\n")
    source = design('\n`include "body.vh"\n', "input [7:0] x, w, output [15:0] p")
    (tmp_path / "m.v").write_text(source, encoding="utf-8-sig")
    assert al.load(tmp_path / "m.v") == lopsided(8)


@needs_yosys
def test_ports_choose_the_operands_and_the_product():
    source = design("assign p = (B & ~3) * A, q = 0;", "input [7:0] B, A, output [15:0] q, p")
    with pytest.raises(ValueError, match="outputs are q, p; pass ports=.'B', 'A', 'p'"):
        al.load(source)
    assert al.load(source, ports=("B", "A", "p")) == lopsided()
    assert al.load(source, ports=("A", "B", "p")) == lopsided().swapped()
    with pytest.raises(ValueError, match="ports is"):
        al.load(source, ports=("A", "A", "p"))
    with pytest.warns(UserWarning, match="activation is B"):
        assert al.load(LOPSIDED.replace("x", "B").replace("w", "A")) == lopsided()


@needs_yosys
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("assign p = x * ;", "<source>:2.*syntax error"),
        ("reg [7:0] r = 0; always @(posedge c) r <= r + x * w; assign p = r;", "still changes"),
        ("reg [7:0] r; always @* if (x[0]) r = x * w; assign p = r;", "latch"),
        ("assign p = x * w; assign p[0] = 1;", "several drivers"),
        ("wire a, b; assign p = x * w + (a ^ b);", "nothing drives the wire [ab]"),
        ("helper u(x, w, p);", "No file nearby defines helper"),
        ("assign p = x * w + c;", "depends on the input c"),
        ("assign p[7:1] = x * w >> 1;", "undefined"),
        ("assign p = x == 3 && w == 5 ? 8'bx : x * w;", "undefined for the inputs 3 and 5"),
        ("wire t = ~t & x[0]; assign p = x * w + t;", "depends on itself"),
        ("assign p = x * w; assign p[0] = x[1] ^ w[1];", "several drivers"),
    ],
)
def test_a_broken_design_is_explained(body, message):
    with pytest.raises(ValueError, match=message):
        al.load(design(body, "input c, input [3:0] x, w, output [7:0] p"))


@needs_yosys
def test_an_endless_loop_meets_the_time_limit():
    with pytest.raises(TimeoutError, match="Yosys did not finish in 0.5 s"):
        al.load(design("integer i; initial for (i = 0; i < 4; i = i) begin end"), timeout=0.5)


@needs_yosys
def test_an_edit_to_an_included_file_is_seen(tmp_path):
    folder = tmp_path / "with space"
    folder.mkdir()
    (folder / "m.v").write_text('`include "mask.vh"\n' + LOPSIDED.replace("~3", "`MASK"))
    for mask, expected in ("~3", lopsided()), ("~0", al.multiplier("exact_uint8")):
        (folder / "mask.vh").write_text(f"`define MASK {mask}\n")
        assert al.load(folder / "m.v") == expected


def test_a_missing_yosys_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pyosys", None)
    with pytest.raises(RuntimeError, match=r"\[hdl\].*apt install yosys"):
        al.load(LOPSIDED)


@pytest.mark.skipif(not shutil.which("yosys"), reason="needs an installed Yosys")
def test_an_installed_yosys_serves_without_pyosys(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyosys", None)
    body = """wire kept; reg [7:0] r;
        LUT2 #(.INIT(4'h8)) both(.I0(x[2]), .I1(1'b1), .O(kept));
        assign kept = x[2];
        always @(posedge c or negedge rst_n) if (!rst_n) r <= 0; else r <= {x[3], kept, 2'b0} * w;
        assign p = r;"""
    assert al.load(design(body, "input c, rst_n, input [3:0] x, w, output [7:0] p")) == lopsided(4)


@needs_slang
@pytest.mark.parametrize(
    "source",
    [
        design("wire [3:0] y; and g[3:0](y, x, 4'hc); assign p = y * w;"),
        design("localparam int K [2] = '{0, 12}; assign p = (x & 4'(K[1])) * w;"),
        "package types; typedef logic [3:0] code; endpackage\n"
        + design("assign p = (x & 4'hc) * w;", "input types::code x, w, output [7:0] p"),
    ],
)
def test_systemverilog(source):
    assert al.load(source) == lopsided(4)


@needs_yosys
@pytest.mark.parametrize(
    "body",
    [
        "assign p = (x & 12) * w; assign p[2] = x[2] & w[0];",
        "reg [7:0] r; always @* if (x[0]) r = (x & 12) * w; else if (!x[0]) r = w * (x & 12);"
        "assign p = r;",
        "wire [3:0] a, b; assign a = w[0] ? x & 12 : b, b = w[0] ? a : x & 12;"
        "assign p = (a & b) * w;",
        'assign p = (x & 12) * w; initial $dumpfile("a;b"); always @(*) $display("%d", p);',
    ],
)
def test_what_a_simulator_resolves_is_no_error(body):
    assert al.load(design(body)) == lopsided(4)


@needs_yosys
def test_behavioural_arithmetic_on_integers():
    body = """integer a, b; reg [15:0] r;
        always @* begin
          a = x; b = w;
          r = a * b + (b == 0 ? 0 : a / b - a % b) + 2 ** (b - 12) - (a & 3) ** 2 + (a - b) / 4;
        end
        assign p = r;"""
    m = al.load(design(body, "input signed [4:0] x, w, output [15:0] p"))
    for x in range(-16, 16):
        for w in range(-16, 16):
            ratio = int(x / w) - (x - int(x / w) * w) if w else 0
            small = ratio + int(2 ** (w - 12)) - (x & 3) ** 2 + int((x - w) / 4)
            assert m(x, w) == x * w + small


@pytest.mark.parametrize(
    ("term", "function"),
    [
        ("x % w", lambda x, w: torch.where(w == 0, x, x % w.clamp(min=1))),
        ("(x / w & 3)", lambda x, w: torch.where(w == 0, 3, x // w.clamp(min=1) & 3)),
    ],
)
def test_a_division_by_zero_gives_what_synthesis_would_and_a_warning(term, function):
    with pytest.warns(UserWarning, match=r"inputs \d+ and 0: .*division by zero"):
        m = al.load(design(f"assign p = x * w + {term};", "input [3:0] x, w, output [7:0] p"))
    assert m == al.Multiplier.from_function(lambda x, w: x * w + function(x, w), 4, False)
