"""A combinational circuit of AND and NOT gates, simulated on 64 pairs of operands to a word."""

import graphlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx_linear.toolchain.yosys import Module

Net = int | str
"""A wire's number, or one of the constants "0", "1", "x" and "z"."""

_PAIRS_AT_ONCE = 1 << 19
_ONES = ~np.uint64(0)


class Netlist:
    """The gates between two input ports and one output port of a flattened module."""

    def __init__(self, module: Module, x: str, w: str, product: str) -> None:
        ports = module["ports"]
        self.x: list[Net] = ports[x]["bits"]
        self.w: list[Net] = ports[w]["bits"]
        self.product: list[Net] = ports[product]["bits"]
        self.gates = _gates_before(self.product, module)
        """Each gate's inputs by its output, in an order of evaluation. One input makes a NOT."""
        used = {*self.product, *(net for inputs in self.gates.values() for net in inputs)}
        self.undefined = used - {"0", "1", *self.x, *self.w, *self.gates}
        for name, port in ports.items():
            if port["direction"] != "output" and self.undefined.intersection(port["bits"]):
                raise ValueError(
                    f"{product} depends on the input {name} as well as on {x} and {w}; wrap the "
                    f"design in a module that ties {name} to a constant"
                )
        if self.gates.keys() & {*self.x, *self.w}:
            raise ValueError(f"the design drives its input {x} or {w}; remove that assignment")

    def __call__(self, x: NDArray[np.int64], w: NDArray[np.int64]) -> NDArray[np.int64]:
        """The output's bit pattern for every x with every w, as [x, w]."""
        rows = max(1, _PAIRS_AT_ONCE // len(w))
        return np.concatenate([self._block(x[at : at + rows], w) for at in range(0, len(x), rows)])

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

    def _block(self, x: NDArray[np.int64], w: NDArray[np.int64]) -> NDArray[np.int64]:
        products = self._simulate(x, w, np.uint64(0))
        if self.undefined and (differ := np.argwhere(products != self._simulate(x, w, _ONES))).size:
            row, column = differ[0]
            raise ValueError(
                f"the output is undefined for the inputs {x[row]} and {w[column]}; drive every "
                "wire that it depends on, and assign no x or z"
            )
        return products

    def _simulate(
        self, x: NDArray[np.int64], w: NDArray[np.int64], undefined: np.uint64
    ) -> NDArray[np.int64]:
        padded = np.pad(w, (0, -len(w) % 64))
        values: dict[Net, Any] = dict.fromkeys(self.undefined, undefined)
        values |= {"0": np.uint64(0), "1": _ONES}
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


def _gates_before(outputs: list[Net], module: Module) -> dict[Net, tuple[Net, ...]]:
    drivers: dict[Net, list[Any]] = {}
    for cell in module["cells"].values():
        for port, nets in cell["connections"].items():
            if cell.get("port_directions", {}).get(port) != "input":
                for net in nets:
                    drivers.setdefault(net, []).append(cell)

    gates: dict[Net, tuple[Net, ...]] = {}
    waiting = list(outputs)
    while waiting:
        if (net := waiting.pop()) in gates or net not in drivers:
            continue
        cell, *others = drivers[net]
        if others or isinstance(net, str):
            raise ValueError(f"{_name(net, module)} has several drivers; assign it once")
        if cell["type"] not in ("$_AND_", "$_NOT_"):
            raise ValueError(
                f"{_name(net, module)} comes from a {cell['type']} cell, so the design is not "
                "combinational; remove its registers, and assign every variable on every path"
            )
        gates[net] = tuple(nets[0] for port, nets in cell["connections"].items() if port != "Y")
        waiting += gates[net]
    try:
        order = list(graphlib.TopologicalSorter(gates).static_order())
    except graphlib.CycleError as error:
        name = min(_name(net, module) for net in error.args[1])
        raise ValueError(f"{name} depends on itself; a multiplier has no feedback") from None
    return {net: gates[net] for net in order if net in gates}


def _name(net: Net, module: Module) -> str:
    wires = module["netnames"].items()
    named = (name for name, wire in wires if net in wire["bits"] and not wire["hide_name"])
    return next((f"the wire {name}" for name in named), "the value of an expression")
