"""Gives converted layers the formats of the model's own quantisers, and keeps them up to date.

Training moves a quantiser's scale, and so may any call. So a hook on the quantiser passes it on.
"""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._compile import _disable_dynamo

from approx_linear.arithmetic import Format
from approx_linear.models.quantised import graphs
from approx_linear.models.quantised.dataflow import Inputs, Source, observed_inputs, traced_inputs
from approx_linear.models.quantised.quantisers import (
    grid_of,
    input_quantiser,
    is_quantiser,
    is_reference,
    keep_origin,
    weight_quantiser,
)
from approx_linear.nn import ApproxModule
from approx_linear.nn.brought import BROUGHT, Brought, brought_to
from approx_linear.nn.intercept import unintercepted

_OPERANDS = ("input", "weight")
_OBSERVED = "_approx_observed_source"
"""Where a module keeps what an example has shown of its input, for later conversions."""
_IN_CODE = Source("only linear and convolution layers keep a model's scales")
_REFERENCE = Source("torch has converted the model (convert it while it is only prepared)")


class _Link(NamedTuple):
    """The forward hook of a quantiser whose output is an operand of `layer`."""

    layer: ApproxModule
    operand: int

    def __call__(self, quantiser: nn.Module, inputs: Any, output: object) -> None:
        if self.operand:
            keep_origin(quantiser, inputs, output)
        if not torch.compiler.is_exporting():
            unintercepted(_pass_on, self.layer, self.operand, quantiser, output)


def keep_scales(
    model: nn.Module, layers: Mapping[str, ApproxModule], example: Any
) -> dict[str, list[str]]:
    """Links those of the layers that are not linked yet, or with an example all of them.

    Returns the names of the layers that do not run as the model's own did, by the reason.
    """
    new = {name: m for name, m in layers.items() if example is not None or brought_to(m) is None}
    sources = _sources(model, set(new.values()), example) if new else {}
    reasons: dict[str, list[str]] = {}
    _unhook(model, sources.keys())
    for name, layer in new.items():
        if any(sources.get(layer, ())) or (layer in sources and brought_to(layer)):
            try:
                for reason in _link(layer, sources[layer]):
                    reasons.setdefault(reason, []).append(name)
            except ValueError as error:
                raise ValueError(f"in {name}, which brings its own formats, {error}") from None
    return reasons


def release(model: nn.Module, layers: Iterable[nn.Module | None]) -> None:
    """Unlinks layers that are about to return to float."""
    _unhook(model, {m for m in layers if m is not None and vars(m).pop(BROUGHT, None)})


def _unhook(model: nn.Module, layers: Collection[nn.Module]) -> None:
    for module in model.modules() if layers else ():
        for number, hook in list(module._forward_hooks.items()):
            if isinstance(hook, _Link) and hook.layer in layers:
                del module._forward_hooks[number]


def _sources(
    model: nn.Module, layers: set[nn.Module], example: Any
) -> dict[nn.Module, tuple[Source | None, Source | None]]:
    found: dict[nn.Module, tuple[Source | None, Source | None]]
    found = dict.fromkeys(filter(is_reference, layers), (_REFERENCE, _REFERENCE))
    for module in model.modules():
        found |= {m: pair for m, pair in graphs.operand_sources(module).items() if m in layers}
    if not any(map(is_quantiser, model.modules())):
        return found
    others = {layer for layer in layers - found.keys() if hasattr(layer, "weight")}
    in_code = layers - found.keys() - others
    for module in model.modules():
        own = in_code.intersection(module.children())
        if own and any(map(is_quantiser, module.modules())):
            found |= dict.fromkeys(own, (_IN_CODE, _IN_CODE))

    fed = {layer for layer in others if input_quantiser(layer) is None}
    if example is not None and fed:
        for layer, source in observed_inputs(model, fed, example).items():
            vars(layer)[_OBSERVED] = source
    inputs: Inputs = traced_inputs(model, {layer for layer in fed if _OBSERVED not in vars(layer)})
    for layer in others:
        x, w = (None if q is None else Source(q) for q in _own_quantisers(layer))
        found[layer] = x or vars(layer).get(_OBSERVED, inputs.get(layer)), w
    return found


def _own_quantisers(layer: nn.Module) -> tuple[nn.Module | None, nn.Module | None]:
    return input_quantiser(layer), weight_quantiser(layer)


def _link(layer: ApproxModule, sources: tuple[Source | None, Source | None]) -> list[str]:
    formats: list[Format | None] = [None, None]
    reasons = {}
    for index, (operand, source) in enumerate(zip(_OPERANDS, sources, strict=True)):
        anew = f"quantise the {operand} anew, since"
        if source is None:
            remedy = "" if index or _OBSERVED in vars(layer) else " (example= may show one)"
            reasons[operand] = f"{anew} it comes from no one quantiser{remedy}"
            continue
        try:
            formats[index] = _read(layer, index, source.quantiser, None)
        except ValueError as error:
            reasons[operand] = f"{anew} {error}"
            continue
        if not source.is_exact:
            reasons[operand] = f"round an averaged or clipped {operand} to the scale from before"
        if isinstance(source.quantiser, nn.Module):
            hook: Any = _Link(layer, index)
            source.quantiser.register_forward_hook(hook)
    vars(layer).setdefault(BROUGHT, Brought())
    followed = _bring(layer, Brought(*formats))
    if layer.arithmetic.formats is None:
        return []
    return [reason for operand, reason in reasons.items() if f"{operand}_format" in followed]


def _read(layer: Any, operand: int, quantiser: Any, output: object) -> Format | None:
    weight = getattr(layer, "weight", None) if operand and output is None else None
    grid = grid_of(quantiser, output, weight)
    if grid is None or grid.scale.is_meta:
        return None
    if operand and getattr(layer, "transposed", False):
        return grid.format(1, layer.groups)
    return grid.format(0 if operand else None)


@_disable_dynamo  # torch.compiler.disable would import Dynamo.
def _pass_on(layer: ApproxModule, operand: int, quantiser: nn.Module, output: object) -> None:
    old, name = brought_to(layer), _OPERANDS[operand]
    try:
        format = _read(layer, operand, quantiser, output)
    except ValueError as error:
        text = f"a {type(layer).__name__} quantises its {name} anew, since {error}"
        warnings.warn(text, stacklevel=1)
        format = None
    if old is not None and format != old[operand]:
        _bring(layer, old._replace(**{name: format}))


def _bring(layer: Any, new: Brought) -> list[str]:
    """Puts new formats in place of the old. Returns the fields that follow them."""
    followed: list[str] = vars(layer)[BROUGHT].followed_by(layer.arithmetic)
    vars(layer)[BROUGHT] = new
    layer.configure(**dict.fromkeys(followed))
    return followed
