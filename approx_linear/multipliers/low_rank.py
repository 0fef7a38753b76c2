"""Factors a wide multiplier from a sample of its products, and proves that on every pair.

All products come from the multiplier's own kernels, on the device that it is placed on.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from approx_linear import _C
from approx_linear.formats.codes import Signs, all_codes, edge_case_codes
from approx_linear.multipliers.limbs import MOST_TERMS, Factors, Integers, Limbs, split

_SAMPLE = 256  # codes of each operand, as `row_lattice` takes them
_ROUNDS, _LESSONS_A_ROUND = 24, 6
_BLOCK_SIDE = {"cpu": 512, "cuda": 4096}
_EXACT_IN_FLOAT64 = 2.0**53
_PAUSE_S = 5


class Products(NamedTuple):
    """A wide multiplier on a device. Its operands are given as bit patterns."""

    native: tuple[Tensor, str]
    bits: tuple[int, int]
    signs: Signs

    @property
    def device(self) -> torch.device:
        return self.native[0].device

    def codes(self, operand: int, patterns: Integers) -> Tensor:
        """As the kernels read them: one to a row."""
        values = all_codes(self.bits[operand], self.signs[operand])[patterns]
        return torch.from_numpy(values.astype(np.int16)[:, None]).to(self.device)

    def of_codes(self, x: Tensor, w: Tensor) -> Tensor:
        raw = (None, None, "")  # No scale, no zero point, and the multiplier's own format.
        linear = torch.ops.approx_linear.linear
        found: Tensor = linear(x, *raw, w, *raw, None, *self.native, 0, "", None, torch.int64)
        return found

    def __call__(self, x: Integers, w: Integers) -> Integers:
        """The product of each x with each w."""
        return self.of_codes(self.codes(0, x), self.codes(1, w)).cpu().numpy()


def find_limbs(products: Products, most_pairs: int | None = None) -> Limbs | None:
    """Limbs that give every product, if any are found. `most_pairs` cuts the proof short."""
    lessons: list[tuple[int, int]] = []
    for _ in range(_ROUNDS):
        factors = _propose(products, lessons)
        limbs = factors and split(factors)
        if factors is None or limbs is None or not _fits_float64(factors):
            return None
        wrong = _counterexamples(products, factors, most_pairs)
        if not wrong:
            return limbs
        lessons += wrong
    return None


def _sample(bits: int, signed: bool, lessons: Sequence[int]) -> Integers:
    """Zero first and small codes early, which lets the lattice settle quickly."""
    edges = edge_case_codes(bits, signed, _SAMPLE) % (1 << bits)
    patterns = np.array(list(dict.fromkeys([0, *lessons, *edges.tolist()]))[:_SAMPLE])
    order = np.argsort(np.abs(all_codes(bits, signed)[patterns]), kind="stable")
    return np.resize(patterns[order], _SAMPLE)


def _propose(products: Products, lessons: Sequence[tuple[int, int]]) -> Factors | None:
    """Factors for every code, which are right on a sample that holds the lessons' codes."""
    operands = list(zip(products.bits, products.signs, strict=True))
    x_values, w_values = (all_codes(*operand) for operand in operands)
    rows, columns = (
        _sample(*operand, [pair[i] for pair in lessons]) for i, operand in enumerate(operands)
    )
    sample = products(rows, columns)
    sample = sample - sample[:, :1] - sample[:1] + sample[0, 0]
    if np.linalg.matrix_rank(sample, tol=0.01) >= MOST_TERMS:
        return None

    # Either the products are factored, or their errors are, beside the exact product.
    starts = []
    for exact in (0, 1):
        x_exact, w_exact = exact * x_values[rows], w_values[columns]
        for x, w in _integer_factors(sample - np.outer(x_exact, w_exact)):
            zeros = np.zeros(_SAMPLE, np.int64)
            if limbs := split(
                Factors(np.vstack([x, x_exact]), np.vstack([w, w_exact]), zeros, zeros)
            ):
                starts.append((limbs.cost, exact, x, w))
    if not starts:
        return None
    _, exact, x, w = min(starts, key=lambda start: start[0])

    # As many rows and columns as there are terms determine the rest.
    every_x, every_w = np.arange(len(x_values)), np.arange(len(w_values))
    x_offset = products(every_x, every_w[:1])[:, 0] - products(every_x[:1], every_w[:1])[0]
    w_offset = products(every_x[:1], every_w)[0]

    def rest(xs: Integers, ws: Integers) -> Integers:
        known = x_offset[xs, None] + w_offset[ws] + exact * np.outer(x_values[xs], w_values[ws])
        left: Integers = products(xs, ws) - known
        return left

    i, j = _pivots(x), _pivots(w)
    return Factors(
        np.vstack([_solve(w[:, j], rest(every_x, columns[j]).T), exact * x_values]),
        np.vstack([_solve(x[:, i], rest(rows[i], every_w)), w_values]),
        x_offset,
        w_offset,
    )


