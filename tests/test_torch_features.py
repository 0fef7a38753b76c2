"""The layers under torch's compilers, autocast, checkpointing, DDP, streams and CUDA graphs."""

import copy
import io
import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
import two_ranks
from layers import (
    Network,
    assert_same,
    calibrated,
    layers_of,
    noisy,
    ranges_of,
    repeatable,  # noqa: F401
    unused,
    values,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import approx_linear as al
from approx_linear import reference
from approx_linear.functional import operators

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def step(model, x, call=None):
    """The output, the gradients and the ranges after one training step."""
    model.zero_grad()
    out = model(x) if call is None else call(x)
    out.sin().sum().backward()
    return out, [parameter.grad for parameter in model.parameters()], ranges_of(model)


def test_a_compiled_network_trains_as_the_eager_one(device):
    model = calibrated(Network(multiplier=unused(), range_momentum=0.5)).to(device)
    twin, call = copy.deepcopy(model), compiled(model)
    for seed in range(2):
        x = values(3, 2, 4, 4, device=device, seed=seed)
        torch.testing.assert_close(step(model, x, call), step(twin, x))


def test_a_compiled_layer_follows_its_state(device):
    layer = al.ApproxLinear(9, 4, device=device, multiplier=unused(), gradient="slope").eval()
    call, x = compiled(layer), values(5, 9, device=device)
    for change in [
        lambda: None,
        lambda: layer.configure(multiplier=unused()),
        lambda: setattr(layer, "ranges", (-1, 1)),
        lambda: (layer.freeze(), layer.weight.data.neg_()),
        lambda: layer.configure(multiplier="exact"),
    ]:
        change()
        torch.testing.assert_close(step(layer, x, call), step(layer, x))


def test_compiled_functions_take_names_and_multipliers_never_used(device):
    def function(x, w, m):
        hidden = al.functional.linear(x, w, None, "truncated:bits=5x4,columns=3")
        hidden = al.functional.scaled_dot_product_attention(hidden, w, w, multiplier=m)
        return al.ApproxLinearFunction.apply(hidden, w, None, "truncated:bits=4x5,columns=3")

    call, w = compiled(function), values(4, 4, device=device).requires_grad_()
    for rows in (3, 5):
        x, m = values(rows, 4, device=device), unused()
        assert_same(call(x, w, m), function(x, w, m))


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)], ids=str
)
def test_checkpointing_inside_and_around_a_compiled_graph(backend):
    device = "cuda" if backend == "inductor" else "cpu"
    options = {"device": device, "multiplier": noisy(True), "range_momentum": 0.5}
    model = nn.Sequential(al.ApproxConv2d(2, 4, 2, **options), al.ApproxLinear(3, 3, **options))
    twin, x = copy.deepcopy(calibrated(model)), 3 * values(3, 2, 4, 4, device=device)
    inside = compiled(lambda x: checkpoint(model, x, use_reentrant=False), backend)
    around = partial(checkpoint, compiled(model, backend), use_reentrant=False)
    for call in (inside, around):
        torch.testing.assert_close(step(model, x, call), step(twin, x))


@pytest.mark.parametrize("place", ["inside", "around", "around, reentrant"])
def test_a_compiled_layer_repeats_its_last_call_and_refuses_an_earlier_one(place):
    layer = calibrated(al.ApproxLinear(4, 4, multiplier=noisy(True), range_momentum=0.5))
    twin, x = copy.deepcopy(layer), (3 * values(5, 4)).requires_grad_()

    def checkpointed(region):
        if place == "inside":
            return compiled(lambda x: checkpoint(region, layer, x, use_reentrant=False))
        return partial(checkpoint, region, compiled(layer), use_reentrant=place != "around")

    once = checkpointed(lambda layer, x: layer(x).tanh())
    for k in (1, 3):
        expected = step(twin, k * x, lambda x: twin(x).tanh())
        torch.testing.assert_close(step(layer, k * x, once), expected)

    def overtaken(x):
        first = once(x)
        once(2 * x)
        return first

    twice = checkpointed(lambda layer, x: layer(layer(x)).tanh())
    # A graph that recomputes has saved the ranges, so autograd may be the first to object.
    reason = "range_momentum=0" + "|modified by an inplace operation" * (place == "inside")
    for call in (lambda x: once(x) + once(2 * x), overtaken, twice):
        with pytest.raises(RuntimeError, match=reason):
            step(layer, 1 * x, call)


