"""Each gradient estimator against its formula, and the operators behind them."""

import copy
import pickle

import numpy as np
import pytest
import torch
from layers import operand_of, operands_of
from layers import quantize as quantize_rows
from torch.nn.functional import fold, pad, unfold

import approx_linear as al
from approx_linear import reference
from approx_linear.formats.codes import all_codes, all_pairs, code_range
from approx_linear.functional import operators
from approx_linear.functional.gradients import backward, check_gradient, lookup, stacked
from approx_linear.functional.gradients.derivatives import low_rank
from approx_linear.functional.gradients.estimators import resolve
from approx_linear.functional.window import Window

BOTH = (True, True)
ESTIMATORS = ["ste", "slope", "difference:window=3", "table"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def _exact_float32(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def noisy(bits, signed, rank=None):
    """An asymmetric multiplier with an offset, which carries unrelated gradient tables.

    Up to 4 bits on one side, or with a `rank`, all its tables have few terms.
    """
    x, w = all_pairs(bits, signed)
    random = np.random.default_rng(1)
    noise, (d_x, d_w) = random.integers(0, 200, x.shape), random.normal(0, 50, (2, *x.shape))
    if rank:
        noise = noise[:, :rank] // 20 @ (noise[:rank] // 20)
        d_x, d_w = d_x[:, :rank] @ d_x[:rank] / 50, d_w[:, :1] @ d_w[:1] / 50
    table = x * w + 5 * x - 3 * w + noise
    return al.Multiplier.from_table(table, signed).with_gradients(d_x, d_w)


@pytest.fixture(
    scope="module",
    params=[
        ((8, 8), True),
        ((8, 8), False),
        ((5, 6), (True, False)),
        ((4, 6), True),
        ((5, 4), (False, True)),
        ((8, 8), False, 3),
    ],
    ids=str,
)
def m(request):
    return noisy(*request.param)


@pytest.fixture(params=[(4, 4), (5, 6)], ids=["terms", "look-ups"])
def small(request):
    return noisy(request.param, False)


def linear_backward(grad, x, x_range, w, w_range, m, gradient, needs):
    return backward(grad, *operands_of(m, x, x_range, w, w_range), None, m, gradient, needs)


def conv2d_backward(grad, x, x_range, w, w_range, m, gradient, window, groups, needs):
    """The window is stride and dilation as pairs, then the padding (top, bottom, left, right)."""
    named = Window(window[:2], window[2:4], window[4::2], window[5::2], groups)
    return backward(grad, *operands_of(m, x, x_range, w, w_range), named, m, gradient, needs)


def down_columns(table, bits, signed, gradient):
    """The derivative of a table by its row's code, straight from the definition."""
    codes = all_codes(bits, signed)
    if gradient == "slope":
        return np.broadcast_to(np.polyfit(codes, table, 1)[0], table.shape)
    window, order = int(gradient.partition("=")[2]), np.argsort(codes)

    def difference(values):
        extended = np.pad(values[order], ((window + 1, window + 1), (0, 0)), "edge")
        means = np.lib.stride_tricks.sliding_window_view(extended, 2 * window + 1, 0).mean(-1)
        return (means[2:] - means[:-2])[np.argsort(order)]

    return difference(table) / difference(codes[:, None])


def derivatives(m, gradient):
    if gradient == "table":
        return m.gradients
    if gradient == "ste":
        return [torch.tensor(codes) for codes in all_pairs(m.bits, m.signs)[::-1]]
    table = m.table().numpy()
    d_x = down_columns(table, m.bits[0], m.signs[0], gradient)
    d_w = down_columns(table.T, m.bits[1], m.signs[1], gradient).T
    return torch.tensor(d_x), torch.tensor(d_w)


def quantize(values, range, bits, signed):
    """The codes of values whose leading dimensions match the range, and which do not clip."""
    values, range = values.cpu(), range.cpu()
    dims = next(d for d in (0, 1, 2, 3) if values.shape[:d].numel() == len(range))
    q = quantize_rows(values, bits, signed, dims, range)
    least, greatest = code_range(bits, signed)
    unclamped = (values.float() / q.scale).round() + q.zero_point
    return q, (least <= unclamped) & (unclamped <= greatest)


def linear_formula(grad, x, x_range, w, w_range, m, gradient):
    d_x, d_w = (table.double() for table in derivatives(m, gradient))
    (p, x_kept), (q, w_kept) = (
        quantize(x, x_range, m.bits[0], m.signs[0]),
        quantize(w, w_range, m.bits[1], m.signs[1]),
    )
    cells = p.codes[..., :, None, :], q.codes[..., None, :, :]
    by_x = q.scale[..., None, :, :] * (d_x[cells] - q.zero_point[..., None, :, :])
    by_w = p.scale[..., :, None, :] * (d_w[cells] - p.zero_point[..., :, None, :])
    grad = grad.cpu().double()[..., None]
    return (grad * by_x).sum(-2) * x_kept, (grad * by_w).sum(-3).sum_to_size(w.shape) * w_kept


def conv2d_formula(grad, x, x_range, w, w_range, m, gradient, window, groups):
    top, bottom, left, right = window[4:]
    padded = pad(x.cpu(), (left, right, top, bottom))
    sliding = w.shape[2:], window[2:4], 0, window[:2]
    patches = unfold(padded, *sliding).mT.chunk(groups, -1)
    if len(x_range) > 1:
        x_range = x_range.repeat_interleave(patches[0].shape[1], 0)
    w_ranges = w_range.expand(len(w), 2).chunk(groups)
    parts = zip(grad.chunk(groups, 1), patches, w.chunk(groups), w_ranges, strict=True)
    grads = [
        linear_formula(g.flatten(2).mT, rows, x_range, weights.flatten(1), ranges, m, gradient)
        for g, rows, weights, ranges in parts
    ]
    grad_x = fold(torch.cat([g[0] for g in grads], -1).mT, padded.shape[2:], *sliding)
    return pad(grad_x, (-left, -right, -top, -bottom)), torch.cat([g[1] for g in grads]).view_as(w)


def operands(x_shape, w_shape, x_dims, w_dims, device):
    """Values off centre, with ranges that clip some of them."""
    x, w = torch.randn(x_shape, device=device) + 0.5, torch.randn(w_shape, device=device) - 0.3
    return x, 0.7 * reference.ranges(x, x_dims), w, 0.8 * reference.ranges(w, w_dims)


def linear_case(device, x_shape=(2, 5, 37), w_shape=(7, 37), x_dims=0, w_dims=1):
    grad = torch.randn(*x_shape[:-1], w_shape[-2], device=device)
    return grad, *operands(x_shape, w_shape, x_dims, w_dims, device)


def conv2d_case(device, w_shape, window, groups, x_dims=0):
    x, x_range, w, w_range = operands((3, w_shape[1] * groups, 9, 8), w_shape, x_dims, 1, device)
    padded = pad(x, (*window[6:], *window[4:6]))
    out = torch.nn.functional.conv2d(padded, w, None, window[:2], 0, window[2:4], groups)
    return torch.randn_like(out), x, x_range, w, w_range


def assert_close(grads, expected, tolerance=2e-5):
    for got, wanted in zip(grads, expected, strict=True):
        wanted = wanted.cpu().double()
        error = tolerance * wanted.abs().max().item()
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=0, atol=error)


@pytest.mark.parametrize("gradient", ESTIMATORS)
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 5, 37), (7, 37), 0, 1),
        ((2, 5, 32), (7, 32), 2, 0),
        ((3, 5, 19), (3, 7, 19), 0, 2),
        ((3, 5, 19), (3, 7, 19), 2, 2),
        ((331, 17), (131, 17), 1, 1),
    ],
    ids=["plain", "by token", "batched", "batched by row", "sliced sums"],
)
def test_linear_follows_the_formula(device, m, gradient, shapes):
    case = linear_case(device, *shapes)
    expected = linear_formula(*case, m, gradient)
    assert all((grad == 0).any() for grad in expected)
    assert_close(linear_backward(*case, m, gradient, BOTH), expected)


