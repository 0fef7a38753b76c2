"""An einsum of two tensors as one batched matrix product."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Indices(NamedTuple):
    left: list[str]
    right: list[str]
    out: list[str]
    batch: list[str]
    rows: list[str]
    columns: list[str]
    summed: list[str]


def parse(equation: str, a: Tensor, b: Tensor) -> Indices | None:
    """The indices of `torch.einsum(equation, a, b)`, or None if it is no matrix product.

    That is so where nothing is summed, or an index is repeated or summed within one operand.
    """
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    first, second = inputs.split(",")
    if not arrow:
        output = "..." + "".join(
            sorted([c for c in inputs if c.isalpha() and inputs.count(c) == 1])
        )
    extra_a, extra_b = _unnamed(first, a), _unnamed(second, b)
    left, right = _indices(first, extra_a), _indices(second, extra_b)
    out = _indices(output, max(extra_a, extra_b))

    summed = [i for i in left if i in right and i not in out]
    batch = [i for i in left if i in right and i in out]
    rows = [i for i in left if i not in right]
    columns = [i for i in right if i not in left]
    repeats = len(set(left)) < len(left) or len(set(right)) < len(right)
    if not summed or repeats or sorted(batch + rows + columns) != sorted(out):
        return None
    if any(a.shape[left.index(i)] != b.shape[right.index(i)] for i in summed):
        return None
    return Indices(left, right, out, batch, rows, columns, summed)


def free_axes(indices: Indices) -> tuple[int | None, int | None]:
    """Of each operand that is laid out as a batch of matrices, the axis that is not summed."""

    def axis(own: list[str], free: list[str]) -> int | None:
        is_plain = len(free) == 1 and len(indices.summed) == 1 and own[:-2] == indices.batch
        return own.index(free[0]) - len(own) if is_plain else None

    return axis(indices.left, indices.rows), axis(indices.right, indices.columns)


def contract(
    indices: Indices, a: Tensor, b: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """The einsum through `multiply(x, rows)`, which gives `x @ rows.mT`."""
    left, right, out, batch, rows, columns, summed = indices
    product = multiply(
        _matrices(a, left, batch, rows, summed), _matrices(b, right, batch, columns, summed)
    )
    sizes = [a.shape[left.index(i)] for i in rows] + [b.shape[right.index(i)] for i in columns]
    order = batch + rows + columns
    return product.reshape([*product.shape[:-2], *sizes]).permute([order.index(i) for i in out])


def _unnamed(subscripts: str, operand: Tensor) -> int:
    """How many dimensions the ellipsis stands for."""
    return operand.dim() - len(subscripts.replace("...", ""))


def _indices(subscripts: str, unnamed: int) -> list[str]:
    """The ellipsis becomes numbers that count from the right, as broadcasting aligns them."""
    before, ellipsis, after = subscripts.partition("...")
    numbers = [str(i) for i in range(unnamed, 0, -1)] if ellipsis else []
    return [*before, *numbers, *after]


def _matrices(
    operand: Tensor, indices: list[str], batch: list[str], rows: list[str], columns: list[str]
) -> Tensor:
    moved = operand.permute([indices.index(i) for i in batch + rows + columns])
    start, middle = len(batch), len(batch) + len(rows)
    shape = moved.shape
    return moved.reshape(
        [*shape[:start], math.prod(shape[start:middle]), math.prod(shape[middle:])]
    )
