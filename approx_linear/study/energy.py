"""The energy of a model's products, relative to those of one reference circuit."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from approx_linear.analysis.synthesis import Cost
from approx_linear.arithmetic import Accumulator, Adder, Arithmetic
from approx_linear.multipliers import Multiplier, multiplier
from approx_linear.multipliers.base import SIGN_MAGNITUDE
from approx_linear.multipliers.builtin import _from_name, builtin_name, exact_name
from approx_linear.multipliers.parts import COSTS

# Mitchell's and Kulkarni's designs add up no array of single bit products, so they have no proxy.
_ARRAYS = ("exact", "truncated", "perforated", "broken_array", "drum")
_MOST_OVER_EXACT = 2.5


@dataclass(frozen=True)
class Energy:
    """One measure for a whole study: `power_mw`, or the proxy, and never some of each.

    All circuits are taken to run at one clock rate, so a product's energy follows the power.
    """

    reference: Multiplier | None
    """The circuit whose energy is 1. Without one, every energy is unknown."""
    adder: Accumulator | None = None
    """The reference's adder, if adders are counted. Each product then costs one addition too."""
    omits_adders: bool = False
    """Whether the study models sums, and cannot count their adders."""

    @property
    def is_proxy(self) -> bool:
        return self.reference is not None and self.reference.power_mw is None

    @property
    def label(self) -> str:
        """For an axis or a caption."""
        if self.reference is None:
            return "unknown, for want of an exact circuit with power_mw; pass one as reference="
        measure = "proxy (partial-product bits)" if self.is_proxy else "power_mw"
        caveat = "" if is_exact(self.reference) else ", which is not exact"
        label = f"relative to {self.reference.name}{caveat}"
        if self.adder is not None:
            name = name_of(self.adder)
            caveat = "" if _adds_exactly(self.adder) else ", which is not exact"
            return f"{measure} of multiplier and adder, {label} with the adder {name}{caveat}"
        return f"{measure} {label}{'; adders are not counted' * self.omits_adders}"

    def of(self, value: Arithmetic | Multiplier | None, layer: str | None = None) -> float | None:
        """The energy of one product, or None if it is not known.

        A narrow format is charged the whole circuit that it runs in.
        """
        if value is None or self.reference is None:
            return None
        own, unit = (
            partial_product_bits(each) if self.is_proxy else each.power_mw
            for each in (circuit_of(value), self.reference)
        )
        if own is None or not unit:
            return None
        if self.adder is None or self.adder.power_mw is None:
            return own / unit
        adder = getattr(value, "accumulator", None)
        if adder is None or (adder.family == "exact" and adder.power_mw is None):
            adder = self.adder if _adds_exactly(self.adder) else None
        if adder is None or adder.power_mw is None:
            return None
        return float((own + adder.power_mw) / (unit + self.adder.power_mw))

    def with_adders(
        self, values: Sequence[Arithmetic | Multiplier], reference: Arithmetic | Multiplier | None
    ) -> "Energy":
        """The measure that counts adders too, if it is power and some adder has its own.

        The unit is the reference's adder, or else the thriftiest of the widest exact ones, or else
        the costliest.
        """
        given = getattr(reference, "accumulator", None)
        adders = [a for value in values if (a := getattr(value, "accumulator", None)) is not None]
        powered = [adder for adder in (given, *adders) if adder and adder.power_mw is not None]
        if self.reference is None or self.is_proxy or not powered:
            return replace(self, omits_adders=bool(adders))
        if powered[0] is given:
            return replace(self, adder=given)
        if exact := [adder for adder in powered if _adds_exactly(adder)]:
            return replace(self, adder=min(exact, key=lambda a: (-(a.bits or 64), a.power_mw)))
        return replace(self, adder=max(powered, key=lambda adder: adder.power_mw))

    def cost(self, value: Arithmetic | Multiplier | None) -> Cost | None:
        return None


def circuit_of(value: Arithmetic | Multiplier) -> Multiplier:
    """What multiplies the operands, and so has the costs and the errors."""
    return value.effective_multiplier if isinstance(value, Arithmetic) else value


