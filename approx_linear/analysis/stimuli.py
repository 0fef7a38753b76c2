"""The sequence of operands under which a circuit's switching is counted."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from approx_linear.analysis.histograms import Histogram
from approx_linear.analysis.passes import Passes
from approx_linear.analysis.workloads import Workload
from approx_linear.formats.codes import all_codes, code_range, describe_operands
from approx_linear.formats.float_patterns import FloatPatterns
from approx_linear.formats.rtl import Rtl
from approx_linear.multipliers.operands import check_codes
from approx_linear.nn.observers import Observation

WorkloadLike: TypeAlias = Workload | Histogram | tuple[Any, Any]
Codes = NDArray[np.int64]

_STEPS = 1 << 16
_GIVEN = "the given operands"


class Stimulus(NamedTuple):
    x: Codes
    w: Codes
    label: str


def stimulus(workload: WorkloadLike | None, circuit: Rtl, steps: int = _STEPS) -> Stimulus:
    """Operands for a multiplier, the same in every process."""
    random, bits, signs = np.random.RandomState(0), circuit.bits, circuit.signs
    if circuit.format:
        return _floats(workload, FloatPatterns(circuit.format), random.normal(size=(2, steps)))
    if workload is None:
        ranges = map(code_range, bits, signs)
        x, w = (random.randint(low, high + 1, steps, np.int64) for low, high in ranges)
        return Stimulus(x, w, "uniform operands")
    if isinstance(workload, tuple):
        x, w = (c.numpy() for c in map(check_codes, _given(workload), "xw", bits, signs))
        return Stimulus(x, w, _GIVEN)
    layers = _layers(workload)
    for layer in layers:
        if (layer.bits, layer.signs) != (bits, signs):
            raise ValueError(
                f"the workload has {describe_operands(layer.bits, layer.signs)} codes, and the "
                f"circuit takes {describe_operands(bits, signs)}; convert the model to that "
                "circuit and measure its workload"
            )
    return Stimulus(*_drawn(layers, steps, random), "the workload's operands")


def running_sums(workload: WorkloadLike | None, circuit: Rtl) -> Stimulus:
    """Operands for an adder. A workload's are one long sum of exact products, which wraps."""
    if workload is None or isinstance(workload, tuple):
        return stimulus(workload, circuit)
    products = np.multiply(*_drawn(_layers(workload), _STEPS, np.random.RandomState(0)))
    operands = zip(
        (products.cumsum() - products, products), circuit.bits, circuit.signs, strict=True
    )
    x, w = (all_codes(width, signed)[values % (1 << width)] for values, width, signed in operands)
    return Stimulus(x, w, "the running sum of the workload's products")


def sampled_floats(
    passes: Passes, layers: Collection[str], steps: int
) -> tuple[dict[str, tuple[Tensor, Tensor]], dict[str, int]]:
    """For each of these layers, activations and weights that are drawn apart, and its MACs."""
    generator = torch.Generator().manual_seed(0)
    samples: dict[str, list[Tensor]] = {}
    macs: Counter[str] = Counter()

    def draw(values: Tensor) -> Tensor:
        places = torch.randint(len(values), (steps,), generator=generator, device="cpu")
        return values[places].detach().float().cpu()

    def watch(name: str, _: object, seen: Observation) -> None:
        if name in layers:
            pair = [draw(operand.values.flatten()) for operand in (seen.x, seen.w)]
            samples.setdefault(name, []).append(torch.stack(pair, 1))
            macs[name] += seen.macs

    passes.run("Sampling operands", watch)
    if not samples:
        raise ValueError("no batch reached a studied layer; pass at least one batch of inputs")
    pairs = {name: draw(torch.cat(parts)) for name, parts in samples.items()}
    return {name: (each[:, 0], each[:, 1]) for name, each in pairs.items()}, dict(macs)


def _floats(workload: object, patterns: FloatPatterns, normal: NDArray[np.float64]) -> Stimulus:
    if workload is None:
        x, w = patterns.encode(torch.from_numpy(normal))
        return Stimulus(x, w, "standard normal operands")
    if not isinstance(workload, tuple):
        raise TypeError(
            f"workload is a {type(workload).__name__}, and the circuit multiplies floats; pass a "
            "tuple of two sequences of values"
        )
    x, w = map(patterns.encode, _given(workload))
    return Stimulus(x, w, _GIVEN)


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


def _given(operands: tuple[Any, Any]) -> list[Tensor]:
    tensors = [torch.as_tensor(each, device="cpu") for each in operands]
    shapes = [tuple(each.shape) for each in tensors]
    if len(shapes) != 2 or shapes[0] != shapes[1] or tensors[0].numel() < 2:
        raise ValueError(
            f"the workload's operands have the shapes {shapes}; pass two sequences of one length, "
            "with at least two codes"
        )
    return [each.flatten() for each in tensors]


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
