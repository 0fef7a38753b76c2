"""`functional.linear`, `ApproxLinearFunction` and `ApproxLinear`."""

import pytest
import torch
from layers import DTYPES, ZERO, assert_same, both_signs, noisy, quantize, repeatable, values  # noqa: F401
from torch import nn
from torch.nn import functional as F

import approx_linear as al
from approx_linear import _C, reference
from approx_linear.functional import linear


def expected_of(layer, x, **ranges):
    return reference.linear(x, layer.weight, layer.bias, layer.multiplier, **ranges)


@both_signs
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(33,), (5, 33), (2, 3, 1, 33), (0, 33), (2, 0, 33)])
def test_layer_equals_the_reference(m, dtype, shape, device):
    layer = al.ApproxLinear(33, 7, len(shape) != 2, device, dtype, multiplier=m)
    x = values(*shape, device=device, dtype=dtype).requires_grad_()
    out = layer(x)
    assert_same(out, expected_of(layer, x))
    with torch.inference_mode():
        assert_same(layer(x), out)
    out.sum().backward()
    for tensor in (x, *layer.parameters()):
        assert tensor.grad.isfinite().all()


def test_layer_starts_as_torchs_does():
    torch.manual_seed(1)
    plain = nn.Linear(6, 4)
    torch.manual_seed(1)
    layer = al.ApproxLinear(6, 4, multiplier="drum:k=4")
    assert isinstance(layer, nn.Linear)
    assert_same(dict(layer.named_parameters()), dict(plain.named_parameters()))
    assert repr(layer).endswith("out_features=4, bias=True, multiplier='drum:k=4')")


@both_signs
def test_any_strides(m, device):
    big = values(40, 80, device=device)
    views = [big[:9, :13], big.T[:9, :13], big[:18:2, 1:27:2], big[:1, 3:16].expand(9, 13)]
    for x in views:
        for w in views:
            bias = big[:9, 5]
            assert_same(linear(x, w, bias, m), reference.linear(x, w, bias, m))


@pytest.mark.parametrize("name", ["exact", "exact_uint8"])
@pytest.mark.parametrize(("features", "outputs"), [(0, 3), (3, 0)])
def test_no_features(name, features, outputs, device):
    x, w = values(2, features, device=device), values(outputs, features, device=device)
    bias = values(outputs, device=device)
    assert_same(linear(x, w, bias, name), F.linear(x, w, bias))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_nothing_skips_the_multiplier(mode, training, device):
    layer = al.ApproxLinear(8, 3, device=device, multiplier=ZERO).train(training)
    with mode():
        assert_same(layer(values(2, 5, 8, device=device)), layer.bias.expand(2, 5, 3))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_input(layout, device):
    layer = al.ApproxLinear(8, 3, device=device, multiplier=noisy(False))
    x = values(7, 8, device=device)
    out = layer(torch.nested.nested_tensor(list(x.split([2, 5])), layout=layout))
    assert out.layout == layout
    assert_same(out.unbind(), layer(x).split([2, 5]))


def test_sums_beyond_int32_widen(device):
    x, w = torch.ones(2, 40_000, device=device), torch.ones(3, 40_000, device=device)
    torch.testing.assert_close(linear(x, w, None, "exact_uint8"), x @ w.T)


@both_signs
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_spoils_only_its_outputs(m, bad, device):
    layer = al.ApproxLinear(9, 4, device=device, multiplier=m)
    x = values(5, 9, device=device)
    x[1, 2] = layer.weight.data[3, 0] = bad
    expected = expected_of(layer, x)
    assert int(expected.isnan().sum()) == 8
    assert_same(layer(x), expected)
    layer.freeze()
    assert_same(layer(x), expected)


@both_signs
def test_range_options(m, device):
    x = values(2, 3, 9, device=device) * torch.arange(1, 4, device=device)[:, None]
    layer = al.ApproxLinear(9, 4, device=device, multiplier=m, per_token=True, per_channel=False)
    layer.ranges = (-1, 1)
    ranges = {"input_range": reference.ranges(x, 2), "weight_range": reference.ranges(layer.weight)}
    expected = expected_of(layer, x, **ranges)
    assert_same(layer(x), expected)
    assert_same(linear(x, layer.weight, layer.bias, m, per_token=True, per_channel=False), expected)
    layer.freeze()
    assert_same(layer(x), expected)


@both_signs
def test_every_kernel_can_be_forced(m, device):
    layer = al.ApproxLinear(33, 7, device=device, multiplier=m)
    x = values(5, 33, device=device)
    for kernel in al.kernels(m, device):
        layer.kernel = kernel
        assert_same(layer(x), expected_of(layer, x))
        assert _C.last_choice().plan.kernel == kernel


