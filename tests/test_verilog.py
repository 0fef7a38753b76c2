"""Verilog designs."""

import shutil

import pytest

import approx_linear as al

needs_yosys = pytest.mark.skipif(not shutil.which("yosys"), reason="needs Yosys")

LOPSIDED = "module lopsided(input [7:0] x, w, output [15:0] p); assign p = (x & ~3) * w; endmodule"


def lopsided(bits=8, signed=False):
    return al.Multiplier.from_function(lambda x, w: (x & ~3) * w, bits, signed)


def design(body, ports="input [3:0] x, w, output [7:0] p"):
    return f"module m({ports});\n{body}\nendmodule\n"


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
def test_the_reference_design_with_mixed_signs(reference_folder):
    m = al.load(reference_folder / "designs" / "mixed_sign.v")
    assert m == al.Multiplier.from_function(lambda x, w: x * w, 4, (False, True))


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
    with pytest.raises(ValueError, match="(?s)Yosys failed.*mul"):
        al.load(files[1])


@needs_yosys
def test_a_byte_order_mark_is_skipped(tmp_path):
    (tmp_path / "body.vh").write_text("assign p = (x & ~3) * w;\n")
    source = design('\n`include "body.vh"\n', "input [7:0] x, w, output [15:0] p")
    (tmp_path / "m.v").write_text(source, encoding="utf-8-sig")
    assert al.load(tmp_path / "m.v") == lopsided(8)


@needs_yosys
def test_ports_choose_the_operands_and_the_product():
    source = design("assign p = (B & ~3) * A, q = 0;", "input [7:0] B, A, output [15:0] q, p")
    with pytest.raises(ValueError, match="outputs are q, p; pass ports="):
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
        ("reg [7:0] r; always @(posedge c) r <= x * w; assign p = r;", "not combinational"),
        ("reg [7:0] r; always @* if (x[0]) r = x * w; assign p = r;", "not combinational"),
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
    with pytest.raises(RuntimeError, match="apt install yosys"):
        al.load(LOPSIDED)
