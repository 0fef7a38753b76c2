"""Approximate products as functions."""

from approx_linear.functional.attention import scaled_dot_product_attention
from approx_linear.functional.bilinear import bilinear
from approx_linear.functional.conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from approx_linear.functional.linear import linear
from approx_linear.functional.matmul import matmul
from approx_linear.functional.raw import int_linear

__all__ = [
    "bilinear",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "int_linear",
    "linear",
    "matmul",
    "scaled_dot_product_attention",
]
