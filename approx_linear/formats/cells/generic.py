"""A small library of static CMOS cells in relative units, from the method of logical effort.

Capacitances are those of an inverter's input, with PMOS twice as wide as NMOS. Every cell drives as
strongly as that inverter, so its delay is its own capacitance plus its load, and an inverter with a
fan-out of four takes 5.
"""

import re

from approx_linear.formats.cells.library import Arc, Cell, Library, Lookup
from approx_linear.formats.cells.logic import truth_table

_FO4 = 5
_NAND2_TRANSISTORS = 4

# Function, transistors, the capacitance of each input, and that of the nodes inside and the output.
_CELLS = {
    "INV": ("!A", 2, (1,), 1),
    "NAND2": ("!(A B)", 4, (4 / 3, 4 / 3), 2),
    "NAND3": ("!(A B C)", 6, (5 / 3, 5 / 3, 5 / 3), 3),
    "NOR2": ("!(A + B)", 4, (5 / 3, 5 / 3), 2),
    "NOR3": ("!(A + B + C)", 6, (7 / 3, 7 / 3, 7 / 3), 3),
    "AND2": ("A B", 6, (4 / 3, 4 / 3), 4),
    "OR2": ("A + B", 6, (5 / 3, 5 / 3), 4),
    "AOI21": ("!(A B + C)", 6, (2, 2, 5 / 3), 7 / 3),
    "OAI21": ("!((A + B) C)", 6, (2, 2, 4 / 3), 8 / 3),
    "AOI22": ("!(A B + C D)", 8, (2, 2, 2, 2), 4),
    "OAI22": ("!((A + B) (C + D))", 8, (2, 2, 2, 2), 4),
    "XOR2": ("A ^ B", 10, (11 / 3, 11 / 3), 6),  # A NOR2 into an AOI21.
    "XNOR2": ("!(A ^ B)", 10, (10 / 3, 10 / 3), 6),  # A NAND2 into an OAI21.
    "MUXI2": ("!(A !C + B C)", 10, (2, 2, 3), 5),
    "MAJI3": ("!(A B + C (A + B))", 10, (4, 4, 2), 4),  # A mirror adder's carry.
}


def _cell(name: str, function: str, transistors: int, loads: tuple[float, ...], own: float) -> Cell:
    pins = sorted(set(re.findall("[A-D]", function)))
    delay = Lookup([0], [0, 1], [[own / _FO4, (own + 1) / _FO4]])
    no_slew = Lookup([0], [0], [[0]])
    return Cell(
        name,
        transistors / _NAND2_TRANSISTORS,
        dict(zip(pins, loads, strict=True)),
        truth_table(function, pins),
        [Arc(pin, rises, delay, no_slew) for pin in pins for rises in (True, False)],
        [Lookup([0], [0], [[own / 2]])],
    )


GENERIC = Library(
    "generic cells",
    {name: _cell(name, *figures) for name, figures in _CELLS.items()},
    {"area": "GE", "delay": "FO4", "energy": "CV2"},
    voltage=1.0,
)
