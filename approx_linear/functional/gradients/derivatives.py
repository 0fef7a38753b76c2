"""What the estimators read on a device: maps and gradient tables, derived or given.

Deriving is plain torch on the device, so it can be traced or captured on a multiplier's first use.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakTensorKeyDictionary

from approx_linear.arithmetic.tracing import native
from approx_linear.functional.gradients.estimators import Estimator
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.gradients import TABLE_BITS, Tables

_derived: WeakKeyDictionary[Circuit, dict[tuple[Estimator, torch.device], Tables]]
_derived = WeakKeyDictionary()

# For each table on the CPU and each device: what the table held, and its copy on that device.
_copies = WeakTensorKeyDictionary()


def for_estimator(estimator: Estimator, multiplier: Multiplier, device: torch.device) -> Tables:
    """The maps of x and w for "slope", else the gradient tables of x and w. All are float32."""
    if estimator.tables is not None:
        return _on_device(estimator.tables[0], device), _on_device(estimator.tables[1], device)
    if torch.compiler.is_compiling():
        return _derive(estimator, multiplier, device)
    known = _derived.setdefault(multiplier._circuit, {})
    if (estimator, device) not in known:
        # Captured work does not run until the graph is replayed, so its result cannot be kept.
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return _derive(estimator, multiplier, device)
        with torch.inference_mode(False), _disable_current_modes():
            tables = _derive(estimator, multiplier, device)
        if device.type == "cuda":  # Any stream may read them from now on.
            torch.cuda.current_stream(device).synchronize()
        known.setdefault((estimator, device), tables)
    return known[estimator, device]


def _derive(estimator: Estimator, multiplier: Multiplier, device: torch.device) -> Tables:
    side, (x_signed, w_signed) = 1 << TABLE_BITS, multiplier.signs
    # A table's native data starts with its products.
    products = native(multiplier, device)[0][: 4 * side * side].view(torch.int32).view(side, side)
    table = products[: 1 << multiplier.bits[0], : 1 << multiplier.bits[1]].double()
    if estimator.name == "slope":
        return _slopes(table.mT, w_signed), _slopes(table, x_signed)
    window = estimator.window
    return _differences(table, x_signed, window), _differences(table.mT, w_signed, window).mT


def _codes(table: Tensor, signed: bool) -> Tensor:
    """The code of each row."""
    patterns = torch.arange(table.shape[0], device=table.device)
    half = table.shape[0] // 2
    return (patterns ^ half) - half if signed else patterns


def _slopes(table: Tensor, signed: bool) -> Tensor:
    """The slope of the least-squares line through each column."""
    codes = _codes(table, signed).double()
    centred = codes - codes.mean()
    return ((centred[:, None] * table).sum(0) / centred.square().sum()).float()


def _differences(table: Tensor, signed: bool, window: int) -> Tensor:
    """The central differences down each column, after a moving average of 2 * window + 1 codes.

    All but the two outermost codes on either side cancel. Those stop at the ends of the range, and
    the divisor is the distance that they really span, so a straight line keeps its slope.
    """
    size = table.shape[0]
    least = -size // 2 if signed else 0
    codes = _codes(table, signed)
    a, b, c, d = [
        (codes + offset).clamp(least, least + size - 1)
        for offset in (window + 1, window, -window, -window - 1)
    ]
    rise = table[a % size] + table[b % size] - table[c % size] - table[d % size]
    return (rise / (a + b - c - d)[:, None]).float()


def _on_device(table: Tensor, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling() or table.device == device or not table.is_cpu:
        return table.detach().to(device, torch.float32)
    copies: dict[torch.device, Tables] = _copies.setdefault(table, {})
    if device not in copies or not torch.equal(copies[device][0], table):
        copies[device] = table.detach().clone(), table.detach().to(device, torch.float32)
    return copies[device][1]
