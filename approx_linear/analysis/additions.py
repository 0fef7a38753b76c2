"""The energy of adding one product to a layer's running sum."""

from approx_linear.analysis.stimuli import Stimulus
from approx_linear.analysis.synthesis import Flow, rtl_of
from approx_linear.arithmetic import Accumulator, Adder
from approx_linear.formats.hdl import generators
from approx_linear.formats.rtl import Rtl
from approx_linear.multipliers import Multiplier

_GUARD_BITS = 16  # An exact sum holds 65,536 products, so that of 8 x 8 bits has the usual 32.


def has_gates(accumulator: Accumulator) -> bool:
    if isinstance(accumulator, Adder):
        return accumulator._rtl is not None
    return accumulator.family != "float"


def addition_energy(
    flow: Flow, accumulator: Accumulator | None, m: Multiplier, operands: Stimulus
) -> float:
    """Under one running sum of the exact products of the multiplier's operands."""
    products = operands.x * operands.w
    sums = products.cumsum() - products
    return sum(
        flow.netlist(rtl, "an adder").run(sums >> low, products >> low)[1]
        for low, rtl in _parts(accumulator or Accumulator(), m).items()
    )


def _parts(accumulator: Accumulator, m: Multiplier) -> dict[int, Rtl]:
    """The circuits that make up the sum, by the lowest bit that each adds."""
    if m.is_float or accumulator.family == "float":
        raise ValueError("a sum of floats has no gates; leave it out of a study that counts adders")
    width = sum(m.bits) + _GUARD_BITS
    if isinstance(accumulator, Adder):
        return {
            0: rtl_of(accumulator),
            accumulator.bits: generators.adder(width - accumulator.bits),
        }
    if accumulator.family == "saturate" and accumulator.bits:
        return {0: generators.saturating_adder(accumulator.bits, sum(m.bits), m.signed)}
    low = accumulator.low or 0
    return {0: generators.adder(accumulator.bits or max(width, low), low)}
