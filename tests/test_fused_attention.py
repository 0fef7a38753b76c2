"""The fused attention kernel, against attention that goes by blocks of queries."""

import functools

import pytest
import torch
from layers import assert_same, values
from plans import OLDER_GPU, TURING, integers, limits
from torch.utils._python_dispatch import TorchDispatchMode

import approx_linear as al
from approx_linear.functional.attention import attend

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:attention has one")]


@functools.cache
def circuit(name):
    """Each is close to exact, so that the softmax stays soft, and is wrong in its own way."""
    if name == "wrong at zero":  # with more terms than one pass takes
        noise = integers(-3, 3, 256, 5, seed=1) @ integers(-3, 3, 5, 256, seed=2)
        return al.Multiplier.from_function(lambda x, w: x * w + noise, signed=True)
    if name == "narrow":
        return al.multiplier("truncated:bits=6x5,columns=2,signed=(false,true)")
    return al.multiplier(name)


CIRCUITS = ["exact_int8", "wrong at zero", "truncated:columns=3,signed=false", "narrow"]


def layers_of(name, scales):
    layers = [al.ApproxMatmul(role=r, multiplier=circuit(name)).cuda().eval() for r in ("qk", "pv")]
    for layer, ranges in zip(layers, ([(-0.5, 0.6), (-3, 4)], [(0, 0.3), (-3, 4)]), strict=True):
        layer.per_token = scales == "per_token"
        layer.ranges = ranges if scales == "stored" else None
    return layers


def operands_of(queries, keys, features, outputs, dtype=torch.float32):
    """Laid out as projections give them, with two heads of queries to each of keys."""
    shapes = [(2, queries, 4, features), (2, keys, 2, features), (2, keys, 2, outputs)]
    return [
        values(*s, device="cuda", dtype=dtype, seed=i).transpose(1, 2) for i, s in enumerate(shapes)
    ]


def fused(layers, operands, **options):
    """Fails unless the kernel ran."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            names.append(function.name())
            return function(*arguments, **keywords or {})

    with Recorder():
        out = attend(*layers, *operands, enable_gqa=True, **options)[0]
    assert "approx_linear::attention" in names
    return out


def assert_equal_but_for_ties(layers, operands, **options):
    """The two softmaxes round differently, which moves a rare probability to the next code."""
    expected = attend(*layers, *operands, enable_gqa=True, need_weights=True, **options)[0]
    tolerance = max(torch.finfo(expected.dtype).eps, 1e-5)
    for caps in ({}, OLDER_GPU | {"scratch_bytes": 1 << 16}):
        with limits(**caps):
            found = fused(layers, operands, **options)
        is_close = torch.isclose(found, expected, rtol=tolerance, atol=1e-7).all(-1)
        assert is_close.float().mean() > 0.98
        torch.testing.assert_close(found, expected, rtol=0.01, atol=0.08)


@pytest.mark.parametrize("name", CIRCUITS)
@pytest.mark.parametrize("scales", ["stored", "per_token"])
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((300, 300, 64, 64), torch.float32),
        ((130, 257, 40, 136), torch.bfloat16),
        ((1, 70, 256, 8), torch.float16),
    ],
)
def test_it_equals_attention_by_blocks(name, scales, sizes, dtype):
    layers, operands = layers_of(name, scales), operands_of(*sizes, dtype)
    assert_equal_but_for_ties(layers, operands)
    assert_equal_but_for_ties(layers, operands, is_causal=True)


@pytest.mark.parametrize("name", CIRCUITS[:3])
def test_masks(name):
    layers, operands = layers_of(name, "per_token"), operands_of(260, 400, 32, 32)
    distance = torch.arange(260, device="cuda")[:, None] + 140 - torch.arange(400, device="cuda")
    window = (distance >= 0) & (distance < 100)
    window[5] = False
    padding = torch.arange(400, device="cuda") < torch.tensor([0, 300], device="cuda").view(
        2, 1, 1, 1
    )
    additive = values(4, 260, 400, device="cuda").masked_fill(~window, -torch.inf)
    lowest = torch.where(window, 0, torch.finfo(torch.float32).min)
    for mask in (window, padding, additive, lowest):
        assert_equal_but_for_ties(layers, operands, attn_mask=mask)


@pytest.mark.parametrize("name", CIRCUITS)
@pytest.mark.parametrize("scales", ["stored", "per_token"])
def test_later_tokens_change_no_bit(name, scales):
    layers, operands = layers_of(name, scales), operands_of(300, 300, 32, 32)
    is_later = (torch.arange(300, device="cuda") >= 150)[:, None]
    out = fused(layers, operands, is_causal=True)
    changed = fused(layers, [torch.where(is_later, -7 * o, o) for o in operands], is_causal=True)
    assert_same(changed[:, :, :150], out[:, :, :150])
    assert not torch.equal(changed[:, :, 150], out[:, :, 150])
    for index in range(3):
        spoilt = [
            o.masked_fill(is_later, torch.nan) if i == index else o for i, o in enumerate(operands)
        ]
        assert_same(fused(layers, spoilt, is_causal=True), out.masked_fill(is_later, torch.nan))


def test_it_compiles():
    layers, operands = layers_of("exact_int8", "per_token"), operands_of(20, 20, 8, 8)
    run = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same(run(*layers, *operands, enable_gqa=True)[0], fused(layers, operands))


def test_a_turing_gpu_goes_by_blocks():
    layers, operands = layers_of("exact_int8", "per_token"), operands_of(20, 20, 8, 8)
    expected = attend(*layers, *operands, enable_gqa=True, need_weights=True)[0]
    with limits(**TURING):
        assert_same(attend(*layers, *operands, enable_gqa=True)[0], expected)
