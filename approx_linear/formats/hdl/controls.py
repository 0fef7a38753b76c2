"""Drives the inputs that are no operands: constants, clocks, resets and enables."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from approx_linear.formats.hdl.gates import Gates, Net
from approx_linear.formats.hdl.netlist import Netlist
from approx_linear.formats.hdl.ports import Bus, Ports
from approx_linear.formats.hdl.storage import Storage
from approx_linear.formats.hdl.unrolling import Unrolling, Waveform
from approx_linear.toolchain.yosys import Module

Tie = Mapping[str, Sequence[int]]
"""Inputs' values in each clock cycle. The last one stays."""

_CLOCK = re.compile(r"(?i)(?:\w+_|[a-z])?(?:clk|clock|ck)(?:_?(?:i|in|\d+))?")
# The waveforms to try, by an input's name. Which one makes the circuit multiply is then observed.
_TRIED = {
    r"(?i).*(?:rst|reset|clr|clear).*": ([1, 1, 0], [0, 0, 1]),
    r"(?i)(?:\w+_)?(?:start|load|ld|go)(?:_\w+)?": ([0, 0, 0, 1, 0], [1]),
    r"(?i)(?:\w+_)?(?:en|ena|enable|ce|valid|ready)(?:_\w+)?": ([1], [0]),
}
_MAX_TRIED = 4
_SAMPLE_SIDE = 32


def tied_nets(ports: Ports, tie: Tie) -> dict[Net, Waveform]:
    waves: dict[Net, Waveform] = {}
    for name, values in tie.items():
        if not (bus := ports.find(name, "input")):
            raise ValueError(f"tie names {name!r}, but {ports}; name one of the inputs")
        width = len(bus.nets)
        if not all(-(1 << width - 1) <= value < 1 << width for value in values):
            raise ValueError(f"tie gives {name} {values}, but it has {width} bits; pass less")
        waves |= {n: [str(v >> bit & 1) for v in values] for bit, n in enumerate(bus.nets)}
    return waves


def clock_nets(module: Module, ports: Ports) -> list[Net]:
    """The inputs that clock a register, and those named so, which may do it through a gate."""
    clocking = {found.clock for found in map(Storage.of, module["cells"].values()) if found}
    single = (bus for bus in ports.inputs if len(bus.nets) == 1)
    return [bus.nets[0] for bus in single if bus.nets[0] in clocking or _CLOCK.fullmatch(bus.name)]


def drive(module: Module, x: Bus, w: Bus, result: Sequence[Net], tie: Tie) -> Netlist:
    """The circuit between two operands and some output bits."""
    ports, gates = Ports(module), Gates()
    logic = Unrolling(module, result, gates)
    operands = [[gates.wire() for _ in bus.nets] for bus in (x, w)]
    waves = tied_nets(ports, tie)
    if waves.keys() & {*x.nets, *w.nets}:
        raise ValueError(
            f"tie names a part of {x.name} or {w.name}; leave that out of tie or ports"
        )
    waves |= {
        net: [new] for net, new in zip(x.nets + w.nets, itertools.chain(*operands), strict=True)
    }
    clocks = [net for net in clock_nets(module, ports) if logic.has_storage and net not in waves]
    others = [bus for bus in ports.inputs if not {*bus.nets} <= {*waves, *clocks}]
    for bus in others:
        reason = (
            f"it depends on the input {bus.name} as well as on {x.name} and {w.name}; give that a "
            f"value, as in tie={{{bus.name!r}: 0}}, or name other operands in ports="
        )
        waves |= {net: [gates.unknown(reason)] for net in bus.nets if net not in waves}

    def netlist(controls: Tie) -> Netlist:
        settled = logic.settle(waves | tied_nets(ports, controls), clocks)
        return Netlist(gates, operands[0], operands[1], settled)

    tried = {
        bus.name: choices
        for pattern, choices in reversed(_TRIED.items())
        for bus in others
        if len(bus.nets) == 1 and re.fullmatch(pattern, bus.name)
    }
    if not 0 < len(tried) <= _MAX_TRIED:
        return netlist({})
    settings = [dict(zip(tried, row, strict=True)) for row in itertools.product(*tried.values())]
    return _the_one_that_multiplies(settings, [netlist(setting) for setting in settings])


def _the_one_that_multiplies(settings: Sequence[Tie], netlists: list[Netlist]) -> Netlist:
    """In reset or disabled, a circuit's output is constant or undefined."""
    random = np.random.default_rng(0)
    x, w = (random.integers(1 << 62, size=_SAMPLE_SIDE) for _ in "xw")
    outcomes: dict[bytes, tuple[Tie, Netlist]] = {}
    errors = []
    for setting, netlist in zip(settings, netlists, strict=True):
        try:
            products = netlist(x, w)
        except ValueError as error:
            errors.append(error)
            continue
        if np.ptp(products, axis=0).any() and np.ptp(products, axis=1).any():
            outcomes.setdefault(products.tobytes(), (setting, netlist))
    if len(outcomes) > 1:
        listed = " or ".join(f"tie={setting}" for setting, _ in outcomes.values())
        raise ValueError(f"its output depends on {', '.join(settings[0])}; pass {listed}")
    if not outcomes and errors:
        raise next((error for error in errors if "on the input" in str(error)), errors[0])
    return next((netlist for _, netlist in outcomes.values()), netlists[0])