CONVOLUTIONS = {
    "plain": ((5, 3, 3, 3), (1, 1, 1, 1, 1, 1, 1, 1), 1),
    "pointwise": ((5, 16, 1, 1), (2, 2, 1, 1, 0, 0, 0, 0), 1),
    "dilated groups": ((6, 2, 3, 2), (2, 1, 2, 3, 2, 2, 1, 1), 2),
    "depthwise": ((8, 1, 3, 3), (2, 2, 1, 1, 1, 1, 1, 1), 4),
    "uneven padding": ((4, 3, 2, 4), (1, 3, 1, 1, 0, 1, 2, 1), 1),
}


@pytest.mark.parametrize("gradient", ESTIMATORS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_conv2d_follows_the_formula(device, m, gradient, name, layout):
    w_shape, window, groups = CONVOLUTIONS[name]
    by_image = layout == torch.channels_last
    grad, x, x_range, w, w_range = conv2d_case(device, w_shape, window, groups, int(by_image))
    expected = conv2d_formula(grad, x, x_range, w, w_range, m, gradient, window, groups)
    x, w = x.to(memory_format=layout), w.to(memory_format=layout)
    grads = conv2d_backward(grad, x, x_range, w, w_range, m, gradient, window, groups, BOTH)
    assert_close(grads, expected)
    assert (grads[0].stride(), grads[1].stride()) == (x.stride(), w.stride())


def test_conv2d_takes_images_in_parts(device, m, monkeypatch):
    monkeypatch.setattr(lookup, "_ELEMENTS_AT_ONCE", 5000)
    w_shape, window, groups = CONVOLUTIONS["dilated groups"]
    case = (*conv2d_case(device, w_shape, window, groups, 1), m, "table", window, groups)
    assert_close(conv2d_backward(*case, BOTH), conv2d_formula(*case))


@pytest.mark.parametrize("name", ["exact_int8", "exact_uint8"])
def test_all_estimators_agree_on_the_exact_table(device, name):
    m = al.multiplier(name)
    w_shape, window, groups = CONVOLUTIONS["dilated groups"]
    rows, images = linear_case(device), conv2d_case(device, w_shape, window, groups)
    others = ["slope", "difference", "difference:window=0", "difference:window=255"]
    for gradient in [*others, tuple(derivatives(m, "ste"))]:
        assert_close(*(linear_backward(*rows, m, g, BOTH) for g in (gradient, "ste")))
        assert_close(
            *(conv2d_backward(*images, m, g, window, groups, BOTH) for g in (gradient, "ste"))
        )


@pytest.mark.parametrize("gradient", ["ste", "difference"])
def test_a_float_multiplier_has_the_exact_gradient(device, gradient):
    m = al.multiplier("exact")
    w_shape, window, groups = CONVOLUTIONS["uneven padding"]
    grad, x, _, w, _ = (t.double() for t in conv2d_case(device, w_shape, window, groups))
    padded = pad(x.requires_grad_(), (*window[6:], *window[4:6]))
    out = torch.nn.functional.conv2d(padded, w.requires_grad_(), stride=window[:2])
    grads = conv2d_backward(grad, x, None, w, None, m, gradient, window, groups, BOTH)
    assert_close(grads, torch.autograd.grad(out, (x, w), grad), 1e-12)
    grad, x, _, w, _ = (t.double() for t in linear_case(device, (37,)))
    grads = linear_backward(grad, x, None, w, None, m, gradient, BOTH)
    assert_close(grads, (grad @ w, grad.outer(x)), 1e-12)


@pytest.mark.parametrize("gradient", ESTIMATORS)
@pytest.mark.parametrize("needs", [(True, False), (False, True), (False, False)], ids=str)
def test_only_what_is_needed_comes_back(device, small, gradient, needs):
    m = small
    w_shape, window, groups = CONVOLUTIONS["plain"]
    images = (*conv2d_case(device, w_shape, window, groups), m, gradient, window, groups)
    rows = (*linear_case(device), m, gradient)
    for run, case in ((linear_backward, rows), (conv2d_backward, images)):
        for needed, got, both in zip(needs, run(*case, needs), run(*case, BOTH), strict=True):
            assert (got is not None) == needed
            if needed:
                assert_close([got], [both])


@pytest.mark.parametrize("gradient", ESTIMATORS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_gradients_have_their_operands_dtype_and_layout(device, small, gradient, dtype):
    m = small
    grad, x, x_range, w, w_range = linear_case(device, (3, 5, 19), (3, 7, 19), 0, 2)
    case = (grad.to(dtype), x.half(), x_range, w.mT.contiguous().mT, w_range, m, gradient)
    grad_x, grad_w = linear_backward(*case, BOTH)
    assert (grad_x.dtype, grad_w.dtype) == (torch.float16, torch.float32)
    assert grad_w.mT.is_contiguous()
    assert_close((grad_x, grad_w), linear_formula(*case), 2 * max(torch.finfo(dtype).eps, 1e-3))


@pytest.mark.parametrize("gradient", ESTIMATORS)
def test_empty_operands_give_zeros(device, small, gradient):
    m = small
    for x_shape, w_shape in [((0, 5), (3, 5)), ((2, 0), (3, 0)), ((2, 5), (0, 5))]:
        grads = linear_backward(*linear_case(device, x_shape, w_shape), m, gradient, BOTH)
        assert [(g.shape, g.any().item()) for g in grads] == [(x_shape, False), (w_shape, False)]
    w_shape, window, groups = CONVOLUTIONS["plain"]
    grad, x, *rest = conv2d_case(device, w_shape, window, groups)
    grads = conv2d_backward(grad[:0], x[:0], *rest, m, gradient, window, groups, BOTH)
    assert [(g.shape, g.any().item()) for g in grads] == [(x[:0].shape, False), (w_shape, False)]


LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, 2),
    "heads": lambda t: t.transpose(0, 1),
    "sliced": lambda t: t[:, ::2, 1:],
    "expanded": lambda t: t[:1].expand(3, -1, -1, -1),
    "misaligned": lambda t: t.flatten()[1:4006].view(3, 5, 3, 89),
    "odd": lambda t: t.flatten()[:4005].view(3, 5, 3, 89),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("bits", "signed"), [(8, False), (3, True), (12, False), (16, True)])