def test_a_compiled_recurrent_layer_refuses_recomputation():
    x = values(2, 1, 4).requires_grad_()
    layer = al.calibrate(al.ApproxRNN(4, 4, multiplier="drum"), [x], progress=False)
    with torch._dynamo.config.patch(allow_rnn=True):
        call = torch.compile(layer, backend="aot_eager")
        out, _ = checkpoint(call, x, use_reentrant=True)
        with pytest.raises(RuntimeError, match="range_momentum=0"):
            out.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, device):
    model = calibrated(Network(multiplier=unused())).to(device).eval()
    model.head.freeze()
    x, file = values(3, 2, 4, 4, device=device), io.BytesIO()
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict), file)
    x = values(5, 2, 4, 4, device=device)
    assert_same(torch.export.load(file).module()(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, device):
    model = calibrated(Network(multiplier=noisy(True))).to(device)
    head, x = model.head, values(2, 4, device=device)
    with torch.autocast(device.type, dtype):
        out, own = model(values(3, 2, 4, 4, device=device)), head(x)
        assert al.functional.linear(x, head.weight, head.bias).dtype == out.dtype == dtype
    expected = reference.linear(x, head.weight, head.bias, noisy(True), head.ranges)
    assert_same(own, expected.to(dtype))
    out.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_uses_the_ranges_of_the_call_it_repeats(reentrant, device):
    model = calibrated(Network(multiplier=noisy(False), range_momentum=0.5)).to(device)
    twin, x = copy.deepcopy(model), values(3, 2, 4, 4, device=device).requires_grad_()

    def repeated(x):
        return sum(checkpoint(model, k * x, use_reentrant=reentrant) for k in (1, 4, -2))

    for _ in range(2):
        expected = step(twin, x, lambda x: sum(twin(k * x) for k in (1, 4, -2)))
        torch.testing.assert_close(step(model, x, repeated), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("regions", "calls"), [(2, 1), (1, 3), (3, 2), (70, 1), (1, 70)])
def test_recomputation_tells_calls_on_one_input_apart(reentrant, regions, calls, device):
    layer = al.ApproxLinear(4, 3, device=device, multiplier=noisy(True))
    layer.configure(range_momentum=1 / (1 + regions * calls))
    twin, x = copy.deepcopy(calibrated(layer)), 9 * values(5, 4, device=device)
    x.requires_grad_()

    def total(layer, run):
        def region(x):
            return sum((call + 1) * layer(x).tanh() for call in range(calls))

        return lambda x: sum((index + 1) * run(region, x) for index in range(regions))

    for _ in range(2):
        found = step(layer, x, total(layer, partial(checkpoint, use_reentrant=reentrant)))
        expected = step(twin, x, total(twin, lambda region, x: region(x)))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_more_checkpointed_calls_than_a_layer_remembers_are_refused(reentrant, monkeypatch):
    monkeypatch.setattr("approx_linear.nn.recomputation._MOST_CALLS", 3)
    layer, x = calibrated(al.ApproxLinear(4, 4, multiplier="drum")), values(2, 4).requires_grad_()
    out = checkpoint(nn.Sequential(*[layer] * 4), x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="range_momentum=0"):
        out.sum().backward()


def test_selective_checkpointing_repeats_a_call_with_its_ranges():
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    found = []
    for run in (nn.Module.__call__, partial(checkpoint, use_reentrant=False, context_fn=contexts)):
        torch.manual_seed(0)
        layer = calibrated(al.ApproxLinear(4, 3, multiplier="drum", range_momentum=0.5))
        x = values(5, 4).requires_grad_()
        (run(layer, x) * run(layer, 3 * x)).sum().backward()
        found.append([x.grad, layer.weight.grad, layer.ranges])
    assert_same(*found)


def test_batched_gradients_and_moving_ranges_under_vmap_are_refused():
    layer, x = calibrated(al.ApproxLinear(4, 3, multiplier="drum")), values(2, 5, 4)
    out, grads = layer(x), values(6, 2, 5, 3)
    pull = partial(torch.autograd.grad, out, layer.weight, retain_graph=True)
    for call in (partial(pull, is_grads_batched=True), torch.vmap(pull)):
        with pytest.raises(NotImplementedError, match="one backward pass for each"):
            call(grads)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="call eval"):
        torch.vmap(layer)(x)


