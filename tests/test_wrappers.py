"""sign_magnitude and skip_zeros."""

import itertools
import pickle

import pytest
import torch

import approx_linear as al
from approx_linear.formats.codes import edge_case_codes
from approx_linear.toolchain import child

# Asymmetric, and not zero at a zero operand.
CORE = al.Multiplier.from_function(lambda x, w: x * w + 2 * x + 1, (3, 4), False, power_mw=0.2)
PAIRS = list(itertools.product(range(-4, 4), range(-8, 8)))


def test_sign_magnitude_negates_when_one_operand_is_negative():
    m = CORE.sign_magnitude()
    assert (m.signed, m.bits, m.power_mw) == (True, (3, 4), 0.2)
    for x, w in PAIRS:
        assert m(x, w) == CORE(abs(x), abs(w)) * (-1 if (x < 0) != (w < 0) else 1)
    assert al.multiplier("exact_uint8").sign_magnitude() == al.multiplier("exact_int8")


@pytest.mark.parametrize("name", ["exact_int8", "exact"])
def test_sign_magnitude_needs_an_unsigned_circuit(name):
    with pytest.raises(ValueError, match="signed already"):
        al.multiplier(name).sign_magnitude()


def test_skip_zeros_changes_only_the_products_of_a_zero():
    before = CORE.sign_magnitude()
    m = before.skip_zeros()
    for x, w in PAIRS:
        assert m(x, w) == (before(x, w) if x and w else 0)
    assert before(0, 0) == 1
    assert al.multiplier("exact").skip_zeros() == al.multiplier("exact")


def test_gradient_tables_follow():
    x, w = torch.meshgrid(torch.arange(8.0), torch.arange(16.0), indexing="ij")
    signed = CORE.with_gradients(w + 2, x + 1).sign_magnitude()
    assert [table[-3, 5].item() for table in signed.gradients] == [7, -4]
    assert [table[3, -5].item() for table in signed.gradients] == [-7, 4]
    skipping = signed.skip_zeros()
    assert [table[3, 0].item() for table in skipping.gradients] == [0, 4]
    assert [table[0, 5].item() for table in skipping.gradients] == [7, 0]
    assert signed.gradients[0][3, 0] == 2


@pytest.mark.parametrize(
    "name",
    [
        "drum:bits=10x9",
        "truncated:bits=10x9",
        "exact:bits=16",
        "mitchell:bits=16x13",
        "kulkarni:bits=16",
        "broken_array:bits=16,rows=3,columns=14",
        "perforated:bits=13x16,first_row=2",
    ],
)
def test_built_ins_are_wrapped_at_every_width(name, device):
    core = al.multiplier(f"{name},signed=false")
    x, w = (torch.from_numpy(edge_case_codes(bits, True, 200)) for bits in core.bits)
    expected = core(x.abs()[:, None], w.abs()) * x.sign()[:, None] * w.sign()
    m = core.skip_zeros().sign_magnitude().skip_zeros()
    assert torch.equal(m(x[:, None], w), expected)
    assert torch.equal(m.swapped()(w, x[:, None]), expected)
    rows, columns = x[:, None].to(device), w[:, None].to(device)
    sums = al.functional.int_linear(rows, columns, m, out_dtype=torch.int64)
    assert torch.equal(sums.cpu(), expected)
    assert not core.skip_zeros()(x.abs(), 0).any()
    assert not core.skip_zeros()(0, w.abs()).any()


def test_a_wide_sign_magnitude_array_is_stored_without_a_compiler(monkeypatch, tmp_path):
    core = al.multiplier("truncated:bits=16x12,signed=false,columns=9")
    m = core.sign_magnitude().swapped()
    with monkeypatch.context() as patch:
        patch.setattr(child, "run", lambda *_: pytest.fail("a tool ran"))
        m.save(tmp_path / "m.npz")
        loaded = al.load(tmp_path / "m.npz")
        assert loaded == pickle.loads(pickle.dumps(m)) == core.swapped().sign_magnitude()
    assert loaded(-2047, 30001) == -core(30001, 2047)


@pytest.mark.parametrize("name", ["lmul", "float_mitchell:format=e4m3,subnormals=true"])
def test_multipliers_on_floats_skip_zeros_already(name):
    m = al.multiplier(name).skip_zeros()
    assert m == al.multiplier(name)
    assert not m(torch.tensor([0.0, 3.5]), torch.tensor([-3.5, 0.0])).any()
