"""A user's adder circuit as an accumulator, and all that an `accumulator=` argument may be."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from torch import Tensor

from approx_linear.arithmetic import tracing
from approx_linear.arithmetic.accumulator import (
    FAMILIES,
    PICKLE_VERSION,
    Accumulator,
    parse_parameters,
)
from approx_linear.arithmetic.format import check_pickle_version
from approx_linear.formats import rtl
from approx_linear.formats.adders import Output, read_adder
from approx_linear.formats.codes import MAX_TABLE_BITS, all_pairs, is_wide, sample_pairs
from approx_linear.formats.options import Options
from approx_linear.formats.records import TruthTable
from approx_linear.formats.sources import Source
from approx_linear.multipliers import compiled
from approx_linear.multipliers.circuit import Circuit
from approx_linear.multipliers.circuit_state import read_circuit, write_circuit
from approx_linear.multipliers.headers import read_header, write_header
from approx_linear.multipliers.metrics import Metrics, measure
from approx_linear.multipliers.operands import as_operands, check_codes
from approx_linear.multipliers.parts import COSTS
from approx_linear.multipliers.table import Table
from approx_linear.toolchain.child import DEFAULT_TIMEOUT

AccumulatorLike: TypeAlias = Accumulator | str | os.PathLike[str]

_VERSION = 1
_SWAPPED = " (swapped)"


class Adder(Accumulator):
    """A circuit that adds the low `bits` bits of a sum, above which the addition is exact.

    `approx_linear.load_adder` makes one. Its first operand is the running sum, and its second the
    product. It is equal to another with the same sums, `chunk`, `tree` and `order`.
    """

    _PARAMETERS: ClassVar[Mapping[str, tuple[str, ...]]] = {"adder": ()}

    name: str
    bits: int
    _output: Output
    _circuit: Circuit
    """Gives a + b + error for two bit patterns, so it always has a carry."""
    _text: str
    """Its name, or the path that loads it again."""
    _rtl: rtl.Rtl | None
    """The gates of a Verilog design, for synthesis."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError("an Adder comes from a circuit; call approx_linear.load_adder")

    @property
    def signed(self) -> bool:
        """Whether the circuit adds signed numbers, as it then does when it is called."""
        return self._output.signed

    def __call__(self, a: Any, b: Any) -> Tensor:
        """The circuit's sums of two operands of `bits` bits, with broadcasting."""
        a, b = as_operands(a, b)
        a, b = (
            check_codes(a, "a", self.bits, self.signed),
            check_codes(b, "b", self.bits, self.signed),
        )
        return self._step(a, b)

    def metrics(self) -> Metrics:
        """The error against a + b over all pairs, or above 12 bits over 2^20 seeded ones.

        Pairs that overflow a circuit without a carry count too, since a running sum meets them.
        """
        pairs = sample_pairs if 2 * self.bits > MAX_TABLE_BITS else all_pairs
        a, b = pairs((self.bits, self.bits), self.signed)
        return measure(self._step(torch.from_numpy(a), torch.from_numpy(b)).numpy(), a + b)

    def swapped(self) -> "Adder":
        """The same circuit with the running sum wired to its second input."""
        name = self.name.removesuffix(_SWAPPED) if self._is_swapped else self.name + _SWAPPED
        gates = self._rtl and rtl.swapped(self._rtl)
        return _adder(self._circuit.swapped(), name, self._output, self._stated, gates=gates)

    @property
    def _is_swapped(self) -> bool:
        return self.name.endswith(_SWAPPED)

    def _step(self, s: Tensor, p: Tensor) -> Tensor:
        """The next running sum, for int64 tensors of any size."""
        mask = (1 << self.bits) - 1
        return (s & ~mask) + (p & ~mask) + self._circuit.multiply(s & mask, p & mask)

    def _inherited(self) -> dict[str, Any]:
        names = ("name", "bits", "_output", "_circuit", "_text", "_rtl")
        return {name: getattr(self, name) for name in names}

    def _adder(self) -> tuple[str, int, int, int]:
        if isinstance(self._circuit, compiled.Compiled):
            return "compiled", self.bits, 0, self._circuit._number
        return "table", self.bits, 0, 0

    def _prepare(self, device: torch.device) -> compiled.Compiled | None:
        if isinstance(self._circuit, compiled.Compiled):
            self._circuit.load_on_cpu()
            return self._circuit
        if device not in self._tables:
            s, p = map(torch.from_numpy, all_pairs((8, 8), False))
            self._tables[device] = (self._step(s, p) - s - p).to(device, torch.int16)
        return None

    def _to_state(self) -> tuple[str, dict[str, Tensor]]:
        fields, tensors = write_circuit(self._circuit)
        header = write_header(_VERSION, {"name": self.name, "output": self._output[1:], **fields})
        # Sums of up to 8 bits need no more, and a checkpoint holds them once for each layer.
        sums = {key: table.to(torch.int16) for key, table in tensors.items()}
        return self._spell(self.family), {"header": header, **sums}

    def _identity(self) -> str:
        circuit = self._circuit
        digest = (
            circuit._identity if isinstance(circuit, compiled.Compiled) else circuit.fingerprint
        )
        return self._spell(digest, with_costs=False)

    def __str__(self) -> str:
        return self._spell(self._text, with_costs=False)

    def __repr__(self) -> str:
        sign = "signed" if self.signed else "unsigned"
        return f"Adder({self._spell(self.name, with_costs=False)!r}, {self.bits} bits, {sign})"

    def __getstate__(self) -> tuple[Any, ...]:
        text, tensors = self._to_state()
        gates = self._rtl and dataclasses.asdict(self._rtl)
        return PICKLE_VERSION, text, {key: t.numpy() for key, t in tensors.items()}, gates

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version("adder", state[0], PICKLE_VERSION)
        tensors = {key: torch.from_numpy(np.array(array)) for key, array in state[2].items()}
        found = accumulator_from_state(state[1], **tensors)
        vars(self).update(vars(found), _rtl=rtl.from_fields(state[3]))


