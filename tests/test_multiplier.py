"""Multiplier: construction, products, value semantics and the errors for bad input."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import approx_linear as al
from approx_linear.multipliers import state
from approx_linear.multipliers.headers import read_header, write_header

from_table, from_function = al.Multiplier.from_table, al.Multiplier.from_function


def random_table(shape=(256, 256), seed=0):
    return np.random.default_rng(seed).integers(-(2**31), 2**31, shape)


def test_a_signed_table_is_indexed_by_bit_pattern(device):
    table = random_table((8, 32))
    m = from_table(table, signed=True)
    x, w = torch.tensor([[-4], [-1], [3]], device=device), torch.tensor([-16, 0, 15], device=device)
    assert (m.bits, m.signed, m.is_float) == ((3, 5), True, False)
    assert m(x, w).device == device
    assert m(x, w).tolist() == table[np.ix_([4, 7, 3], [16, 0, 15])].tolist()
    assert m(x, 2).tolist() == table[[4, 7, 3], 2:3].tolist()
    assert m.table().tolist() == table.tolist()


@pytest.mark.parametrize(
    "operand",
    [200, [200], np.array([0, 200])[:0:-1], np.uint8(200), torch.tensor(200, dtype=torch.uint8)],
)
def test_operands_of_any_integer_type(operand):
    products = al.multiplier("exact_uint8")(operand, operand)
    assert products.dtype == torch.int64
    assert products.item() == 40000


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda table: table.astype(">u2"),
        lambda table: table.astype(np.float16),
        torch.tensor,
        lambda table: torch.tensor(table, dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_tables_of_any_type(convert):
    table = np.arange(32).reshape(4, 8)
    assert from_table(convert(table), signed=False).table().tolist() == table.tolist()


def test_the_whole_int32_range_is_allowed():
    table = np.full((4, 4), 2**31 - 1)
    table[1, 2] = -(2**31)
    m = from_table(table, signed=False)
    assert m([0, 1], 2).tolist() == [2**31 - 1, -(2**31)]
    assert m.metrics().wce == 2**31 + 2


@pytest.mark.parametrize("signed", [True, False])
def test_a_function_is_called_on_int64_values(signed):
    def function(x, w):
        assert x.dtype == w.dtype == torch.int64
        x *= 100  # The operands are the function's own to change.
        return x + w

    m = from_function(function, bits=(3, 5), signed=signed)
    assert m.bits == (3, 5)
    assert m(-4, -16) == -416 if signed else m(7, 31) == 731


def test_a_function_may_return_an_array_or_a_constant():
    assert from_function(np.vectorize(lambda x, w: max(x, w)), bits=4)(-3, 2) == 2
    assert from_function(lambda x, w: 0) == from_table(np.zeros((256, 256)), signed=True)


def test_metrics_of_two_known_errors():
    table = np.outer(range(4), range(4))
    table[3, 3] -= 2
    table[0, 1] += 6
    assert from_table(table, signed=False).metrics() == al.Metrics(
        mae=8 / 16, wce=6, ep=2 / 16, mre=2 / 9 / 9, mse=40 / 16, bias=4 / 16
    )


def test_swapped_exchanges_the_operands_and_keeps_the_costs():
    m = from_table(random_table((4, 16)), signed=True, name="mine", power_mw=0.3)
    swapped = m.swapped()
    assert (swapped.bits, swapped.name, swapped.power_mw) == ((4, 2), "mine (swapped)", 0.3)
    assert swapped(-7, 1) == m(1, -7)
    assert (swapped.swapped(), swapped.swapped().name) == (m, "mine")


def test_replace_changes_only_what_is_given():
    m = al.multiplier("mitchell").replace(power_mw=0.2, area_um2=300).replace(name="mine")
    assert (m.name, m.power_mw, m.area_um2, m.delay_ns) == ("mine", 0.2, 300.0, None)
    assert m == al.multiplier("mitchell")
    assert repr(m) == "Multiplier('mine', signed 8x8)"


def test_equality_follows_the_products_alone():
    table = random_table((4, 16))
    m = from_table(table, signed=True, name="one")
    assert len({m, from_table(table, signed=True, name="other", power_mw=1)}) == 1
    assert m != from_table(table, signed=False)
    assert m != from_table(table.reshape(8, 8), signed=True)
    assert m != "one"
    table[3, 15] ^= 1
    assert m != from_table(table, signed=True)
    assert from_function(torch.mul) == al.multiplier("exact_int8")


def test_nothing_changes_a_multiplier():
    table = np.ones((4, 4), dtype=np.int32)
    m = from_table(table, signed=False)
    table += 1
    m.table().zero_()
    assert m.table().eq(1).all()
    for attribute in ("name", "signed", "other"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(m, attribute, 1)
    assert copy.deepcopy(m) is m


@pytest.mark.parametrize("name", ["exact", "drum:bits=8x5,signed=false"])
def test_a_pickle_keeps_everything_but_the_caches(name, device):
    m = al.multiplier(name).replace(delay_ns=1.5)
    before = pickle.dumps(m)
    loaded = pickle.loads(before)
    assert (loaded, loaded.name, loaded.delay_ns, loaded.bits) == (m, name, 1.5, m.bits)
    loaded._native(device)
    assert len(pickle.dumps(loaded)) < len(before) + 100


def test_a_pickle_from_a_newer_release_is_refused():
    with pytest.raises(ValueError, match="format 3.*upgrade"):
        object.__new__(al.Multiplier).__setstate__((3, {}))


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.device("meta"), FakeTensorMode]
)
def test_the_native_form_is_an_ordinary_tensor_wherever_it_is_first_made(context, device):
    m = from_function(lambda x, w: x * w + 1, bits=4)
    with context():
        data, _ = m._native(device)
    assert (type(data), data.device, data.dtype) == (torch.Tensor, device, torch.uint8)
    assert not data.is_inference()
    assert m._native(torch.device(device.type))[0] is data


def test_construction_ignores_the_default_device():
    with torch.device("meta"):
        m = from_function(torch.mul, bits=5)
        table = m.table()
    assert table[31, 2] == -2


def test_terms():
    assert al.multiplier("exact_int8").terms == 1
    assert al.multiplier("exact").terms is None
    assert from_table(random_table(), signed=True).terms is None


def with_cell(value):
    table = np.zeros((4, 4))
    table[2, 3] = value
    return table


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        (np.zeros(256), ValueError, r"shape \(256,\)"),
        (np.zeros((255, 256)), ValueError, r"shape \(255, 256\).*power of two"),
        (np.zeros((2, 4)), ValueError, "from 4 to"),
        (torch.zeros(()).expand(2**30, 2**30), ValueError, "shape"),
        ([[0] * 4] * 3 + [[0] * 3], ValueError, "rows differ in length"),
        (np.zeros((4, 4), dtype=bool), TypeError, "dtype bool"),
        (with_cell(1.5), ValueError, r"1.5 at \[2, 3\].*whole number"),
        (with_cell(np.nan), ValueError, r"nan at \[2, 3\]"),
        (with_cell(2**31), ValueError, r"2147483648 at \[2, 3\]"),
        (with_cell(2**31).astype(np.float32), ValueError, "2147483648"),
        (with_cell(-(2**31) - 1).astype(np.int64), ValueError, "-2147483649"),
    ],
)
def test_a_bad_table_is_refused(table, error, message):
    with pytest.raises(error, match=message):
        from_table(table, signed=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_function(torch.mul, bits=32), ValueError, "32; choose widths from 2"),
        (lambda: from_function(torch.mul, bits=(8, 8, 8)), TypeError, r"\(8, 8, 8\)"),
        (lambda: from_function(torch.mul, signed="no"), TypeError, "'no'; pass True or False"),
        (lambda: from_function("drum"), TypeError, "str; pass a function"),
        (lambda: from_function(lambda x, w: max(x, w)), TypeError, "numpy.vectorize"),
        (lambda: from_function(lambda x, w: x[0]), ValueError, r"\(256,\); return one product"),
        (lambda: from_function(lambda x, w: None), ValueError, "NoneType"),
        (lambda: from_function(lambda x, w: x * w / 2), ValueError, "0.5 at"),
        (lambda: from_function(torch.mul, power_mw=-1), ValueError, "power_mw is -1"),
        (lambda: from_function(torch.mul, area_um2="3"), TypeError, "area_um2 is '3'"),
        (lambda: al.Multiplier("drum"), TypeError, "call approx_linear.multiplier"),
        (lambda: al.multiplier("drum")(128, 1), ValueError, "x holds 128.*-128 to 127"),
        (lambda: al.multiplier("exact_uint4")(1, [3, -1]), ValueError, "w holds -1.*0 to 15"),
        (lambda: al.multiplier("drum")(1.0, 1), TypeError, "float32; pass integer codes"),
    ],
)
def test_a_bad_argument_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("drum:bits=16", {"parameters": {}}),
        ("mitchell:bits=16", {"bits": [8, 8]}),
        ("lmul", {"format": ["float16", 3, "no"]}),
        ("exact", {"power_mw": 10**400}),
    ],
)
def test_a_header_that_describes_no_multiplier_is_refused(name, damage):
    fields = read_header(state.to_state(al.multiplier(name))["header"], 1, "it")
    with pytest.raises((TypeError, ValueError), match="save it again|True or False"):
        state.from_state({"header": write_header(1, fields | damage)})
