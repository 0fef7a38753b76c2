"""What a grid of numbers means: the reading that lies clearly nearest to the exact product."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.codes import (
    MAX_BITS,
    MAX_TABLE_BITS,
    MIN_BITS,
    Signs,
    check_bits,
    check_signs,
    signed_argument,
)
from approx_linear.formats.records import TruthTable

Order = Literal["twos_complement", "offset"]
"""How a signed operand indexes a table: index 0 is the code 0, or the most negative code."""

UNSIGNED, SIGNED = (False, False), (True, True)
MIXED = (False, True), (True, False)
WHICH_SIGNS = "signed=True or signed=False, or a pair of them for (activation, weight)"

# A reading's distance is its mean absolute error over the mean absolute exact product, so a table
# of zeros is at 1. A good table read in a wrong way is at 1 or more.
NEAR = 0.5
_MARGIN = 2.0
_PATTERN_MARGIN = 3.0  # Reading noise as bit patterns already halves its distance.
_SAMPLE = 1 << 13


@dataclass(frozen=True)
class Hints:
    """What the caller of `load` stated. None leaves it to be inferred."""

    signs: Signs | None = None
    order: Order | None = None
    bits: tuple[int, int] | None = None
    is_adder: bool = False
    """A circuit's outputs are then taken as they are, with `signs`, and not read as products."""

    @staticmethod
    def checked(signed: object, order: Any, bits: object) -> "Hints":
        if order is not None and order not in get_args(Order):
            raise ValueError(
                f"order is {order!r}; pass 'twos_complement' if row 0 is the code 0, or 'offset' "
                "if it is the most negative code"
            )
        return Hints(
            None if signed is None else check_signs(signed),
            order,
            None if bits is None else check_bits(bits),
        )


class Labels(NamedTuple):
    """What a file states by listing its operands.

    An operand with negative labels is signed. One that is listed from zero is unsigned, unless the
    products show its labels to be bit patterns or positions.
    """

    signs: Signs
    offset: bool = False


