"""The built-in multipliers against bit-level definitions and published figures."""

import itertools
import pickle
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

import approx_linear as al
from approx_linear._C import Formula, FormulaKind
from approx_linear.multipliers import state

every_sign = pytest.mark.parametrize(
    "signs",
    [(True, True), (False, False), (False, True), (True, False)],
    ids=["ss", "uu", "us", "su"],
)


def array_product(x, w, bits, signs, omitted):
    """Adds the partial-product bits one by one. The top bit of a signed operand weighs negative."""
    total = 0 * x
    for i, j in itertools.product(range(bits[0]), range(bits[1])):
        negative = (signs[0] and i == bits[0] - 1) != (signs[1] and j == bits[1] - 1)
        if not omitted(row=j, column=i + j):
            total += ((x >> i) & (w >> j) & 1) * (-1 if negative else 1) * 2 ** (i + j)
    return total


def mitchell(a, b):
    if a == 0 or b == 0:
        return 0
    logarithm = sum(v.bit_length() - 2 + Fraction(v, 2 ** (v.bit_length() - 1)) for v in (a, b))
    whole, fraction = divmod(logarithm, 1)
    return 2**whole * (1 + fraction)


def drum(a, b, k):
    def shorten(value):
        digits = f"{value:b}"
        return (
            value if len(digits) <= k else int((digits[: k - 1] + "1").ljust(len(digits), "0"), 2)
        )

    return shorten(a) * shorten(b)


def kulkarni(a, b):
    total = 0
    for i, j in itertools.product(range(0, a.bit_length(), 2), range(0, b.bit_length(), 2)):
        a0, a1, b0, b1 = (a >> i) & 1, (a >> i + 1) & 1, (b >> j) & 1, (b >> j + 1) & 1
        block = (a0 & b0) | ((a1 & b0) | (a0 & b1)) << 1 | (a1 & b1) << 2
        total += block << (i + j)
    return total


def sign_magnitude(unsigned):
    return lambda x, w: unsigned(abs(x), abs(w)) * (-1 if (x < 0) != (w < 0) else 1)


def values(bits, signed):
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1)) if signed else range(2**bits)


def sample_pairs(bits, signs):
    """Every pair of narrow operands; of wide ones, the extremes and a seeded sample."""
    xs, ws = map(values, bits, signs)
    if sum(bits) <= 10:
        return list(itertools.product(xs, ws))
    rng = random.Random(0)
    corners = itertools.product(*([v[0], v[1], 0, 1, v[-1]] for v in (xs, ws)))
    return [*corners, *((rng.choice(xs), rng.choice(ws)) for _ in range(2000))]


def builtin(family, parameters, bits, signs):
    return al.multiplier(f"{family}:{parameters},bits={bits[0]}x{bits[1]},signed={signs}")


@every_sign
@pytest.mark.parametrize("bits", [(8, 8), (3, 7), (7, 4)])
@pytest.mark.parametrize(
    ("family", "parameters", "omitted"),
    [
        ("exact", "", lambda row, column: False),
        ("truncated", "columns=3", lambda row, column: column < 3),
        ("truncated", "columns=9", lambda row, column: column < 9),
        ("perforated", "rows=3", lambda row, column: row < 3),
        ("perforated", "first_row=2,rows=2", lambda row, column: row in (2, 3)),
        ("broken_array", "rows=2,columns=5", lambda row, column: row < 2 or column < 5),
    ],
)
def test_arrays_omit_the_stated_bits(family, parameters, omitted, bits, signs):
    x, w = torch.cartesian_prod(*map(torch.tensor, map(values, bits, signs))).T
    m = builtin(family, parameters, bits, signs)
    assert (m.bits, m.signs, m.signed) == (bits, signs, any(signs))
    assert torch.equal(m(x, w), array_product(x, w, bits, signs, omitted))


