"""A design as a multiplier: its ports, its reading and its products."""

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats import circuits, fitting
from approx_linear.formats.c import trials
from approx_linear.formats.codes import MAX_BITS, MIN_BITS, Signs
from approx_linear.formats.costs import in_comments
from approx_linear.formats.float_patterns import FloatPatterns
from approx_linear.formats.hdl import controls
from approx_linear.formats.hdl.design import Design, elaborate
from approx_linear.formats.hdl.netlist import MAX_PRODUCT_BITS, Netlist
from approx_linear.formats.hdl.ports import Bus, Ports
from approx_linear.formats.hdl.writing import from_netlist
from approx_linear.formats.inference import UNSIGNED, Hints, Reading
from approx_linear.formats.options import Options
from approx_linear.formats.records import CModel, NamedCircuit, TruthTable
from approx_linear.formats.rtl import WRITTEN_BY, stated_format
from approx_linear.formats.wiring import Evaluate, Wiring
from approx_linear.toolchain.probe import Probe

_CHECKED_SIDE = 512
_CARRY = re.compile(r"(?i)(?:o_)?c(?:arry|y)?_?(?:o|out)?(?:_o)?")


def read(source: Sequence[Path] | str, hints: Hints, options: Options) -> NamedCircuit:
    design = elaborate(source, options.top, options.parameters, options.timeout)
    costs = in_comments(design.text)
    settings = ", ".join(f"{name}={value}" for name, value in options.parameters.items())
    summary = f"The gates of {design.name}" + f" with {settings}" * bool(settings) + "."
    with naming(design):
        x, w, product = find_ports(design, hints, options)
        if hints.is_adder and len(options.ports or ()) < 3:
            product = _sum_with_carry(Ports(design.module), x, w)
        if product is None:
            raise ValueError(_ask_for_ports(design, x, w, hints, options))
        raw = controls.drive(design.module, x, w, product.nets, options.tie)
        if format := options.format or stated_format(design.text):
            circuits.refuse_integer_arguments(hints, options.wiring, design.label)
            model, netlist = _float_model(design, raw, FloatPatterns(format), options.timeout)
            gates = from_netlist(netlist, UNSIGNED, summary, format)
            return NamedCircuit(design.name, model, costs, gates)
        bits = _check_widths(design, raw, hints)

    wiring = options.wiring
    rewired = functools.cache(functools.partial(raw.rewired, wiring, bits))

    def evaluate(x: NDArray[np.int64], w: NDArray[np.int64], signs: Signs) -> NDArray[np.int64]:
        with naming(design):
            return _products(rewired(signs), x, w, signs)

    def outputs() -> Iterator[fitting.Output]:
        yield fitting.Output(_evaluate(raw, bits), len(raw.product))
        if options.ports is None:
            yield from _possible_outputs(design, x, w, bits, options)

    subject = circuits.Subject(design.name, design.label, bits, (x.signed, w.signed), outputs)
    if design.text.startswith(f"// {WRITTEN_BY}") and (hints, wiring) == (Hints(), Wiring()):
        reading = Reading(bits, subject.declared, offset=False, pattern_bits=0, distance=0.0)
    else:
        reading = circuits.read_signs(evaluate, subject, hints, wiring)
    netlist = rewired(reading.signs)
    netlist = netlist.with_product(netlist.product[: reading.pattern_bits or None])
    with naming(design):
        _check_defined(design, netlist)
    found: TruthTable | CModel
    if sum(bits) <= reading.most_table_bits:
        found = circuits.tabulate(evaluate, reading)
    else:
        in_c = rewired(reading.signs).as_c(_c_name(design), any(reading.signs))
        found = trials.integer_model(Probe(in_c, None, options.timeout), reading)
    if options.ports is None:
        circuits.note_operand_order((x.name, w.name), design.name, hints)
    return NamedCircuit(design.name, found, costs, from_netlist(netlist, reading.signs, summary))


@contextmanager
def naming(design: Design) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {design.label}: {error}") from None


def find_ports(design: Design, hints: Hints, options: Options) -> tuple[Bus, Bus, Bus | None]:
    """The two operands, and the result unless several outputs could be it."""
    ports, stated = Ports(design.module), options.ports
    if stated is None:
        taken = [
            *controls.tied_nets(ports, options.tie),
            *controls.clock_nets(design.module, ports),
        ]
        if operands := ports.operands(taken, hints.bits[0] if hints.bits else None):
            return *operands, ports.result()
    elif len(stated) in (2, 3):
        x, w = (ports.find(name, "input") for name in stated[:2])
        result = ports.find(stated[2], "output") if stated[2:] else ports.result()
        if x and w and result and not {*x.nets} & {*w.nets}:
            return x, w, result
    raise ValueError(
        ("" if stated is None else f"ports is {stated!r}, but ")
        + f"{ports}; pass {_all_ports(hints)} with three of those names"
    )


def _sum_with_carry(ports: Ports, a: Bus, b: Bus) -> Bus:
    """An adder's result. Its carry is often an output of its own."""
    result = ports.result()
    others = [bus for bus in ports.outputs if result and not {*bus.nets} <= {*result.nets}]
    if result and (not others or len(result.nets) > len(a.nets)):
        return result
    carries = [bus for bus in others if len(bus.nets) == 1 and _CARRY.fullmatch(bus.name)]
    if not result or len(carries) != 1:
        raise ValueError(
            f"{ports}; pass ports=({a.name!r}, {b.name!r}, '{{carry, sum}}') with yours"
        )
    return result._replace(nets=[*result.nets, *carries[0].nets])