def test_the_passes_equal_the_reference(device, dtype, layout, bits, signed):
    values = LAYOUTS[layout](torch.randn(4, 6, 7, 104, device=device).to(dtype) + 0.5)
    map = torch.randn(1 << bits, device=device)
    for dims, out_dtype in zip((0, 1, 2, 3), [dtype, *DTYPES], strict=True):
        range = 0.7 * reference.ranges(values, dims)
        q, kept = quantize(values, range, bits, signed)
        operand = operand_of(values, range, bits, signed)
        out = torch.empty_like(values, dtype=out_dtype)
        operators.dequantize(out, operand)
        assert torch.equal(out.cpu(), q.dequantize().to(out_dtype))
        operators.dequantize(out, operand, map)
        mapped = q.scale * (map.cpu()[q.codes] - q.zero_point)
        assert torch.equal(out.cpu(), mapped.to(out_dtype))
        with_gaps = values.new_ones(*values.shape, 2)[..., 0]
        for grad in (torch.ones_like(values), with_gaps):
            operators.mask_clipped(grad, operand)
            assert torch.equal(grad.cpu(), kept.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "heads", "sliced", "misaligned"])
def test_stacking_and_unstacking_equal_the_reference(device, dtype, layout):
    values = LAYOUTS[layout](torch.randn(4, 6, 7, 104, device=device).to(dtype) + 0.5)
    for dims, terms, term_dtype in zip((0, 1, 2, 3), (4, 1, 7, 16), [dtype, *DTYPES], strict=True):
        range, maps = 0.7 * reference.ranges(values, dims), torch.randn(64, terms)
        q, _ = quantize(values, range, 6, dims == 1)
        operand = operand_of(values, range, 6, dims == 1)
        rows = maps[q.codes]
        shifted = rows - q.zero_point[..., None] * (torch.arange(terms) == 0)
        found = operators.stack_terms(operand, maps.to(device), term_dtype)
        assert torch.equal(found.cpu(), (q.scale[..., None] * shifted).to(term_dtype))
        sums = operators.unstack_terms(found, operand, maps.to(device))
        assert_close([sums], [(rows * found.cpu()).sum(-1)], 4 * torch.finfo(dtype).eps)


