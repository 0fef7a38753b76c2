"""A layer's options, ranges and adjustment as plain tensors. docs/checkpoints.md has the format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic
from approx_linear.arithmetic.state import read_fields, write_fields
from approx_linear.multipliers import state as multiplier_state
from approx_linear.multipliers.headers import read_header, write_header
from approx_linear.nn.adjustment import Adjustment
from approx_linear.nn.state import LayerState

KEY_PREFIX = "approx_"
"""Follows the layer's own prefix in every key. A dot would make tools look for a submodule."""

_VERSION = 2
_MULTIPLIER = "multiplier_"
_GRADIENT_TABLES = ("gradient_x", "gradient_w")
_ADJUSTMENT_TENSORS = {"remapped": "weight_map", "corrected": "offset"}
_HEADER_BYTES = 1024


def padded(header: Tensor, size: int = _HEADER_BYTES) -> Tensor:
    """With spaces up to a multiple of `size`, for tools that load into tensors of a known shape."""
    spaces = header.new_full((-len(header) % size,), ord(" "))
    return torch.cat([header[:-1], spaces, header[-1:]])


def write(layer: LayerState, ranges: Tensor, share: Tensor) -> dict[str, Tensor]:
    """The forced kernel is left out: it changes no integer product, and depends on the machine.

    The ranges and their share are the layer's own buffers, so that a write to them reaches it.
    """
    arithmetic, gradient = layer.settings.arithmetic, layer.settings.gradient
    adjustment = layer.adjustment
    stated, given = write_fields(arithmetic)
    is_named = gradient is None or isinstance(gradient, str)
    fields = {
        "gradient": gradient if is_named else list(_GRADIENT_TABLES),
        "arithmetic": stated,
        "range_momentum": layer.range_momentum,
    }
    if adjustment is not None:
        fields["adjustment"] = adjustment.steps()
    state = {"header": padded(write_header(_VERSION, fields)), **given}
    for key, tensor in multiplier_state.to_state(arithmetic.multiplier).items():
        state[_MULTIPLIER + key] = padded(tensor) if key == "header" else tensor
    if isinstance(gradient, tuple | list):
        for key, table in zip(_GRADIENT_TABLES, gradient, strict=True):
            state[key] = _own(table)
    state["ranges"], state["calibrated"] = ranges.detach(), share.detach()
    for key in _ADJUSTMENT_TENSORS.values():
        if (adjusted := getattr(adjustment, key, None)) is not None:
            state[key] = _own(adjusted)
    return state


def read(state: Mapping[str, Tensor]) -> tuple[dict[str, Any], Tensor | None, Adjustment]:
    """The arguments of `configure`, the ranges and the adjustment."""
    try:
        fields = read_header(state["header"], _VERSION, "the layer")
        options = {name: fields[name] for name in ("gradient", "range_momentum")}
        m = multiplier_state.from_state(take(dict(state), _MULTIPLIER))
        if fields["version"] < 2:  # It had no formats but for their granularities.
            options |= {name: fields[name] for name in ("per_token", "per_channel")}
            options["multiplier"] = Arithmetic(m)
        else:
            options["multiplier"] = Arithmetic(m, **read_fields(fields["arithmetic"], state))
        if isinstance(fields["gradient"], list):
            options["gradient"] = tuple(_own(state[key]) for key in _GRADIENT_TABLES)
        steps = fields.get("adjustment", [])
        tensors = {key: state[key] for step, key in _ADJUSTMENT_TENSORS.items() if step in steps}
        adjustment = Adjustment("swapped" in steps, **tensors)
        return options, _read_ranges(fields, state), adjustment
    except KeyError as error:
        raise ValueError(
            f"the layer lacks {error}; save it again, with every key, or before dcp.load call "
            "approx_linear.distributed.match_checkpoint"
        ) from None


def _read_ranges(fields: Mapping[str, Any], state: Mapping[str, Tensor]) -> Tensor | None:
    if "calibrated" in fields:  # Format 1.
        return state["ranges"] if fields["calibrated"] else None
    ranges, share = state["ranges"], state["calibrated"]
    if not isinstance(share, Tensor) or share.numel() != 1 or not 0 <= share.item() < 2:
        raise ValueError(f"calibrated is {share!r:.80}, which is damaged; save it again")
    return ranges.float() / share.item() if share.item() else None


def take(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Removes and returns the entries under `prefix`, apart from those of submodules."""
    keys = [key for key in state if key.startswith(prefix) and "." not in key[len(prefix) :]]
    return {key[len(prefix) :]: state.pop(key) for key in keys}


def has(state: Mapping[str, Tensor], prefix: str) -> bool:
    return any(key.startswith(prefix) for key in state)


def _own(table: Tensor) -> Tensor:
    """Layers may share a table, and safetensors refuses tensors that share memory."""
    return table.detach().clone(memory_format=torch.contiguous_format)