def test_vmap_runs_without_gradients_and_refuses_them():
    layer, x = calibrated(al.ApproxLinear(4, 3, multiplier="drum")).eval(), values(2, 5, 4)
    stacked = torch.func.stack_module_state([layer, layer])
    ensemble = torch.vmap(lambda state: torch.func.functional_call(layer, state, x))
    with torch.no_grad():
        assert_same(ensemble(stacked), layer(x).expand(2, 2, 5, 3))
    attend = partial(al.functional.scaled_dot_product_attention, multiplier="drum")
    calls = [lambda: ensemble(stacked), lambda: torch.func.grad(lambda x: layer(x).sum())(x)]
    for call in (*calls, lambda: torch.vmap(attend)(*[x[None].requires_grad_()] * 3)):
        with pytest.raises(NotImplementedError, match="under vmap"):
            call()


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model.to("cuda"),
        lambda model, x: al.freeze(model),
        lambda model, x: model.train().eval(),
        lambda model, x: model.load_state_dict(model.state_dict()),
        lambda model, x: al.calibrate(model, [x], progress=False),
        lambda model, x: al.convert(model, noisy(True)),
    ],
    ids=["to", "freeze", "train", "load_state_dict", "calibrate", "convert"],
)
def test_a_captured_graph_outlasts_calls_that_change_no_value(call):
    model, x = Network(multiplier=noisy(True)).cuda(), values(3, 2, 4, 4, device="cuda")
    al.freeze(al.calibrate(model, [x], progress=False))
    expected, graph = model(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = model(x)
    call(model, x)
    litter = [torch.full((512,), 77, dtype=torch.uint8, device="cuda") for _ in range(4096)]
    graph.replay()
    assert_same(found, expected)
    assert all(block.eq(77).all() for block in litter[::64])


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("cls", [al.ApproxLinear, al.ApproxRNNCell])
def test_a_non_blocking_move_waits_for_the_weight(cls):
    layer, x = al.freeze(cls(256, 256, multiplier="drum", device="cuda")), values(4, 256)
    torch.cuda._sleep(10**8)
    layer.to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert_same(layer(x), layer.train()(x))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["percentile", "mse"])
def test_calibrating_with_a_gpu_as_the_default_device(method):
    layer, x = al.ApproxLinear(4, 3, multiplier="drum"), values(50, 4)
    expected = al.calibrate(layer, [x], method, progress=False).ranges
    layer.ranges = None
    with torch.device("cuda"):
        al.calibrate(layer.cuda(), [x], method, progress=False)
    assert_same(layer.ranges.cpu(), expected)


def test_a_second_derivative_is_right_or_refused(device):
    x, w = values(2, 4, device=device).requires_grad_(), values(3, 4, device=device, seed=1)

    def penalty_gradient(linear):
        (grad,) = torch.autograd.grad(linear(x, w).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), w)

    w.requires_grad_()
    expected = penalty_gradient(nn.functional.linear)
    torch.testing.assert_close(penalty_gradient(al.functional.linear), expected)
    with pytest.raises(RuntimeError, match="'drum' has no second derivative"):
        penalty_gradient(partial(al.functional.linear, multiplier="drum"))


