"""The sequence of operands under which a circuit's switching is counted."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from approx_linear.analysis.histograms import Histogram
from approx_linear.analysis.workloads import Workload
from approx_linear.formats.codes import Signs, all_codes, code_range, describe_operands
from approx_linear.multipliers.operands import check_codes

WorkloadLike: TypeAlias = Workload | Histogram | tuple[Any, Any]
Codes = NDArray[np.int64]

_STEPS = 1 << 16


class Stimulus(NamedTuple):
    x: Codes
    w: Codes
    label: str


def stimulus(
    workload: WorkloadLike | None, bits: tuple[int, int], signs: Signs, steps: int = _STEPS
) -> Stimulus:
    """Operands for a multiplier, the same in every process."""
    random = np.random.RandomState(0)
    if workload is None:
        ranges = map(code_range, bits, signs)
        x, w = (random.randint(low, high + 1, steps, np.int64) for low, high in ranges)
        return Stimulus(x, w, "uniform operands")
    if isinstance(workload, tuple):
        return _given(workload, bits, signs)
    layers = _layers(workload)
    for layer in layers:
        if (layer.bits, layer.signs) != (bits, signs):
            raise ValueError(
                f"the workload has {describe_operands(layer.bits, layer.signs)} codes, and the "
                f"circuit takes {describe_operands(bits, signs)}; convert the model to that "
                "circuit and measure its workload"
            )
    return Stimulus(*_drawn(layers, steps, random), "the workload's operands")


def running_sums(workload: WorkloadLike | None, bits: tuple[int, int], signs: Signs) -> Stimulus:
    """Operands for an adder. A workload's are one long sum of exact products, which wraps."""
    if workload is None or isinstance(workload, tuple):
        return stimulus(workload, bits, signs)
    products = np.multiply(*_drawn(_layers(workload), _STEPS, np.random.RandomState(0)))
    operands = zip((products.cumsum() - products, products), bits, signs, strict=True)
    x, w = (all_codes(width, signed)[values % (1 << width)] for values, width, signed in operands)
    return Stimulus(x, w, "the running sum of the workload's products")


def _layers(workload: object) -> list[Histogram]:
    if not isinstance(workload, Workload | Histogram):
        raise TypeError(
            f"workload is a {type(workload).__name__}; pass what approx_linear.workload returns, "
            "one layer of that, or a tuple of two sequences of codes"
        )
    layers = [workload] if isinstance(workload, Histogram) else list(workload.values())
    if not any(layer.macs for layer in layers):
        raise ValueError("the workload holds no product; measure it on at least one batch")
    return layers


def _given(operands: tuple[Any, Any], bits: tuple[int, int], signs: Signs) -> Stimulus:
    tensors = [torch.as_tensor(each, device="cpu") for each in operands]
    shapes = [tuple(each.shape) for each in tensors]
    if len(shapes) != 2 or shapes[0] != shapes[1] or tensors[0].numel() < 2:
        raise ValueError(
            f"the workload's operands have the shapes {shapes}; pass two sequences of one length, "
            "with at least two codes"
        )
    x, w = (c.flatten().numpy() for c in map(check_codes, tensors, "xw", bits, signs))
    return Stimulus(x, w, "the given operands")


def _drawn(
    layers: list[Histogram], length: int, random: np.random.RandomState
) -> tuple[Codes, Codes]:
    """One layer after another, each for its share of the MACs, with its pairs in random order."""
    total, xs, ws = sum(layer.macs for layer in layers), [], []
    for layer in layers:
        steps = round(length * layer.macs / total)
        if layer.pairs is None:
            x, w = (_draw(counts.numpy(), steps, random) for counts in (layer.x, layer.w))
        else:
            x, w = np.divmod(_draw(layer.pairs.numpy().ravel(), steps, random), len(layer.w))
        xs.append(all_codes(layer.bits[0], layer.signs[0])[x])
        ws.append(all_codes(layer.bits[1], layer.signs[1])[w])
    return np.concatenate(xs), np.concatenate(ws)


def _draw(counts: Codes, steps: int, random: np.random.RandomState) -> Codes:
    """Evenly spaced quantiles, shuffled."""
    below = counts.cumsum()
    return random.permutation(below.searchsorted((np.arange(steps) + 0.5) / steps * below[-1]))
