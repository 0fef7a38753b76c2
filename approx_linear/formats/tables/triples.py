"""Lines of `x w product`, as TRAM and AppMult-Aware-Retraining write them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats import names
from approx_linear.formats.codes import MAX_BITS, MIN_BITS, Signs, all_pairs, code_range
from approx_linear.formats.inference import Labels
from approx_linear.formats.limits import check_shape
from approx_linear.formats.records import TruthTable
from approx_linear.formats.tables.grid import NOT_A_PRODUCT, Grid, are_products
from approx_linear.formats.tables.sheet import Sheet, find
from approx_linear.formats.text import Cells

_PRODUCTS = "LUT for approximate multiplier:"
_GRADIENT = "LUT for the gradient of the approximate multiplier w.r.t. the {} operand:"
_GRADIENT_HEADING = re.compile(r"LUT for the gradient .{0,60}?(first|second) operand.*")
_GRADIENT_SCALE = 16

_PRODUCT_NAMES = ("product", "result", "output", "out", "value", "p", "o", "y", "z")


def sections(text: str) -> tuple[Sheet, dict[str, Sheet]]:
    """The products, and any gradient tables that follow them by the operand's ordinal."""
    products, *rest = _GRADIENT_HEADING.split(text)
    ordinals, bodies = rest[::2], rest[1::2]
    if rest and sorted(ordinals) != ["first", "second"]:
        raise ValueError(
            f"there are gradient sections for the {' and '.join(ordinals[:4])} operand; give one "
            "for the first and one for the second, or none"
        )
    gradients, line = {}, products.count("\n")
    for ordinal, body in zip(ordinals, bodies, strict=True):
        gradients[ordinal] = find(Cells(body, line))
        line += body.count("\n")
    return find(Cells(products)), gradients


def columns(sheet: Sheet) -> list[int] | None:
    """Where x, w and the product stand, or None if the sheet holds no triples."""
    width = sheet.values.shape[1]
    header = [cell.lower() for cell in sheet.header]
    if 3 <= len(header) <= width:
        header = [""] * (width - len(header)) + header  # pandas leaves its index unnamed.
        x, w = (
            next((header.index(name) for name in known if name in header), None)
            for known in (names.ACTIVATION, names.WEIGHT)
        )
        if x is not None and w is not None:
            return [x, w, _product_column(header, {x, w})]
        if width == 3 and names.is_weight_first(*header[:2]):
            return [1, 0, 2]
    return [0, 1, 2] if width == 3 else None


def _product_column(header: list[str], operands: set[int]) -> int:
    """Such a file often lists the exact products too, and under the plainer name."""
    others = [i for i, name in enumerate(header) if name and i not in operands]
    approximate = [i for i in others if "approx" in header[i] and "err" not in header[i]]
    found = approximate or [i for i in others if header[i] in _PRODUCT_NAMES] or others
    if len(found) > 1:
        raise ValueError(
            f"each of the columns {', '.join(header[i] for i in found[:8])} could hold the "
            "products; name just one of them approx"
        )
    return found[0]


def read(products: Sheet, gradients: dict[str, Sheet]) -> Grid:
    products.require(are_products(products.values) | _unused(products), NOT_A_PRODUCT)
    table, signs = _gather(products)
    slopes = [_gather(gradients[ordinal])[0] / _GRADIENT_SCALE for ordinal in sorted(gradients)]
    for slope in slopes:
        if slope.shape != table.shape:
            raise ValueError(
                f"a gradient section covers {slope.shape} operands, and the products cover "
                f"{table.shape}; list the same pairs in each"
            )
    return Grid(table, Labels(signs), (slopes[0], slopes[1]) if slopes else None)


def from_array(rows: NDArray[Any]) -> Grid:
    """Whole numbers as N x 3. They go through text, so that an error names a row as its line."""
    lines = map("{} {} {}\n".format, *rows.astype(np.int64).T)
    return read(find(Cells("".join(lines))), {})


def _unused(sheet: Sheet) -> NDArray[np.bool_]:
    return ~np.isin(np.arange(sheet.values.shape[1]), columns(sheet) or [])


def _gather(sheet: Sheet) -> tuple[NDArray[np.float64], Signs]:
    """The third of each triple at [x, w] by bit pattern, and the operands' signs."""
    where = columns(sheet)
    if where is None:
        raise sheet.error(0, 0, "a file with gradient sections must list 'x w value' on each line")
    (x, rows), (w, width) = (_operands(sheet, column) for column in where[:2])
    signs = bool(x.min() < 0), bool(w.min() < 0)
    check_shape([rows, width], "the table of these operands")
    values = sheet.values[:, where[2]]
    cells = x % rows * width + w % width

    first = np.full(rows * width, len(cells))
    np.minimum.at(first, cells, np.arange(len(cells)))
    conflicts = values != values[first[cells]]
    if conflicts.any():
        row = int(conflicts.argmax())
        earlier = int(first[cells[row]])
        raise sheet.error(
            row,
            where[2],
            f"x = {x[row]}, w = {w[row]} gives {values[row]:.10g}, but line "
            f"{sheet.cells.first_line + sheet.line(earlier) + 1} gave {values[earlier]:.10g}; "
            "keep one of them",
        )
    missing = np.flatnonzero(first == len(cells))
    if missing.size:
        cell = int(missing[0])
        bits = (rows.bit_length() - 1, width.bit_length() - 1)
        lost_x, lost_w = (operand.flat[cell] for operand in all_pairs(bits, signs))
        raise sheet.error(
            min(int(first[cell - 1]) + 1, len(cells) - 1) if cell else 0,
            0,
            f"the triple for x = {lost_x}, w = {lost_w} is missing ({missing.size} of "
            f"{first.size} are); list every pair of operands",
        )
    return values[first].reshape(rows, width), signs


def _operands(sheet: Sheet, column: int) -> tuple[NDArray[np.int64], int]:
    """A column of codes, and how many codes their width has."""
    values = sheet.values[:, column]
    # The width follows from the count of different values, so that a stray one is named as such.
    bits = min(max(round(np.log2(len(np.unique(values)))), MIN_BITS), MAX_BITS)
    least, greatest = code_range(bits, bool(values.min() < 0))
    valid = np.ones(sheet.values.shape, dtype=np.bool_)
    valid[:, column] = (values >= least) & (values <= greatest) & (values == np.floor(values))
    sheet.require(
        valid,
        f"is none of the {bits}-bit operands, {least} to {greatest}; list every pair of operands",
    )
    return values.astype(np.int64), 1 << bits


def write(table: TruthTable) -> bytes:
    """Gradient tables follow, rounded to the sixteenths that the layout holds."""
    x, w = all_pairs(table.bits, table.signs)

    def section(heading: str, values: NDArray[Any]) -> str:
        lines = map("{} {} {}\n".format, x.flat, w.flat, values.flat)
        return f"{heading}\n{''.join(lines)}"

    text = section(_PRODUCTS, table.products)
    for ordinal, slope in zip(("first", "second"), table.gradients or (), strict=False):
        sixteenths = (slope * _GRADIENT_SCALE).round().astype(np.int64)
        text += section(_GRADIENT.format(ordinal), sixteenths)
    return text.encode()