def count_terms(m, gradient, zero_points=(False, False)):
    terms = low_rank(resolve(gradient, m), m, torch.device("cpu"), zero_points)
    return terms and [table.own.shape[1] for table in terms]


def test_a_gradient_table_takes_as_many_terms_as_its_rank():
    assert count_terms(al.multiplier("exact_int8"), "difference") == [1, 1]
    assert count_terms(al.multiplier("exact_uint8"), "difference", BOTH) == [1, 1]
    assert count_terms(al.multiplier("kulkarni"), "difference", BOTH) == [2, 2]
    assert count_terms(al.multiplier("mitchell"), "difference") is None
    m = noisy((8, 8), False, 3)
    assert count_terms(m, "table") == count_terms(m, m.gradients) == [3, 1]
    assert count_terms(m, "table", (False, True)) == [4, 1]
    assert count_terms(noisy((5, 6), False), "table") is None


def test_a_table_that_is_only_nearly_of_low_rank_keeps_its_last_term():
    table = torch.randn(256, 2) @ torch.randn(2, 256)
    table[7, 9] += 1e-5 * table.abs().max()
    terms = stacked.factor(table, False, torch.device("cpu"))
    assert terms.own.shape == (256, 3)
    assert_close([terms.own.double() @ terms.other.double().T], [table], 2**-21)


