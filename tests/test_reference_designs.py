"""Every input among the reference designs gives its listed result, at once or as its error says."""

import pytest
import torch
from hdl import load_as_advised, needs_ghdl, needs_slang

import approx_linear as al

pytestmark = [needs_slang, pytest.mark.filterwarnings("error")]

A = (lambda x, w: x * (w & 14), 4, False)
B = (lambda x, w: x * w - 2 * ((x == 3) & (w == 3)), 2, False)
EVEN_8 = (lambda x, w: x * (w & 254), 8, False)
EVEN_3 = (lambda x, w: x * (w & 6), 3, False)
LIKE_A = """siblings/top.v gate_array.v array_port.sv array_parameter.sv registered.v twice_driven.v
    open_latch.v bench_inside.v keep_hierarchy.v"""
LIKE_B = "two_bit.blif two_bit.aag two_bit.cgp fpga_cells.v std_cells/net.v bit_ports.v"
AT_ONCE = {
    **dict.fromkeys(LIKE_A.split(), A),
    **dict.fromkeys(LIKE_B.split(), B),
    "mixed_sign.v": (lambda x, w: x * w, 4, (False, True)),
    "mul.c": (lambda x, w: (x & ~7) * w, 8, True),
    "drop_low.cpp": EVEN_8,
    "own_typedefs.c": EVEN_8,
    "variable_loop.v": (
        lambda x, w: x * ((w > 0) * 1 + (w > 1) + 2 * (w > 3) + 4 * (w > 7)),
        4,
        False,
    ),
    "bench_log.txt": EVEN_3,
    "triples_note.csv": EVEN_3,
}
AS_ADVISED = {
    "high_half.v": (lambda x, w: x * w >> 4 << 4, 4, False),
    "sign_magnitude.v": (lambda x, w: (x + (x == -8)) * (w + (w == -8)), 4, True),
    "carry_on_top.v": (lambda x, w: x * w, 4, True),
    "lsb_first.v": A,
    "split_output.v": A,
    "third_argument.c": EVEN_8,
    "parameters.v": (lambda x, w: x * (w & ~15), 8, False),
}


@pytest.fixture
def designs(reference_folder):
    return reference_folder / "designs"


@pytest.mark.parametrize("name", AT_ONCE)
def test_at_once(name, designs):
    assert al.load(designs / name) == al.Multiplier.from_function(*AT_ONCE[name])


@pytest.mark.parametrize("name", AS_ADVISED)
def test_as_advised(name, designs):
    assert load_as_advised(designs / name)[0] == al.Multiplier.from_function(*AS_ADVISED[name])


@needs_ghdl
def test_vhdl(designs):
    assert al.load(designs / "drop_low.vhd") == al.Multiplier.from_function(*A)


def test_the_rest(designs):
    assert load_as_advised(designs / "half_float.v")[0](1.5, 1.5) == 2
    assert al.load(designs / "mode_input.v", tie={"rough": 1}) == al.Multiplier.from_function(*A)
    m = load_as_advised(designs / "settings_and_main.c", bits=8)[0]
    assert m == al.Multiplier.from_function(lambda x, w: x * (w & ~1), 8, True)
    with pytest.warns(UserWarning, match="far from the exact product"):
        m = al.load(designs / "mul8u_zero.c")
    assert (m.bits, m.signed, torch.count_nonzero(m.table())) == ((8, 8), False, 0)
    for name, way in ("drop_low.py", "from_function"), ("drop_low.m", r"save\('drop_low.mat'"):
        with pytest.raises(ValueError, match=way):
            al.load(designs / name)
