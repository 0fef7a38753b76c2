"""Layers that drop in for torch's."""

from approx_linear.nn.adjustment import Adjustment
from approx_linear.nn.attention import ApproxMultiheadAttention
from approx_linear.nn.base import ApproxModule
from approx_linear.nn.bilinear import ApproxBilinear
from approx_linear.nn.cells import ApproxGRUCell, ApproxLSTMCell, ApproxRNNCell
from approx_linear.nn.conv import (
    ApproxConv1d,
    ApproxConv2d,
    ApproxConv3d,
    ApproxConvTranspose1d,
    ApproxConvTranspose2d,
    ApproxConvTranspose3d,
)
from approx_linear.nn.linear import ApproxLinear
from approx_linear.nn.matmul import ApproxMatmul
from approx_linear.nn.recurrent import ApproxGRU, ApproxLSTM, ApproxRNN

__all__ = [
    "Adjustment",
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
    "ApproxMatmul",
    "ApproxModule",
    "ApproxMultiheadAttention",
    "ApproxRNN",
    "ApproxRNNCell",
]
