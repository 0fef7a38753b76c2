"""Preparing a converted model for inference: its ranges, and its weights."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from approx_linear.arithmetic import Format
from approx_linear.models.batches import Forward, device_of, first_batches, run_batch, unwrap
from approx_linear.models.conversion import Model, listed
from approx_linear.models.progress import progress as show_progress
from approx_linear.models.snapshot import evaluating
from approx_linear.models.statistics import Statistics
from approx_linear.models.surgery import converted_layers, is_approximate
from approx_linear.nn import ApproxModule
from approx_linear.nn.observers import Observation, observe

Method = Literal["max", "percentile", "mse"]


def calibrate(
    model: Model,
    batches: Iterable[Any],
    method: Method = "max",
    *,
    percentile: float = 99.99,
    max_batches: int | None = None,
    forward: Forward | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> Model:
    """Stores the range of every activation that the batches reach, and returns the model.

    A batch is a tensor, a tuple or a dict, as a DataLoader yields it; `forward(model, batch)` runs
    any other kind. The model runs once over them, in eval mode and with float products, so the
    ranges suit whichever multiplier is converted in later. A format's given scale ignores them.

    Under torch.distributed, all ranks must call it, and get the ranges of all their batches. With
    `distributed=False` a rank calibrates alone.
    """
    if method not in get_args(Method):
        raise ValueError(f"method is {method!r}; pass 'max', 'percentile' or 'mse'")
    if not 1 < percentile <= 100:
        raise ValueError(f"percentile is {percentile!r}; pass a percentage such as 99.99")
    batches, root = first_batches(batches, max_batches), unwrap(model)
    named = converted_layers(root)
    device, layers = device_of(root) or torch.device("cpu"), named.values()
    seen = {
        layer: [Statistics(device, histogram=method != "max") for _ in range(layer.activations)]
        for layer in layers
    }

    def record(layer: ApproxModule, observation: Observation) -> None:
        for statistics, operand in zip(seen[layer], (observation.x, observation.w), strict=False):
            statistics.add(operand.values)

    with evaluating(root), observe(layers, record, in_float=True):
        for batch in show_progress(batches, "Calibrating", max_batches, show=progress):
            run_batch(root, batch, forward)

    if distributed and dist.is_available() and dist.is_initialized():
        for statistics in itertools.chain(*seen.values()):
            statistics.merge_ranks()
    reached = [layer for layer in layers if not seen[layer][0].is_empty()]
    if not reached:
        raise ValueError("no batch reached a converted layer; pass at least one batch of inputs")
    for layer in reached:
        pairs = [_range(s, method, percentile, layer, i) for i, s in enumerate(seen[layer])]
        layer.ranges = torch.stack(pairs)
    if missed := [n for n, m in named.items() if seen[m][0].is_empty() and is_approximate(m)]:
        warnings.warn(
            f"no batch reached these products, so they were not calibrated: {listed(missed)}. "
            "Where the model multiplies without them it stays exact, as approx_linear.coverage "
            "shows; map them to None to silence this warning",
            stacklevel=2,
        )
    return model


def _range(
    statistics: Statistics, method: Method, percentile: float, layer: ApproxModule, operand: int
) -> Tensor:
    if method == "max":
        return statistics.full_range()
    if method == "percentile":
        return statistics.percentile_range(percentile)
    formats = layer.arithmetic.formats
    return statistics.least_error_range(Format("int8") if formats is None else formats[operand])


def freeze(model: Model) -> Model:
    """Puts the model in eval mode and quantises its weights once. Returns the model.

    Until a later `train()` or `load_state_dict` undoes it, changes to the weights go unseen.
    """
    layers = converted_layers(model)
    model.eval()
    for layer in layers.values():
        layer.freeze()
    return model
