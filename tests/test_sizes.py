"""Sizes that would overflow are refused before any work, and none crashes the process."""

import itertools

import pytest
import torch

import approx_linear as al

HUGE = [2**31 - 1, 2**40, 2**62, 2**63 - 1]


@pytest.mark.parametrize("taps", [1, 3])
def test_a_huge_window_is_refused_or_right(taps, device):
    image, w = torch.ones(1, 2, 5, 5, device=device), torch.ones(2, 2, taps, taps, device=device)
    refused = 0
    for stride, dilation, padding in itertools.product([1, *HUGE], [1, *HUGE], [0, *HUGE]):
        side = (5 + 2 * padding - (taps - 1) * dilation - 1) // stride + 1
        try:
            out = al.functional.conv2d(image, w, None, stride, padding, dilation, 1, "exact_int8")
        except (ValueError, torch.OutOfMemoryError):
            refused += 1
            assert padding or (dilation > 1 and taps > 1)
            continue
        hits = [
            sum(0 <= at * stride + tap * dilation - padding < 5 for tap in range(taps))
            for at in range(side)
        ]
        hits = torch.tensor(hits, dtype=torch.float32, device=device)
        torch.testing.assert_close(out, (2 * hits.outer(hits)).expand(1, 2, side, side))
    assert refused


@pytest.mark.parametrize("depth", [2**31, 2**61])
def test_an_expanded_operand_is_not_scanned_before_it_is_refused(depth, device):
    x = torch.ones(1, 1, device=device).expand(1, depth)
    with pytest.raises(ValueError, match="one output reads"):
        al.functional.linear(x, x, None, "drum:bits=16")


def test_an_expanded_operand_has_the_range_of_its_copy(device):
    x, w = torch.randn(2, 3, 1, device=device).expand(2, 3, 8), torch.randn(4, 8, device=device)
    for given, per_token in itertools.product([x, x[:1].expand(5, 3, 8)], [False, True]):
        found, expected = (
            al.functional.linear(each, w, None, "drum", per_token=per_token)
            for each in (given, given.contiguous())
        )
        assert torch.equal(found, expected)
