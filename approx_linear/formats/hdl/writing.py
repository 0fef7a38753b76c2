"""A netlist of gates as Verilog."""

from approx_linear.formats.codes import Signs
from approx_linear.formats.hdl.netlist import Net, Netlist
from approx_linear.formats.rtl import Rtl


def from_netlist(netlist: Netlist, signs: Signs, summary: str, format: str | None = None) -> Rtl:
    values: dict[Net, str] = dict.fromkeys(netlist.undefined, "1'b0") | {"0": "1'b0", "1": "1'b1"}
    for operand, nets in ("x", netlist.x), ("w", netlist.w):
        values |= {net: f"{operand}[{bit}]" for bit, net in enumerate(nets)}
    lines: list[str] = []
    for net, (a, *b) in netlist.gates.items():
        values[net] = f"n{len(lines)}" if b else f"~{values[a]}".removeprefix("~~")
        if b:
            lines.append(f"wire {values[net]} = {values[a]} & {values[b[0]]};")
    lines += (f"assign p[{bit}] = {values[net]};" for bit, net in enumerate(netlist.product))
    bits = len(netlist.x), len(netlist.w)
    return Rtl(bits, signs, len(netlist.product), "\n".join(lines), summary, format=format)
