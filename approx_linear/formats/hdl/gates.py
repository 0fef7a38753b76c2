"""Builds circuits of AND and NOT gates, in which equal gates are one and constants vanish."""

import itertools
from collections.abc import Sequence

Net = int | str
"""A wire's number, or one of the constants "0" and "1". Yosys's also have "x" and "z"."""

_OPPOSITE: dict[Net, Net] = {"0": "1", "1": "0"}


class Gates:
    def __init__(self) -> None:
        self.inputs: dict[Net, tuple[Net, ...]] = {}
        """Each gate's inputs by its output, in an order of evaluation. One input makes a NOT."""
        self.undefined: dict[Net, str] = {}
        """The wires that have no known value, each with the reason and the remedy."""
        self.tolerated: set[Net] = set()
        """Those of them that hardware makes 0, and only a simulator shows as x."""
        self._opposite = dict(_OPPOSITE)
        self._ands: dict[tuple[Net, Net], Net] = {}
        self._numbers = itertools.count()

    def wire(self) -> Net:
        return next(self._numbers)

    def unknown(self, reason: str) -> Net:
        self.undefined[net := self.wire()] = reason
        return net

    def assumed(self, reason: str) -> Net:
        self.tolerated.add(net := self.unknown(reason))
        return net

    def not_(self, a: Net) -> Net:
        if a not in self._opposite:
            self.inputs[net := self.wire()] = (a,)
            self._opposite |= {a: net, net: a}
        return self._opposite[a]

    def and_(self, a: Net, b: Net) -> Net:
        if a == "0" or b == "0" or self._opposite.get(a) == b:
            return "0"
        if a == "1" or b == "1" or a == b:
            return b if a == "1" else a
        pair = (a, b) if int(a) < int(b) else (b, a)
        if pair not in self._ands:
            self._ands[pair] = net = self.wire()
            self.inputs[net] = pair
        return self._ands[pair]

    def or_(self, a: Net, b: Net) -> Net:
        return self.not_(self.and_(self.not_(a), self.not_(b)))

    def xor(self, a: Net, b: Net) -> Net:
        return self.mux(b, self.not_(b), a)

    def mux(self, low: Net, high: Net, select: Net) -> Net:
        if low == high:
            return low
        return self.or_(self.and_(select, high), self.and_(self.not_(select), low))

    def agreed(self, nets: Sequence[Net], reason: str) -> Net:
        """The value of the wires where all have the same, and elsewhere an unknown one."""
        value, *others = dict.fromkeys(nets)
        for other in others:
            value = self.mux(value, other, self.unknown(reason))
        return value

    def negated(self, number: Sequence[Net], when: Net) -> list[Net]:
        """Two's complement flips the bits above the lowest 1."""
        shifted: list[Net] = ["0", *number]
        below = itertools.accumulate(shifted, self.or_)
        return [self.xor(a, self.and_(when, b)) for a, b in zip(number, below, strict=False)]
