"""Extreme sizes, concurrency and memory. Those marked `large` need `--large` and 20 GiB."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from plans import HOSTILE, assert_every_plan, codes, hostile, limits

import approx_linear as al
from approx_linear import reference
from approx_linear.functional import int_linear

# Between them they take the fast kernels through zero points, offsets, passes and planes.
TABLES = ["nine_terms", "two_planes"]
WIDE = "drum:bits=12,signed=false"
PAST_32_BITS = ["exact_uint8", "any_int32", WIDE]


def named(name):
    return hostile(name) if name in HOSTILE else al.multiplier(name)


def assert_every_kernel(m, device, product, expected):
    for kernel in al.kernels(m, device):
        assert torch.equal(product(kernel), expected), kernel


@pytest.mark.parametrize("name", ["nine_terms", *PAST_32_BITS])
@pytest.mark.not_under("memcheck", "initcheck", "racecheck", reason="takes minutes")
def test_a_million_products_in_a_sum(name, device):
    m = named(name)
    x, w = codes(m, 0, 2, 1_000_003).to(device), codes(m, 1, 3, 1_000_003).to(device)
    expected = reference.int_linear(x, w, m)
    assert (expected.abs().max() > 2**32) == (name in PAST_32_BITS)
    assert_every_kernel(m, device, lambda k: int_linear(x, w, m, k, torch.int64), expected)
    x, w = x.float(), w.float() - 9
    expected = reference.linear(x, w, None, m)
    assert_every_kernel(
        m, device, lambda k: al.functional.linear(x, w, None, m, kernel=k), expected
    )


@pytest.mark.parametrize("name", [*TABLES, WIDE])
@pytest.mark.not_under("racecheck", reason="takes minutes")
def test_more_batches_than_a_grid_dimension_holds(name, device):
    m = named(name)
    x, w = codes(m, 0, 66_000, 2, 3).to(device), codes(m, 1, 66_000, 1, 3).to(device)
    expected = m(x, w).sum(-1, keepdim=True).int()
    assert_every_kernel(m, device, lambda k: int_linear(x, w, m, k), expected)


@pytest.mark.parametrize("name", ["four_terms", WIDE])
@pytest.mark.not_under("racecheck", reason="takes minutes")
def test_more_row_tiles_than_a_grid_dimension_holds(name, device):
    m = named(name)
    x, w = codes(m, 0, 66_000 * 128, 1).to(device), codes(m, 1, 1, 1).to(device)
    expected = m(x, w).int()
    assert_every_kernel(m, device, lambda k: int_linear(x, w, m, k), expected)


def fast_kernels(m, device):
    return [kernel for kernel in al.kernels(m, device) if kernel in ("panel", "factored")]


@pytest.mark.large
@pytest.mark.parametrize("large", ["x", "w", "out"])
def test_more_than_two_to_the_31_codes_or_sums(large, device):
    m, period, repeats = hostile("four_terms"), 1031, 2035
    assert period * repeats * 1024 > 2**31
    lines, depth = (1024, 4) if large == "out" else (2, 1024)
    few, many = codes(m, 0, lines, depth).to(device), codes(m, 1, period, depth).to(device)
    if large == "w":
        expected, operands = reference.int_linear(few, many, m).T, (few, many.repeat(repeats, 1))
    else:
        expected, operands = reference.int_linear(many, few, m), (many.repeat(repeats, 1), few)
    for kernel in [None, *fast_kernels(m, device)]:
        sums = int_linear(*operands, m, kernel)
        parts = (sums.T if large == "w" else sums).split(period)
        assert all(torch.equal(part.long(), expected) for part in parts), kernel
        sums.zero_()
        del sums, parts


@pytest.mark.large
def test_a_convolution_over_more_than_two_to_the_31_values(device):
    m, repeats = hostile("nine_terms"), 11_000
    images = torch.randn(3, 16, 64, 64, device=device).bfloat16()
    w = torch.randn(2, 16, 3, 3, device=device).bfloat16()
    x = images.repeat(repeats, 1, 1, 1)
    x[-1, 0, 0, 0] = images[-1, 0, 0, 0] = 9  # Only the very end holds the greatest value.
    assert x.numel() > 2**31
    geometry = ((2, 2), (1, 1))
    out = al.functional.conv2d(x, w, None, *geometry, multiplier=m)
    for first in (0, len(x) // 2, len(x) - 3):
        part = slice(first, first + 3)
        expected = reference.conv2d(
            x[part], w, None, m, *geometry, input_range=reference.ranges(images)
        )
        assert torch.equal(out[part], expected)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [3, 7, 61])
@pytest.mark.parametrize("shape", [(1, 1201, 700), (907, 3, 500), (401, 131, 77)], ids=str)
def test_no_result_depends_on_the_number_of_threads(count, shape, set_threads):
    rows, columns, depth = shape
    m = hostile("nine_terms")
    x, w = codes(m, 0, rows, depth), codes(m, 1, columns, depth)
    expected = reference.int_linear(x, w, m).int()
    floats = partial(al.functional.linear, x / 7, w / 3, None, "lmul")
    set_threads(1)
    alone = floats()
    set_threads(count)
    assert_every_plan(lambda: int_linear(x, w, m), expected, x.device)
    assert torch.equal(floats(), alone)


@pytest.mark.not_under("racecheck", reason="it loses track of launches from several threads")
def test_threads_and_streams_at_once(device):
    def work(seed):
        # Each thread also races the others to prepare a shared multiplier.
        m = shared if seed % 2 else hostile(TABLES[seed // 2 % 2])
        stream = torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext()
        with stream:
            x = torch.randn(50 + seed, 300, device=device)
            w = torch.randn(70, 300, device=device, requires_grad=True)
            layer = partial(al.functional.linear, x, w, None, m, gradient="difference")
            results = [layer(kernel=kernel) for kernel in al.kernels(m, device) * 10]
            return layer, results, [torch.autograd.grad(out.sum(), w)[0] for out in results[:4]]

    shared = al.Multiplier.from_table(hostile("four_terms").table() + 1, signed=True)
    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(work, range(6)))
    if device.type == "cuda":
        torch.cuda.synchronize()
    for layer, results, grads in outcomes:
        expected = reference.linear(*layer.args)
        assert all(torch.equal(result, expected) for result in results)
        (alone,) = torch.autograd.grad(layer().sum(), layer.args[1])
        assert all(torch.equal(grad, alone) for grad in grads)


def memory_in_use(device):
    """Resident bytes of the process, and bytes that torch has allocated on the GPU."""
    gc.collect()
    (kilobytes,) = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes), torch.cuda.memory_allocated() if device.type == "cuda" else 0


@pytest.mark.allocator
def test_ten_thousand_calls_leave_memory_flat(device):
    layer = al.ApproxLinear(64, 32, device=device, multiplier=hostile("nine_terms"))
    kernels = al.kernels(layer.multiplier, device)

    def call(count):
        for i in range(count):
            layer.kernel = kernels[i % len(kernels)]
            # A fresh input each time, so that a reference kept to any tensor would show.
            out = layer(torch.ones(8, 64, device=device))
            if i % 10 == 0:
                out.sum().backward()

    call(500)
    host, gpu = memory_in_use(device)
    call(10_000)
    host_after, gpu_after = memory_in_use(device)
    assert gpu_after <= gpu
    assert host_after - host < 4 << 20  # One leaked output a call would be 10 MiB.


@pytest.mark.allocator
def test_running_out_of_memory_raises_and_leaves_the_layer_usable(device):
    layer = al.freeze(al.ApproxLinear(4, 1 << 12, device=device, multiplier="mitchell"))
    x = torch.randn(3, 4, device=device)
    layer.ranges = reference.ranges(x)
    before = layer(x)
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        layer(x[:1].expand(1 << 36, 4))
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        int_linear(x[:1].char().expand(1 << 36, 4), layer.weight.char(), "mitchell")
    # Under this limit a view is copied in one piece.
    with limits(scratch_bytes=1 << 60), pytest.raises(torch.OutOfMemoryError, match="smaller"):
        al.functional.linear(x[:1].expand(1 << 36, 4), layer.weight, None, "mitchell")
    assert torch.equal(layer(x), before)
