"""A grid of products as text: ApproxFlow's and ApproxTorch's files, CSV, or one product a line."""

import io
import re

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats import names
from approx_linear.formats.codes import all_codes
from approx_linear.formats.inference import SIGNED, Labels
from approx_linear.formats.records import TruthTable
from approx_linear.formats.tables.grid import NOT_A_PRODUCT, Grid, are_products, in_value_order
from approx_linear.formats.tables.sheet import Sheet, are_operands, last_numbers

Header = NDArray[np.float64] | None


def read(sheet: Sheet) -> Grid:
    values = sheet.values
    sheet.require(are_products(values), NOT_A_PRODUCT)
    if 1 in values.shape:
        return Grid(values.reshape(-1))
    if values.shape[1] == 2:
        if not np.array_equal(values[:, 0] - values[0, 0], range(len(values))):
            raise sheet.error(0, 2, "a cell is missing; give lines of 'x w product'")
        return Grid(values[:, 1])

    # A side one longer than a power of two begins with a header.
    top, left = (int(side > 4 and (side - 1).bit_count() == 1) for side in values.shape)
    rows = values[top:, 0] if left else None
    columns: Header = values[0, left:] if top else None
    for labels, where in ((rows, "column"), (columns, "row")):
        if labels is not None and not are_operands(labels):
            raise sheet.error(
                0,
                0,
                f"the table has one {where} more than a power of two, so its first {where} should "
                f"list each of {len(labels)} operand values once; correct it, or remove a {where}",
            )
    values = values[top:, left:]
    corner = sheet.header
    if columns is None and len(sheet.header) >= values.shape[1]:
        above = last_numbers(sheet.cells, sheet.header, values.shape[1])
        if are_operands(above):
            columns, corner = above, sheet.header[: -values.shape[1]]

    corner_text = "".join(corner).lower()
    sides = re.split(r"[\\/]", corner_text)
    if len(sides) == 2 and names.is_weight_first(*sides):
        values, rows, columns = values.T, columns, rows
    signs = _is_signed(rows), _is_signed(columns)
    if rows is not None and columns is not None and signs == SIGNED:
        by_pattern = np.ix_(np.argsort(rows % len(rows)), np.argsort(columns % len(columns)))
        return Grid(values[by_pattern], Labels(signs))
    values = _in_known_order(_in_known_order(values, rows).T, columns).T
    # Under a blank corner, 0, 1, 2 may be no more than the row numbers that pandas writes.
    if rows is None or columns is None or not corner_text or max(rows.min(), columns.min()) > 0:
        return Grid(values)
    offset = any(_is_signed(side) and not _is_by_pattern(side) for side in (rows, columns))
    return Grid(values, Labels(signs, offset))


def _is_signed(labels: Header) -> bool:
    return labels is not None and bool(labels.min() < 0)


def _is_by_pattern(labels: NDArray[np.float64]) -> bool:
    return np.array_equal(labels % len(labels), range(len(labels)))


def _in_known_order(values: NDArray[np.float64], labels: Header) -> NDArray[np.float64]:
    """Sorts the rows by their labels, unless they are in two's complement order."""
    if labels is None or _is_by_pattern(labels):
        return values
    return values[np.argsort(labels)]


def write(table: TruthTable, separator: str) -> bytes:
    """Only the products, with the least operands first."""
    file = io.BytesIO()
    np.savetxt(file, in_value_order(table), fmt="%d", delimiter=separator)
    return file.getvalue()


def write_labelled(table: TruthTable, separator: str) -> bytes:
    """The products under a header row and beside a header column of operand values."""
    products = in_value_order(table)
    x, w = map(np.sort, map(all_codes, table.bits, table.signs))
    file = io.BytesIO()
    header = separator.join(["x\\w", *map(str, w)])
    rows = np.column_stack([x, products])
    np.savetxt(file, rows, fmt="%d", delimiter=separator, header=header, comments="")
    return file.getvalue()
