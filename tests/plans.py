"""Hostile multipliers, and a way to run a product by every plan that a device has."""

import functools
import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import torch

import approx_linear as al
from approx_linear import _C

# An Ada GPU has no wgmma, and too little shared memory to hold a table.
OLDER_GPU = {"capability": 89, "shared_bytes": 99 << 10}
TURING = {"capability": 75, "shared_bytes": 64 << 10}


@contextmanager
def limits(**caps):
    _C.set_limits(**caps)
    try:
        yield
    finally:
        _C.set_limits()


# `--plan-step` sets the step. A test's name decides its first plan, and each further call starts
# one later. So a run still meets every kind of plan, and a failure repeats in a test run alone.
sampling = SimpleNamespace(step=1, calls=itertools.count())


def every_plan(product, device, step=None, **caps):
    """Yields (description, product()) by each plan, and on a GPU by an older one's plans too."""
    step = step or sampling.step
    first = next(sampling.calls) % step
    for older in [{}, OLDER_GPU] if device.type == "cuda" else [{}]:
        for rank in itertools.count(first, step):
            with limits(plan_rank=rank, **older, **caps):
                result = product()
            choice = _C.last_choice()
            yield f"{choice.plan} {older or ''}", result
            if rank + step >= choice.candidates:
                break


def assert_every_plan(product, expected, device, **caps):
    """NaN equals NaN, and everything else must match to the bit."""
    expected, wrong = expected.cpu(), []
    for plan, result in every_plan(product, device, **caps):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        found = (result * 1).cpu()  # initcheck sees an unwritten output once a kernel reads it.
        differs = (found != expected) & ~(found.isnan() & expected.isnan())
        if differs.any():
            wrong.append(f"{plan}: {int(differs.sum())} of {differs.numel()}")
        # The next plan may be given this memory, and must not pass by leaving it alone.
        result.copy_(torch.full_like(found, 77))
    assert not wrong, "\n".join(wrong)


def integers(low, high, *shape, seed=0):
    """Both ends are included."""
    return torch.randint(low, high + 1, shape, generator=torch.Generator().manual_seed(seed))


def codes(m, operand, *shape, seed=0):
    bits, signed = m.bits[operand], m.signs[operand]
    low = -(1 << bits - 1) if signed else 0
    values = integers(low, low + (1 << bits) - 1, *shape, seed=2 * seed + operand)
    return values.to(torch.int32 if max(m.bits) > 8 else torch.int8 if signed else torch.uint8)


def _outer_products(count, reach):
    return integers(-reach, reach, 256, count, seed=1) @ integers(-reach, reach, count, 256, seed=2)


def _offsets():
    return integers(-900, 900, 256, 1, seed=3) + integers(-900, 900, 1, 256, seed=4)


def _exact(signed):
    return al.multiplier(f"exact:signed={signed}").table()


# None is symmetric, and none gives 0 for a code of 0.
_TABLES = {
    "random_signed": (lambda: integers(-32768, 32767, 256, 256), True),
    "random_unsigned": (lambda: integers(0, 65535, 256, 256), False),
    "two_planes": (lambda: integers(-100_000, 100_000, 256, 256), True),
    "any_int32": (lambda: integers(-(2**31), 2**31 - 1, 256, 256), False),
    "narrow": (lambda: integers(-500, 500, 8, 32), True),
    "no_terms": (_offsets, True),
    "one_term": (lambda: _outer_products(1, 127), True),
    "two_terms": (lambda: _outer_products(2, 30) + _offsets(), False),
    "four_terms": (lambda: _outer_products(4, 20), True),
    "nine_terms": (lambda: _outer_products(9, 5) + _offsets(), False),
    "residual_signed": (lambda: _exact(True) + integers(-100, 100, 256, 256), True),
    "residual_unsigned": (lambda: _exact(False) + 3 * integers(0, 200, 256, 256), False),
    "three_terms_mixed": (lambda: _outer_products(3, 25) + _offsets(), (True, False)),
    "residual_mixed": (lambda: _exact((False, True)) + integers(-99, 99, 256, 256), (False, True)),
}
HOSTILE = list(_TABLES)


def shifted_terms(bits, terms, seed=0):
    """A wide table that sums an outer product for each (reach of x, reach of w, shift)."""
    return sum(
        integers(-x, x, 1 << bits[0], 1, seed=seed + 2 * i)
        * integers(-w, w, 1 << bits[1], seed=seed + 2 * i + 1)
        << shift
        for i, (x, w, shift) in enumerate(terms)
    )


def _wide_offsets(bits, x_reach, w_reach):
    return integers(-x_reach, x_reach, 1 << bits[0], 1, seed=70) + integers(
        -w_reach, w_reach, 1 << bits[1], seed=71
    )


# Wide tables with limbs. test_limbs.py checks that they have the runs that their names promise.
_WIDE_TABLES = {
    "limbs_of_one_term": (lambda: shifted_terms((9, 3), [(127, 127, 13)]), False),
    "limbs_with_offsets": (
        lambda: (
            shifted_terms((10, 9), [(30000, 9000, 0), (100, 3, 19), (5, 5, 3)])
            + _wide_offsets((10, 9), 2**29, 2**29)
        ),
        (True, False),
    ),
    "limbs_in_many_runs": (
        lambda: (
            shifted_terms((9, 11), [(120, 120, shift) for shift in (0, 3, 5, 9, 12, 16)])
            + _wide_offsets((9, 11), 0, 999)
        ),
        True,
    ),
    "limbs_in_three_groups": (
        lambda: shifted_terms((7, 10), [(3000, 3000, 0)] * 9) + _wide_offsets((7, 10), 999, 0),
        (False, True),
    ),
}
HOSTILE_LIMBS = list(_WIDE_TABLES)


@functools.cache
def hostile(name):
    table, signed = (_TABLES | _WIDE_TABLES)[name]
    return al.Multiplier.from_table(table(), signed, name=name)
