"""The value that describes a product, its operands' formats, and operands in those formats."""

from approx_linear.arithmetic.format import Format
from approx_linear.arithmetic.operand import Operand
from approx_linear.arithmetic.spec import Arithmetic, ArithmeticLike, resolve

__all__ = ["Arithmetic", "ArithmeticLike", "Format", "Operand", "resolve"]
