"""From a folder of circuits to a decision: which multiplier goes in which layer."""

from approx_linear.study.results import Search, Sensitivity, Sweep
from approx_linear.study.searching import search
from approx_linear.study.sweeps import sensitivity, sweep

__all__ = ["Search", "Sensitivity", "Sweep", "search", "sensitivity", "sweep"]