@dataclass(frozen=True)
class Reading:
    """One way to take a list of numbers for a table."""

    bits: tuple[int, int]
    signs: Signs
    offset: bool
    pattern_bits: int
    """If not 0, products are bit patterns of this width, written with the wrong signedness."""
    distance: float
    most_table_bits: int = MAX_TABLE_BITS
    """A circuit whose inputs have more bits together is compiled, and never tabulated."""

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        """Values in the file's order as [x, w], indexed by bit pattern."""
        grid = values.reshape(1 << self.bits[0], 1 << self.bits[1])
        return np.fft.ifftshift(grid, signed_axes(self.signs)) if self.offset else grid

    def products(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        return _from_patterns(values, self.pattern_bits, any(self.signs))

    def table(self, values: NDArray[np.int64]) -> TruthTable:
        return TruthTable(self.arrange(self.products(values)), self.signs)

    def __str__(self) -> str:
        order = f", order={'offset' if self.offset else 'twos_complement'!r}" * any(self.signs)
        return (
            f"signed={signed_argument(self.signs)}{order}, bits={self.bits} "
            f"(mean error {self.distance:.1%})"
        )


def signed_axes(signs: Signs) -> list[int]:
    return [axis for axis, signed in enumerate(signs) if signed]


def is_near(values: NDArray[Any]) -> bool:
    """Whether some reading of these integers lies near the exact product."""
    return any(reading.distance <= NEAR for reading in _readings(values.astype(np.int64)))


def choose(values: NDArray[np.int64], hints: Hints, source: str, labels: Labels | None) -> Reading:
    """The nearest reading of a grid or a flat list that the hints allow.

    It is an error unless that one is clearly the nearest, or the file's labels state another.
    """
    readings = sorted(_readings(values), key=lambda reading: reading.distance)
    allowed = [reading for reading in readings if _allows(hints, reading)]
    if hints.bits and not allowed:
        raise ValueError(
            f"bits is {hints.bits}, which needs {1 << sum(hints.bits)} products, but there are "
            f"{values.size}; leave bits out, or pass widths that add up to "
            f"{sum(readings[0].bits)}"
        )
    if labels:
        stated = {*signed_axes(labels.signs)}
        allowed = [one for one in allowed if stated <= {*signed_axes(one.signs)}] or allowed
    if not labels or labels.signs not in MIXED:
        allowed = _without_doubtful_mixed(allowed)
    # A grid is taken to have its own shape and a list to be square, unless that is clearly wrong.
    plain = [reading for reading in allowed if reading.bits == _plain_bits(values.shape)]
    if plain and not beats(allowed[0], plain[0]):
        allowed = plain
    best, *others = allowed
    if others and not beats(best, others[0]):
        labelled = [one for one in allowed if (one.signs, one.offset) == labels]
        if not labelled:
            raise ValueError(_undecided(allowed))
        best = labelled[0]
    warn_if_beaten(best, readings[0], source)
    _warn_if_counted_from_one(values, best, source)
    return best


def _without_doubtful_mixed(readings: list[Reading]) -> list[Reading]:
    """Mixed signs are rare, so they count only if they beat every reading with equal signs."""
    equal = [reading for reading in readings if reading.signs not in MIXED]
    return equal if equal and not beats(readings[0], equal[0]) else readings


def _warn_if_counted_from_one(values: NDArray[np.int64], reading: Reading, source: str) -> None:
    """Loops in MATLAB and spreadsheets often run over the operands 1 to 256."""
    if any(reading.signs):
        return
    step = [1 << max(bits - 7, 0) for bits in reading.bits]
    x, w = np.ogrid[: 1 << reading.bits[0] : step[0], : 1 << reading.bits[1] : step[1]]
    sample = reading.products(reading.arrange(values)[x, w])
    if np.abs(sample - (x + 1) * (w + 1)).sum() * _MARGIN < np.abs(sample - x * w).sum():
        warnings.warn(
            f"{source} is read with operands from 0, but lies far nearer to the exact product with "
            "operands from 1; write it again with the first row and column for the operand 0",
            stacklevel=2,
        )


def warn_if_beaten(asked: Reading, other: Reading, source: str) -> None:
    if beats(other, asked):
        warnings.warn(
            f"{source} is read as asked, with {asked}, but it lies far nearer to the exact product "
            f"with {other}",
            stacklevel=2,
        )


def _readings(values: NDArray[np.int64]) -> list[Reading]:
    total = values.size.bit_length() - 1
    widths = range(MIN_BITS, MAX_BITS + 1)
    splits = [(x_bits, total - x_bits) for x_bits in widths if total - x_bits in widths]
    if not splits or total > MAX_TABLE_BITS or values.size != 1 << total:
        shape = " x ".join(map(str, values.shape))
        raise ValueError(
            f"there are {shape} products; a table has one row per activation and one column per "
            f"weight, each a power of two from {1 << MIN_BITS} up, and at most 4096 x 4096 products"
        )
    cells = np.arange(min(values.size, _SAMPLE))
    if values.size > _SAMPLE:
        cells = np.random.default_rng(0).integers(values.size, size=_SAMPLE)
    sample = values.reshape(-1)[cells]
    least, greatest = int(values.min()), int(values.max())
    return [
        measure(sample, cells, bits, signs, offset, pattern_width(least, greatest, total, signs))
        for bits in splits
        for signs in (UNSIGNED, SIGNED, *MIXED)
        for offset in ((False, True) if any(signs) else (False,))
    ]


def measure(
    sample: NDArray[np.int64],
    cells: NDArray[np.int64],
    bits: tuple[int, int],
    signs: Signs,
    offset: bool,
    pattern_bits: int,
) -> Reading:
    exact = np.ones(len(cells))
    for index, width, signed in zip(np.divmod(cells, 1 << bits[1]), bits, signs, strict=True):
        is_offset = signed and offset
        exact *= index - (1 << (width - 1)) if is_offset else _from_patterns(index, width, signed)

    def distance(products: NDArray[np.int64]) -> float:
        return float(np.abs(products - exact).sum() / np.abs(exact).sum())

    as_written = distance(sample)
    as_patterns = distance(_from_patterns(sample, pattern_bits, any(signs)))
    if as_patterns * _PATTERN_MARGIN < as_written:
        return Reading(bits, signs, offset, pattern_bits, as_patterns)
    return Reading(bits, signs, offset, 0, as_written)


def pattern_width(least: int, greatest: int, product_bits: int, signs: Signs) -> int:
    """The width at which the numbers could be patterns of the other signedness, or 0."""
    if any(signs):
        width = greatest.bit_length()
        return width if least >= 0 and product_bits <= width <= 32 else 0
    half = 1 << (product_bits - 1)
    return product_bits if -half <= least < 0 and greatest < half else 0


def _from_patterns(values: NDArray[np.int64], width: int, signed: bool) -> NDArray[np.int64]:
    if not width:
        return values
    least = -(1 << (width - 1)) if signed else 0
    return ((values - least) & ((1 << width) - 1)) + least


def _plain_bits(shape: tuple[int, ...]) -> tuple[float, float]:
    if len(shape) == 2 and all(1 << MIN_BITS <= side <= 1 << MAX_BITS for side in shape):
        return math.log2(shape[0]), math.log2(shape[1])
    half = math.log2(math.prod(shape)) / 2
    return half, half


def _allows(hints: Hints, reading: Reading) -> bool:
    order = "offset" if reading.offset else "twos_complement"
    if any(reading.signs):
        fits_order = hints.order in (None, order)
    else:  # Offset order implies a signed operand, unless the signs are stated too.
        fits_order = hints.order != "offset" or hints.signs is not None
    return (
        fits_order and hints.bits in (None, reading.bits) and hints.signs in (None, reading.signs)
    )


def beats(one: Reading, other: Reading) -> bool:
    return one.distance <= NEAR and one.distance * _MARGIN < other.distance


def _undecided(readings: list[Reading]) -> str:
    open_questions: dict[str, set[object]] = {
        WHICH_SIGNS: {reading.signs for reading in readings},
        "order='twos_complement' or order='offset' if it is signed": {
            reading.offset for reading in readings if any(reading.signs)
        },
        "bits=(activation bits, weight bits)": {reading.bits for reading in readings},
    }
    needed = [question for question, answers in open_questions.items() if len(answers) > 1]
    return (
        "no reading lies clearly nearest to the exact product: the nearest are "
        f"{readings[0]} and {readings[1]}; pass {', and '.join(needed)}"
    )
