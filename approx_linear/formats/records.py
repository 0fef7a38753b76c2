"""What readers return and writers take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from approx_linear._cached import cached_property
from approx_linear.formats.codes import Signs, signed_argument
from approx_linear.formats.rtl import Rtl
from approx_linear.toolchain import cache
from approx_linear.toolchain.function import Function


@dataclass(frozen=True)
class TruthTable:
    """Every product of an integer multiplier."""

    products: NDArray[np.int64]
    """As [x, w], indexed by bit pattern."""
    signs: Signs
    gradients: tuple[NDArray[Any], NDArray[Any]] | None = None
    """Each product's derivatives by x and by w, indexed like the products."""

    @property
    def bits(self) -> tuple[int, int]:
        rows, columns = self.products.shape
        return rows.bit_length() - 1, columns.bit_length() - 1


@dataclass(frozen=True)
class Mantissas:
    """The table of a multiplier on floats, as `Multiplier.from_mantissa_table` takes it."""

    entries: NDArray[np.uint8]


@dataclass(frozen=True)
class State:
    """A file in our own format: the tensors that a checkpoint holds of a multiplier."""

    tensors: Mapping[str, Tensor]


class Trial(NamedTuple):
    """The products, as [x, w], that a C model gave for these codes in a child process."""

    x: NDArray[np.int64]
    w: NDArray[np.int64]
    products: NDArray[np.int64]


@dataclass(frozen=True)
class CModel:
    """A C function to compile into the kernels, and how its arguments and its result are read."""

    name: str
    function: Function
    call: str
    """A C expression for the product of the operands `x` and `w`."""
    bits: tuple[int, int] = (0, 0)
    signs: Signs = (True, True)
    largest: int = 0
    """No product has a greater magnitude."""
    trial: Trial | None = None
    """What the kernels' build must reproduce."""
    format: str | None = None
    """That of the operands if they are floats. The four fields above are for integers."""

    @cached_property
    def digest(self) -> str:
        reading = f"{self.call} {self.bits} {signed_argument(self.signs)} {self.format}"
        return cache.digest(" ".join(self.function.own_text.split()), reading)


@dataclass(frozen=True)
class NamedCircuit:
    """What a C model or a Verilog design says of its multiplier."""

    name: str
    circuit: TruthTable | CModel
    costs: dict[str, Any]
    """From its comments, by the names of `Multiplier`'s fields."""
    rtl: Rtl | None = None
