"""The one public type for every kind of multiplier."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from approx_linear.formats import rtl
from approx_linear.formats.codes import Signs, check_bits, check_signs, describe_operands
from approx_linear.multipliers import pickling, saving, wrappers
from approx_linear.multipliers.circuit import Circuit, Native
from approx_linear.multipliers.float_table import FloatTable
from approx_linear.multipliers.floats import MantissaTable, format_name
from approx_linear.multipliers.gradients import Tables, check_has_table, own_tables
from approx_linear.multipliers.metrics import Metrics
from approx_linear.multipliers.operands import as_operands
from approx_linear.multipliers.parts import COSTS, Parts, check_cost
from approx_linear.multipliers.table import Table

_SWAPPED = " (swapped)"
SIGN_MAGNITUDE = " (sign-magnitude)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Multiplier:
    """A circuit that multiplies an activation by a weight, with its name and optional costs.

    Make one with `approx_linear.multiplier`, `from_table` or `from_function`. It is immutable, and
    equal to another when their products are equal, whatever their names, costs and gradient tables.
    """

    _circuit: Circuit
    name: str = ""
    power_mw: float | None = None
    area_um2: float | None = None
    delay_ns: float | None = None
    _gradients: Tables | None = None
    _rtl: rtl.Rtl | None = None
    technology: str | None = dataclasses.field(default=None, kw_only=True)
    """The process and flow that its costs are for, in any words. Only equal ones compare."""

    def __post_init__(self) -> None:
        if not isinstance(self._circuit, Circuit):
            raise TypeError(
                f"Multiplier() was given a {type(self._circuit).__name__}; call "
                "approx_linear.multiplier, Multiplier.from_table or Multiplier.from_function"
            )
        if not isinstance(self.name, str):
            raise TypeError(f"name is {self.name!r}; pass a string")
        if not isinstance(self.technology, str | None):
            raise TypeError(f"technology is {self.technology!r}; pass a label, such as 'PDK45'")
        if not self.name:
            object.__setattr__(self, "name", f"multiplier_{self._circuit.fingerprint[:8]}")
        for cost in COSTS:
            object.__setattr__(self, cost, check_cost(cost, getattr(self, cost)))

    @staticmethod
    def from_table(
        table: Any,
        signed: bool | Signs,
        *,
        name: str | None = None,
        power_mw: float | None = None,
        area_um2: float | None = None,
        delay_ns: float | None = None,
    ) -> "Multiplier":
        """The multiplier whose products are `table[x, w]`: a tensor, an array or nested lists.

        Both indices are bit patterns, so row 255 of a signed 8-bit table is the activation -1. The
        table's shape gives the two widths. Any int32 is allowed as a product. `signed` is one
        flag for both operands, or (activation, weight).
        """
        circuit = Table(table, check_signs(signed))
        return Multiplier(circuit, name or "", power_mw, area_um2, delay_ns)

    @staticmethod
    def from_function(
        function: Callable[[Tensor, Tensor], Any],
        bits: int | tuple[int, int] = 8,
        signed: bool | Signs = True,
        *,
        name: str | None = None,
        power_mw: float | None = None,
        area_um2: float | None = None,
        delay_ns: float | None = None,
    ) -> "Multiplier":
        """The multiplier whose products are `function(x, w)`.

        The function is called once, on two int64 tensors that hold every pair of operand values.
        `bits` and `signed` are each one value for both operands, or (activation, weight).
        """
        if not callable(function):
            raise TypeError(f"function is a {type(function).__name__}; pass a function of (x, w)")
        circuit = Table.from_function(function, check_bits(bits), check_signs(signed))
        return Multiplier(circuit, name or "", power_mw, area_um2, delay_ns)

    @staticmethod
    def from_mantissa_table(
        table: Any,
        format: str | torch.dtype = "bfloat16",
        *,
        subnormals: bool = False,
        name: str | None = None,
        power_mw: float | None = None,
        area_um2: float | None = None,
        delay_ns: float | None = None,
    ) -> "Multiplier":
        """The multiplier on floats whose mantissas multiply to `table[x, w]`, as in ApproxTrain.

        The indices are the leading 1 to 7 bits of each mantissa, so the table's side is 2 to 128.
        An entry is as many bits of the product's mantissa, plus 128 if the exponent rises by one.
        """
        circuit = MantissaTable(table, format_name(format), bool(subnormals))
        return Multiplier(circuit, name or "", power_mw, area_um2, delay_ns)

    @staticmethod
    def from_float_table(
        table: Any,
        formats: str | tuple[str, str],
        *,
        name: str | None = None,
        power_mw: float | None = None,
        area_um2: float | None = None,
        delay_ns: float | None = None,
    ) -> "Multiplier":
        """The multiplier on narrow floats whose products are the real numbers `table[x, w]`.

        Both indices are bit patterns. `formats` is "e4m3", "e5m2", "e3m2", "e2m3" or "e2m1", for
        both operands or as (activation, weight).
        """
        return Multiplier(FloatTable(table, formats), name or "", power_mw, area_um2, delay_ns)

    @property
    def signed(self) -> bool:
        """Whether either operand is signed."""
        return self._circuit.signed

    @property
    def signs(self) -> Signs:
        """Whether the activation is signed, and whether the weight is."""
        return self._circuit.signs

    @property
    def bits(self) -> tuple[int, int]:
        """The widths of the activation and of the weight."""
        return self._circuit.bits

    @property
    def is_float(self) -> bool:
        """Whether the operands are floats, which need no quantising, or integer codes."""
        return self._circuit.is_float

    @property
    def terms(self) -> int | None:
        """The int8 products per product on the factored path, or None if it has no such path.

        The first call on a C model of more than 24 bits may check all of its pairs on the CPU.
        """
        return self._circuit.terms

    @property
    def gradients(self) -> Tables | None:
        """Copies of the gradient tables `(d_x, d_w)` that it carries, if any."""
        tables = self._gradients
        return None if tables is None else (tables[0].clone(), tables[1].clone())

    def __call__(self, x: Any, w: Any) -> Tensor:
        """The products of activations and weights, element by element, with broadcasting."""
        return self._circuit.multiply(*as_operands(x, w))

    def table(self) -> Tensor:
        """A new int64 tensor of all products as [x, w], indexed by bit pattern."""
        return self._circuit.table()

    def metrics(self) -> Metrics:
        """The error against the exact product, with every pair of operands equally likely."""
        return self._circuit.metrics()

    def swapped(self) -> "Multiplier":
        """The same circuit with the activation wired to its second input."""
        was_swapped = self.name.endswith(_SWAPPED)
        name = self.name.removesuffix(_SWAPPED) if was_swapped else self.name + _SWAPPED
        tables = self._gradients and (self._gradients[1].mT, self._gradients[0].mT)
        return self._wrapped(name, self._circuit.swapped(), tables, rtl.swapped)

    def with_gradients(self, d_x: Any, d_w: Any) -> "Multiplier":
        """The same products with gradient tables, which layers use unless told otherwise.

        They hold each product's derivative by the activation and by the weight. Both are [x, w],
        indexed by bit pattern, so those of an exact multiplier hold w and x.
        """
        if self.is_float:
            raise ValueError(
                f"{self.name!r} multiplies floats; gradient tables need an integer multiplier of "
                "at most 8 bits"
            )
        check_has_table(self.name, self.bits)
        return dataclasses.replace(self, _gradients=own_tables(d_x, d_w, self.bits))

    def sign_magnitude(self) -> "Multiplier":
        """This unsigned circuit for signed operands of the same widths.

        It multiplies the magnitudes, and negates the product if just one operand is negative.
        """
        circuit, tables = wrappers.sign_magnitude(self._circuit, self._gradients)
        name = self.name + SIGN_MAGNITUDE
        return self._wrapped(
            name, circuit, tables, lambda core: wrappers.sign_magnitude_rtl(core, circuit)
        )

    def skip_zeros(self) -> "Multiplier":
        """The same circuit behind a bypass, which gives 0 when either code is 0."""
        circuit, tables = wrappers.skip_zeros(self._circuit, self._gradients)
        name = f"{self.name} (zeros skipped)"
        if self.is_float and circuit is self._circuit:  # A bypass would change 0 * Inf.
            return dataclasses.replace(self, name=name)
        return self._wrapped(name, circuit, tables, rtl.skip_zeros)

    def save(self, path: str | os.PathLike[str], layout: str | None = None) -> None:
        """Writes a file for `approx_linear.load`, or for another tool.

        The suffix chooses the layout. `.npz`, `.pt` and `.safetensors` keep all but the
        gates; `.csv`, `.txt`, `.npy`, `.h` and `.bin` keep the products; `.v` is the Verilog of a
        built-in or of a loaded design. `layout` may name a tool instead:
        "tfapprox", "approxflow", "approxtorch", "adapt", "transaxx", "tram" or "approxtrain".
        """
        saving.save(self._parts(), self._rtl, path, layout)

    def replace(
        self,
        *,
        name: str | None = None,
        power_mw: float | None = None,
        area_um2: float | None = None,
        delay_ns: float | None = None,
        technology: str | None = None,
    ) -> "Multiplier":
        """The same products under another name or with other costs.

        What is not given stays, except that new costs do not inherit the old `technology`.
        """
        if technology is None and (power_mw, area_um2, delay_ns) == (None, None, None):
            technology = self.technology
        return Multiplier(
            self._circuit,
            name or self.name,
            self.power_mw if power_mw is None else power_mw,
            self.area_um2 if area_um2 is None else area_um2,
            self.delay_ns if delay_ns is None else delay_ns,
            self._gradients,
            self._rtl,
            technology=technology,
        )

    def _wrapped(
        self,
        name: str,
        circuit: Circuit,
        gradients: Tables | None,
        wrap: Callable[[rtl.Rtl], rtl.Rtl],
    ) -> "Multiplier":
        return dataclasses.replace(
            self,
            _circuit=circuit,
            name=name,
            _gradients=gradients,
            _rtl=self._rtl and wrap(self._rtl),
        )

    def _parts(self) -> Parts:
        costs = {cost: getattr(self, cost) for cost in COSTS}
        return Parts(self._circuit, self.name, costs, self.gradients, self.technology)

    def _native(self, device: torch.device) -> Native:
        """What the operators take in place of this multiplier. Prepared once per device."""
        return self._circuit.placed.get(device) or self._circuit.place(torch.device(device))

    def _remember(self, build: Callable[..., object], *arguments: object) -> str:
        """The name of the attribute that holds `build(self, *arguments)` from now on.

        It is empty while a CUDA graph is captured, if `build` would have to run.
        """
        name = f"{build.__name__}_{repr(arguments).encode().hex()}"
        if name not in vars(self):
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return ""
            with torch.inference_mode(False), _disable_current_modes():
                vars(self).setdefault(name, build(self, *arguments))
        return name

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Multiplier):
            return NotImplemented
        return self._circuit.fingerprint == other._circuit.fingerprint

    def __hash__(self) -> int:
        return hash(self._circuit.fingerprint)

    def __repr__(self) -> str:
        if self.is_float:
            return f"Multiplier({self.name!r}, float)"
        return f"Multiplier({self.name!r}, {describe_operands(self.bits, self.signs)})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Multiplier":
        return self

    def __getstate__(self) -> pickling.State:
        return pickling.write(self._parts(), self._rtl)

    def __setstate__(self, state: pickling.State) -> None:
        vars(self).update(pickling.read(state))
