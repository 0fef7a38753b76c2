"""Which products of a model a study gives multipliers to, and how many MACs each has."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from approx_linear.analysis.coverage import product_macs
from approx_linear.models.batches import to_device, unwrap
from approx_linear.models.conversion import convert
from approx_linear.models.sites import product_names, products
from approx_linear.models.snapshot import restored
from approx_linear.multipliers import multiplier


def choose_layers(
    model: nn.Module, layers: str | Iterable[str], attention: bool
) -> tuple[str, ...]:
    """A trial conversion gives globs the meaning, errors and warnings that `convert` gives them."""
    marker = multiplier("exact_int8")
    globs = [layers] if isinstance(layers, str) else list(layers)
    with restored(unwrap(model)):
        convert(model, None)
        if product_names(model):
            convert(model, dict.fromkeys(globs, marker), attention=marker if attention else {})
        converted = products(model)
        chosen = [n for n in product_names(model) if n in converted]
        chosen = [n for n in chosen if converted[n].multiplier == marker]
    if not chosen:
        raise ValueError(
            f"this {type(model).__name__} has no layer to study in layers={globs!r}; pass a model "
            "with linear or convolution layers, and globs that name some"
        )
    return tuple(chosen)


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
