"""The value that describes a product, its operands' formats, and operands in those formats."""

from approx_linear.arithmetic.accumulator import Accumulator
from approx_linear.arithmetic.adder import AccumulatorLike, Adder, load_adder
from approx_linear.arithmetic.format import Format
from approx_linear.arithmetic.operand import Operand
from approx_linear.arithmetic.spec import Arithmetic, ArithmeticLike, resolve

__all__ = [
    "Accumulator",
    "AccumulatorLike",
    "Adder",
    "Arithmetic",
    "ArithmeticLike",
    "Format",
    "Operand",
    "load_adder",
    "resolve",
]
