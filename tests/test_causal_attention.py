"""Attention's own rules: masked keys, each key's scale, blocks of queries and grouped heads."""

import copy
import warnings
from unittest.mock import patch

import pytest
import torch
from layers import assert_same, both_signs, noisy, repeatable, unused, values  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import approx_linear as al
from approx_linear import reference
from approx_linear.functional import attention as implementation
from approx_linear.functional import fused_attention
from approx_linear.functional import scaled_dot_product_attention as attention
from approx_linear.functional.attention import attend
from approx_linear.functional.settings import settings_of
from approx_linear.functional.site import Site

pytestmark = pytest.mark.filterwarnings("ignore:attention has one")

ARITHMETICS = {
    "exact": al.Arithmetic("exact_int8"),
    "unsigned": al.Arithmetic("mitchell:signed=false"),
    "wrong at zero": al.Arithmetic(noisy(True)),
    "unsigned, wrong at zero": al.Arithmetic(noisy(False)),
    "asymmetric": al.Arithmetic(
        noisy(True), input_format="int6:asymmetric=true", weight_format="int4:asymmetric=true"
    ),
    "wide": al.Arithmetic("truncated:bits=16,columns=9,signed=false"),
}
RANGES = torch.tensor([[-0.5, 1.0], [-1.5, 2.0]])
each_arithmetic = pytest.mark.parametrize("a", ARITHMETICS.values(), ids=ARITHMETICS)


def qkv(device, tokens=20, dtype=torch.float32, heads=4):
    shapes = [(2, 4, tokens, 8), (2, heads, tokens, 8), (2, heads, tokens, 5)]
    return [values(*s, device=device, dtype=dtype, seed=seed) for seed, s in enumerate(shapes)]


def sites(a, scales, device):
    layers = [al.ApproxMatmul(role=role, multiplier=a).to(device).eval() for role in ("qk", "pv")]
    for layer in layers:
        layer.per_token = scales == "per_token"
        layer.ranges = RANGES if scales == "stored" else None
    return layers


def own_code(qk, pv, q, k, v):
    scores = qk(q * 8**-0.5, k.mT)
    future = torch.full_like(scores, torch.finfo(scores.dtype).min).triu(1)
    return pv((scores + future).softmax(-1), v)


@pytest.fixture
def small_blocks(monkeypatch):
    def use():
        monkeypatch.setattr(implementation, "_SCORES_AT_ONCE", {"cpu": 1, "cuda": 1})
        monkeypatch.setattr(implementation, "_FEWEST_QUERIES", 16)

    return use


