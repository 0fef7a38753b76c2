"""The built-in integer multipliers and adders as hardware.

All sum their partial products in the same way, with as few full adders as the bits need, so that
their costs differ by what they approximate and not by how they were written.
"""

import heapq
import itertools
from collections.abc import Iterable

from approx_linear.formats.codes import Signs
from approx_linear.formats.rtl import CORE, Rtl

_UNSIGNED = (False, False)


def array(
    bits: tuple[int, int], signs: Signs, first_row: int = 0, rows: int = 0, columns: int = 0
) -> Rtl:
    """A bit of negative weight enters inverted, as in Baugh and Wooley's array: -b = ~b - 1."""
    terms, constant = [], 0
    for j, i in itertools.product(range(bits[1]), range(bits[0])):
        if first_row <= j < first_row + rows or i + j < columns:
            continue
        is_negative = (signs[0] and i == bits[0] - 1) != (signs[1] and j == bits[1] - 1)
        terms.append((i + j, f"~(x[{i}] & w[{j}])" if is_negative else f"x[{i}] & w[{j}]"))
        constant -= is_negative << (i + j)
    terms += ((column, "1'b1") for column in range(sum(bits)) if constant >> column & 1)
    summary = "Sums the partial products"
    omitted = [f"{rows} of their rows, from row {first_row}"] * bool(rows)
    omitted += [f"the lowest {columns} of their columns"] * bool(columns)
    summary += f", without {' and '.join(omitted)}." if omitted else "."
    return Rtl(bits, signs, sum(bits), _column_sum(terms, sum(bits)), summary)


def kulkarni(bits: tuple[int, int]) -> Rtl:
    terms: list[tuple[int, str]] = []
    for j, i in itertools.product(range(0, bits[1], 2), range(0, bits[0], 2)):
        has_x, has_w = i + 1 < bits[0], j + 1 < bits[1]
        crossed = [f"x[{i + 1}] & w[{j}]"] * has_x + [f"x[{i}] & w[{j + 1}]"] * has_w
        highest = f"x[{i + 1}] & w[{j + 1}]" * (has_x and has_w)
        block = (f"x[{i}] & w[{j}]", " | ".join(crossed), highest)
        terms += ((i + j + place, bit) for place, bit in enumerate(block) if bit)
    summary = "Sums 2 x 2 blocks of three output bits, which give 3 * 3 = 7."
    return Rtl(bits, _UNSIGNED, sum(bits), _column_sum(terms, sum(bits)), summary)


def mitchell(bits: tuple[int, int]) -> Rtl:
    fraction = max(bits) - 1
    whole = (sum(bits) - 1).bit_length()
    lines = []
    for name, width in zip("xw", bits, strict=True):
        lines += [
            leading_one(f"{name}_log", name, width, 0),
            f"wire [{width - 1}:0] {name}_aligned = {name} << ({width - 1} - {name}_log);",
            f"wire [{fraction - 1}:0] {name}_fraction = "
            f"{name}_aligned[{width - 2}:0] << {max(bits) - width};",
        ]
    top = fraction + sum(bits) - 1
    lines += [
        f"wire [{whole + fraction - 1}:0] sum = {{x_log, x_fraction}} + {{w_log, w_fraction}};",
        f"wire [{fraction}:0] mantissa = x == 0 || w == 0 ? 0 : {{1'b1, sum[{fraction - 1}:0]}};",
        f"wire [{top}:0] scaled = mantissa << sum[{whole + fraction - 1}:{fraction}];",
        f"assign p = scaled[{top}:{fraction}];",
    ]
    summary = "Adds two piecewise-linear logarithms, and inverts the sum."
    return Rtl(bits, _UNSIGNED, sum(bits), "\n".join(lines), summary)


