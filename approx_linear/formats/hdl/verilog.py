"""Combinational Verilog designs, read by Yosys."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats import circuits
from approx_linear.formats.c import trials
from approx_linear.formats.codes import MAX_BITS, MAX_TABLE_BITS, MIN_BITS, Signs
from approx_linear.formats.hdl.netlist import Netlist
from approx_linear.formats.hdl.writing import from_netlist
from approx_linear.formats.inference import Hints
from approx_linear.formats.limits import DESIGN
from approx_linear.formats.records import CModel, NamedCircuit, TruthTable
from approx_linear.toolchain.c_source import without_spare_parts
from approx_linear.toolchain.probe import Probe
from approx_linear.toolchain.yosys import Design, Module

_MAX_PRODUCT_BITS = 64


def read(
    source: Sequence[Path] | str,
    hints: Hints,
    top: str | None,
    ports: Sequence[str] | None,
    timeout: float,
) -> NamedCircuit:
    files = [] if isinstance(source, str) else source
    texts = (
        [source]
        if isinstance(source, str)
        else [DESIGN.read(file).decode("utf-8-sig", "replace") for file in files]
    )
    design = Design(source, timeout)
    top = _find_top(design, top, [file.stem for file in files[:1]])
    label = f"{top} in {design.label}"
    module = design.gates(top)
    try:
        x, w, product = _find_ports(module, ports)
        netlist = Netlist(module, x, w, product)
        bits = _check_widths(netlist, hints)
    except ValueError as error:
        raise ValueError(f"cannot load {label}: {error}") from None

    def evaluate(x: NDArray[np.int64], w: NDArray[np.int64], signs: Signs) -> NDArray[np.int64]:
        unused = 64 - len(netlist.product) if any(signs) else 0
        return netlist(x, w) << unused >> unused

    x_signed, w_signed = (bool(module["ports"][port].get("signed")) for port in (x, w))
    reading = circuits.read_signs(evaluate, bits, hints, (x_signed, w_signed), label)
    found: TruthTable | CModel
    if sum(bits) <= MAX_TABLE_BITS:
        found = circuits.tabulate(evaluate, reading)
    else:
        in_c = netlist.as_c(top.replace("$", "_") + "_gates", any(reading.signs))
        found = trials.integer_model(Probe(in_c, None, timeout), reading)
    if ports is None:
        circuits.note_operand_order((x, w), top)
    text = next((text for text in texts if f"module {top}" in text), "")
    return NamedCircuit(
        top, found, circuits.read_costs(text), from_netlist(netlist, reading.signs, top)
    )


def _find_top(design: Design, top: str | None, stems: list[str]) -> str:
    """The module of that name, or else the only one like a multiplier that no other one uses."""
    modules = design.modules
    if top is not None:
        if top not in modules:
            raise ValueError(
                f"top is {top!r}, but the modules of {design.label} are {', '.join(modules)}; "
                "pass one of them"
            )
        return top
    candidates = [n for n, m in modules.items() if len(_buses(m, "input")) > 1]
    if not candidates:
        raise ValueError(
            f"{design.label} has no module with two inputs of {MIN_BITS} bits or more; give the "
            "multiplier one port for each operand and one for the product"
        )
    used = {cell["type"] for name in candidates for cell in modules[name]["cells"].values()}
    tops = [name for name in candidates if name not in used] or candidates
    tops = [name for name in tops if name in stems] or without_spare_parts(tops)
    if len(tops) > 1:
        raise ValueError(
            f"each of {', '.join(tops)} in {design.label} could be the multiplier; pass top= to "
            "choose one"
        )
    return tops[0]


def _ports(module: Module, direction: str) -> list[str]:
    return [name for name, port in module["ports"].items() if port["direction"] == direction]


def _buses(module: Module, direction: str) -> list[str]:
    return [n for n in _ports(module, direction) if len(module["ports"][n]["bits"]) >= MIN_BITS]


def _find_ports(module: Module, stated: Sequence[str] | None) -> tuple[str, str, str]:
    inputs, outputs = _ports(module, "input"), _ports(module, "output")
    names = list(_buses(module, "input") if stated is None else stated)
    if len(names) == 2:
        names += _buses(module, "output")
    if len(names) != 3 or len({*names[:2]} & {*inputs}) != 2 or names[2] not in outputs:
        raise ValueError(
            ("" if stated is None else f"ports is {stated!r}, but ")
            + f"its inputs are {', '.join(inputs)} and its outputs are {', '.join(outputs)}; pass "
            "ports=(activation, weight, product) with three of those names"
        )
    return names[0], names[1], names[2]


def _check_widths(netlist: Netlist, hints: Hints) -> tuple[int, int]:
    bits = len(netlist.x), len(netlist.w)
    if hints.bits not in (None, bits):
        raise ValueError(f"bits is {hints.bits}, but its inputs have {bits} bits; leave bits out")
    if min(bits) < MIN_BITS or max(bits) > MAX_BITS or len(netlist.product) > _MAX_PRODUCT_BITS:
        raise ValueError(
            f"its inputs have {bits} bits and its output {len(netlist.product)}; give it inputs "
            f"of {MIN_BITS} to {MAX_BITS} bits and an output of at most {_MAX_PRODUCT_BITS}"
        )
    return bits