def load_adder(
    path: Source,
    *,
    bits: int | None = None,
    signed: bool | None = None,
    function: str | None = None,
    top: str | None = None,
    ports: Sequence[str] | None = None,
    parameters: Mapping[str, int | str] | None = None,
    tie: Mapping[str, int | Sequence[int]] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    name: str | None = None,
    **keywords: Any,
) -> Adder:
    """The adder in a C model or a Verilog design, to pass as `accumulator=`.

    The source, `function`, `top`, `ports`, `parameters`, `tie` and `timeout` are those of
    `approx_linear.load`. Both inputs have the same 2 to 16 `bits`. The next bit of the output is
    the carry, or if `signed` the sign. Those two are inferred where they are left out, and the
    costs are read from comments.

    `chunk`, `tree`, `order`, the costs and their `technology` are those of any `Accumulator`.
    """
    if not isinstance(signed, bool | None) or not isinstance(name, str | None):
        raise TypeError(f"signed is {signed!r} and name {name!r}; pass True or False, and a string")
    Accumulator("exact", **keywords)  # A slip should not wait for the compiler.
    options = Options.checked(function, top, ports, parameters, tie, timeout=timeout)
    found, output = read_adder(path, bits, signed, options)
    record = found.circuit
    circuit = (
        Table(record.products, False)
        if isinstance(record, TruthTable)
        else compiled.register(record)
    )
    is_file = isinstance(path, str | os.PathLike) and os.path.isfile(path)  # noqa: PTH113
    parses_back = is_file and (bits, signed, name, options) == (None, None, None, Options())
    given = {key: value for key, value in keywords.items() if value is not None}
    stated = found.costs | given
    if given.keys() & COSTS:  # New costs do not inherit the technology of those in the comments.
        stated["technology"] = given.get("technology")
    text = str(path) if parses_back else None
    return _adder(circuit, name or found.name, output, stated, text, found.rtl)


def accumulator_of(value: AccumulatorLike) -> Accumulator | None:
    """The accumulator that a value or its text stands for, or None for the default. Traceable."""
    if isinstance(value, str | os.PathLike):
        value = tracing.from_text(_accumulator_from_text, str(value))
    elif not isinstance(value, Accumulator):
        value = Accumulator(value)  # It says what to pass instead.
    return value if value.family != "exact" or value._stated else None


def accumulator_from_state(text: str, **tensors: Tensor) -> Accumulator:
    """The inverse of `_to_state`. Nothing that is read is ever opened, compiled or run."""
    if not tensors:
        return Accumulator(text)
    fields = read_header(tensors["header"], _VERSION, "the adder")
    try:
        circuit = read_circuit(fields, tensors)
    except ValueError as error:
        message = str(error).replace("multiplier", "adder")
        raise ValueError(
            message.replace("approx_linear.load ", "approx_linear.load_adder ")
        ) from None
    is_table = isinstance(circuit, Table) and not is_wide(circuit.bits)
    name, output = fields["name"], Output(circuit.bits[0], *fields["output"])
    if (
        not (is_table or isinstance(circuit, compiled.CompiledInteger))
        or circuit.signed
        or circuit.bits[0] != circuit.bits[1]
        or not (isinstance(name, str) and isinstance(text, str))
        or not all(isinstance(flag, bool) for flag in output[1:])
        or (is_table and circuit.table().abs().max() > 4 << circuit.bits[0])
    ):
        raise ValueError("the stored adder is damaged; save it again")
    return _adder(circuit, name, output, parse_parameters(text.partition(":")[2], text))


def _adder(
    circuit: Circuit,
    name: str,
    output: Output,
    parameters: dict[str, Any],
    text: str | None = None,
    gates: rtl.Rtl | None = None,
) -> Adder:
    adder = object.__new__(Adder)
    vars(adder).update(name=name, bits=circuit.bits[0], _text=text or name)
    vars(adder).update(_output=output, _circuit=circuit, _rtl=gates)
    adder._build("adder", parameters)
    return adder


def _accumulator_from_text(text: str) -> Accumulator:
    """A family's name wins over a file's. A path, too, may end in a colon and parameters."""
    path, colon, parameters = text.rpartition(":")
    if not colon or "=" not in parameters:
        path, parameters = text, ""
    family = text.partition(":")[0].strip().lower()
    if family in FAMILIES or not Path(path).suffix:
        return Accumulator(text)
    return load_adder(Path(path.strip()), **parse_parameters(parameters, text))
