"""Whole models: converting, calibrating and freezing."""

from approx_linear.models.assignment import Assignment
from approx_linear.models.calibration import calibrate, freeze
from approx_linear.models.conversion import convert
from approx_linear.models.fusion import fuse
from approx_linear.models.twins import register

__all__ = ["Assignment", "calibrate", "convert", "freeze", "fuse", "register"]
