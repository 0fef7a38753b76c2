"""Maps a Verilog module to standard cells with Yosys and ABC."""

import json

from approx_linear.toolchain import yosys

TOP = "circuit"

# Restructuring first, and mapping twice, makes the area depend less on how a circuit was written.
_ABC = "strash; dc2; resub -K 8 -N 2; dc2; dch; amap -m; strash; dch; amap -m\n"
_SCRIPT = (
    f"read_verilog design.v; hierarchy -check -top {TOP}; proc; flatten; opt_expr; opt_clean; "
    "wreduce; alumacc; techmap; opt -fast; abc -genlib cells.genlib -script map.abc; "
    "opt_clean -purge; write_json result"
)


def map_to_cells(verilog: str, genlib: str, name: str, timeout: float) -> tuple[yosys.Module, str]:
    """The netlist of least area that ABC finds for the module `TOP`, and Yosys's version."""
    files = {"design.v": verilog, "cells.genlib": genlib, "map.abc": _ABC}
    found = json.loads(yosys.run(_SCRIPT, files, f"synthesising {name}", timeout))
    return found["modules"][TOP], found["creator"].partition(" (")[0]
