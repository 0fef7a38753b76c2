"""Which of a module's ports are the operands and the result."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from approx_linear.formats.codes import MIN_BITS
from approx_linear.formats.hdl.gates import Net
from approx_linear.toolchain.yosys import Module

_INDEXED = re.compile(r"\\?(.*?)[\[(<_]*(\d+)[\])>_]?")
_SELECTION = re.compile(r"(.+)\[(\d+)(?::(\d+))?\]")
_MAX_JOINED = 3


class Bus(NamedTuple):
    name: str
    nets: list[Net]
    """The least significant first."""
    signed: bool = False
    indices: Sequence[int] = ()
    """What the source calls each bit."""


def split_index(name: str) -> tuple[str, int | None]:
    """The stem and the number of a name such as `a[3]`, `a_3` or `a3`."""
    found = _INDEXED.fullmatch(name)
    return (found[1], int(found[2])) if found else (name, None)


class Ports:
    """A module's ports, in which single bits with one stem and running numbers make a bus."""

    def __init__(self, module: Module) -> None:
        self._declared = {
            "input": _declared(module, "input"),
            "output": _declared(module, "output"),
        }
        self.inputs, self.outputs = map(_grouped, self._declared.values())

    def __str__(self) -> str:
        inputs, outputs = (", ".join(b.name for b in side) for side in (self.inputs, self.outputs))
        return f"its inputs are {inputs} and its outputs are {outputs}"

    def find(self, text: str, direction: str) -> Bus | None:
        """A port, a part such as `p[7:0]`, or several of those joined as in `{hi, lo}`."""
        buses = (
            *(self.inputs if direction == "input" else self.outputs),
            *self._declared[direction],
        )
        named = {bus.name: bus for bus in buses}
        if text in named:
            return named[text]
        if text.startswith("{") and text.endswith("}"):
            parts = [self.find(part.strip(), direction) for part in text[1:-1].split(",")]
            nets = [net for part in reversed(parts) if part for net in part.nets]
            return Bus(text, nets) if all(parts) else None
        if (selection := _SELECTION.fullmatch(text)) and (bus := named.get(selection[1])):
            high, low = int(selection[2]), int(selection[3] or selection[2])
            if high in bus.indices and low in bus.indices:
                step = 1 if high >= low else -1
                chosen = range(low, high + step, step)
                return Bus(text, [bus.nets[bus.indices.index(i)] for i in chosen], bus.signed)
        return None

    def operands(self, taken: Collection[Net], x_bits: int | None) -> tuple[Bus, Bus] | None:
        """The two widest inputs, or if that is a tie the first two. Without two, all the input bits
        are cut in two."""
        free = [bus for bus in self.inputs if not {*bus.nets} <= {*taken}]
        buses = [bus for bus in free if len(bus.nets) >= MIN_BITS]
        widths = sorted(len(bus.nets) for bus in buses)
        if len(buses) > 1:
            x, w, *others = (bus for bus in buses if len(bus.nets) >= widths[-2])
            return (buses[0], buses[1]) if others else (x, w)
        nets = [net for bus in buses or free for net in bus.nets]
        if len(nets) < 2 * MIN_BITS or (len(nets) % 2 and x_bits is None):
            return None
        cut = x_bits or len(nets) // 2
        return Bus("the first inputs", nets[:cut]), Bus("the last inputs", nets[cut:])

    def result(self) -> Bus | None:
        """The only output of several bits. Without any, all the output bits in their order."""
        buses = [bus for bus in self.outputs if len(bus.nets) >= MIN_BITS]
        if not buses and self.outputs:
            return _joined(self.outputs[::-1])
        return buses[0] if len(buses) == 1 else None

    def possible_results(self) -> list[Bus]:
        """Each output, and the ways to join a few."""
        counts = range(2, _MAX_JOINED + 1) if len(self.outputs) <= _MAX_JOINED + 1 else ()
        orders = (order for n in counts for order in itertools.permutations(self.outputs, n))
        return [bus for bus in (*self.outputs, *map(_joined, orders)) if len(bus.nets) >= MIN_BITS]


def _joined(buses: Sequence[Bus]) -> Bus:
    name = f"{{{', '.join(bus.name for bus in buses)}}}"
    return Bus(name, [net for bus in reversed(buses) for net in bus.nets])


def _declared(module: Module, direction: str) -> list[Bus]:
    buses = []
    for name, port in module["ports"].items():
        if (port["direction"] == "input") == (direction == "input"):
            indices = range(port.get("offset", 0), port.get("offset", 0) + len(port["bits"]))
            step = -1 if port.get("upto") else 1
            buses.append(Bus(name, port["bits"], bool(port.get("signed")), indices[::step]))
    return buses


def _grouped(ports: list[Bus]) -> list[Bus]:
    groups: dict[str, dict[int, Bus]] = {}
    for port in ports:
        stem, index = split_index(port.name)
        if len(port.nets) == 1 and index is not None:
            groups.setdefault(stem, {})[index] = port
    buses: dict[str, Bus] = {}
    for stem, members in groups.items():
        indices = sorted(members)
        is_free = all(port.name != stem for port in ports)
        if is_free and MIN_BITS <= len(indices) == indices[-1] - indices[0] + 1:
            bus = Bus(stem, [members[index].nets[0] for index in indices], False, indices)
            buses |= {member.name: bus for member in members.values()}
    found = (buses.get(port.name, port) for port in ports)
    return list({bus.name: bus for bus in found}.values())
