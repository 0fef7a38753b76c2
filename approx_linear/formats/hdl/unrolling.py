"""A module's outputs once its inputs have been held for long enough, as gates without state.

The module is stepped through time on wires rather than on values. A pipeline's registers then come
to hold the same wires in each step, and a counter's hold constants. Whatever a simulator would show
as x becomes an unknown wire, which is an error only for operands whose product depends on it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from approx_linear.formats.hdl import words
from approx_linear.formats.hdl.gates import Gates, Net
from approx_linear.formats.hdl.storage import Storage
from approx_linear.toolchain.yosys import BUFFER, WORD_CELLS, Module

Waveform = Sequence[Net]
"""An input's wire in each clock cycle. The last one stays."""

Driver = tuple[Callable[..., Net], list[Net]]
"""A method of `Gates`, and the wires that it takes."""

MAX_CYCLES = 100
_MAX_PASSES = 16  # Over a loop of gates, which may be no loop for any one value of the inputs.
_MAX_DELTAS = 8  # In which registers clock or reset one another, after one edge.
_CELLS: dict[str, tuple[str, Callable[..., Net]]] = {
    BUFFER: ("A", lambda _, a: a),
    "$_BUF_": ("A", lambda _, a: a),
    "$_NOT_": ("A", Gates.not_),
    "$_AND_": ("AB", Gates.and_),
    "$_OR_": ("AB", Gates.or_),
    "$_XOR_": ("AB", Gates.xor),
    "$_XNOR_": ("AB", lambda gates, a, b: gates.not_(gates.xor(a, b))),
    "$_MUX_": ("ABS", Gates.mux),
}
_UNKNOWN_CONSTANT = "it depends on an x or z, or on an index out of range; assign a value there"