def choose_energy(multipliers: Sequence[Multiplier], reference: Multiplier | None) -> Energy:
    """Power if any multiplier has it, against the thriftiest of the widest exact circuits."""
    if reference is not None:
        if Energy(reference).of(reference) is None:
            raise ValueError(
                f"the reference {reference.name!r} has no cost to compare with; pass a multiplier "
                "with a power_mw above 0, or a built-in such as 'exact_int8' for the proxy"
            )
        return Energy(reference)
    if any(m.power_mw is not None for m in multipliers):
        exact = [m for m in multipliers if m.power_mw and is_exact(m)]
        return Energy(min(exact, key=lambda m: (-sum(m.bits), m.power_mw), default=None))
    counted = [m for m in multipliers if partial_product_bits(m) is not None]
    return Energy(exact_twin(max(counted, key=lambda m: sum(m.bits))) if counted else None)


def warn_of_mixed_costs(circuits: Sequence[Multiplier | Accumulator]) -> None:
    """By the technologies that they state, or else by a power that cannot be of the same one."""
    costed = [each for each in circuits if any(getattr(each, cost) is not None for cost in COSTS)]
    groups: dict[str, tuple[str, dict[str, None]]] = {}
    for each in costed:
        key = "".join((each.technology or "").lower().split())
        names = groups.setdefault(key, (each.technology or "none stated", {}))[1]
        names[name_of(each)] = None
    problem: str | None
    if len(groups) > 1:
        problem = "the costs are of different technologies or flows: " + "; ".join(
            f"{label} for {', '.join([*names][:3])}"
            + f" and {len(names) - 3} more" * (len(names) > 3)
            for label, names in groups.values()
        )
    elif "" not in groups or (problem := _implausible(costed)) is None:
        return
    warnings.warn(
        f"{problem}. Pass synthesize=True to cost all in one flow, or if they do compare, give "
        "them one technology",
        stacklevel=2,
    )


def name_of(circuit: Multiplier | Accumulator) -> str:
    return circuit.name if isinstance(circuit, Multiplier | Adder) else circuit._identity()


def _implausible(costed: Sequence[Multiplier | Accumulator]) -> str | None:
    multipliers = (m for m in costed if isinstance(m, Multiplier))
    powers = [(m.power_mw, m) for m in multipliers if m.power_mw and not m.is_float]
    for unit, exact in ((power, m) for power, m in powers if is_exact(m)):
        for power, m in powers:
            if power > _MOST_OVER_EXACT * unit and sum(m.bits) <= sum(exact.bits):
                return (
                    f"{m.name} takes {power / unit:.3g} times the power of the exact {exact.name}, "
                    "so their costs may be of different technologies"
                )
    return None


def exact_twin(m: Multiplier) -> Multiplier:
    """The exact built-in on the same codes."""
    x_bits, w_bits = m.bits
    if x_bits != w_bits and m.signs[0] == m.signs[1]:  # Programs look its row up by this name.
        return multiplier(f"exact:bits={x_bits}x{w_bits},signed={m.signed}")
    return multiplier(exact_name(m.bits, m.signs))


def is_exact(m: Multiplier) -> bool:
    return m == (multiplier("exact") if m.is_float else exact_twin(m))


@functools.lru_cache(maxsize=64)
def _adds_exactly(adder: Accumulator) -> bool:
    return adder.metrics().wce == 0 if isinstance(adder, Adder) else adder.family == "exact"


def partial_product_bits(m: Multiplier) -> int | None:
    """How many pairs of operand bits a built-in multiplies, or None if that says nothing of it."""
    return _partial_product_bits(m, m.name)


@functools.lru_cache(maxsize=256)
def _partial_product_bits(m: Multiplier, _: str) -> int | None:
    """The name is part of the key, since `==` passes over it."""
    if core := _unsigned_core(m):
        return partial_product_bits(core)
    name = builtin_name(m) or (m.name.endswith("(swapped)") and builtin_name(m.swapped()))
    if m.is_float or not name or not name.startswith(_ARRAYS):
        return None
    x, w = (1 << torch.arange(bits, device="cpu") for bits in m.bits)
    for place_values, is_signed in zip((x, w), m.signs, strict=True):
        if is_signed:
            place_values[-1] *= -1
    return int((m(x[:, None], w) == x[:, None] * w).sum())


def has_builtin_name(m: Multiplier) -> bool:
    return bool(builtin_name(m) or _unsigned_core(m))


def _unsigned_core(m: Multiplier) -> Multiplier | None:
    """The built-in that `m` holds behind sign-and-magnitude logic, which the proxy leaves out."""
    if not m.name.endswith(SIGN_MAGNITUDE):
        return None
    with contextlib.suppress(ValueError):
        core = _from_name(m.name.removesuffix(SIGN_MAGNITUDE))
        if core.sign_magnitude() == m:
            return core
    return None
