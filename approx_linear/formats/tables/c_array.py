"""A table as a C array, as AdaPT and TransAxx take it. It is parsed, never compiled."""

import re

import numpy as np

from approx_linear.formats.limits import check_shape
from approx_linear.formats.records import TruthTable
from approx_linear.formats.tables.grid import NOT_A_PRODUCT, Grid, are_products, pick
from approx_linear.formats.text import Cells, split

_DECLARATION = re.compile(r"(?=[A-Za-z_])\b(\w+)\s*((?:\[[^\[\]]*\]\s*){1,2})[^=;{}\[]{0,80}=\s*\{")
_ROW = re.compile(r"\{([^{}]*)\}")


def is_array(text: str) -> bool:
    """Whether C source without comments defines an array."""
    return "=" in text and bool(_DECLARATION.search(text))


def read(text: str, key: str | None) -> Grid:
    declarations = list(_DECLARATION.finditer(text))
    name = pick(list(dict.fromkeys(found[1] for found in declarations)), key)
    declaration, *again = (found for found in declarations if found[1] == name)
    if again:
        line = text.count("\n", 0, again[0].start()) + 1
        raise ValueError(f"line {line} defines {name} again, and no #if is evaluated; keep one")
    start = declaration.end()
    sides = [side.strip() for side in re.findall(r"\[(.*?)\]", declaration[2], re.DOTALL)]
    shape = [int(side) if side.isdecimal() else None for side in sides]
    check_shape([side or 1 for side in shape], f"the array {name}")

    first_line = text.count("\n", 0, start)
    body = text[start:].partition(";")[0].rstrip().removesuffix("}")
    cells = Cells(re.sub(r"0(?<![\w.]0)(?=[0-7]+[uUlL]*\b)", "0o", body), first_line)
    values = cells.numbers(0, len(cells.widths))
    cells.require(are_products(values), 0, NOT_A_PRODUCT)
    if not values.size or body.count("{") != body.count("}"):
        raise cells.error(
            len(cells.widths) - 1,
            0,
            f"{name} is empty or not closed; list every product, and end with a brace",
        )

    # C would fill a short row with zeros, which nobody means in a table of products.
    counts = [len(split(row[1])) for row in _ROW.finditer(body)]
    width = (shape[1] if len(shape) == 2 else None) or (max(counts) if counts else None)
    for row, count in enumerate(counts):
        if width and count != width:
            end = min(sum(counts[:row]) + min(count, width + 1), values.size)
            line, column = cells.locate(0, max(end - 1, 0))
            raise cells.error(
                line,
                column + (count < width),
                f"row {row} of {name} has {count} products; give it {width}",
            )
    declared = (shape[0] or 0) * (width or int(len(shape) == 1))
    if (declared and values.size != declared) or (width and values.size % width):
        line, column = cells.locate(0, values.size - 1)
        raise cells.error(
            line,
            column + 1,
            f"{name}{declaration[2].strip()} ends after {values.size} products; list them all",
        )
    return Grid(values.reshape(-1, width) if width else values)


def write(table: TruthTable, *, for_cuda: bool) -> bytes:
    """Both tools call the array `lut` and index it by bit pattern."""
    products = table.products
    dtype = np.int16 if any(table.signs) else np.uint16
    fits = np.array_equal(products.astype(dtype), products)
    element = f"{dtype.__name__}_t" if fits else "int32_t"
    rows = ",\n".join(f"{{{', '.join(map(str, row))}}}" for row in products.tolist())
    qualifiers = "const __device__" if for_cuda else "const"
    array = f"{qualifiers} {element} lut[{len(products)}][{len(products.T)}] = {{\n{rows}\n}};\n"
    return f"#pragma once\n\n#include <stdint.h>\n\n{array}".encode()