@every_sign
@pytest.mark.parametrize("bits", [(8, 8), (5, 5), (2, 8), (7, 3)])
@pytest.mark.parametrize(
    ("family", "parameters", "definition"),
    [
        ("mitchell", "", mitchell),
        ("drum", "k=2", lambda a, b: drum(a, b, 2)),
        ("drum", "k=4", lambda a, b: drum(a, b, 4)),
        ("kulkarni", "", kulkarni),
    ],
)
def test_magnitude_circuits_follow_their_definitions(family, parameters, definition, bits, signs):
    pairs = sample_pairs(bits, signs)
    products = builtin(family, parameters, bits, signs)(*torch.tensor(pairs).T)
    assert products.tolist() == [sign_magnitude(definition)(x, w) for x, w in pairs]


@every_sign
@pytest.mark.parametrize("bits", [(16, 16), (16, 9)])
def test_formulas_hold_at_16_bits(bits, signs):
    pairs = sample_pairs(bits, signs)
    x, w = np.array(pairs).T
    for formula, definition in [
        (Formula(FormulaKind.mitchell, bits, signs), mitchell),
        (Formula(FormulaKind.drum, bits, signs, k=6), lambda a, b: drum(a, b, 6)),
        (Formula(FormulaKind.kulkarni, bits, signs), kulkarni),
    ]:
        assert formula(x, w).tolist() == [sign_magnitude(definition)(*pair) for pair in pairs]
    for rows, columns in [(0, 0), (3, 11), (0, sum(bits) - 2), (bits[1], 0)]:
        formula = Formula(FormulaKind.array, bits, signs, rows=rows, columns=columns)
        expected = array_product(
            x, w, bits, signs, lambda row, column, r=rows, c=columns: row < r or column < c
        )
        assert (formula(x, w) == expected).all()


def relative_errors(name):
    m = al.multiplier(name)
    x, w = torch.cartesian_prod(*(torch.arange(1, 2**width) for width in m.bits)).T
    return m(x, w).double() / (x * w) - 1


def test_mitchell_is_low_by_at_most_a_ninth():
    errors = relative_errors("mitchell:signed=false")
    assert errors.max() == 0
    assert errors.min() == pytest.approx(-1 / 9)


@pytest.mark.parametrize(("bits", "probability"), [(2, 0.0625), (4, 0.19), (8, 0.46)])
def test_kulkarni_has_its_published_errors(bits, probability):
    name = f"kulkarni:bits={bits},signed=false"
    assert al.multiplier(name).metrics().ep == pytest.approx(probability, rel=0.02)
    assert relative_errors(name).min() == pytest.approx(-0.2222, abs=1e-4)


@pytest.mark.parametrize(("k", "percent"), [(3, 11.90), (4, 5.89), (5, 2.94), (6, 1.47), (7, 0.73)])
def test_drum_has_its_published_mean_error_at_16_bits(k, percent):
    x, w = np.random.default_rng(0).integers(1, 2**16, (2, 200_000))
    errors = Formula(FormulaKind.drum, (16, 16), (False, False), k=k)(x, w) / (x * w) - 1
    assert 100 * np.abs(errors).mean() == pytest.approx(percent, rel=0.01)


@pytest.mark.parametrize(
    ("circuit", "name"),
    [
        ("mul8s_1KV8", "exact_int8"),
        ("mul8u_1JFF", "exact_uint8"),
        ("mul8s_1KVA", "truncated:columns=2"),
        ("mul8s_1KX2", "truncated:columns=4"),
        ("mul8s_1KTY", "perforated:rows=3"),
        ("mul8s_1KVL", "broken_array:rows=2,columns=5"),
    ],
)
def test_arrays_equal_the_published_circuits_of_their_design(circuits, circuit, name):
    assert al.multiplier(name).swapped() == circuits[circuit]


def test_metrics_match_the_published_figures(published_circuits):
    assert len(published_circuits) == 49
    for name, circuit in published_circuits.items():
        got = circuit.multiplier.metrics()
        measured = {"mae": got.mae, "wce": got.wce, "mse": got.mse}
        measured |= {"ep_percent": 100 * got.ep, "mre_percent": 100 * got.mre}
        for column, value in measured.items():
            printed = circuit.figures[column]
            last_digit = 10.0 ** -len(printed.partition(".")[2])
            # Figures are rounded to their last digit, one is cut off there, and the largest mean
            # squares are printed to about eight digits.
            allowed = last_digit * (1 if (name, column) == ("mul8s_1KRC", "mae") else 0.5001)
            assert value == pytest.approx(float(printed), abs=allowed, rel=1e-7), (name, column)


