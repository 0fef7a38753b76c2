"""Quantising and the scaled products: every plan of the native operators against the reference."""

import pytest
import torch
from layers import format_of, operand_of, operands_of, quantize, window_of
from plans import assert_every_plan, every_plan, hostile

import approx_linear as al
from approx_linear import reference
from approx_linear.arithmetic import Operand
from approx_linear.functional import operators

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TYPICAL = ["random_unsigned", "four_terms", "nine_terms", "residual_unsigned", "two_planes"]
TYPICAL += ["three_terms_mixed", "residual_mixed"]


def values(*shape, device, dtype=torch.float32, seed=0):
    """With a mean that makes the zero point neither end of the codes."""
    normal = torch.randn(shape, generator=torch.Generator().manual_seed(seed + len(shape)))
    return (normal + 0.4).to(device, dtype)


def check_linear(x, w, bias, m, x_range=None, w_range=None, **caps):
    x_range = reference.ranges(x) if x_range is None else x_range
    w_range = reference.ranges(w, 1) if w_range is None else w_range
    arguments = (*operands_of(m, x, x_range, w, w_range), bias, None, m, x.dtype)
    expected = reference.linear(x, w, bias, m, x_range, w_range)
    assert_every_plan(lambda: operators.contract(*arguments), expected, x.device, **caps)


def check_conv(x, w, bias, m, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, **caps):
    window = window_of(stride, padding, dilation, groups, not x.is_contiguous())
    operands = operands_of(m, x, reference.ranges(x), w, reference.ranges(w, 1))
    arguments = (*operands, bias, window, m, x.dtype)
    expected = reference.conv2d(x, w, bias, m, stride, padding, dilation, groups)
    assert_every_plan(lambda: operators.contract(*arguments), expected, x.device, **caps)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (3, 40_001), (2000, 33), (4, 0)], ids=str)
def test_ranges_and_codes(shape, dtype, device):
    x = values(*shape, device=device, dtype=dtype)
    x[0] = x[0].abs()
    x.view(-1)[3:6] = torch.tensor([torch.nan, torch.inf, -torch.inf])[: x.view(-1)[3:6].numel()]
    for view in (x, x.T, x[:, 1:]):
        for dims in (0, 1):
            found = operators.ranges(view, dims)
            assert torch.equal(found, reference.ranges(view, dims))
            finite = view.nan_to_num(0, 0, 0)
            for bits, signed in ((8, True), (8, False), (3, True)):
                expected = quantize(finite, bits, signed, dims)
                operand = operand_of(finite, found, bits, signed)
                scales = operators.scales(view, dims, format_of(bits, signed))
                torch.testing.assert_close(scales, operand[2:4], rtol=0, atol=0)
                assert torch.equal(operators.quantize(operand).long(), expected.codes)


def test_ties_round_to_even_and_ends_clip(device):
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 500, -500]], device=device)
    unit = torch.tensor([[-127.0, 127.0]], device=device)
    assert operators.quantize(operand_of(x, unit, 8, True)).tolist() == [
        [0, 2, 2, 0, -2, 126, 127, -128]
    ]


@pytest.mark.parametrize("magnitude", [0, 1e-44, 1e-37, 1e17])
def test_scales_at_the_ends_of_float32(magnitude, device):
    x, w = values(3, 20, device=device) * magnitude, values(4, 20, device=device, seed=1)
    for name in ("exact_int8", "exact_uint8"):
        check_linear(x, w, None, al.multiplier(name))


