"""The products that a study covers: which they are, their MACs, and what a candidate makes them.

Each function converts the model on trial, and Ctrl-C waits until that is undone.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import nn

from approx_linear._interrupts import uninterrupted
from approx_linear.analysis.coverage import coverage
from approx_linear.arithmetic import Arithmetic
from approx_linear.models.batches import to_device, unwrap
from approx_linear.models.conversion import convert
from approx_linear.models.sites import product_names, products
from approx_linear.models.snapshot import Snapshot
from approx_linear.multipliers import Multiplier
from approx_linear.report.records import EnergyMeasure, Setup
from approx_linear.study.candidates import Candidate

T = TypeVar("T")


class Scope(NamedTuple):
    """What `Setup` says of the model."""

    layers: tuple[str, ...]
    weightless: frozenset[str]
    macs: dict[str, int]
    model_macs: int | None
    uncounted: tuple[str, ...] = ()

    def setup(self, energy: EnergyMeasure, float_score: float, higher_is_better: bool) -> Setup:
        return Setup(
            energy=energy,
            float_score=float_score,
            higher_is_better=higher_is_better,
            **self._asdict(),
        )


def find_scope(
    model: nn.Module, layers: str | Iterable[str], attention: bool, matmul: bool, example: Any
) -> Scope:
    """`example` is the model's input, a tuple of its arguments or a dict of its keywords."""
    if matmul and example is None:
        raise ValueError("matmul is True, but only a run shows those products; pass example=")
    globs = [layers] if isinstance(layers, str) else list(layers)
    survey = partial(_survey, model, globs, attention, matmul, example)
    return _on_trial(Snapshot(unwrap(model)), survey)


def fit(
    model: nn.Module, layers: Sequence[str], candidates: Iterable[Candidate]
) -> list[Candidate]:
    """The candidates with each layer's arithmetic, or with the error of a layer that refuses one.

    A multiplier may not take a layer's own formats, and given scales may not match its rows.
    """
    snapshot = Snapshot(unwrap(model))
    alike: dict[object, Candidate] = {}  # Layers take integer multipliers by widths and signs.
    fitted = []
    for candidate in candidates:
        m = candidate.value
        kind = (m.bits, m.signs) if isinstance(m, Multiplier) and not m.is_float else None
        if kind and kind in alike:
            theirs = alike[kind].arithmetics
            own = {a: a.replace(multiplier=m) for a in set(theirs.values())}
            candidate = candidate._replace(arithmetics={n: own[a] for n, a in theirs.items()})
        elif not candidate.error:
            candidate = _on_trial(snapshot, partial(_fit, model, layers, candidate))
        if not candidate.error:
            alike[kind] = candidate
        fitted.append(candidate)
    return fitted


def _on_trial(snapshot: Snapshot, work: Callable[[], T]) -> T:
    def run() -> T:
        try:
            return work()
        finally:
            snapshot.restore()

    return uninterrupted(run)


def _survey(
    model: nn.Module, globs: list[str], attention: bool, matmul: bool, example: Any
) -> Scope:
    """A conversion gives globs the meaning, errors and warnings that `convert` gives them."""
    marker = Arithmetic("exact_int8")
    convert(model, None)
    if product_names(model):
        convert(
            model,
            dict.fromkeys(globs, marker),
            attention=marker if attention else {},
            matmul=marker if matmul else {},
        )
    converted = products(model)
    chosen = [n for n in product_names(model) if n in converted]
    chosen = [n for n in chosen if converted[n].multiplier == marker.multiplier]
    if not chosen:
        raise ValueError(
            f"this {type(model).__name__} has no layer to study in layers={globs!r}; pass a model "
            "with linear or convolution layers, and globs that name some"
        )
    weightless = frozenset(name for name in chosen if converted[name].activations == 2)
    if example is None:
        return Scope(tuple(chosen), weightless, {}, None)

    for name in chosen:
        converted[name].configure(multiplier=Arithmetic("exact"))
    example = to_device(example, model)
    if isinstance(example, Mapping):
        counted = coverage(model, **example)
    else:
        counted = coverage(model, *(example if type(example) in (tuple, list) else [example]))
    macs = dict.fromkeys(chosen, 0)
    for row in counted.rows:
        if row.name in macs:
            macs[row.name] += row.macs
    total = counted.approximate_macs + counted.exact_macs
    return Scope(tuple(chosen), weightless, macs, total, counted.uncounted)


def _fit(model: nn.Module, layers: Sequence[str], candidate: Candidate) -> Candidate:
    try:
        with warnings.catch_warnings():  # Finding the scope has warned of what stays in float.
            warnings.simplefilter("ignore")
            convert(model, dict.fromkeys(layers, candidate.value), gradient=None, kernel=None)
    except ValueError as error:
        return Candidate(candidate.name, None, str(error))
    converted = products(model)
    found = [converted[name].arithmetic for name in layers]
    shared = {arithmetic: arithmetic for arithmetic in found}  # Each gets its key only once.
    return candidate._replace(
        arithmetics={n: shared[a] for n, a in zip(layers, found, strict=True)}
    )
