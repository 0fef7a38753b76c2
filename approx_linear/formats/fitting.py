"""Looks for the arguments under which a circuit that is far from the exact product is near it."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.codes import Signs, all_codes, signed_argument
from approx_linear.formats.float_patterns import FORMATS, FloatPatterns, OnPatterns
from approx_linear.formats.inference import MIXED, SIGNED, UNSIGNED
from approx_linear.formats.wiring import Encoding, Evaluate, Reverse, Wiring

_FITS = 0.25  # Stricter than for the plain readings, since there are hundreds of these.
_SAMPLE_SIDE = 64
_ALL_SIGNS = (UNSIGNED, SIGNED, *MIXED)


class Output(NamedTuple):
    """Bits that may hold the product, with no wiring around them."""

    evaluate: Evaluate
    width: int
    ports: tuple[str, str, str] | None = None
    """What selects them, unless they are the default."""


class Fit(NamedTuple):
    distance: float
    values: dict[str, object]
    """The arguments of `load`."""

    @property
    def arguments(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.values.items())

    def __str__(self) -> str:
        meanings = " and ".join(_MEANINGS[name] for name in self.values) or "no arguments"
        return f"a mean error of {self.distance:.1%} with {meanings}"


_MEANINGS = {
    "ports": "those ports",
    "signed": "those signs",
    "encoding": "a sign beside each magnitude",
    "reverse": "the bits in reverse order",
    "product_bits": "only the output's low bits",
    "shift": "the output shifted",
    "format": "the bit patterns of floats",
}


def best_fit(
    outputs: Iterable[Output], bits: tuple[int, int], signs: Sequence[Signs] = _ALL_SIGNS
) -> Fit | None:
    """The nearest reading, and of those that are about as near the one with fewest arguments."""
    fits = [
        fit for output in outputs for fit in _fits(output, bits, signs) if fit.distance <= _FITS
    ]
    nearest = min((fit.distance for fit in fits), default=0.0)
    near = (fit for fit in fits if fit.distance <= 1.1 * nearest)
    return min(near, key=lambda fit: (len(fit.values), fit.distance), default=None)


def float_fit(circuit: OnPatterns, bits: tuple[int, int], width: int) -> Fit | None:
    formats = (one for one in map(FloatPatterns, FORMATS) if (one.bits,) * 2 == bits)
    fitting = (one for one in formats if one.bits <= width)
    fits = [Fit(one.output(circuit, width)[0], {"format": one.format}) for one in fitting]
    return min((fit for fit in fits if fit.distance <= _FITS), key=lambda f: f[0], default=None)


def _fits(output: Output, bits: tuple[int, int], allowed: Sequence[Signs]) -> Iterator[Fit]:
    random = np.random.default_rng(0)
    x, w = (random.permutation(1 << width)[:_SAMPLE_SIDE] for width in bits)
    ports: dict[str, object] = {"ports": output.ports} if output.ports else {}
    codings: list[tuple[Encoding, Signs]] = [("twos_complement", signs) for signs in allowed]
    if UNSIGNED in allowed:  # Otherwise the model is not known to survive every pattern.
        codings.append(("sign_magnitude", SIGNED))
        try:
            fit = float_fit(lambda x, w: output.evaluate(x, w, UNSIGNED), bits, output.width)
            yield from [Fit(fit.distance, ports | fit.values)] if fit else []
        except (ValueError, TimeoutError):
            pass
    sides: tuple[Reverse | None, ...] = (None, "operands")
    for (encoding, signs), reverse in itertools.product(codings, sides):
        before = Wiring(encoding, reverse)
        given = UNSIGNED if before.is_sign_magnitude else signs
        try:
            raw = output.evaluate(before.operands(x, bits[0]), before.operands(w, bits[1]), given)
        except (ValueError, TimeoutError):  # A model need not survive codes it was not made for.
            continue
        exact = np.outer(all_codes(bits[0], signs[0])[x], all_codes(bits[1], signs[1])[w])
        stated = {"signed": signed_argument(signs)} if any(given) else {}
        for wiring, distance in _output_wirings(before, raw, output.width, exact, bits, any(signs)):
            yield Fit(distance, {**ports, **stated, **wiring.arguments})


def _output_wirings(
    before: Wiring,
    raw: NDArray[np.int64],
    width: int,
    exact: NDArray[np.int64],
    bits: tuple[int, int],
    signed: bool,
) -> Iterator[tuple[Wiring, float]]:
    used = int(np.abs(raw).max()).bit_length()
    cuts = [cut for cut in dict.fromkeys((sum(bits), sum(bits) - 1, used)) if 2 <= cut < width]
    total = float(np.abs(exact).sum())
    reversed_too: Reverse = "both" if before.reverse else "product"
    for cut, reverse in itertools.product((None, *cuts), (before.reverse, reversed_too)):
        wiring = Wiring(before.encoding, reverse, cut)
        size = float(np.abs(wiring.products(raw, width, signed).astype(np.float64)).sum())
        shift = round(math.log2(total / size)) if size else 0
        # A rough circuit's products may be too small as well, but they still fill its output.
        if abs(shift) > sum(bits) or (shift > 0 and min(cut or width, used) + shift > sum(bits)):
            shift = 0
        wiring = dataclasses.replace(wiring, shift=shift)
        errors = wiring.products(raw, width, signed).astype(np.float64) - exact
        yield wiring, float(np.abs(errors).sum()) / total
