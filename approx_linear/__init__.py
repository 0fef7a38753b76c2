"""Approximate multipliers in every product of a PyTorch model, on the GPU and the CPU."""

from approx_linear import _load, functional, reference  # noqa: F401
from approx_linear._version import __version__ as __version__
from approx_linear.analysis.coverage import Coverage, coverage
from approx_linear.analysis.histograms import Histogram
from approx_linear.analysis.recovery import Recovery, recover
from approx_linear.analysis.synthesis import Cost, synthesize
from approx_linear.analysis.vectors import export_vectors
from approx_linear.analysis.workloads import Workload, workload
from approx_linear.arithmetic import Accumulator, Adder, Arithmetic, Format, load_adder
from approx_linear.functional.kernels import kernels, set_debug
from approx_linear.functional.linear import ApproxLinearFunction
from approx_linear.models import Assignment, calibrate, convert, freeze, fuse, register
from approx_linear.multipliers import Metrics, Multiplier, load, multiplier
from approx_linear.nn import (
    ApproxBilinear,
    ApproxConv1d,
    ApproxConv2d,
    ApproxConv3d,
    ApproxConvTranspose1d,
    ApproxConvTranspose2d,
    ApproxConvTranspose3d,
    ApproxGRU,
    ApproxGRUCell,
    ApproxLinear,
    ApproxLSTM,
    ApproxLSTMCell,
    ApproxMatmul,
    ApproxMultiheadAttention,
    ApproxRNN,
    ApproxRNNCell,
)
from approx_linear.study import Search, Sensitivity, Sweep, search, sensitivity, sweep
from approx_linear.tflite import load_tflite

# isort: split
from approx_linear import _legacy  # noqa: F401  Last, since it points into the whole package.

__all__ = [
    "Accumulator",
    "Adder",
    "ApproxBilinear",
    "ApproxConv1d",
    "ApproxConv2d",
    "ApproxConv3d",
    "ApproxConvTranspose1d",
    "ApproxConvTranspose2d",
    "ApproxConvTranspose3d",
    "ApproxGRU",
    "ApproxGRUCell",
    "ApproxLSTM",
    "ApproxLSTMCell",
    "ApproxLinear",
    "ApproxLinearFunction",
    "ApproxMatmul",
    "ApproxMultiheadAttention",
    "ApproxRNN",
    "ApproxRNNCell",
    "Arithmetic",
    "Assignment",
    "Cost",
    "Coverage",
    "Format",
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
    "fuse",
    "kernels",
    "load",
    "load_adder",
    "load_tflite",
    "multiplier",
    "recover",
    "reference",
    "register",
    "search",
    "sensitivity",
    "set_debug",
    "sweep",
    "synthesize",
    "workload",
]