@each_arithmetic
@pytest.mark.parametrize("scales", ["dynamic", "stored", "per_token"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_equals_the_reference(a, scales, dtype, device):
    (qk, pv), operands = sites(a, scales, device), qkv(device, dtype=dtype)
    is_seen = values(2, 1, 20, 20, device=device) > 0
    additive = values(20, 20, device=device).masked_fill(~is_seen[0, 0], -torch.inf)
    ranges = {"qk_ranges": qk.ranges, "pv_ranges": pv.ranges}
    for mask in ({"is_causal": True}, {"attn_mask": is_seen}, {"attn_mask": additive}):
        expected = reference.scaled_dot_product_attention(
            *operands, qk.arithmetic, **mask, **ranges
        )
        assert_same(attend(qk, pv, *operands, **mask)[0], expected)

    seen = []
    qk.register_forward_hook(lambda _, operands, out: seen.append(out.shape))
    assert_same(attend(qk, pv, *operands, **mask)[0], expected)
    assert seen == [(2, 4, 20, 20)]


@each_arithmetic
@pytest.mark.parametrize("scales", ["stored", "per_token"])
def test_later_tokens_change_no_bit(a, scales, device):
    (qk, pv), operands = sites(a, scales, device), qkv(device)
    is_later = (torch.arange(20, device=device) >= 11)[:, None]
    changed = [torch.where(is_later, -7 * each, each) for each in operands]
    for run in (lambda *o: attend(*o, is_causal=True)[0], own_code):
        out, other = run(qk, pv, *operands), run(qk, pv, *changed)
        assert_same(out[:, :, :11], other[:, :, :11])
        assert not torch.equal(out[:, :, 11], other[:, :, 11])

    q, k, v = operands
    out = attend(qk, pv, q, k, v, is_causal=True)[0]
    steps = [attend(qk, pv, q[:, :, [i]], k[:, :, : i + 1], v[:, :, : i + 1])[0] for i in range(20)]
    # The softmax rounds differently in a shorter row, which may move a code.
    assert (~torch.isclose(torch.cat(steps, 2), out, atol=1e-3)).float().mean() < 0.02

    spoilt = attend(qk, pv, q, k, v.masked_fill(is_later, torch.nan), is_causal=True)[0]
    assert_same(spoilt, out.masked_fill(is_later, torch.nan))


def test_the_probabilities_may_have_any_sign_and_shape(device):
    pv = al.ApproxMatmul(role="pv", multiplier=noisy(False), per_token=True)
    p, v = values(3, 4, 9, device=device).round(), values(9, 5, device=device, seed=1)
    expected = reference.weigh(p, v.expand(3, 9, 5), pv.arithmetic)
    assert_same(pv(p, v), expected)
    assert_same(pv(p[0, 0], v[None]), expected[0, :1])


@both_signs
@pytest.mark.parametrize("scales", ["dynamic", "stored", "per_token"])
@pytest.mark.parametrize("gradient", ["ste", "slope", "difference"])
def test_blocks_of_grouped_heads_equal_one_piece(m, scales, gradient, small_blocks, device):
    q, k, v = operands = [each.requires_grad_() for each in qkv(device, 40, heads=2)]
    bias = values(4, 40, 40, device=device).requires_grad_()
    layers = sites(m, scales, device)
    for layer in layers:
        layer.train().configure(gradient=gradient, range_momentum=0.5)

    def run(k, v):
        qk, pv = copy.deepcopy(layers)
        out = attend(qk, pv, q, k, v, bias, is_causal=True, enable_gqa=True)[0]
        return out, qk.ranges, pv.ranges, torch.autograd.grad(out.sin().sum(), [*operands, bias])

    expected = run(k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))
    small_blocks()
    found = run(k, v)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    if device.type == "cpu":  # A GPU's softmax sums in an order that depends on the row's length.
        assert_same(found[:3], expected[:3])


@pytest.mark.parametrize("name", ["exact_int12", "exact_uint12"])
@pytest.mark.parametrize("per_token", [False, True])
def test_gradients_follow_torchs(name, per_token, small_blocks, device):
    operands = [each.requires_grad_() for each in qkv(device, 40, heads=1)]
    small_blocks()
    outs = (
        attention(*operands, is_causal=True, multiplier=name, per_token=per_token),
        torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True),
    )
    found, expected = (torch.autograd.grad(out.sin().sum(), operands) for out in outs)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.03)


