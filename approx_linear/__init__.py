"""Approximate multipliers in every product of a PyTorch model, exact to the bit."""

from approx_linear import _load, functional, reference  # noqa: F401
from approx_linear.formats import load
from approx_linear.functional.kernels import kernels, set_debug
from approx_linear.functional.linear import ApproxLinearFunction
from approx_linear.models import Assignment, Coverage, calibrate, convert, coverage, freeze
from approx_linear.multipliers import Metrics, Multiplier, multiplier
from approx_linear.nn import (
    ApproxConv1d,
    ApproxConv2d,
    ApproxLinear,
    ApproxMatmul,
    ApproxMultiheadAttention,
)
from approx_linear.study import (
    Histogram,
    Recovery,
    Search,
    Sensitivity,
    Sweep,
    Workload,
    export_vectors,
    recover,
    search,
    sensitivity,
    sweep,
    workload,
)

# isort: split
from approx_linear import _legacy  # noqa: F401  Last, since it points into the whole package.

__version__ = "0.1.0"

__all__ = [
    "ApproxConv1d",
    "ApproxConv2d",
    "ApproxLinear",
    "ApproxLinearFunction",
    "ApproxMatmul",
    "ApproxMultiheadAttention",
    "Assignment",
    "Coverage",
    "Histogram",
    "Metrics",
    "Multiplier",
    "Recovery",
    "Search",
    "Sensitivity",
    "Sweep",
    "Workload",
    "calibrate",
    "convert",
    "coverage",
    "export_vectors",
    "freeze",
    "functional",
    "kernels",
    "load",
    "multiplier",
    "recover",
    "reference",
    "search",
    "sensitivity",
    "set_debug",
    "sweep",
    "workload",
]
