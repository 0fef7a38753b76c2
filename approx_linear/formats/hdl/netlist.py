"""A combinational circuit of AND and NOT gates, simulated on 64 pairs of operands to a word."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.codes import Signs
from approx_linear.formats.hdl.gates import Gates
from approx_linear.formats.hdl.gates import Net as Net
from approx_linear.formats.wiring import Wiring

MAX_PRODUCT_BITS = 64

_PAIRS_AT_ONCE = 1 << 19
_BITS_AT_ONCE = 1 << 30  # Of all gates together.
_ONES = ~np.uint64(0)


class Netlist:
    """The gates between two operands and a product, each with its least significant bit first."""

    def __init__(self, gates: Gates, x: list[Net], w: list[Net], product: list[Net]) -> None:
        self._all = gates
        self.x, self.w, self.product = x, w, product
        used, waiting = {*product}, [*product]
        while waiting:
            new = [net for net in gates.inputs.get(waiting.pop(), ()) if net not in used]
            used.update(new)
            waiting += new
        self.gates = {net: gates.inputs[net] for net in sorted(used & gates.inputs.keys())}
        """Each gate's inputs by its output, in an order of evaluation. One input makes a NOT."""
        self.undefined = {n: gates.undefined[n] for n in sorted(used & gates.undefined.keys())}
        """The wires without a known value, and why. They count as 0."""

    def __call__(self, x: NDArray[np.int64], w: NDArray[np.int64]) -> NDArray[np.int64]:
        """The output's bit pattern for every x with every w, as [x, w]. An unknown one raises."""
        pairs = min(_PAIRS_AT_ONCE, _BITS_AT_ONCE // (1 + len(self.gates)))
        rows = max(1, pairs // len(w))
        return np.concatenate([self._block(x[at : at + rows], w) for at in range(0, len(x), rows)])

    def with_product(self, product: list[Net]) -> "Netlist":
        return Netlist(self._all, self.x, self.w, product)

    def rewired(self, wiring: Wiring, bits: tuple[int, int], signs: Signs) -> "Netlist":
        """The circuit for two's complement operands of these widths, which may be narrower."""
        if wiring == Wiring() and bits == (len(self.x), len(self.w)):
            return self
        gates = self._all
        x, w = ([gates.wire() for _ in range(width)] for width in bits)
        values: dict[Net, Net] = {}
        for port, code, signed in zip((self.x, self.w), (x, w), signs, strict=True):
            spare = len(port) - len(code)
            nets = [*code, *[code[-1] if signed else "0"] * spare]
            if wiring.is_sign_magnitude:
                *size, too_large = gates.negated(nets, code[-1])
                nets = [*(gates.or_(net, too_large) for net in size), code[-1]]
            values |= zip(port, nets[:: -1 if wiring.reverses_operands else 1], strict=True)
        for net, inputs in self.gates.items():
            a, *b = (values.get(pin, pin) for pin in inputs)
            values[net] = gates.and_(a, b[0]) if b else gates.not_(a)
        product = [values.get(net, net) for net in self.product][: wiring.product_bits]
        product = product[:: -1 if wiring.reverses_product else 1]
        if wiring.is_sign_magnitude:
            product = gates.negated([*product[:-1], "0"], product[-1])
        product = [*"0" * wiring.shift, *product[max(-wiring.shift, 0) :]]
        return Netlist(gates, x, w, product[:MAX_PRODUCT_BITS] or ["0"])

    def as_c(self, name: str, signed: bool) -> str:
        """A C function of the two inputs' bit patterns. With `signed`, it extends the sign."""
        # Only bit 0 of a variable counts, so that a gate is one operation.
        values = dict.fromkeys(self.undefined, "0") | {"0": "0", "1": "1"}
        for operand, nets in ("x", self.x), ("w", self.w):
            values |= {net: f"({operand} >> {bit})" for bit, net in enumerate(nets)}
        lines = []
        for index, (net, (a, *b)) in enumerate(self.gates.items()):
            values[net] = f"n{index}" if b else f"~{values[a]}"
            if b:
                lines.append(f"const uint32_t n{index} = {values[a]} & {values[b[0]]};")
        bits = (f"(uint64_t)({values[net]} & 1) << {bit}" for bit, net in enumerate(self.product))
        unused = 64 - len(self.product) if signed else 0
        lines.append(f"return (int64_t)(({' | '.join(bits)}) << {unused}) >> {unused};")
        return "\n".join([f"int64_t {name}(uint32_t x, uint32_t w) {{", *lines, "}"])

    def assumption(self, x: NDArray[np.int64], w: NDArray[np.int64]) -> str | None:
        """Why a simulator would show one of these products as x, though hardware gives a value."""
        wires = [net for net in self.undefined if net in self._all.tolerated]
        return self._dependence(x, w, wires, self._simulate(x, w, {})) if wires else None

    def _block(self, x: NDArray[np.int64], w: NDArray[np.int64]) -> NDArray[np.int64]:
        products = self._simulate(x, w, {})
        wires = [net for net in self.undefined if net not in self._all.tolerated]
        if wires and (problem := self._dependence(x, w, wires, products)):
            raise ValueError(problem)
        return products

    def _dependence(
        self,
        x: NDArray[np.int64],
        w: NDArray[np.int64],
        wires: list[Net],
        products: NDArray[np.int64],
    ) -> str | None:
        random = np.random.default_rng(0).integers(1 << 64, size=len(wires), dtype="u8")
        for words in [_ONES] * len(wires), random:
            unknown = dict(zip(wires, words, strict=True))
            if (self._simulate(x, w, unknown) != products).any():
                return self._blame(x, w, unknown, products)
        return None

    def _blame(
        self,
        x: NDArray[np.int64],
        w: NDArray[np.int64],
        unknown: Mapping[Net, Any],
        products: NDArray[np.int64],
    ) -> str:
        """Finds by bisection an unknown wire whose value changes a product."""
        items = list(unknown.items())
        same, different = 0, len(items)
        while different - same > 1:
            middle = (same + different) // 2
            changes = (self._simulate(x, w, dict(items[:middle])) != products).any()
            same, different = (same, middle) if changes else (middle, different)
        row, column = np.argwhere(self._simulate(x, w, dict(items[:different])) != products)[0]
        codes = int(x[row]) % (1 << len(self.x)), int(w[column]) % (1 << len(self.w))
        return (
            f"the output is undefined for the inputs {codes[0]} and {codes[1]}: "
            + self.undefined[items[same][0]]
        )

    def _simulate(
        self, x: NDArray[np.int64], w: NDArray[np.int64], unknown: Mapping[Net, Any]
    ) -> NDArray[np.int64]:
        padded = np.pad(w, (0, -len(w) % 64))
        values: dict[Net, Any] = dict.fromkeys(self.undefined, np.uint64(0))
        values |= {"0": np.uint64(0), "1": _ONES, **unknown}
        for bit, net in enumerate(self.x):
            values[net] = (-(x[:, None] >> bit & 1)).view(np.uint64)
        for bit, net in enumerate(self.w):
            values[net] = np.packbits(padded >> bit & 1).view(np.uint64)
        for net, (a, *b) in self.gates.items():
            values[net] = values[a] & values[b[0]] if b else ~values[a]
        products = np.zeros((len(x), len(padded)), np.int64)
        words = np.empty((len(x), len(padded) // 64), np.uint64)
        for bit, net in enumerate(self.product):
            words[:] = values[net]
            products |= np.unpackbits(words.view(np.uint8), axis=1).astype(np.int64) << bit
        return products[:, : len(w)]