class Unrolling:
    """The logic that some wires of a flat module depend on."""

    def __init__(self, module: Module, outputs: Sequence[Net], gates: Gates) -> None:
        self._gates = gates
        self._names: dict[Net, str] = {}
        self._initial: dict[Net, Net] = {}
        for name, wire in module["netnames"].items():
            if not wire["hide_name"]:
                self._names |= dict.fromkeys(wire["bits"], f"the wire {name}")
            values = reversed(str(wire["attributes"].get("init", "")))
            self._initial |= {n: v for n, v in zip(wire["bits"], values, strict=False) if v in "01"}
        self._drivers = _drivers(module)
        self._fixed: dict[Net, Net] = {"0": "0", "1": "1"}
        """The values that no step changes."""
        self._order: list[tuple[Net, list[Driver]]] = []
        self._registers: dict[Net, Storage] = {}
        self._latches: dict[Net, Net] = {}
        """For each one's output, a wire that stands for the value that it holds."""
        self._loops: set[Net] = set()
        self._words: dict[int, tuple[Callable[[tuple[Net, ...]], list[Net]], list[Net]]] = {}
        self._outputs = [self._pin(net) for net in outputs]
        self._sort()

    @property
    def has_storage(self) -> bool:
        return bool(self._registers or self._latches)

    def settle(self, inputs: Mapping[Net, Waveform], clocks: Sequence[Net]) -> list[Net]:
        state = self._at_power_up()
        clock_levels: dict[Net, Net] = {}
        last_change = max(map(len, inputs.values())) - 1
        seen: dict[tuple[Net, ...], int] = {}
        history: list[list[Net]] = []
        for cycle in range(MAX_CYCLES):
            given = {net: wave[min(cycle, len(wave) - 1)] for net, wave in inputs.items()}
            for level in "01" if clocks else "0":
                values = self._react(state, clock_levels, given | dict.fromkeys(clocks, level))
            history.append([values[net] for net in self._outputs])
            if cycle < last_change:
                continue
            if not clocks:
                return history[-1]
            if (first := seen.setdefault(tuple(state.values()), cycle)) < cycle:
                break
        else:
            first = MAX_CYCLES * 3 // 4
        reason = (
            f"it still changes after {len(history)} clock cycles with the operands held; give "
            "the control inputs a value for each cycle, as in tie={'start': [0, 1, 0]}"
        )
        return [self._gates.agreed(nets, reason) for nets in zip(*history[first:], strict=True)]

    def _at_power_up(self) -> dict[Net, Net]:
        def value(net: Net, reason: str) -> Net:
            return self._initial.get(net) or self._gates.unknown(f"{self._name(net)} {reason}")

        latch = "is a latch that keeps an earlier value; assign it on every path"
        register = "is a register that keeps its value from power-up; reset it or load it"
        return {
            **{
                net: value(net, "depends on itself; a combinational circuit has no loop")
                for net in self._loops
            },
            **{net: value(net, register) for net in self._registers},
            **{held: value(net, latch) for net, held in self._latches.items()},
        }

    def _react(
        self, state: dict[Net, Net], clock_levels: dict[Net, Net], inputs: dict[Net, Net]
    ) -> dict[Net, Net]:
        """Every wire after the inputs change. It brings `state` and `clock_levels` up to date.

        As in a simulator, registers change after all gates have, and may then clock others.
        """
        for _ in range(_MAX_DELTAS):
            values = self._step(state, inputs)
            state |= {net: values[net] for net in self._loops}
            state |= {held: values[net] for net, held in self._latches.items()}
            for net, register in self._registers.items():
                now = {name: values[pin] for name, pin in register.pins.items()}
                state[net] = register.next(
                    self._gates, state[net], now, clock_levels.get(net, now["C"])
                )
                clock_levels[net] = now["C"]
            if all(state[net] == values[net] for net in self._registers):
                break
        return values

    def _step(self, state: dict[Net, Net], inputs: dict[Net, Net]) -> dict[Net, Net]:
        gates = self._gates
        values = self._fixed | state | inputs
        for _ in range(1 + min(len(self._loops), _MAX_PASSES)):
            before = [values[net] for net in self._loops]
            for net, drivers in self._order:
                found = [gate(gates, *map(values.__getitem__, pins)) for gate, pins in drivers]
                if net in inputs:
                    found.append(inputs[net])
                if len(found) > 1:
                    reason = f"{self._name(net)} has several drivers that differ; assign it once"
                    found = [gates.agreed(found, reason)]
                values[net] = found[0]
            if before == [values[net] for net in self._loops]:
                break
        return values

    def _sort(self) -> None:
        """Orders the gates depth first, with a stack of its own since chains are long."""
        entered: dict[Net, list[Driver]] = {}
        done: set[Net] = set()
        roots = list(self._outputs)
        for root in roots:
            stack = [(root, False)]
            while stack:
                net, is_leaving = stack.pop()
                if is_leaving:
                    done.add(net)
                    self._order.append((net, entered[net]))
                elif net in entered:
                    if net not in done:
                        self._loops.add(net)
                elif drivers := self._enter(net, roots):
                    entered[net] = drivers
                    stack.append((net, True))
                    stack += ((pin, False) for _, pins in drivers for pin in pins)

    def _enter(self, net: Net, roots: list[Net]) -> list[Driver]:
        """The gates that drive a wire. One without any becomes a register or an unknown."""
        if net in self._fixed or net in self._registers:
            return []
        cells = self._drivers.get(net, [])
        drivers = []
        for cell in cells:
            if (storage := Storage.of(cell)) and len(cells) == 1:
                pins = {name: self._pin(pin) for name, pin in storage.pins.items()}
                return self._store(net, storage._replace(pins=pins), roots)
            if cell["type"] in WORD_CELLS:
                drivers.append(self._bit_of_word(cell, net))
                continue
            if cell["type"] not in _CELLS:
                reason = f"comes from a {cell['type']} cell, which has no gates; write it otherwise"
                if len(cells) > 1:
                    reason = "has several drivers; assign it in one block"
                self._fixed[net] = self._gates.unknown(f"{self._name(net)} {reason}")
                return []
            names, gate = _CELLS[cell["type"]]
            drivers.append((gate, [self._pin(cell["connections"][name][0]) for name in names]))
        if not drivers:
            self._fixed[net] = self._gates.unknown(f"nothing drives {self._name(net)}; assign it")
        return drivers

    def _store(self, net: Net, storage: Storage, roots: list[Net]) -> list[Driver]:
        """A register cuts the logic, and a latch is a gate that also takes its earlier value."""
        if storage.clock is not None:
            self._registers[net] = storage
            roots += storage.pins.values()
            return []

        def latch(gates: Gates, held: Net, *now: Net) -> Net:
            return storage.next(gates, held, dict(zip(storage.pins, now, strict=True)))

        self._latches[net] = held = f"held{net}"
        self._fixed[held] = "0"  # The state takes its place.
        return [(latch, [held, *storage.pins.values()])]

    def _bit_of_word(self, cell: Any, net: Net) -> Driver:
        ports = cell["connections"]
        if id(cell) not in self._words:
            compute = functools.cache(functools.partial(words.compute, self._gates, cell))
            self._words[id(cell)] = compute, [self._pin(pin) for pin in ports["A"] + ports["B"]]
        (word, pins), bit = self._words[id(cell)], ports["Y"].index(net)
        return lambda _, *inputs: word(inputs)[bit], pins

    def _pin(self, net: Net) -> Net:
        """Each x or z is a wire of its own, so that two do not cancel."""
        if net not in ("x", "z"):
            return net
        name = f"{net}{len(self._fixed)}"
        self._fixed[name] = self._gates.unknown(_UNKNOWN_CONSTANT)
        return name

    def _name(self, net: Net) -> str:
        return self._names.get(net, "a wire without a name")


def _drivers(module: Module) -> dict[Net, list[Any]]:
    """Of several drivers, one that passes on a floating wire is none."""
    drivers: dict[Net, list[Any]] = {}
    for cell in module["cells"].values():
        for port, nets in cell["connections"].items():
            if cell.get("port_directions", {}).get(port, port) not in ("input", "A"):
                for net in nets:
                    drivers.setdefault(net, []).append(cell)
    driven = {"0", "1", "x", *drivers}
    driven.update(*(p["bits"] for p in module["ports"].values() if p["direction"] == "input"))
    for cells in drivers.values():
        if len(cells) > 1:
            cells[:] = (
                c for c in cells if c["type"] != BUFFER or c["connections"]["A"][0] in driven
            )
    return drivers
