"""Run by torchrun: trains and calibrates under DDP and FSDP2, and saves the ranges of each rank."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from layers import Network, assert_same, calibrated, noisy, ranges_of, values
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import approx_linear as al
import approx_linear.distributed

STEPS = 3
BATCHES = [k * values(50, 4, seed=k) for k in (1, 5, 3, 4, 2)]  # The ranks get three and two.


def network():
    torch.manual_seed(0)
    return calibrated(Network(multiplier=noisy(False), range_momentum=0.5))


def batch(step, rank):
    return values(2, 2, 4, 4, seed=2 * step + rank) * (1 + rank)


def calibrated_ranges(batches, wrap=lambda model: model, **keywords):
    layer = al.ApproxLinear(4, 2, multiplier="exact_int8")
    found = []
    for method in ("max", "percentile"):
        al.calibrate(wrap(layer), batches, method, percentile=90, **keywords)
        found.append(layer.ranges)
    return found


def assert_equal_on_both(model):
    found = [None, None]
    distributed.all_gather_object(found, ranges_of(model))
    assert_same(*found)


def join(rank):
    for model in (network(), Network(multiplier=noisy(False))):
        wrapped = DistributedDataParallel(model)
        with wrapped.join():
            for step in range(1 + 2 * rank):
                wrapped(batch(step, rank)).sum().backward()
        assert_equal_on_both(model)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix = nn.Linear(4, 12), nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x + nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)) @ self.mix


def blocks(mesh=None, converts_first=True):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), nn.Linear(4, 2))
    options = {"attention": "drum", "example": batch(0, 0), "range_momentum": 0.5}
    if converts_first:
        al.convert(model, noisy(True), **options)
    for module in () if mesh is None else (*model[:2], model):
        fully_shard(module, mesh=mesh)
    return model if converts_first else al.convert(model, noisy(True), **options)


def shard(rank, mesh, folder, converts_first):
    model, whole, x = blocks(mesh, converts_first), blocks(), batch(9, 0)
    al.calibrate(model, [batch(0, rank)], progress=False)
    al.calibrate(whole, [batch(0, 0), batch(0, 1)], progress=False, distributed=False)
    assert_same(ranges_of(model), ranges_of(whole))

    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, STEPS):
        model(batch(step, rank)).square().mean().backward()
        optimiser.step()
        assert_equal_on_both(model)
        whole(torch.cat([batch(step, 0), batch(step, 1)]))
    assert_same(model[0].qkv.ranges, whole[0].qkv.ranges)
    assert not model[2].weight.full_tensor().equal(whole[2].weight)

    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    resumed = blocks(mesh, not converts_first)
    for each in (resumed, whole):
        state = get_model_state_dict(each)
        dcp.load(state, checkpoint_id=folder)
        set_model_state_dict(each, state)

    def scores(model, **keywords):
        def evaluate(model):
            return model(x).square().mean()

        designs = ["drum:k=3", "mitchell", "drum:k=5"]
        result = al.sweep(model, designs, evaluate, progress=False, **keywords)
        return [row.score for row in result.rows]

    with torch.no_grad():
        expected = whole.eval()(x)
        assert_same([al.freeze(each)(x) for each in (model, resumed)], [expected] * 2)
        stored = {"store": folder / f"{rank}.jsonl", "data": "x"}
        alone = scores(whole, distributed=False, store=False)
        assert scores(model, **stored) == scores(model, **stored) == alone
        assert_same(model(x), expected)


def broadcast(rank, mesh):
    saved, x = al.convert(blocks(), "mitchell"), batch(0, 0)
    al.calibrate(saved.eval(), [x], progress=False)
    al.recover(saved, [x], progress=False)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for model in (blocks(mesh), DistributedDataParallel(blocks())):
        state = saved.state_dict() if rank == 0 else {}
        approx_linear.distributed.set_model_state_dict(model, state, options=options)
        with torch.no_grad():
            assert_same(model.eval()(x), saved(x))


def split(mesh):
    layer = parallelize_module(al.ApproxLinear(4, 4, multiplier="drum"), mesh, ColwiseParallel())
    with pytest.raises(NotImplementedError, match="tensor parallelism"):
        layer(batch(0, 0))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank, model = distributed.get_rank(), network()
    wrapped = DistributedDataParallel(model)
    for step in range(STEPS):
        wrapped(batch(step, rank)).sum().backward()
    shared = calibrated_ranges(BATCHES[rank::2], DistributedDataParallel)
    torch.save([ranges_of(model), shared], Path(sys.argv[1]) / f"{rank}.pt")
    if rank == 0:  # Outside the wrapper, or if told so, a rank waits for no other.
        model(batch(0, 0))
        alone = calibrated_ranges(BATCHES[:1], distributed=False)
        torch.save(alone, Path(sys.argv[1]) / "alone.pt")
    mesh = init_device_mesh("cpu", (2,))
    join(rank)
    for converts_first in (False, True):
        shard(rank, mesh, Path(sys.argv[1]) / str(converts_first), converts_first)
    broadcast(rank, mesh)
    split(mesh)
    distributed.barrier()
    distributed.destroy_process_group()
