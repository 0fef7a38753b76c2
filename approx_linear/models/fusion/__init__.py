"""Fused inference: `regions` traces modules, and `rewriting` puts `layer`s into their graphs."""

from approx_linear.models.fusion.model import Fusion, fuse

__all__ = ["Fusion", "fuse"]