class Largest(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.elements = self.macs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        sizes = [each.numel() for each in tree_leaves(out) if isinstance(each, torch.Tensor)]
        self.elements = max(self.elements, *sizes, 0)
        if func is torch.ops.approx_linear.linear.default:
            self.macs += out.numel() * args[0].shape[-1]
        return out


def test_blocks_hold_few_scores_and_skip_hidden_keys(small_blocks):
    operands, saved = [each.requires_grad_() for each in qkv("cpu", 128, heads=2)], []
    options = {"is_causal": True, "enable_gqa": True, "multiplier": "drum", "per_token": True}
    small_blocks()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with Largest() as largest, hooks:
        out = attention(*operands, **options)
        assert largest.macs == 8 * 128 * (128 + 16) // 2 * (8 + 5)
        out.sum().backward()
    assert largest.elements == 8 * 16 * 128
    assert sum(each.numel() for each in saved) < 8 * 128 * 128 // 4


def test_both_passes_hand_freed_blocks_back_to_the_system(small_blocks):
    q = values(17 * 16, 8).requires_grad_()
    small_blocks()
    with patch("ctypes.CDLL") as libc:
        out = attention(q, q, q, multiplier="drum", per_token=True)
        assert libc().malloc_trim.call_count == 2
        out.sum().backward()
        assert libc().malloc_trim.call_count == 4


def test_the_backward_pass_drops_what_the_forward_pass_dropped(small_blocks, device):
    q, v = torch.zeros(40, 8, device=device), torch.eye(40, device=device).requires_grad_()
    small_blocks()
    out = attention(q, q, v, dropout_p=0.5, multiplier="exact_int8")
    torch.testing.assert_close(out.unique().cpu(), torch.tensor([0, 0.05]))
    (grad,) = torch.autograd.grad(out, v, torch.eye(40, device=device))
    torch.testing.assert_close(grad, out.mT)


def test_what_the_fused_kernel_can_take_is_found_while_tracing():
    def keys(x, m):
        site = Site(settings_of(m, None, None, {}, has_weight=False))
        return x + fused_attention._reach(site).keys

    x, m = torch.zeros(()), al.Multiplier.from_function(lambda x, w: x * (w & ~1), signed=True)
    assert torch.compile(keys, fullgraph=True, backend="eager")(x, m) == keys(x, m) > 0


def test_compiled_blocks_train_as_eager_ones(small_blocks):
    operands, m = [each.requires_grad_() for each in qkv("cpu", 24)], unused()
    small_blocks()

    def run(*operands):
        return attention(*operands, is_causal=True, multiplier=m, per_token=True)

    torch.compiler.reset()
    outs = torch.compile(run, fullgraph=True, backend="aot_eager")(*operands), run(*operands)
    torch.testing.assert_close(*((o, torch.autograd.grad(o.sum(), operands)) for o in outs))


def test_calibration_and_counts_ignore_blocks_and_folding(small_blocks):
    x = values(40, 2, 8)

    def measure(**options):
        torch.manual_seed(0)
        layer = al.ApproxMultiheadAttention(8, 2, multiplier=noisy(False), **options)

        def forward(layer, x):
            return layer(x, x, x, need_weights=False, is_causal=True)

        al.calibrate(layer, [x], forward=forward, progress=False)
        counted = al.workload(layer, [x], forward=forward, progress=False)
        rows = al.coverage(layer, x, x, x, is_causal=True).rows
        assert {row.name: row.macs for row in rows} == {n: h.macs for n, h in counted.items()}
        return layer.qk.ranges, layer.pv.ranges, counted["pv"].macs

    expected = measure()
    small_blocks()
    torch.testing.assert_close(measure(per_token=True), expected)


def test_one_range_for_long_diffuse_rows_warns(device):
    q, k, v = (0.3 * each[:1, :1] for each in qkv(device, 600))
    layers = torch.nn.ModuleList(sites("exact_int8", "dynamic", device))

    def run(layers, q):
        return attend(*layers, q, k, v, is_causal=True)

    with pytest.warns(UserWarning, match="per_token=True"):
        al.calibrate(layers, [q], forward=run, progress=False)
    with pytest.warns(UserWarning, match="per_token=True"):
        own_code(*layers, q, k, v)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        attention(q, k, v, multiplier="exact_int8")  # Here the range is as small as the rows.
        out = attention(q, k, 1 + v, is_causal=True, multiplier="exact_int8", per_token=True)
    assert out.min() > 0


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
@pytest.mark.parametrize("per_token", [False, True])
def test_empty_attention(shape, per_token, device):
    batch, queries, keys = shape
    q, k = (torch.ones(batch, 2, n, 4, device=device) for n in (queries, keys))
    out = attention(q, k, k, is_causal=True, multiplier=noisy(False), per_token=per_token)
    assert_same(out, torch.zeros_like(q))


def test_errors():
    q, k, v = qkv("cpu")
    with pytest.raises(ValueError, match="role is 'vp'; pass 'qk', 'pv' or None"):
        al.ApproxMatmul(role="vp")
    with pytest.raises(ValueError, match=r"mask has shape \[20, 21\].*\[\.\.\., 20, 20\]"):
        attention(q, k, v, torch.ones(20, 21))
    with pytest.raises(ValueError, match="or pass enable_gqa=True"):
        attention(q, k[:, :2], v[:, :2])
    with pytest.raises(ValueError, match="its rows are tokens"):
        attention(q, k, v, multiplier="drum", input_format=al.Format("int8", scale=[0.1] * 160))
    with pytest.raises(ValueError, match="own scale is folded"):
        attention(
            q, k, v, multiplier="drum; input_format=int8:scale=0.1; weight_format=int8:per=row"
        )