def _products(
    netlist: Netlist, x: NDArray[np.int64], w: NDArray[np.int64], signs: Signs
) -> NDArray[np.int64]:
    unused = 64 - len(netlist.product) if any(signs) else 0
    return netlist(x, w) << unused >> unused


def _evaluate(raw: Netlist, bits: tuple[int, int]) -> Evaluate:
    return lambda x, w, signs: _products(raw.rewired(Wiring(), bits, signs), x, w, signs)


def _possible_outputs(
    design: Design, x: Bus, w: Bus, bits: tuple[int, int], options: Options
) -> Iterator[fitting.Output]:
    ports = Ports(design.module)
    if len(ports.outputs) > 1:
        for bus in ports.possible_results():
            if min(bits) <= len(bus.nets) <= min(sum(bits) + 2, MAX_PRODUCT_BITS):
                try:
                    raw = controls.drive(design.module, x, w, bus.nets, options.tie)
                except ValueError:
                    continue
                yield fitting.Output(
                    _evaluate(raw, bits), len(bus.nets), (x.name, w.name, bus.name)
                )


def _all_ports(hints: Hints) -> str:
    roles = "running sum, product, new sum" if hints.is_adder else "activation, weight, product"
    return f"ports=({roles})"


def _ask_for_ports(design: Design, x: Bus, w: Bus, hints: Hints, options: Options) -> str:
    bits = hints.bits or (len(x.nets), len(w.nets))
    outputs = _possible_outputs(design, x, w, bits, options) if max(bits) <= MAX_BITS else ()
    fit = fitting.best_fit(outputs, bits)
    advice = f"{fit.arguments}, which gives {fit}" if fit else _all_ports(hints)
    return f"{Ports(design.module)}; pass {advice}"


def _check_widths(design: Design, netlist: Netlist, hints: Hints) -> tuple[int, int]:
    widths = len(netlist.x), len(netlist.w)
    bits = hints.bits or widths
    if bits[0] > widths[0] or bits[1] > widths[1]:
        raise ValueError(f"bits is {bits}, but its inputs have {widths} bits; leave bits out")
    if min(bits) < MIN_BITS:
        raise ValueError(f"its inputs have {bits} bits; give each at least {MIN_BITS}")
    if max(bits) > MAX_BITS:
        if fit := fitting.float_fit(netlist, widths, len(netlist.product)):
            raise ValueError(
                f"its inputs have {bits} bits; pass {fit.arguments}, which gives {fit}"
            )
        sizes = [name for name, value in design.parameters.items() if value == str(max(bits))]
        narrower = f"parameters={dict.fromkeys(sizes, 8)} for a narrower circuit, or " * bool(sizes)
        raise ValueError(
            f"its inputs have {bits} bits, and the limit is {MAX_BITS}; pass {narrower}"
            f"bits={MAX_BITS} to use only their low bits"
        )
    if len(netlist.product) > MAX_PRODUCT_BITS:
        raise ValueError(
            f"its output has {len(netlist.product)} bits; pass ports= with at most "
            f"{MAX_PRODUCT_BITS} of them, as in 'p[{MAX_PRODUCT_BITS - 1}:0]'"
        )
    return bits


def _check_defined(design: Design, netlist: Netlist) -> None:
    """On all codes of narrow operands, and else on a sample."""
    if netlist.undefined:
        random = np.random.default_rng(0).integers(1 << 32, size=(2, _CHECKED_SIDE))
        x, w = (
            np.arange(1 << len(nets)) if 1 << len(nets) <= _CHECKED_SIDE else sample
            for nets, sample in zip(
                (netlist.x, netlist.w), random >> np.arange(_CHECKED_SIDE) % 33, strict=True
            )
        )
        netlist(x, w)
        if problem := netlist.assumption(x, w):
            warnings.warn(f"in {design.label}, {problem}", stacklevel=2)


def _c_name(design: Design) -> str:
    return re.sub(r"\W|^(?=\d)", "_", design.name, flags=re.ASCII) + "_gates"


def _float_model(
    design: Design, netlist: Netlist, patterns: FloatPatterns, timeout: float
) -> tuple[CModel, Netlist]:
    """With the gates of those output bits that count."""
    widths = len(netlist.x), len(netlist.w), len(netlist.product)
    if widths[:2] != (patterns.bits,) * 2 or widths[2] not in (patterns.bits, 32):
        raise ValueError(
            f"format is {patterns.format!r}, which has {patterns.bits} bits, but its operands and "
            f"its output have {widths}; leave format out, or pass ports="
        )
    output = circuits.read_float_output(netlist, patterns, widths[2], design.label)
    netlist = netlist.with_product(netlist.product[: output.bits])
    _check_defined(design, netlist)
    name = _c_name(design)
    in_c = netlist.as_c(name, signed=False) + patterns.as_c(f"{name}_on_floats", name, output)
    return trials.float_model(Probe(in_c, f"{name}_on_floats", timeout), patterns.format), netlist
