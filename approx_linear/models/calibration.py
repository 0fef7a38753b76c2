"""Preparing a converted model for inference: its ranges, and its weights."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn

from approx_linear.arithmetic import Format
from approx_linear.models.batches import Forward, device_of, first_batches, run_batch, unwrap
from approx_linear.models.conversion import Model, adopt_sites, listed
from approx_linear.models.discovery import Discovery
from approx_linear.models.listing import AWAITED, child_at
from approx_linear.models.parents import converted_layers, keep_unfused
from approx_linear.models.progress import progress as show_progress
from approx_linear.models.sites import products
from approx_linear.models.snapshot import atomically, evaluating
from approx_linear.models.statistics import Statistics
from approx_linear.models.surgery import is_approximate
from approx_linear.nn import ApproxModule
from approx_linear.nn.frozen import is_elsewhere
from approx_linear.nn.observers import Observation, observe
from approx_linear.nn.parameter import ApproxParameterProduct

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
    The pass finds sites as `convert`'s example does, and they get what `convert` meant for them.

    Under torch.distributed, all ranks must call it, and get the ranges of all their batches. With
    `distributed=False` a rank calibrates alone.
    """
    if method not in get_args(Method):
        raise ValueError(f"method is {method!r}; pass 'max', 'percentile' or 'mse'")
    if not 1 < percentile <= 100:
        raise ValueError(f"percentile is {percentile!r}; pass a percentage such as 99.99")
    batches, root = first_batches(batches, max_batches), unwrap(model)
    if not any(AWAITED in vars(module) for module in root.modules()):
        converted_layers(root)  # It raises if there is none.
    is_shared = distributed and dist.is_available() and dist.is_initialized()

    def store() -> tuple[list[str], list[str]]:
        """Returns the products that no batch reached, and those that saw nothing finite."""
        keep_unfused(root)
        shown = show_progress(batches, "Calibrating", max_batches, show=progress)
        seen = _watch(root, shown, forward, histogram=method != "max")
        named = converted_layers(root)
        if is_shared:
            _merge_ranks(named, seen)
        missed = [name for name, layer in named.items() if seen[layer][0].is_empty()]
        if len(missed) == len(named):
            raise ValueError(
                "no batch reached a converted layer; pass at least one batch of inputs"
            )
        spoilt, found = [], {}
        for name, layer in named.items():
            if all(statistics.has_finite() for statistics in seen[layer]):
                pairs = [_range(s, method, percentile, layer, i) for i, s in enumerate(seen[layer])]
                found[layer] = torch.stack(pairs).tolist()  # See `Statistics` for why no tensor.
            elif not seen[layer][0].is_empty():
                spoilt.append(name or type(layer).__name__)
        for layer, ranges in found.items():
            layer.ranges = ranges
        return [name for name in missed if is_approximate(named[name])], spoilt

    missed, spoilt = atomically(store, root)
    if spoilt:
        warnings.warn(
            f"these products saw only NaN and Inf, so they were not calibrated: {listed(spoilt)}. "
            "They keep any ranges that they had; check the batches, and for overflow in float16",
            stacklevel=2,
        )
    if missed:
        warnings.warn(
            f"no batch reached these products, so they were not calibrated: {listed(missed)}. "
            "They take their ranges from each input. Where the model multiplies without them it "
            "stays exact, as approx_linear.coverage shows; map them to None to silence this",
            stacklevel=2,
        )
    return model


def _watch(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None, histogram: bool
) -> dict[ApproxModule, list[Statistics]]:
    """One pass in float, which finds the model's sites and the statistics of their operands."""
    device = device_of(model) or torch.device("cpu")
    seen: dict[ApproxModule, list[Statistics]] = {}

    def statistics_of(layer: ApproxModule) -> list[Statistics]:
        if layer not in seen:
            seen[layer] = [Statistics(device, histogram) for _ in range(layer.activations)]
        return seen[layer]

    def record(layer: ApproxModule, observation: Observation) -> None:
        operands = (observation.x, observation.w)
        for statistics, operand in zip(statistics_of(layer), operands, strict=False):
            statistics.add(operand.values)

    for known in products(model).values():  # Before any activation is in the heap.
        statistics_of(known)
    with ExitStack() as stack:

        def watch(*layers: ApproxModule) -> None:
            stack.enter_context(observe(layers, record, in_float=True))

        discovery = Discovery(model, watch)
        watch(*products(model).values())
        with evaluating(model):
            for batch in batches:
                with discovery.watching():
                    run_batch(model, batch, forward)

    for stand_in, (owner, key) in adopt_sites(model, discovery).items():
        layer = child_at(owner, key) if key else owner
        if isinstance(layer, ApproxModule) and stand_in in seen:
            for statistics, more in zip(statistics_of(layer), seen[stand_in], strict=True):
                statistics.merge(more)
    return {layer: statistics_of(layer) for layer in products(model).values()}


def _merge_ranks(
    named: dict[str, ApproxModule], seen: dict[ApproxModule, list[Statistics]]
) -> None:
    names: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names, set(named))
    if differing := sorted(set.union(*names) - set.intersection(*names)):
        raise ValueError(
            f"only some ranks have the sites {listed(differing)}; pass convert the same example= "
            "on each, one that reaches them"
        )
    for name in sorted(named):
        for statistics in seen[named[name]]:
            statistics.merge_ranks()


def _range(
    statistics: Statistics, method: Method, percentile: float, layer: ApproxModule, operand: int
) -> Tensor:
    if method == "max":
        return statistics.full_range()
    if method == "percentile":
        return statistics.percentile_range(percentile)
    formats = layer.arithmetic.formats
    format = Format("int8") if formats is None else formats[operand]
    if format.is_float:  # Its relative error is the same under any scale, so a cut only clips.
        return statistics.full_range()
    return statistics.least_error_range(format)


def freeze(model: Model) -> Model:
    """Puts the model in eval mode and quantises its weights once. Returns the model.

    A later `train()` or `load_state_dict` undoes it. Until then a write to a weight's `.data` goes
    unseen. A weight that is sharded or offloaded is still quantised on each call.
    """

    def change() -> None:
        layers = converted_layers(model)
        model.eval()
        for module in model.modules():
            is_whole = not any(map(is_elsewhere, module.parameters(recurse=False)))
            for layer in () if is_whole else module.modules():
                if isinstance(layer, ApproxParameterProduct):
                    layer._keeps_view = False
        for layer in layers.values():
            layer.freeze()

    unwrap(model)  # It raises unless that is a module.
    atomically(change, model)
    return model
