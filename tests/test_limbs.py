"""Wide multipliers as int8 limbs: how many they take, and that none is used unproved."""

import numpy as np
import plans
import pytest
import torch

import approx_linear as al
from approx_linear import _C, reference
from approx_linear.formats.codes import all_codes, edge_case_codes
from approx_linear.functional import int_linear
from approx_linear.multipliers import low_rank
from approx_linear.multipliers.limbs import Factors, split

# 25 bits are the fewest whose proof waits. One pair in 2^25 is off, and no sample holds it.
ONE_ODD_PAIR = """
int32_t one_odd_pair(int16_t x, int16_t w) { return (x & ~3) * w + (x == 2741 && w == -1357); }
"""


def assert_factored(m, x, w):
    x, w = torch.from_numpy(x)[:, None], torch.from_numpy(w)[:, None]
    assert torch.equal(int_linear(x, w, m, "factored", torch.int64), m(x, w.T))


def runs(m):
    fields = dict(word.split("=") for word in m._native(torch.device("cpu"))[1].split())
    return [int(fields[f"terms{run}"]) for run in range(8) if f"terms{run}" in fields]


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("exact_int16", 4),
        ("exact_uint16", 4),
        ("exact:bits=16x8", 2),
        ("perforated:bits=16,rows=8", 2),
        ("drum:bits=16,signed=false", 4),
        ("drum:bits=16,k=6", 9),
        ("kulkarni:bits=16", 8),
        ("truncated:bits=12", 8),
        ("truncated:bits=16", 10),
        ("truncated:bits=16,columns=16,signed=(false,true)", 15),
        ("truncated:bits=16,columns=31", 1),
        ("broken_array:bits=16", 8),
        ("mitchell:bits=12x4", 8),
    ],
)
def test_built_ins_on_every_code_of_each_operand(name, terms):
    m = al.multiplier(name)
    assert m.terms == terms
    every, some = (
        [codes(*operand) for operand in zip(m.bits, m.signs, strict=True)]
        for codes in (all_codes, lambda *operand: edge_case_codes(*operand, 12))
    )
    assert_factored(m, every[0], some[1])
    assert_factored(m, some[0], every[1])


@pytest.mark.parametrize("signed", ["true", "false", "(true,false)"])
def test_arrays_on_every_pair(signed):
    for columns in range(15):
        m = al.multiplier(f"broken_array:bits=9x6,rows=1,columns={columns},signed={signed}")
        for circuit in (m, m.swapped()):
            assert_factored(circuit, *map(all_codes, circuit.bits, circuit.signs))


def test_a_high_rank_has_no_limbs():
    table = al.Multiplier.from_table(plans.integers(-9, 9, 512, 256), True)
    for m in (table, al.multiplier("mitchell:bits=12"), al.multiplier("mitchell:bits=16")):
        assert m.terms is None
        assert "factored" not in al.kernels(m)


def test_the_hostile_tables_are_as_hostile_as_their_names():
    assert runs(plans.hostile("limbs_of_one_term")) == [1]
    assert len(runs(plans.hostile("limbs_in_many_runs"))) >= 6
    groups = runs(plans.hostile("limbs_in_three_groups"))
    assert sum(groups) > 32
    assert max(groups) > 16
    spec = plans.hostile("limbs_with_offsets")._native(torch.device("cpu"))[1]
    assert spec.endswith("limb_x_offset=1 limb_w_offset=1")


def test_too_many_shifts_are_gathered_into_fewer_runs():
    x, w = (plans.integers(-127, 127, 12, 64, seed=seed).numpy() for seed in (0, 1))
    x, zeros = x << np.arange(12)[:, None], np.zeros(64, np.int64)
    limbs = split(Factors(x, w, zeros, zeros))
    assert len(set(limbs.shifts)) <= 8
    products = (limbs.x.T.astype(np.int64) << limbs.shifts) @ limbs.w
    assert np.array_equal(products + limbs.x_offset[:, None] + limbs.w_offset, x.T @ w)


def test_entries_that_the_sample_misses_are_learnt():
    table = plans.shifted_terms((11, 10), [(900, 900, 1)])
    table[1234, 777] += 1
    table[1500] += plans.integers(0, 1, 1024)
    table[1717] += table[5] // 2  # Of the same rank, but outside the lattice of the other rows.
    m = al.Multiplier.from_table(table, False)
    assert m.terms is not None
    assert_factored(m, np.arange(2048), np.arange(1024))


def test_errors_too_many_to_learn_leave_no_limbs(monkeypatch):
    monkeypatch.setattr(low_rank, "_ROUNDS", 1)
    table = plans.shifted_terms((11, 10), [(900, 900, 0)])
    table[1234, 777] += 1
    assert al.Multiplier.from_table(table, False).terms is None


def test_a_c_model_is_proved_once_that_pays_and_never_again(device, tmp_path, monkeypatch):
    monkeypatch.setenv("APPROX_LINEAR_CACHE", str(tmp_path))
    m = al.load(ONE_ODD_PAIR, bits=(13, 12))
    assert "factored" not in al.kernels(m)
    if device.type == "cpu":
        layer, x = al.ApproxLinear(512, 512, multiplier=m).eval(), torch.randn(300, 512)
        al.calibrate(layer, [x])
        layer.freeze()
        with torch.no_grad():
            outputs = [(layer(x), _C.last_choice().plan.kernel) for _ in range(5)]
        assert (outputs[0][1], outputs[-1][1]) == ("tiled", "factored")
        assert torch.equal(outputs[0][0], outputs[-1][0])
    else:
        x, w = plans.codes(m, 0, 70, 33), plans.codes(m, 1, 50, 33)
        x[0, 0], w[0, 0] = 2741, -1357
        expected, x, w = reference.int_linear(x, w, m), x.to(device), w.to(device)
        plans.assert_every_plan(lambda: int_linear(x, w, m, None, torch.int64), expected, device)

    def never(*arguments):
        raise AssertionError("the proof was not kept")

    monkeypatch.setattr(low_rank, "_counterexamples", never)
    for again in (m, al.load(ONE_ODD_PAIR, bits=(13, 12))):
        assert_factored(again, np.arange(2738, 2744), np.arange(-1360, -1354))


def test_forcing_the_factored_kernel_makes_the_proof(tmp_path, monkeypatch):
    monkeypatch.setenv("APPROX_LINEAR_CACHE", str(tmp_path))
    m = al.load(ONE_ODD_PAIR.replace("2741", "2742"), bits=(13, 12))
    x, w = torch.tensor([[2742]]), torch.tensor([[-1357]])
    assert "factored" not in al.kernels(m)
    assert int_linear(x, w, m, "factored", torch.int64) == m(x, w) != x * w


def test_a_damaged_proof_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("APPROX_LINEAR_CACHE", str(tmp_path))
    source = "int32_t low_bits_off(int16_t x, int8_t w) { return (x & ~3) * w; }"
    assert al.load(source, bits=(10, 8)).terms == 1
    (entry,) = tmp_path.rglob("*.npz")
    entry.write_bytes(entry.read_bytes()[:100])
    assert al.load(source, bits=(10, 8)).terms == 1


@pytest.mark.parametrize(
    "limbs", ["shift0=32 terms0=1", "terms0=129", "terms1=1", "shift0=8 terms0=1 shift1=8 terms1=1"]
)
def test_a_spec_with_impossible_limbs_is_refused(limbs):
    assert _C.terms("family=3 x_bits=12 terms0=1 shift1=8 terms1=2") == 3
    with pytest.raises(ValueError, match="does not come from this build"):
        _C.terms(f"family=3 x_bits=12 {limbs}")