@pytest.mark.parametrize("rows", [1, 4, 50])
def test_exact_is_float_multiplication(rows, device):
    x, w, bias = (values(*shape, device=device) for shape in [(rows, 1025), (7, 1025), (7,)])
    linear(x, w, None, "exact_int8", kernel="panel")
    out = linear(x, w, bias)
    assert (_C.last_choice().plan.kernel == "reduce") == (rows <= 4)
    torch.testing.assert_close(out, F.linear(x.double(), w.double(), bias.double()).float())
    torch.testing.assert_close(linear(x, w, bias, kernel="reduce"), out, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5)])
def test_gradcheck(shape, device):
    shapes = (shape, (4, 5), (4,))
    inputs = [values(*s, device=device, dtype=torch.float64).requires_grad_() for s in shapes]
    assert torch.autograd.gradcheck(al.ApproxLinearFunction.apply, (*inputs, "exact"))
    assert torch.autograd.gradcheck(al.ApproxLinearFunction.apply, inputs[:2])
    assert torch.autograd.gradgradcheck(linear, inputs)


@both_signs
@pytest.mark.parametrize("call", [linear, al.ApproxLinearFunction.apply])
def test_straight_through_gradient(m, call, device):
    x, w, bias = (values(*s, device=device).requires_grad_() for s in [(2, 3, 9), (4, 9), (4,)])
    out, grad = call(x, w, bias, m), values(2, 3, 4, device=device, seed=1)
    assert_same(out, reference.linear(x, w, bias, m))
    x_hat = quantize(x, m.bits[0], m.signed).dequantize()
    w_hat = quantize(w, m.bits[1], m.signed, 1).dequantize()
    expected = (grad @ w_hat, grad.flatten(0, 1).T @ x_hat.flatten(0, 1), grad.sum((0, 1)))
    torch.testing.assert_close(torch.autograd.grad(out, (x, w, bias), grad), expected)


def test_training_saves_only_the_operands_and_their_scales(device):
    layer = al.ApproxLinear(9, 4, device=device, multiplier=noisy(True))
    x, saved = values(5, 9, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x)
    assert [tuple(t.shape) for t in saved] == [(5, 9), (1,), (4, 9), (4,)]
    assert [t.data_ptr() for t in saved[::2]] == [x.data_ptr(), layer.weight.data_ptr()]


def test_a_changed_weight_is_seen_at_once(device):
    layer = al.ApproxLinear(9, 4, device=device, multiplier=noisy(True)).eval()
    x = values(5, 9, device=device)
    layer(x).sum().backward()
    adam = torch.optim.Adam(layer.parameters(), lr=0.1, fused=True)
    for change in (adam.step, lambda: layer.weight.data.mul_(-2)):
        change()
        assert_same(layer(x), expected_of(layer, x))


X, W = torch.ones(2, 5), torch.ones(3, 5)
MISTAKES = [
    (lambda m: linear(torch.ones(9, 4), W, None, m), ValueError, r"4 features.*takes 5"),
    (lambda m: linear(torch.tensor(1.0), W, None, m), ValueError, r"shape \[\].*reshape"),
    (lambda m: linear(X, W[0], None, m), ValueError, r"shape \[5\]; reshape"),
    (lambda m: linear(X, W, torch.ones(4), m), ValueError, r"bias has shape \[4\].*\[3\]"),
    (lambda m: linear(X.half(), W, None, m), ValueError, r"float16.*float32; convert"),
    (lambda m: linear(X.long(), W.long(), None, m), ValueError, r"int64.*int_linear"),
    (lambda m: linear(X.numpy(), W, None, m), TypeError, r"ndarray.*pass tensors"),
    (lambda m: linear(X, W, None, m, kernel="fast"), ValueError, r"'fast'.*reduce"),
    (lambda m: linear(X, W, None, m, gradient="steep"), ValueError, r"'steep'.*'ste'"),
    (lambda m: linear(X, W, None, m, per_token="no"), TypeError, r"'no'; pass True or False"),
    (lambda m: al.ApproxLinear(5, 3, multipler=m), TypeError, r"'multipler'.*multiplier"),
    (lambda m: al.ApproxLinear(5, 3, range_momentum=2), ValueError, r"is 2; pass.*0 to 1"),
]


@pytest.mark.parametrize("m", ["exact", "exact_int8"])
@pytest.mark.parametrize(("call", "error", "message"), MISTAKES)
def test_errors_name_the_value_and_the_remedy(m, call, error, message):
    with pytest.raises(error, match=message):
        call(m)


@pytest.mark.allocator
def test_running_out_of_memory_raises_torchs_error(device):
    layer = al.ApproxLinear(1, 1 << 20, device=device, multiplier="exact_int8")
    x = values(1, 1, device=device)
    layer.eval().ranges = (-1, 1)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        layer(x.expand(1 << 30, 1))
    assert layer(x).isfinite().all()


def test_forward_mode_differentiation_is_refused():
    layer, x = al.ApproxLinear(3, 2, multiplier="mitchell").requires_grad_(False), torch.ones(3)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
