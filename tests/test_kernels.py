"""Raw sums: every plan of every kernel against the reference."""

import functools
import subprocess
import sys

import pytest
import torch
from plans import HOSTILE, assert_every_plan, codes, every_plan, hostile

import approx_linear as al
from approx_linear import reference
from approx_linear.functional import int_linear

TYPICAL = ["random_unsigned", "four_terms", "nine_terms", "residual_signed"]


def check(x, w, m, device, out_dtype=None, **caps):
    x, w = x.to(device), w.to(device)
    fits = x.shape[-1] * int(m.table().abs().max()) < 2**31
    out_dtype = out_dtype or (torch.int32 if fits else torch.int64)
    expected = reference.int_linear(x, w, m).to(out_dtype)
    assert_every_plan(lambda: int_linear(x, w, m, out_dtype=out_dtype), expected, device, **caps)


def check_shape(rows, columns, depth, m, device, **options):
    check(codes(m, 0, rows, depth), codes(m, 1, columns, depth), m, device, **options)


@pytest.mark.parametrize("name", HOSTILE)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (37, 19, 33), (131, 70, 257)], ids=str)
def test_hostile_tables(name, shape, device):
    check_shape(*shape, hostile(name), device)


@pytest.mark.parametrize("name", TYPICAL)
@pytest.mark.parametrize("depth", [3, 64, 1000, 1025, 5000, 9001])
def test_any_depth(name, depth, device):
    check_shape(2, 3, depth, hostile(name), device)


@pytest.mark.parametrize("name", TYPICAL)
@pytest.mark.parametrize("shape", [(4500, 9, 40), (5, 4100, 24), (2300, 140, 16)], ids=str)
def test_many_tiles(name, shape, device):
    check_shape(*shape, hostile(name), device)


@pytest.mark.not_under("racecheck", reason="takes minutes")
def test_the_hostile_tables_reach_every_path(device):
    @functools.cache
    def plans(name):
        m = hostile(name)
        x, w = (codes(m, operand, 40, 600).to(device) for operand in (0, 1))
        return " ".join(plan for plan, _ in every_plan(lambda: int_linear(x, w, m), device, 1))

    terms = [hostile(f"{count}_terms").terms for count in ("no", "two", "four", "nine")]
    assert [hostile("one_term").terms, *terms] == [1, 0, 2, 4, 9]
    assert all(
        kernel in plans("four_terms") for kernel in ("reduce", "panel", "factored", "direct")
    )
    if device.type == "cuda":
        assert all(word in plans("four_terms") for word in ("swapped", "splits", "shared_table"))
        assert "residual" in plans("residual_signed")
        assert "residual" in plans("residual_unsigned")
        assert "residual" in plans("residual_mixed")


def test_published_circuits(circuits, device):
    assert len(circuits) == 49
    for m in circuits.values():
        check_shape(35, 21, 131, m, device)


def test_every_pair_of_codes(device):
    for m in map(hostile, TYPICAL):
        every = torch.arange(256).to(torch.int8 if m.signed else torch.uint8)[:, None].to(device)
        expected = m.table().int()
        assert_every_plan(lambda: int_linear(every, every, m), expected, device)  # noqa: B023


@pytest.mark.parametrize(
    ("name", "x", "w"),
    [("exact_uint8", 255, 255), ("exact_int8", -128, -128), ("exact_int8", 127, -128)],
)
@pytest.mark.parametrize("depth", [4097, 140_000])
def test_extreme_codes_neither_round_saturate_nor_wrap(name, x, w, depth, device):
    dtype = torch.uint8 if x == 255 else torch.int8
    xs, ws = (torch.full((2, depth), code, dtype=dtype, device=device) for code in (x, w))
    out_dtype = torch.int32 if depth == 4097 else torch.int64
    expected = torch.full((2, 2), depth * x * w, dtype=out_dtype)
    assert_every_plan(lambda: int_linear(xs, ws, name, out_dtype=out_dtype), expected, device)


@pytest.mark.parametrize("name", [*TYPICAL, "any_int32"])
def test_wide_sums(name, device):
    check_shape(2, 3, 70_001, hostile(name), device, out_dtype=torch.int64)


def test_overflow_is_refused_from_the_first_depth_that_can(device):
    x = torch.full((1, 33_026), 255, dtype=torch.uint8, device=device)
    assert int_linear(x[:, 1:], x[:, 1:], "exact_uint8").item() == 33_025 * 255 * 255
    with pytest.raises(ValueError, match=r"33026.*torch\.int64"):
        int_linear(x, x, "exact_uint8")


