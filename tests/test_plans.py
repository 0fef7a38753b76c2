"""Kernel choice, on devices that are only described."""

import itertools

import pytest
import torch
from plans import HOSTILE, hostile

import approx_linear as al
from approx_linear import _C

GPUS = {
    "hopper": _C.Device(True, 132, capability=90, shared_bytes=227 << 10),
    "ampere": _C.Device(True, 108, capability=80, shared_bytes=163 << 10),
    "ada": _C.Device(True, 128, capability=89, shared_bytes=99 << 10),
    "blackwell": _C.Device(True, 148, capability=100, shared_bytes=227 << 10),
}
ISAS = ["portable", "avx2", "avx512", "amx"]
CPUS = {name: _C.Device(False, 8, getattr(_C.Isa, name)) for name in ISAS}
DEVICES = GPUS | CPUS

ONE_ROW = _C.Shape(rows=1, columns=4096, channels=4096)
SQUARE = _C.Shape(rows=4096, columns=4096, channels=4096)
TRANSFORMER = _C.Shape(rows=12_608, columns=3072, channels=768, is_scaled=True)
WINDOW = {"taps": 9, "can_swap": False, "is_scaled": True}
CONVOLUTION = _C.Shape(rows=64 * 28 * 28, columns=128, channels=128, **WINDOW)
DEPTHWISE = _C.Shape(groups=96, rows=64 * 56 * 56, **WINDOW)
LARGE = [SQUARE, TRANSFORMER, CONVOLUTION]
SHAPES = [_C.Shape(), ONE_ROW, DEPTHWISE, *LARGE]


def plans(shape, name, device):
    m = hostile(name) if name in HOSTILE else al.multiplier(name)
    return _C.plans(shape, m._native(torch.device("cpu"))[1], device)


def facts(plan):
    """The words of a plan's description, with the numbers of those that have one."""
    pairs = (word.partition("=") for word in repr(plan).split())
    return {key: int(value or 1) for key, _, value in pairs}


def every_plan(device, shapes=SHAPES):
    for shape, name in itertools.product(shapes, HOSTILE):
        yield from map(facts, plans(shape, name, device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "kernel"),
    [("exact_int8", "factored"), ("one_term", "factored"), ("random_unsigned", "panel")],
)
def test_large_products_take_the_factors_or_else_a_panel(name, kernel, device):
    # Without vector instructions, the two are close.
    allowed = {kernel, "panel"} if device == "portable" else {kernel}
    assert {plans(shape, name, DEVICES[device])[0].kernel for shape in LARGE} <= allowed


@pytest.mark.parametrize("gpu", GPUS)
def test_four_terms_run_on_tensor_cores(gpu):
    assert {plans(shape, "four_terms", GPUS[gpu])[0].kernel for shape in LARGE} == {"factored"}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ["four_terms", "random_unsigned"])
def test_a_few_outputs_take_the_reduce_kernel(name, gpu):
    assert plans(_C.Shape(columns=10, channels=512), name, GPUS[gpu])[0].kernel == "reduce"


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ["four_terms", "random_unsigned"])
def test_one_row_is_never_a_tile_of_its_own(name, gpu):
    assert facts(plans(ONE_ROW, name, GPUS[gpu])[0]).keys() & {"reduce", "swapped"}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ["four_terms", "random_unsigned"])
def test_a_depthwise_convolution_takes_the_direct_kernel(name, gpu):
    assert plans(DEPTHWISE, name, GPUS[gpu])[0].kernel == "direct"


@pytest.mark.parametrize("device", DEVICES)
def test_the_kernels_on_offer_depend_on_the_multiplier_alone(device):
    offers = {
        "exact": {"reduce"},
        "random_signed": {"reduce", "direct", "panel"},
        "nine_terms": {"reduce", "direct", "panel", "factored"},
    }
    for shape, (name, kernels) in itertools.product(SHAPES, offers.items()):
        found = plans(shape, name, DEVICES[device])
        assert {plan.kernel for plan in found} == kernels
        seconds = [plan.seconds for plan in found]
        assert seconds == sorted(seconds)
        assert 0 < seconds[0] < torch.inf


@pytest.mark.parametrize("gpu", GPUS)
def test_only_hopper_gets_wgmma(gpu):
    for plan in every_plan(GPUS[gpu]):
        has_terms = "factored" in plan or "residual" in plan
        assert ("wgmma" in plan) == (has_terms and gpu == "hopper"), plan


@pytest.mark.parametrize(
    ("gpu", "holders"),
    [
        ("hopper", {"reduce", "residual", "panel"}),
        ("ampere", {"reduce", "residual"}),  # 16-bit entries and their panels pass 163 KiB.
        ("ada", set()),
    ],
)
def test_a_table_goes_to_shared_memory_only_where_it_fits(gpu, holders):
    shared = [plan for plan in every_plan(GPUS[gpu]) if "shared_table" in plan]
    assert {"residual" if "residual" in plan else next(iter(plan)) for plan in shared} == holders


@pytest.mark.parametrize("gpu", GPUS)
def test_a_window_is_never_swapped(gpu):
    assert not any("swapped" in plan for plan in every_plan(GPUS[gpu], [CONVOLUTION, DEPTHWISE]))


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("depth", [70_001, 2**24, 2**30])
def test_a_long_sum_is_cut_to_fit_32_bits_the_grid_and_the_memory(depth, gpu):
    shape = _C.Shape(channels=depth, has_int64_sums=True)
    for plan in plans(shape, "nine_terms", GPUS[gpu]):
        splits, rounds = facts(plan).get("splits", 1), facts(plan).get("rounds", 1)
        largest = {"panel": 2**16 - 1, "factored": 9 * 128 * 128}.get(plan.kernel, 0)
        assert depth / splits / rounds * largest < 2**31, plan
        assert splits <= 65_535, plan
        assert plan.scratch_bytes <= 512 << 20, plan


@pytest.mark.parametrize("isa", ISAS)
def test_a_cpu_gets_no_instructions_that_it_lacks(isa):
    used = {word for plan in every_plan(CPUS[isa]) for word in plan if word in ISAS}
    assert used == set(ISAS[1 : ISAS.index(isa) + 1])


def test_an_empty_shape_is_refused():
    with pytest.raises(ValueError, match="is 0; make each at least 1"):
        plans(_C.Shape(rows=0), "exact_int8", GPUS["hopper"])


@pytest.mark.parametrize("gpu", GPUS)
def test_the_cost_of_a_large_product_follows_its_terms(gpu):
    one, four, nine = (
        plans(SQUARE, n, GPUS[gpu])[0] for n in ("one_term", "four_terms", "nine_terms")
    )
    assert "dense" in facts(nine)
    assert one.seconds < 0.4 * four.seconds


def test_narrow_floats_alone_have_terms():
    def kernels(name):
        return {plan.kernel for plan in plans(_C.Shape(code_bytes=4), name, GPUS["hopper"])}

    assert "factored" in kernels("lmul:format=e4m3") & kernels("float_truncated")
    assert "factored" not in kernels("lmul") | kernels("float_truncated:format=float32,mantissa=8")


@pytest.mark.parametrize("name", ["four_terms", "random_signed", "exact_int16", "lmul:format=e4m3"])
def test_a_turing_gpu_gets_the_plain_kernels(name):
    turing = _C.Device(True, 40, capability=75, shared_bytes=64 << 10)
    found = plans(SQUARE, name, turing)
    assert {"reduce", "direct"} <= {plan.kernel for plan in found} <= {"reduce", "direct", "tiled"}
    assert not any("shared_table" in facts(plan) for plan in found)
