"""Multipliers: what they are, the built-in ones, those in files, and their error metrics."""

from approx_linear.multipliers.base import Multiplier
from approx_linear.multipliers.loading import MultiplierLike, load, multiplier
from approx_linear.multipliers.metrics import Metrics

__all__ = ["Metrics", "Multiplier", "MultiplierLike", "load", "multiplier"]