def drum(bits: tuple[int, int], k: int) -> Rtl:
    kept = min(k, bits[0]), min(k, bits[1])
    lines = []
    for name, width, own in zip("xw", bits, kept, strict=True):
        lines += [
            leading_one(f"{name}_dropped", name, width, own - 1),
            f"wire [{own - 1}:0] {name}_kept = {name} >> {name}_dropped | ({name}_dropped != 0);",
        ]
    shift = max(1, (sum(bits) - sum(kept)).bit_length())
    lines += [
        f"wire [{sum(kept) - 1}:0] product;",
        f"{CORE} core (.x(x_kept), .w(w_kept), .p(product));",
        f"wire [{shift - 1}:0] dropped = x_dropped + w_dropped;",
        "assign p = product << dropped;",
    ]
    summary = f"Multiplies {k} bits from each operand's leading one."
    return Rtl(bits, _UNSIGNED, sum(bits), "\n".join(lines), summary, array(kept, _UNSIGNED))


def adder(bits: int, low: int = 0) -> Rtl:
    """A sum that wraps. With `low` it is the lower-part OR adder."""
    terms = [(bit, f"x[{bit}] | w[{bit}]") for bit in range(low)]
    terms += [(low, f"x[{low - 1}] & w[{low - 1}]")] * (0 < low < bits)
    terms += ((bit, f"{name}[{bit}]") for bit in range(low, bits) for name in "xw")
    return Rtl((bits, bits), _UNSIGNED, bits, _column_sum(terms, bits), "Adds.")


def saturating_adder(bits: int, product_bits: int, signed: bool) -> Rtl:
    width = max(bits, product_bits) + 1
    beyond = f"sum[{width - 1}:{bits - signed}]"
    if signed:
        negative = f"sum[{width - 1}]"
        clamped = f"|{beyond} && ~&{beyond} ? {{{negative}, {{{bits - 1}{{~{negative}}}}}}}"
    else:
        clamped = f"|{beyond} ? {{{bits}{{1'b1}}}}"
    lines = [
        f"wire [{width - 1}:0] a = x, b = w;",
        f"wire [{width - 1}:0] sum;",
        f"{CORE} core (.x(a), .w(b), .p(sum));",
        f"assign p = {clamped} : sum[{bits - 1}:0];",
    ]
    body, signs = "\n".join(lines), (signed, signed)
    return Rtl((bits, product_bits), signs, bits, body, "Adds and clamps.", adder(width))


def leading_one(wire: str, operand: str, width: int, base: int) -> str:
    """A wire that holds how far the operand's leading one lies above bit `base`, or 0."""
    choices = "".join(f"{operand}[{bit}] ? {bit - base} : " for bit in range(width - 1, base, -1))
    return f"wire [{max(1, (width - 1 - base).bit_length()) - 1}:0] {wire} = {choices}0;"


def _column_sum(terms: Iterable[tuple[int, str]], width: int) -> str:
    """Drives `p` with the sum of some (column, bit). An adder takes a column's earliest bits."""
    columns: list[list[tuple[int, str]]] = [[] for _ in range(width + 1)]  # (Gates passed, wire)
    lines = []
    for index, (column, bit) in enumerate(terms):
        lines.append(f"wire b{index} = {bit};")
        columns[column].append((0, f"b{index}"))
    adders = itertools.count()
    for column, waiting in enumerate(columns[:width]):
        heapq.heapify(waiting)
        while len(waiting) > 1:
            # A column that needs a half adder has it first, off the path of the late carries.
            (_, a), (ready, b), *rest = [
                heapq.heappop(waiting) for _ in range(2 + len(waiting) % 2)
            ]
            total, carry, ready = f"{a} ^ {b}", f"{a} & {b}", ready + 1
            for late, c in rest:
                total, carry = f"{total} ^ {c}", f"{carry} | {c} & ({total})"
                ready = max(ready, late) + 1
            index = next(adders)
            lines.append(f"wire s{index} = {total}, c{index} = {carry};")
            heapq.heappush(waiting, (ready, f"s{index}"))
            columns[column + 1].append((ready, f"c{index}"))
        result = waiting[0][1] if waiting else "1'b0"
        lines.append(f"assign p[{column}] = {result};")
    return "\n".join(lines)