def test_a_zero_or_an_infinite_table(device):
    m, case, zeros = noisy((4, 4), True), linear_case(device), torch.zeros(16, 16)
    assert not any(grad.any() for grad in linear_backward(*case, m, (zeros, zeros), BOTH))
    grad_x, grad_w = linear_backward(*case, m, (zeros + torch.inf, zeros), BOTH)
    assert (grad_x.isfinite().all(), grad_w.any()) == (False, False)


@pytest.mark.parametrize("gradient", ["ste", "slope"])
def test_a_non_finite_operand_reaches_the_other_gradient(device, gradient):
    grad, x, x_range, w, w_range = linear_case(device)
    x[0, 0, 3], x[1, 1, 4] = torch.nan, torch.inf
    m = al.multiplier("exact_int8")
    _, grad_w = linear_backward(grad, x, x_range, w, 2 * w_range, m, gradient, BOTH)
    assert (~grad_w.isfinite()).all(0).nonzero().flatten().tolist() == [3, 4]


def test_operators_pass_opcheck(device):
    _, x, x_range, _, _ = linear_case(device, x_dims=2)
    scale, ops = operand_of(x, x_range, 4, True).scale, torch.ops.approx_linear
    quantiser = (x, scale, None, "int4")
    map = torch.randn(16, device=device)
    torch.library.opcheck(ops.dequantize, (torch.zeros_like(x).half(), *quantiser, map))
    maps = torch.randn(16, 3, device=device)
    torch.library.opcheck(ops.stack_terms, (*quantiser, maps, torch.float16))
    torch.library.opcheck(
        ops.unstack_terms, (ops.stack_terms(*quantiser, maps, x.dtype), *quantiser, maps)
    )
    torch.library.opcheck(ops.mask_clipped, (torch.ones_like(x), *quantiser))
    p, q = (torch.randint(16, (2, n, 32), dtype=torch.uint8, device=device) for n in (3, 200))
    grad, table = torch.randn(2, 200, 3, device=device), torch.randn(16, 16, device=device)
    torch.library.opcheck(ops.lookup_gradient, (grad, p, q, scale[:1], None, table))


