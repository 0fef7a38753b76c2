"""`approx-linear inspect`: one multiplier's errors, costs, rank and terms."""

import argparse
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from approx_linear.analysis.synthesis import Cost
from approx_linear.arithmetic import Arithmetic
from approx_linear.cli import arguments
from approx_linear.cli.output import Result, write_figure
from approx_linear.formats.codes import is_wide
from approx_linear.functional.kernels import kernels
from approx_linear.multipliers import Multiplier
from approx_linear.report.facts import facts
from approx_linear.report.text import UNKNOWN, table
from approx_linear.study.energy import circuit_of

SUMMARY = "Print a multiplier's error metrics, costs, rank and terms, and plot its errors."
EXAMPLE = "drum:k=4 --plot errors.png"

_PRIME = 2**31 - 1  # A product of two residues fits in int64.
_FIGURES = {
    "mae": ("Mean absolute error", "{:.6g}"),
    "wce": ("Worst-case error", "{:.10g}"),
    "ep": ("Error probability", "{:.2%}"),
    "mre": ("Mean relative error", "{:.2%}"),
    "mse": ("Mean squared error", "{:.6g}"),
    "bias": ("Mean error", "{:.6g}"),
    "nmed": ("Normalised mean error distance", "{:.4g}"),
    "power_mw": ("Power", "{:g} mW"),
    "area_um2": ("Area", "{:g} um2"),
    "delay_ns": ("Delay", "{:g} ns"),
    "pdp_pj": ("Power-delay product", "{:.4g} pJ"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_multiplier(parser, "MULTIPLIER")
    parser.add_argument(
        "--plot", type=arguments.output, metavar="FILE", help="draw the error map: .png, .pdf, .svg"
    )


def run(args: argparse.Namespace) -> Result:
    value = arguments.read_multiplier(args)
    m = circuit_of(value)
    rank = None if m.is_float or is_wide(m.bits) else _rank(m.table().numpy())
    terms = m.terms  # It may prove a factoring, which adds a kernel.
    usable = kernels(m, torch.device("cpu"))
    data: dict[str, Any] = describe(value) | {"rank": rank, "terms": terms, "kernels": usable}
    rows = [("Name", m.name), ("Operands", operands(m))]
    if isinstance(value, Arithmetic):
        rows += [("Arithmetic", str(value)), ("Formats", " x ".join(data["formats"] or ["float"]))]
    for key, (label, form) in _FIGURES.items():
        rows.append((label, UNKNOWN if data[key] is None else form.format(data[key])))
    rows += [
        ("Rank", "only for tables of up to 8 x 8 bits" if rank is None else str(rank)),
        ("Terms", "none: it has no factored path" if terms is None else str(terms)),
        ("CPU kernels", ", ".join(usable)),
    ]
    if args.plot:
        from approx_linear.report.figures import error_maps

        write_figure(error_maps({m.name: m}), args.plot)
    return Result(data, table(rows, left=2))


def describe(value: Arithmetic | Multiplier, cost: Cost | None = None) -> dict[str, Any]:
    """The errors and costs are those of the whole circuit, however narrow its formats."""
    m, arithmetic = circuit_of(value), Arithmetic(value)
    formats = arithmetic.formats and [str(each) for each in arithmetic.formats]
    codes = {"signed": m.signed, "signs": m.signs, "bits": m.bits, "float": m.is_float}
    return (
        {"name": m.name}
        | codes
        | facts(m, cost)
        | {"arithmetic": str(arithmetic), "formats": formats}
    )


def operands(m: Multiplier) -> str:
    """Such as "signed 8 x 4", or "unsigned 8 x signed 4"."""
    if m.is_float:
        return "float"
    x_sign, w_sign = ("signed " if signed else "unsigned " for signed in m.signs)
    return f"{x_sign}{m.bits[0]} x {'' if w_sign == x_sign else w_sign}{m.bits[1]}"


def _rank(products: NDArray[np.int64]) -> int:
    """By elimination modulo a prime, since singular values hide small errors in large products."""
    rows, rank = products % _PRIME, 0
    while len(rows := rows[rows.any(axis=1)]):
        column = rows[0].argmax()
        rows = (rows[1:] * rows[0, column] - rows[1:, column, None] * rows[0]) % _PRIME
        rank += 1
    return rank