@pytest.mark.parametrize("name", [*TYPICAL, "narrow", "any_int32"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_linear(name, dtype, device):
    x, w, bias = (values(*s, device=device, dtype=dtype) for s in ((2, 70, 131), (67, 131), (67,)))
    check_linear(x, w, bias, hostile(name))


@pytest.mark.parametrize("name", TYPICAL)
def test_a_range_for_each_row_and_one_for_all_weights(name, device):
    x, w = values(37, 64, device=device), values(19, 64, device=device, seed=1)
    check_linear(x, w, None, hostile(name), reference.ranges(x, 1) / 2, reference.ranges(w))


@pytest.mark.parametrize("name", ["exact_uint8", "mitchell:signed=false"])
def test_layers_widen_by_themselves(name, device):
    x, w = values(2, 40_000, device=device) + 9, values(3, 40_000, device=device, seed=1) - 30
    check_linear(x, w, None, al.multiplier(name))


@pytest.mark.parametrize("name", TYPICAL)
def test_batches(name, device):
    m, x, w = (
        hostile(name),
        values(3, 21, 45, device=device),
        values(3, 10, 45, device=device, seed=1),
    )
    x_range, w_range = reference.ranges(x), reference.ranges(w, 2)
    expected = torch.stack(
        [reference.linear(a, b, None, m, x_range) for a, b in zip(x, w, strict=True)]
    )
    arguments = (*operands_of(m, x, x_range, w.mT.contiguous().mT, w_range), None, None, m, x.dtype)
    assert_every_plan(lambda: operators.contract(*arguments), expected, device)


@pytest.mark.parametrize("depth", [45, 64])
def test_weights_that_were_quantised_beforehand(depth, device):
    m, x, w = (
        hostile("nine_terms"),
        values(5, depth, device=device),
        values(9, depth, device=device),
    )
    first, second = operands_of(m, x, reference.ranges(x), w, reference.ranges(w, 1))
    frozen = second._replace(values=None, codes=operators.quantize(second))
    arguments = (first, frozen, None, None, m, x.dtype)
    assert_every_plan(
        lambda: operators.contract(*arguments), reference.linear(x, w, None, m), device
    )


CONVOLUTIONS = {
    "pointwise": ((2, 32, 9, 7), (20, 32, 1, 1), {}),
    "pointwise_strided": ((2, 5, 9, 8), (3, 5, 1, 1), {"stride": (2, 3)}),
    "pointwise_padded": ((1, 5, 4, 4), (3, 5, 1, 1), {"padding": (1, 2), "stride": (2, 1)}),
    "same": ((3, 24, 10, 9), (70, 24, 3, 3), {"padding": (1, 1)}),
    "stem": ((2, 3, 20, 21), (8, 3, 7, 7), {"stride": (2, 2), "padding": (3, 3)}),
    "dilated": ((1, 7, 11, 13), (4, 7, 2, 3), {"dilation": (3, 2), "padding": (0, 4)}),
    "grouped": ((2, 18, 6, 6), (15, 6, 3, 3), {"groups": 3, "padding": (1, 0)}),
    "depthwise": ((2, 10, 13, 12), (20, 1, 3, 3), {"groups": 10, "padding": (1, 1)}),
}


@pytest.mark.parametrize("name", TYPICAL)
@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolution(name, case, layout, device):
    x_shape, w_shape, options = CONVOLUTIONS[case]
    x = values(*x_shape, device=device).contiguous(memory_format=layout)
    w = values(*w_shape, device=device, seed=1).contiguous(memory_format=layout)
    check_conv(x, w, values(w_shape[0], device=device), hostile(name), **options)


@pytest.mark.parametrize("size", [(1, 6, 40, 30), (1, 6, 1, 1500), (5, 6, 12, 12)], ids=str)
def test_slices_of_a_convolution_that_passes_the_memory_limit(size, device):
    x, w = values(*size, device=device), values(6, 3, 3, 3, device=device, seed=1)
    x[0, 0, 0, -1] = torch.nan
    options = {"stride": (2, 1), "padding": (1, 2), "groups": 2, "scratch_bytes": 8000}
    check_conv(x, w, values(6, device=device), hostile("nine_terms"), **options)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_only_the_outputs_that_read_a_non_finite_value_are_nan(bad, device):
    m = hostile("four_terms")
    x, w = values(40, 33, device=device), values(9, 33, device=device, seed=1)
    x[7, 32] = w[2, 0] = bad
    assert reference.linear(x, w, None, m).isnan().sum() == 40 + 9 - 1
    check_linear(x, w, None, m)
    x, w = values(2, 4, 8, 8, device=device), values(6, 2, 3, 3, device=device, seed=1)
    x[1, 3, 0, 4] = w[1, 1, 2, 2] = bad
    check_conv(x, w, None, m, padding=(1, 1), groups=2)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
@pytest.mark.parametrize("depth", [1, 3, 1000, 1025, 5000, 8192])
def test_exact_floats(dtype, depth, device):
    # Small integers sum exactly in any order.
    shapes = ((3, depth), (5, depth), (5,))
    x, w, bias = (values(*s, device=device, seed=s[0]).round().to(dtype) for s in shapes)
    expected = (x.double() @ w.double().T + bias.double()).to(dtype)
    arguments = (Operand(x), Operand(w), bias, None, al.multiplier("exact"), dtype)
    for plan, result in every_plan(lambda: operators.contract(*arguments), device):
        assert torch.equal(result, expected), plan


@pytest.mark.parametrize("signed", [True, False])
def test_values_next_to_a_tie_divide_as_float32_does(signed, device):
    random = torch.Generator().manual_seed(0)
    highs = (
        torch.rand(4000, 1, generator=random).add(1)
        * 2.0 ** (torch.arange(4000) % 240 - 124)[:, None]
    )
    ranges = torch.cat([-highs / 3, highs], dim=1).to(device)
    scale = quantize(highs.to(device), 8, signed, 1, ranges).scale
    ties = (torch.arange(-128, 192, device=device) + 0.5) * scale
    x = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2)], dim=1)
    expected = quantize(x, 8, signed, 1, ranges).codes
    assert torch.equal(operators.quantize(operand_of(x, ranges, 8, signed)).long(), expected)