def test_two_ranks_train_calibrate_join_and_shard(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*torchrun, *loopback, two_ranks.__file__, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=240)

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_same(first, second)
    model = two_ranks.network()
    for index in range(two_ranks.STEPS):
        model(torch.cat([two_ranks.batch(index, rank) for rank in range(2)]))
    torch.testing.assert_close(first[0], ranges_of(model))
    assert_same(first[1], two_ranks.calibrated_ranges(two_ranks.BATCHES))
    alone = torch.load(tmp_path / "alone.pt")
    assert_same(alone, two_ranks.calibrated_ranges(two_ranks.BATCHES[:1]))


def test_opcheck(device):
    x, w = values(2, 3, 5, 5, device=device), values(4, 3, 2, 2, device=device)
    bias, weight = w[:, 0, 0, 0].clone(), values(4, 5, device=device)
    first = (x, *operators.scales(x, 0, al.Format("int6:asymmetric=true")), "int6")
    scales = operators.scales(w, 1, al.Format("int5"))
    rest = (*scales, "int5", bias, *noisy(True)._native(device), 0, "", None, torch.float16)
    window, ops = ((1, 2), (1, 1), (0, 1), (1, 0), 1), torch.ops.approx_linear
    for operator, arguments in [
        (ops.ranges, (x, 2)),
        (ops.scales, (x, 2, "int8", False)),
        (ops.scales, (x, 0, "uint8", True)),
        (ops.quantize, (w, *scales, "int5")),
        (ops.quantize, (w, *scales, "uint12")),
        (ops.linear, (*first, weight, *rest)),
        (ops.conv2d, (*first, w, *rest, *window, False)),
        (ops.conv2d, (*first, w, *rest, *window, True)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def network_on_gpu(mode):
    model = Network(multiplier=noisy(False)).cuda()
    for layer in layers_of(model if mode == "dynamic" else calibrated(model)):
        if mode == "frozen":
            layer.freeze()
    return model


every_mode = pytest.mark.parametrize("mode", ["dynamic", "training", "frozen"])


@pytest.mark.gpu
@every_mode
def test_a_step_never_waits_for_the_gpu(mode):
    model, x = network_on_gpu(mode), values(3, 2, 4, 4, device="cuda")
    step(model, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, _, _ = step(model, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


@pytest.mark.gpu
def test_a_side_stream():
    model, x = network_on_gpu("dynamic"), values(3, 2, 4, 4, device="cuda")
    expected, late, stream = model(x), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # A launch on any other stream would read the zeros.
        out = model(late.copy_(x))
    stream.synchronize()
    assert_same(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("gradient", ["slope", "difference"])
def test_a_gradient_table_is_ready_for_every_stream_once_one_has_asked(gradient):
    x, w = (values(*shape, device="cuda").requires_grad_() for shape in ((3, 5), (4, 5)))
    m = unused()

    def backward(delay):
        with torch.cuda.stream(torch.cuda.Stream()):
            out = al.functional.linear(x, w, None, m, gradient=gradient)
            torch.cuda._sleep(delay)
            return torch.autograd.grad(out.sum(), (x, w))

    torch.cuda.synchronize()
    late, early = backward(200_000_000), backward(0)
    torch.cuda.synchronize()
    assert_same(early, late)


@pytest.mark.gpu
@every_mode
@pytest.mark.allocator
def test_a_cuda_graph_replays_a_step_on_new_input(mode):
    model, x = network_on_gpu(mode), values(3, 2, 4, 4, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, x)
    torch.cuda.synchronize()
    twin = copy.deepcopy(model)
    with torch.cuda.graph(graph, stream=stream):
        results = step(model, x)
    for seed in (1, 2):
        x.copy_(seed * values(3, 2, 4, 4, seed=seed))
        graph.replay()
        torch.testing.assert_close(results, step(twin, x))
