"""What the estimators read on a device: maps and gradient tables, derived or given.

Deriving is plain torch on the device, so it can be traced or captured on a multiplier's first use.
A table's terms are found on the CPU, which Dynamo lets run for real while it traces.
"""

from typing import TypeAlias, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakTensorKeyDictionary

from approx_linear.arithmetic.tracing import native
from approx_linear.formats.codes import Signs
from approx_linear.functional.gradients.estimators import Estimator
from approx_linear.functional.gradients.stacked import Terms, factor
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.gradients import TABLE_BITS, Tables

Pair: TypeAlias = tuple[Terms, Terms]
ZeroPoints: TypeAlias = tuple[bool, bool]
"""Whether x has a zero point, and whether w has."""

_derived: WeakKeyDictionary[Circuit, dict[tuple[Estimator, torch.device], Tables]]
_derived = WeakKeyDictionary()

# For each table on the CPU and each device: what the table held, and its copy on that device.
_copies = WeakTensorKeyDictionary()

# For each d_x on the CPU, device and ZeroPoints: what the pair of tables held, and their terms.
_given_terms = WeakTensorKeyDictionary()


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


def low_rank(
    estimator: Estimator, multiplier: Multiplier, device: torch.device, zero_points: ZeroPoints
) -> Pair | None:
    """The terms of the gradient tables of x and w, if both have few and they can be known now."""
    tables = estimator.tables
    if tables is None or estimator.is_carried:
        window = estimator.window if tables is None else None
        name = multiplier._remember(_own_terms, window, device, zero_points)
        found: Pair | None = getattr(multiplier, name) if name else None
        return found
    # The caller may change these at any time, and reading them must not wait for a GPU.
    if torch.compiler.is_compiling() or not (tables[0].is_cpu and tables[1].is_cpu):
        return None
    known = _given_terms.setdefault(tables[0], {})
    held, terms = known.get((device, zero_points), (None, None))
    if held is None or not all(map(torch.equal, held, tables)):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        with torch.inference_mode(False), _disable_current_modes():
            terms = _factor(tables, device, zero_points)
            known[device, zero_points] = [table.detach().clone() for table in tables], terms
    return cast(Pair | None, terms)


def _own_terms(
    multiplier: Multiplier, window: int | None, device: torch.device, zero_points: ZeroPoints
) -> Pair | None:
    """Those of "difference" with this window, or with None of the tables that it carries."""
    tables = multiplier._gradients
    if window is not None:
        tables = _difference_tables(multiplier.table().double(), multiplier.signs, window)
    assert tables is not None
    return _factor(tables, device, zero_points)


def _factor(tables: Tables, device: torch.device, zero_points: ZeroPoints) -> Pair | None:
    for_x = factor(tables[0], zero_points[1], device)
    for_w = for_x and factor(tables[1].mT, zero_points[0], device)
    return None if for_x is None or for_w is None else (for_x, for_w)


def _derive(estimator: Estimator, multiplier: Multiplier, device: torch.device) -> Tables:
    side, (x_signed, w_signed) = 1 << TABLE_BITS, multiplier.signs
    # A table's native data starts with its products.
    products = native(multiplier, device)[0][: 4 * side * side].view(torch.int32).view(side, side)
    table = products[: 1 << multiplier.bits[0], : 1 << multiplier.bits[1]].double()
    if estimator.name == "slope":
        return _slopes(table.mT, w_signed), _slopes(table, x_signed)
    return _difference_tables(table, multiplier.signs, estimator.window)


def _difference_tables(table: Tensor, signs: Signs, window: int) -> Tables:
    return _differences(table, signs[0], window), _differences(table.mT, signs[1], window).mT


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