def both_layers(device, m, gradient):
    """A function of no arguments that gives four gradients, and one tensor that all depend on."""
    w_shape, window, groups = CONVOLUTIONS["dilated groups"]
    rows, images = linear_case(device), conv2d_case(device, w_shape, window, groups, 1)
    gain = torch.ones((), device=device)

    def run():
        return (
            *linear_backward(gain * rows[0], *rows[1:], m, gradient, BOTH),
            *conv2d_backward(gain * images[0], *images[1:], m, gradient, window, groups, BOTH),
        )

    return run, gain


@pytest.mark.parametrize("gradient", ESTIMATORS)
def test_compiles_on_a_multipliers_first_use(device, small, gradient):
    torch.compiler.reset()
    run, _ = both_layers(device, small, gradient)
    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(), run())


@pytest.mark.gpu
@pytest.mark.parametrize("gradient", ESTIMATORS)
@pytest.mark.allocator
def test_runs_in_a_cuda_graph(small, gradient):
    run, gain = both_layers("cuda", small, gradient)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        grads = run()
    gain.fill_(3)
    graph.replay()
    assert_close(grads, run())


def test_table_gradients_repeat_to_the_bit(device, m):
    case = (*linear_case(device, (331, 17), (131, 17)), m, "table", BOTH)
    assert all(map(torch.equal, linear_backward(*case), linear_backward(*case)))


def test_a_change_to_the_users_tables_is_seen(device, small):
    m, case = noisy(small.bits, True), linear_case(device)
    tables = m.gradients
    before = linear_backward(*case, m, tables, BOTH)
    tables[0].data.mul_(2)
    assert_close(linear_backward(*case, m, tables, BOTH), (2 * before[0], before[1]))


def test_the_default_is_the_multipliers_own_tables():
    m, case = noisy((4, 4), True), linear_case("cpu")
    assert_close(linear_backward(*case, m, None, BOTH), linear_formula(*case, m, "table"))
    plain = al.Multiplier.from_table(m.table(), True)
    assert_close(linear_backward(*case, plain, None, BOTH), linear_formula(*case, m, "ste"))


def test_a_multiplier_keeps_its_gradient_tables():
    plain = al.Multiplier.from_function(lambda x, w: x * w, (4, 6))
    given = torch.randn(2, 16, 64)
    d_x, d_w = given.clone()
    m = plain.with_gradients(*given)
    given.zero_()
    m.gradients[0].zero_()
    assert plain.gradients is None
    assert (m, hash(m)) == (plain, hash(plain))
    for same in (m, m.replace(name="a"), copy.copy(m), pickle.loads(pickle.dumps(m))):
        torch.testing.assert_close(same.gradients, (d_x, d_w), rtol=0, atol=0)
    torch.testing.assert_close(m.swapped().gradients, (d_w.T, d_x.T), rtol=0, atol=0)
    with pytest.raises(AttributeError):
        m.gradients = None


@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [
        ("STE", ValueError, "pass 'ste', 'slope'"),
        ("slope:window=2", ValueError, "pass 'ste', 'slope'"),
        ("difference:window=-1", ValueError, "whole number from 0 to 255"),
        ("difference:window=256", ValueError, "whole number from 0 to 255"),
        ("table", ValueError, "carries no gradient tables"),
        (torch.zeros(256, 256), TypeError, "pair of tensors"),
        ((torch.zeros(256, 256), torch.zeros(256)), ValueError, r"d_w .* shape \(256, 256\)"),
    ],
)
def test_a_wrong_gradient_is_explained(gradient, error, message):
    with pytest.raises(error, match=message):
        check_gradient(gradient, al.multiplier("exact_int8"))


def test_wrong_gradient_tables_are_explained():
    m, table = al.multiplier("exact_int8"), np.zeros((256, 256))
    with pytest.raises(ValueError, match=r"d_x .* shape \(256, 256\)"):
        m.with_gradients(table[1:], table)
    with pytest.raises(ValueError, match=r"d_w holds nan at \[0, 0\]"):
        m.with_gradients(table, table + np.nan)
    with pytest.raises(TypeError, match="no table of numbers"):
        m.with_gradients("ste", table)
    with pytest.raises(ValueError, match="integer multiplier of at most 8 bits"):
        al.multiplier("exact").with_gradients(table, table)
