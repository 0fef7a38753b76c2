"""The products that a study covers: which they are, their MACs, and what a candidate makes them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from approx_linear.analysis.coverage import product_macs
from approx_linear.arithmetic import Arithmetic
from approx_linear.models.batches import to_device, unwrap
from approx_linear.models.conversion import convert
from approx_linear.models.sites import product_names, products
from approx_linear.models.snapshot import restored
from approx_linear.study.candidates import Candidate


def choose_layers(
    model: nn.Module, layers: str | Iterable[str], attention: bool
) -> tuple[str, ...]:
    """A trial conversion gives globs the meaning, errors and warnings that `convert` gives them."""
    marker = Arithmetic("exact_int8")
    globs = [layers] if isinstance(layers, str) else list(layers)
    with restored(unwrap(model)):
        convert(model, None)
        if product_names(model):
            convert(model, dict.fromkeys(globs, marker), attention=marker if attention else {})
        converted = products(model)
        chosen = [n for n in product_names(model) if n in converted]
        chosen = [n for n in chosen if converted[n].multiplier == marker.multiplier]
    if not chosen:
        raise ValueError(
            f"this {type(model).__name__} has no layer to study in layers={globs!r}; pass a model "
            "with linear or convolution layers, and globs that name some"
        )
    return tuple(chosen)


def fit(
    model: nn.Module, layers: Sequence[str], candidates: Iterable[Candidate]
) -> list[Candidate]:
    """The candidates with each layer's arithmetic, or with the error of a layer that refuses one.

    A multiplier may not take a layer's own formats, and given scales may not match its rows.
    """
    fitted = []
    with restored(unwrap(model)) as snapshot, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Choosing the layers has warned of what stays in float.
        for candidate in candidates:
            fitted.append(candidate if candidate.error else _fit(model, layers, candidate))
            snapshot.restore()
    return fitted


def _fit(model: nn.Module, layers: Sequence[str], candidate: Candidate) -> Candidate:
    try:
        convert(model, dict.fromkeys(layers, candidate.value), gradient=None, kernel=None)
    except ValueError as error:
        return Candidate(candidate.name, None, str(error))
    converted = products(model)
    return candidate._replace(arithmetics={name: converted[name].arithmetic for name in layers})


def count_macs(model: nn.Module, layers: Iterable[str], example: Any) -> dict[str, int]:
    """`example` is the model's input, a tuple of its arguments or a dict of its keywords."""
    if example is None:
        return {}
    example = to_device(example, model)
    with warnings.catch_warnings():  # Choosing the layers has warned of what cannot be converted.
        warnings.simplefilter("ignore")
        if isinstance(example, Mapping):
            macs = product_macs(model, **example)
        else:
            macs = product_macs(model, *(example if type(example) in (tuple, list) else [example]))
    return {layer: macs[layer] for layer in layers}
