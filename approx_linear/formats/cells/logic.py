"""A cell's function as a truth table in one integer: bit i is the output for the inputs i."""

import re
from collections.abc import Sequence


def truth_table(function: str, pins: Sequence[str]) -> int:
    """Reads Liberty's notation, in which NOT binds before XOR, XOR before AND, AND before OR."""
    rows = range(1 << len(pins))
    ones = (1 << len(rows)) - 1
    values = {pin: sum((row >> i & 1) << row for row in rows) for i, pin in enumerate(pins)}
    values |= {"0": 0, "1": ones}
    tokens = ["", *re.findall(r"[\w\[\]]+|\S", function)[::-1]]

    def accept(*symbols: str) -> bool:
        return tokens[-1] in symbols and bool(tokens.pop())

    def operand() -> int:
        if accept("!"):
            return ones ^ operand()
        if accept("("):
            value = disjunction()
            if not accept(")"):
                raise ValueError(f"the function {function!r} lacks a closing bracket")
        elif tokens[-1] in values:
            value = values[tokens.pop()]
        else:
            raise ValueError(f"the function {function!r} has {tokens[-1]!r} in place of an input")
        while accept("'"):
            value ^= ones
        return value

    def parity() -> int:
        value = operand()
        return value ^ parity() if accept("^") else value

    def conjunction() -> int:
        value = parity()
        goes_on = accept("&", "*") or tokens[-1] not in ("", ")", "+", "|")
        return value & conjunction() if goes_on else value

    def disjunction() -> int:
        value = conjunction()
        return value | disjunction() if accept("+", "|") else value

    table = disjunction()
    if tokens[-1]:
        raise ValueError(f"the function {function!r} has a bracket too many")
    return table


def sum_of_minterms(table: int, pins: Sequence[str]) -> str:
    return "+".join(
        "*".join("!" * (~row >> i & 1) + pin for i, pin in enumerate(pins))
        for row in range(1 << len(pins))
        if table >> row & 1
    )


def edges_that_raise(table: int, inputs: int, index: int) -> set[bool]:
    """Holds True if a rise of that input can raise the output, and False if a fall can."""
    rows = (row for row in range(1 << inputs) if table >> row & 1)
    return {bool(row >> index & 1) for row in rows if not table >> (row ^ 1 << index) & 1}


def evaluate(table: int, inputs: Sequence[int], ones: int) -> int:
    """The output for many cases at once, each a bit of the integers. `ones` has them all set."""
    if not inputs:
        return ones if table else 0
    high, low = divmod(table, 1 << (1 << len(inputs) - 1))
    if_low = evaluate(low, inputs[:-1], ones)
    if high == low:
        return if_low
    return if_low ^ (inputs[-1] & (if_low ^ evaluate(high, inputs[:-1], ones)))
