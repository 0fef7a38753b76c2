"""Winning accuracy back without training."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from approx_linear.analysis.histograms import Histogram
from approx_linear.analysis.moments import estimate, following, mean_of, sums_of
from approx_linear.analysis.passes import Passes, accumulate
from approx_linear.analysis.wiring import choose_wiring, split_error
from approx_linear.analysis.workloads import record
from approx_linear.formats.codes import all_codes
from approx_linear.formats.latex import MISSING, Table, Tabular
from approx_linear.functional.contraction import multiply_exactly
from approx_linear.models.batches import Forward
from approx_linear.models.norms import keep_original, norms, read_statistics, restore_original
from approx_linear.models.sites import products
from approx_linear.models.snapshot import atomically
from approx_linear.models.surgery import is_approximate
from approx_linear.nn import Adjustment, ApproxModule
from approx_linear.nn.observers import Observation


@dataclass(frozen=True)
class Row:
    """What was done to one layer."""

    name: str
    multiplier: str
    swapped: bool
    remapped: int
    """How many weight codes go to another."""
    offset: float | None
    """The largest magnitude added to a channel's bias."""
    error_before: float | None
    """The RMS error of a product on the batches, or None for a float multiplier."""
    error_after: float | None
    """The same once adjusted, without each weight code's mean if the offset takes that away."""


@dataclass(frozen=True, repr=False)
class Recovery(Tabular):
    """What `recover` did. It prints as a table."""

    rows: tuple[Row, ...]
    batchnorms: tuple[str, ...]
    """The names of the modules whose statistics were estimated again."""

    def _table(self) -> Table:
        lines = []
        for row in self.rows:
            figures = (row.offset, row.error_before, row.error_after)
            cells = (MISSING if value is None else f"{value:.4g}" for value in figures)
            order, name = "w, x" if row.swapped else "x, w", row.name or "(model)"
            lines.append((name, row.multiplier, order, str(row.remapped), *cells))
        headings = "Layer", "Multiplier", "Order", "Remapped", "Offset", "RMS before", "after"
        note = f"BatchNorm modules estimated again: {len(self.batchnorms)}"
        return Table(headings, [lines], {0, 1, 2}, [note])

    def __repr__(self) -> str:
        return self._table().text()


def recover(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    swap: bool = True,
    remap: bool = True,
    bias: bool = True,
    batchnorm: bool = True,
    max_batches: int | None = None,
    forward: Forward | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> Recovery:
    """Fits a converted model to its multipliers, in place, and returns what it did.

    `swap` picks each layer's operand order, `remap` replaces weight codes by those that err least,
    `bias` takes away each channel's mean error, and `batchnorm` estimates BatchNorm's statistics
    again. No parameter changes, no labels are needed, and each call replaces the one before.

    The other arguments are those of `calibrate`. The batches are run up to three times.
    """
    passes = Passes(model, batches, max_batches, forward, progress, distributed)
    return atomically(lambda: _recover(passes, swap, remap, bias, batchnorm), passes.model)


def undo_recovery(model: nn.Module) -> None:
    """Takes back all that `recover` fitted."""
    for layer in products(model).values():
        layer.adjustment = None
    for norm in norms(model).values():
        restore_original(norm)


def _recover(passes: Passes, swap: bool, remap: bool, bias: bool, batchnorm: bool) -> Recovery:
    undo_recovery(passes.model)
    candidates = norms(passes.model) if batchnorm else {}
    originals = {name: read_statistics(norm) for name, norm in candidates.items()}

    macs: dict[str, int] = {}
    outputs: dict[str, int] = {}
    histograms: dict[str, Histogram] = {}
    upstream: dict[str, list[str]] = {}

    def measure(name: str, layer: ApproxModule, seen: Observation) -> None:
        if is_approximate(layer):
            accumulate(macs, name, seen.macs)
            accumulate(outputs, name, seen.out.numel())
            record(histograms, name, layer, seen)

    def is_affected(norm: str) -> bool:
        """Whether an approximate product runs before the norm does."""
        return bool(upstream.setdefault(norm, list(macs)))

    # In float, since the errors that are about to be removed would distort the activations.
    with following(candidates, is_affected):
        passes.run("Counting codes", measure, in_float=True)
    macs, outputs = passes.summed(macs), passes.summed(outputs)
    histograms = passes.summed(histograms)
    if not macs:
        raise ValueError(
            "no batch reached an approximate product; convert the model to a multiplier other "
            "than 'exact', and pass at least one batch of inputs"
        )

    for name, histogram in histograms.items():
        layer, depth = passes.layers[name], macs[name] // outputs[name]
        has_weight = layer.activations == 1
        steps = {"swap": swap, "remap": remap and has_weight, "is_corrected": bias and has_weight}
        layer.adjustment = choose_wiring(
            layer.arithmetic.effective_multiplier, histogram, depth, **steps
        )
    if bias:
        with following(candidates, is_affected):
            _correct_means(passes)

    estimated = []
    if candidates:
        with following(candidates, is_affected) as totals:
            passes.run("Estimating BatchNorm", lambda *_: None)
        estimated = [
            n for n, sums in passes.summed(totals).items() if estimate(candidates[n], sums)
        ]
    for name in estimated:
        layers = [passes.layers[layer] for layer in upstream.get(name, macs)]
        keep_original(candidates[name], originals[name], layers)

    rows = [_row(n, layer, histograms.get(n)) for n, layer in passes.layers.items() if n in macs]
    return Recovery(tuple(rows), tuple(estimated))


def _correct_means(passes: Passes) -> None:
    """Gives each channel the offset that cancels its mean difference from the float product.

    Each output is corrected on the way by the mean so far. So one pass serves all layers, and each
    sees nearly the inputs that it will have in the end.
    """
    totals: dict[str, Tensor] = {}

    def correct(name: str, layer: ApproxModule, seen: Observation) -> None:
        has_channels = layer.activations == 1 and seen.w.values.dim() != 3
        if not has_channels or not is_approximate(layer):
            return
        x, w, bias, window, out = seen.x.values, seen.w.values, seen.bias, seen.window, seen.out
        with torch.autocast(x.device.type, enabled=False):
            bias = None if bias is None else bias.float()
            exact = multiply_exactly(x.float(), w.float(), bias, window)
        channel_dim = -1 if window is None else 1
        offset = mean_of(accumulate(totals, name, sums_of(exact - out, channel_dim)))
        out.movedim(channel_dim, -1).add_(offset.to(out))

    passes.run("Correcting means", correct)
    for name, sums in passes.summed(totals).items():
        layer = passes.layers[name]
        layer.adjustment = replace(layer.adjustment or Adjustment(), offset=mean_of(sums))


def _row(name: str, layer: ApproxModule, histogram: Histogram | None) -> Row:
    m, adjustment = layer.arithmetic.effective_multiplier, layer.adjustment or Adjustment()
    remapped = 0
    if adjustment.weight_map is not None:
        remapped = int((adjustment.weight_map.numpy() != all_codes(m.bits[1], m.signs[1])).sum())
    offset = None if adjustment.offset is None else float(adjustment.offset.abs().max())
    before = after = None
    if histogram is not None:
        left = split_error(adjustment.applied_to(m), histogram)
        before = math.sqrt(histogram.metrics(m).mse)
        after = math.sqrt(left.varying + (left.steady if offset is None else 0))
    return Row(name, m.name, adjustment.swapped, remapped, offset, before, after)