def test_exact_is_float_multiplication():
    m = al.multiplier("exact")
    x, w = torch.tensor([[0.1], [-3.5]], dtype=torch.float64), torch.tensor([2.25, 1e-3])
    assert m.is_float
    assert torch.equal(m(x, w), x * w)
    assert m.swapped() == m != al.multiplier("exact_int8")
    assert m.metrics().wce == 0
    with pytest.raises(ValueError, match="no table.*exact_int8"):
        m.table()


@pytest.mark.parametrize(
    ("name", "same"),
    [
        ("exact_int8", "exact:bits=8"),
        ("exact_uint4", "exact:bits=4,signed=false"),
        ("exact_int8", "truncated:columns=0"),
        ("exact_int8", "drum:k=8"),
        ("drum", " DRUM: k = 4, bits=8x8, signed=True "),
        ("drum:bits=3", "exact_int3"),
        ("broken_array:rows=0", "truncated"),
    ],
)
def test_spellings_of_one_multiplier(name, same):
    assert al.multiplier(name) == al.multiplier(same)


def test_a_name_is_built_once_and_a_multiplier_passes_through():
    m = al.multiplier("drum:k=3")
    assert m.name == "drum:k=3"
    assert al.multiplier("drum:k=3") is m
    assert al.multiplier(m) is m


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mitchel", "'mitchel'; did you mean 'mitchell'"),
        ("", "The built-ins are .*broken_array"),
        ("truncated:colums=3", "'colums'; did you mean 'columns'"),
        ("mitchell:k=3", "no parameter 'k'.*bits, signed"),
        ("drum:4", "'4'; write key=value"),
        ("drum:k=3,k=4", "sets k twice"),
        ("drum:k=1", "sets k to 1; .* from 2 to 8"),
        ("drum:k=2.5", "sets k to 2.5; .*whole number"),
        ("truncated:columns=16", "from 0 to 15"),
        ("perforated:first_row=6,rows=3", "sets rows to 3; .* from 0 to 2"),
        ("drum:signed=maybe", "true or false"),
        ("drum:bits=8x", "such as 8x4"),
        ("drum:bits=8x1", r"\(8, 1\); choose widths from 2"),
        ("exact_int32", "32; choose widths"),
    ],
)
def test_a_bad_name_says_what_to_write(name, message):
    with pytest.raises(ValueError, match=message):
        al.multiplier(name)


def test_a_table_in_place_of_a_name_points_to_from_table():
    with pytest.raises(TypeError, match="Tensor.*from_table"):
        al.multiplier(torch.zeros(4, 4))


@pytest.mark.parametrize("bits", [(8, 8), (8, 4), (12, 8), (16, 16)])
def test_mixed_signs_are_named_swapped_and_stored(bits):
    m = al.multiplier(f"exact_uint{bits[0]}xint{bits[1]}")
    assert repr(m).endswith(f"unsigned x signed {bits[0]}x{bits[1]})")
    largest, least = 2 ** bits[0] - 1, -(2 ** (bits[1] - 1))
    assert m(largest, least) == m.swapped()(least, largest) == largest * least
    assert m.swapped().signs == (True, False)
    assert m not in [builtin("exact", "", bits, signs) for signs in (True, False, (True, False))]
    assert pickle.loads(pickle.dumps(m)) == m == state.from_state(state.to_state(m))
    with pytest.raises(ValueError, match="x holds -1"):
        m(-1, 1)


def test_mixed_signs_need_no_more_terms_than_equal_ones():
    for family in ("exact", "truncated", "perforated", "kulkarni"):
        equal = max(builtin(family, "", (8, 8), signed).terms for signed in (True, False))
        for signs in ((False, True), (True, False)):
            assert builtin(family, "", (8, 8), signs).terms <= equal
