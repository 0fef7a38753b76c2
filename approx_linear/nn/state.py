"""A layer's options, ranges and adjustment as plain tensors. docs/checkpoints.md has the format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from approx_linear.functional.options import Options
from approx_linear.multipliers import state as multiplier_state
from approx_linear.multipliers.headers import read_header, write_header
from approx_linear.nn.adjustment import Adjustment

KEY_PREFIX = "approx_"
"""Follows the layer's own prefix in every key. A dot would make tools look for a submodule."""

_VERSION = 1
_MULTIPLIER = "multiplier_"
_GRADIENT_TABLES = ("gradient_x", "gradient_w")
_ADJUSTMENT_TENSORS = {"remapped": "weight_map", "corrected": "offset"}


def to_state(
    options: Options, range_momentum: float, ranges: Tensor | None, adjustment: Adjustment | None
) -> dict[str, Tensor]:
    """The forced kernel is left out: it changes no integer product, and depends on the machine."""
    gradient = options.gradient
    is_named = gradient is None or isinstance(gradient, str)
    fields = {
        "gradient": gradient if is_named else list(_GRADIENT_TABLES),
        "per_token": options.per_token,
        "per_channel": options.per_channel,
        "range_momentum": range_momentum,
        "calibrated": ranges is not None,
    }
    if adjustment is not None:
        fields["adjustment"] = adjustment.steps()
    state = {"header": write_header(_VERSION, fields)}
    for key, tensor in multiplier_state.to_state(options.multiplier).items():
        state[_MULTIPLIER + key] = tensor
    if isinstance(gradient, tuple | list):
        for key, table in zip(_GRADIENT_TABLES, gradient, strict=True):
            state[key] = _own(table)
    if ranges is not None:
        state["ranges"] = ranges.detach()
    for key in _ADJUSTMENT_TENSORS.values():
        if (adjusted := getattr(adjustment, key, None)) is not None:
            state[key] = _own(adjusted)
    return state


def from_state(state: Mapping[str, Tensor]) -> tuple[dict[str, Any], Tensor | None, Adjustment]:
    """The arguments of `configure`, the ranges and the adjustment."""
    try:
        fields = read_header(state["header"], _VERSION, "the layer")
        options = {name: fields[name] for name in ("per_token", "per_channel", "range_momentum")}
        options["multiplier"] = multiplier_state.from_state(take(dict(state), _MULTIPLIER))
        options["gradient"] = fields["gradient"]
        if isinstance(fields["gradient"], list):
            options["gradient"] = tuple(_own(state[key]) for key in _GRADIENT_TABLES)
        steps = fields.get("adjustment", [])
        tensors = {key: state[key] for step, key in _ADJUSTMENT_TENSORS.items() if step in steps}
        adjustment = Adjustment("swapped" in steps, **tensors)
        return options, state["ranges"] if fields["calibrated"] else None, adjustment
    except KeyError as error:
        raise ValueError(f"the layer lacks {error}; save it again, with every key") from None


def take(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Removes and returns the entries under `prefix`, apart from those of submodules."""
    keys = [key for key in state if key.startswith(prefix) and "." not in key[len(prefix) :]]
    return {key[len(prefix) :]: state.pop(key) for key in keys}


def _own(table: Tensor) -> Tensor:
    """Layers may share a table, and safetensors refuses tensors that share memory."""
    return table.detach().clone(memory_format=torch.contiguous_format)
