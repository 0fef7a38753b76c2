"""The arithmetic in slow, plain PyTorch. Every integer kernel must equal it to the bit."""

from approx_linear.arithmetic.quantizer import find_ranges
from approx_linear.reference.attention import scaled_dot_product_attention
from approx_linear.reference.attention import weigh as weigh
from approx_linear.reference.convolutions import conv2d, conv3d, conv_transpose
from approx_linear.reference.fusing import fused
from approx_linear.reference.products import bilinear, int_linear, linear, matmul
from approx_linear.reference.products import quantize as quantize

ranges = find_ranges

__all__ = [
    "bilinear",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "fused",
    "int_linear",
    "linear",
    "matmul",
    "scaled_dot_product_attention",
]
