"""Tensors that a kernel cannot read as they are: each gets a right answer or a clear error."""

import pytest
import torch
from plans import assert_every_plan, codes, hostile, limits
from torch.autograd.profiler import profile

import approx_linear as al
from approx_linear import _C, reference
from approx_linear.functional import int_linear, linear, operators


def operands(device, dtype=torch.float32):
    shapes = {"input": (3, 8), "weight": (4, 8), "bias": (4,)}
    return {name: torch.ones(shape, dtype=dtype, device=device) for name, shape in shapes.items()}


def freed(tensor):
    """As sharding and offloading leave a parameter between its uses."""
    tensor.untyped_storage().resize_(0)
    return tensor


FAULTS = {
    "sparse": (torch.Tensor.to_sparse, r"sparse.*to_dense\(\)"),
    "freed": (freed, "storage was freed; gather or load"),
    "meta": (lambda tensor: tensor.to("meta"), "on meta.*move"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("operand", ["input", "weight", "bias"])
@pytest.mark.parametrize("name", ["exact_int8", "exact"])
def test_linear_refuses_what_it_cannot_read(name, operand, fault, device):
    spoil, message = FAULTS[fault]
    given = operands(device)
    given[operand] = spoil(given[operand])
    with pytest.raises(ValueError, match=message):
        linear(**given, multiplier=name, kernel="reduce")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("operand", ["input", "weight"])
def test_int_linear_refuses_what_it_cannot_read(operand, fault, device):
    spoil, message = FAULTS[fault]
    given = operands(device, torch.int8)
    given[operand] = spoil(given[operand])
    with pytest.raises(ValueError, match=message):
        int_linear(given["input"], given["weight"], "exact_int8")


def test_a_convolution_refuses_a_weight_on_meta(device):
    x = torch.ones(1, 2, 3, 3, device=device)
    with pytest.raises(ValueError, match="weight is on meta"):
        al.functional.conv2d(x, x.to("meta"), multiplier="exact_int8")


def test_a_bias_must_be_a_tensor():
    with pytest.raises(TypeError, match="bias is a float; pass a tensor"):
        linear(**operands("cpu") | {"bias": 1.0}, multiplier="exact_int8")


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.uint16, torch.int64])
def test_narrow_codes_of_the_wrong_dtype_get_the_usual_error(dtype):
    x = torch.zeros(2, 4, dtype=dtype)
    with pytest.raises(ValueError, match=r"to\(torch.int8\)"):
        int_linear(x, x, "exact_int4")


@pytest.mark.allocator
def test_a_result_too_large_for_memory(device):
    one = torch.zeros(1, 1, dtype=torch.int8, device=device)
    with pytest.raises(torch.OutOfMemoryError, match=f"{2**32} MiB; use a smaller batch"):
        int_linear(one.expand(2**25, 1), one.expand(2**25, 1), "exact_int8")
    with pytest.raises(ValueError, match=r"2\^63 elements"):
        int_linear(one.expand(2**40, 1), one.expand(2**40, 1), "exact_int8")


def test_a_negated_view_is_read_as_negated(device):
    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).to(device)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert torch.equal(linear(negated, x, None, "mitchell"), linear(-x, x, None, "mitchell"))


@pytest.mark.parametrize("dims", [0, 1, 3])
def test_ranges_of_a_view_that_is_copied_in_parts(dims, device):
    x = torch.randn(1, 7, 5, 601, generator=torch.Generator().manual_seed(0)).to(device)
    view = x.transpose(1, 2)[..., ::2]
    with limits(scratch_bytes=2000):
        assert torch.equal(operators.ranges(view, dims), reference.ranges(view, dims))


@pytest.mark.parametrize("per_token", [False, True])
def test_rows_that_are_copied_in_parts(per_token, device):
    m, seeded = hostile("nine_terms"), torch.Generator().manual_seed(0)
    x, w = (torch.randn(s, generator=seeded).to(device) for s in ((1, 11, 7, 90), (6, 90)))
    x = x.transpose(1, 2)
    x[0, 6, 3, 0] = torch.nan
    expected = reference.linear(x, w, w[:, 0], m, reference.ranges(x, 3 if per_token else 0))
    assert_every_plan(
        lambda: linear(x, w, w[:, 0], m, per_token=per_token),
        expected,
        device,
        scratch_bytes=40_000,
    )
    x, w = codes(m, 0, 31, 7, 90).to(device).transpose(0, 1), codes(m, 1, 6, 90).to(device)
    expected = reference.int_linear(x, w, m).int()
    assert_every_plan(lambda: int_linear(x, w, m), expected, device, scratch_bytes=40_000)


def test_a_view_is_not_copied_whole():
    x, w = torch.ones(64, 50, 256).transpose(0, 1)[..., :128], torch.ones(2, 128)
    m = al.multiplier("exact_int8")
    linear(w, w, None, m)
    with limits(scratch_bytes=200_000), profile(record_shapes=True) as profiler:
        linear(x, w, None, m)
    copies = [event for event in profiler.function_events if event.name == "aten::copy_"]
    assert 0 < max(4 * torch.Size(copy.input_shapes[0]).numel() for copy in copies) <= 50_000


@pytest.mark.skipif(bool(_C.CUDA_ARCHITECTURES), reason="this build has CUDA kernels")
def test_a_build_without_cuda_says_how_to_rebuild():
    with pytest.raises(RuntimeError, match=r"without CUDA.*nvcc.*APPROX_LINEAR_CUDA=1 pip install"):
        al.kernels("exact_int8", "cuda:0")
