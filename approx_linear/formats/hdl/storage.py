"""Yosys's flip-flops and latches of one bit."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from approx_linear.formats.hdl.gates import Gates, Net

# A type such as $_DFF_PN0_ lists the active level of these pins, and then any value of reset.
_PINS = {"DFF": "CR", "DFFSR": "CSR", "ALDFF": "CL", "DLATCH": "ER", "DLATCHSR": "ESR", "SR": "SR"}
_TYPE = re.compile(rf"\$_({'|'.join(_PINS)})_([NP]+)([01]?)_")


class Storage(NamedTuple):
    pins: dict[str, Net]
    levels: dict[str, str]
    reset_value: Net

    @staticmethod
    def of(cell: Any) -> "Storage | None":
        if not (found := _TYPE.fullmatch(cell["type"])):
            return None
        pins = {name: nets[0] for name, nets in cell["connections"].items() if name != "Q"}
        return Storage(pins, dict(zip(_PINS[found[1]], found[2], strict=False)), found[3] or "0")

    @property
    def clock(self) -> Net | None:
        """A latch has none."""
        return self.pins.get("C")

    def next(self, gates: Gates, held: Net, now: Mapping[str, Net], clock_before: Net = "0") -> Net:
        """Its value, given the one that it held and those at its pins."""

        def active(pin: str, value: Net) -> Net:
            return value if self.levels[pin] == "P" else gates.not_(value)

        loads = {"C": "D", "E": "D", "L": "AD"}
        for pin in self.levels:
            when = active(pin, now[pin])
            if pin == "C":
                when = gates.and_(when, gates.not_(active(pin, clock_before)))
            value = now[loads[pin]] if pin in loads else "1" if pin == "S" else self.reset_value
            held = gates.mux(held, value, when)
        return held