VIEWS = {
    "transposed": lambda t: t.T.contiguous().T,
    "every_other": lambda t: t.repeat_interleave(2, dim=1)[:, ::2],
    "row_gaps": lambda t: t.repeat(1, 2)[:, : t.shape[1]],
    "misaligned": lambda t: torch.cat([t[0, :1], t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides(view, device):
    m = hostile("nine_terms")
    x, w = (VIEWS[view](codes(m, side, 21, 48).to(device)) for side in (0, 1))
    check(x, w, m, device)


@pytest.mark.parametrize("name", TYPICAL)
@pytest.mark.parametrize(
    "batches", [((3,), (3,)), ((2, 3), ()), ((), (3,)), ((2, 1), (1, 3))], ids=str
)
def test_batches_broadcast(name, batches, device):
    m = hostile(name)
    check(codes(m, 0, *batches[0], 9, 160), codes(m, 1, *batches[1], 5, 160), m, device)


@pytest.mark.parametrize("most_bytes", [1, 100, 5000])
def test_batches_that_broadcast_both_ways_are_copied_in_parts(most_bytes, device, monkeypatch):
    monkeypatch.setattr("approx_linear.functional.raw._MOST_COPIED_BYTES", most_bytes)
    m = hostile("four_terms")
    x, w = codes(m, 0, 3, 1, 9, 160).to(device), codes(m, 1, 1, 2, 5, 160).to(device)
    assert torch.equal(int_linear(x, w, m).long(), reference.int_linear(x, w, m))


@pytest.mark.parametrize("name", TYPICAL)
@pytest.mark.parametrize("shape", [(300, 270, 150), (3, 2, 3000)], ids=str)
def test_slices_of_a_product_that_passes_the_memory_limit(name, shape, device):
    check_shape(*shape, hostile(name), device, scratch_bytes=100_000)


@pytest.mark.parametrize("shape", [(0, 4, 5), (3, 0, 5), (3, 4, 0)], ids=str)
def test_empty(shape, device):
    m = hostile("random_signed")
    x, w = codes(m, 0, shape[0], shape[2]), codes(m, 1, shape[1], shape[2])
    assert torch.equal(
        int_linear(x.to(device), w.to(device), m).cpu(), torch.zeros(shape[:2]).int()
    )


def test_a_kernel_can_be_forced(device):
    m = hostile("four_terms")
    x = codes(m, 0, 4, 8).to(device)
    for kernel in al.kernels(m, device):
        int_linear(x, x, m, kernel)
        assert al._C.last_choice().plan.kernel == kernel
    assert "factored" not in al.kernels(hostile("random_signed"), device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 5, dtype=torch.int8)}, r"\[2, 5\] has 5 features.*takes 4"),
        ({"x": torch.zeros((), dtype=torch.int8)}, r"shape \[\]"),
        ({"w": torch.zeros(4, dtype=torch.int8)}, r"weight \[4\]"),
        ({"x": torch.zeros(2, 4, dtype=torch.uint8)}, r"torch.uint8.*signed.*to\(torch.int8\)"),
        ({"w": torch.zeros(3, 4)}, r"weight is torch.float32"),
        ({"multiplier": "exact"}, "multiplies floats"),
        ({"multiplier": "exact_int4"}, "holds 9.*-8 to 7"),
        ({"kernel": "fast"}, "'fast'.*panel"),
        ({"kernel": "factored", "multiplier": "mitchell"}, "factored kernel cannot"),
        ({"out_dtype": torch.float32}, "torch.float32.*torch.int64"),
    ],
)
def test_errors_name_the_value_and_the_remedy(change, message, device):
    nines = torch.full((3, 4), 9, dtype=torch.int8)
    arguments = {"x": nines, "w": nines, "multiplier": "exact_int8"} | change
    arguments |= {name: arguments[name].to(device) for name in "xw"}
    with pytest.raises(ValueError, match=message):
        int_linear(**arguments)


@pytest.mark.gpu
def test_operands_on_two_devices():
    x = torch.zeros(2, 2, dtype=torch.int8)
    with pytest.raises(ValueError, match="weight is on cpu but the input is on cuda:0"):
        int_linear(x.cuda(), x, "exact_int8")


@pytest.mark.gpu
def test_the_debug_switch_logs_each_launch(capfd):
    x = torch.ones(2, 16, dtype=torch.int8, device="cuda")
    al.set_debug(True)
    try:
        int_linear(x, x, "exact_int8", "factored")
    finally:
        al.set_debug(False)
    assert "factored kernel" in capfd.readouterr().err
    int_linear(x, x, "exact_int8", "factored")
    assert capfd.readouterr().err == ""


AFTER_A_FAULT = """
import contextlib, torch, approx_linear as al
x = torch.ones(2, 16, dtype=torch.int8, device="cuda")
al.functional.int_linear(x, x, "exact_int8", "reduce")
with contextlib.suppress(RuntimeError):
    torch._assert_async(x[0, 0] == 0)
    torch.cuda.synchronize()
try:
    al.functional.int_linear(x, x, "exact_int8", "reduce")
except RuntimeError as error:
    print(error)
"""


@pytest.mark.gpu
@pytest.mark.allocator
def test_a_cuda_error_is_an_exception_that_names_the_kernel():
    """After a failed assertion, every launch of that process fails."""
    run = subprocess.run([sys.executable, "-c", AFTER_A_FAULT], capture_output=True, text=True)
    assert "CUDA error in approx_linear's reduce kernel" in run.stdout, run.stderr
