"""What C models and Verilog designs have in common: sign, operand order and cost comments."""

import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.codes import Signs
from approx_linear.formats.inference import (
    MIXED,
    NEAR,
    SIGNED,
    UNSIGNED,
    WHICH_SIGNS,
    Hints,
    Reading,
    beats,
    measure,
    pattern_width,
    warn_if_beaten,
)
from approx_linear.formats.names import is_weight_first
from approx_linear.formats.records import TruthTable

Evaluate = Callable[[NDArray[np.int64], NDArray[np.int64], Signs], NDArray[np.int64]]
"""A model's outputs as [x, w], given two lists of bit patterns and their signs."""

_SAMPLE_SIDE = 128
_COSTS = {
    "power_mw": ("PWR|POWER", {"w": 1e3, "mw": 1.0, "uw": 1e-3, "nw": 1e-6}),
    "area_um2": ("AREA", {"um2": 1.0, "um^2": 1.0, "mm2": 1e6, "mm^2": 1e6}),
    "delay_ns": ("DELAY", {"us": 1e3, "ns": 1.0, "ps": 1e-3}),
}


def read_signs(
    evaluate: Evaluate, bits: tuple[int, int], hints: Hints, declared: Signs, label: str
) -> Reading:
    """The stated or declared signs if the products are near the exact ones, or else others.

    `return x * w` is right in several readings, so the declaration has to come first. A mixed one
    is first tried as unsigned: Verilog multiplies it so, and in C `int` is often just a container.
    """
    if hints.order == "offset":
        raise ValueError(f"order is 'offset', but {label} is a circuit, not a table; leave it out")
    random = np.random.default_rng(0)
    x, w = (random.permutation(1 << width)[:_SAMPLE_SIDE] for width in bits)
    cells = (x[:, None] << bits[1] | w).ravel()

    def read(signs: Signs) -> Reading:
        sample = evaluate(x, w, signs).ravel()
        pattern_bits = pattern_width(int(sample.min()), int(sample.max()), sum(bits), signs)
        return measure(sample, cells, bits, signs, False, pattern_bits)

    first = read(hints.signs or (SIGNED if all(declared) else UNSIGNED))
    if first.distance <= NEAR:
        return first
    for signs in (UNSIGNED, SIGNED, *MIXED):
        try:
            other = first if signs == first.signs else read(signs)
        except (ValueError, TimeoutError):  # A model need not survive codes it was not made for.
            continue
        if beats(other, first):
            if hints.signs is None:
                return other
            warn_if_beaten(first, other, label)
            break
    if hints.signs is None:
        raise ValueError(
            f"{label} is far from the exact product with {first}, and with the other signs too; "
            f"pass {WHICH_SIGNS}, and bits= if the widths are wrong"
        )
    return first


def tabulate(evaluate: Evaluate, reading: Reading) -> TruthTable:
    x, w = (np.arange(1 << width) for width in reading.bits)
    return reading.table(evaluate(x, w, reading.signs))


def note_operand_order(names: Sequence[str], label: str) -> None:
    first, second = names
    if is_weight_first(first, second):
        warnings.warn(
            f"{label} takes its operands as ({first}, {second}), so the activation is {first} and "
            f"the weight is {second}; call .swapped() to make {second} the activation",
            stacklevel=2,
        )


def read_costs(text: str) -> dict[str, float]:
    """The costs in comments such as `// PDK45_PWR = 0.311 mW`."""
    costs = {}
    for cost, (label, units) in _COSTS.items():
        pattern = (
            rf"(?im)^[ \t]*(?://|/?\*)[ \t*]*(?:\w+_)?(?:{label})[ \t]*[=:][ \t]*"
            rf"(\d+\.?\d*(?:e[-+]?\d\d?)?)[ \t]*({'|'.join(map(re.escape, units))})\b"
        )
        if match := re.search(pattern, text):
            costs[cost] = float(match[1]) * units[match[2].lower()]
    return costs