def _integer_factors(matrix: Integers) -> Iterator[tuple[Integers, Integers]]:
    """Pairs with x.T @ w = matrix: one whose w is a reduced lattice basis, and one whose x is."""
    for on_w in (True, False):
        rows = np.ascontiguousarray(matrix if on_w else matrix.T)
        if (basis := _C.row_lattice(rows)) is not None:
            pivots = _pivots(basis)
            other = _solve(basis[:, pivots], rows[:, pivots].T)
            if np.array_equal(other.T @ basis, rows):
                yield (other, basis) if on_w else (basis, other)


def _pivots(terms: Integers) -> Integers:
    """As many columns as there are rows, that are far from dependent."""
    rest, pivots = terms / np.abs(terms).max(1, keepdims=True), []
    for row in range(len(rest)):
        pivots.append(pivot := np.abs(rest[row]).argmax())
        rest[row + 1 :] -= np.outer(rest[row + 1 :, pivot] / rest[row, pivot], rest[row])
    return np.array(pivots, np.int64)


def _solve(known: Integers, sums: Integers) -> Integers:
    """The integers nearest to the solution of known.T @ unknown = sums."""
    solution: Integers = np.rint(np.linalg.solve(known.T, sums)).astype(np.int64)
    return solution


def _fits_float64(factors: Factors) -> bool:
    x, w, *offsets = (np.abs(part).max(-1).astype(np.float64) for part in factors)
    return bool(x @ w + sum(offsets) < _EXACT_IN_FLOAT64)


def _counterexamples(
    products: Products, factors: Factors, most_pairs: int | None
) -> list[tuple[int, int]]:
    """A few pairs on which the factors are wrong. Shuffling the codes brings those up early."""
    generator, side = np.random.RandomState(0), _BLOCK_SIDE[products.device.type]
    x = np.vstack([factors.x, factors.x_offset, np.ones_like(factors.x_offset)])
    w = np.vstack([factors.w, np.ones_like(factors.w_offset), factors.w_offset])

    def bands(operand: int, terms: Integers, size: int) -> list[tuple[Tensor, ...]]:
        order = generator.permutation(terms.shape[1])
        reals = torch.from_numpy(terms.T[order].astype(np.float64)).to(products.device)
        parts = torch.from_numpy(order), products.codes(operand, order), reals
        return list(zip(*(part.split(size) for part in parts), strict=True))

    blocks = list(product(bands(0, x, side), bands(1, w, side)))
    if most_pairs is not None:
        blocks = blocks[:: max(x.shape[1] * w.shape[1] // most_pairs - 1, 1)]
    progress = tqdm(blocks, "Proving the factors", delay=_PAUSE_S, mininterval=_PAUSE_S)
    for (xs, x_codes, x_terms), (ws, w_codes, w_terms) in progress:
        errors = products.of_codes(x_codes, w_codes).double().addmm_(x_terms, w_terms.T, alpha=-1)
        if any(errors.aminmax()):
            wrong = errors.nonzero()
            chosen = wrong[:: -(-len(wrong) // _LESSONS_A_ROUND)].tolist()
            return [(int(xs[i]), int(ws[j])) for i, j in chosen]
    return []
