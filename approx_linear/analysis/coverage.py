"""Running a model to find out which of its products are approximate."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import jit, nn
from torch.utils._python_dispatch import TorchDispatchMode

from approx_linear import _C
from approx_linear.formats.latex import Table, Tabular
from approx_linear.models.batches import unwrap
from approx_linear.models.classes import recipe_of
from approx_linear.models.parents import keep_unfused
from approx_linear.models.rules import FORMULAS
from approx_linear.models.sites import products
from approx_linear.models.snapshot import evaluating, restored
from approx_linear.models.surgery import is_approximate
from approx_linear.nn import ApproxModule
from approx_linear.nn.observers import Observation, observe

# The places of the multiplier's spec and the accumulator among the native operators' arguments.
_SPEC, _ACCUMULATOR = 10, 12
# Of torch's operators that have no formula, those with such a name multiply.
_MULTIPLIES = re.compile(
    r"mm|matmul|conv(?!ert)|(?<![a-z])linear|attention|transformer|rnn|lstm|gru|dist|fft|ormqr"
    r"|linalg_(?!vector_norm|check)|solve|cholesky|embedding_bag"
)
_OF_TORCH = {"aten", "prim", "prims", "quantized", "quantized_decomposed", "profiler"}
_OF_TORCH |= {"c10d", "_c10d_functional", "fsdp"}


@dataclass(frozen=True)
class Row:
    """The products of one module."""

    name: str
    type: str
    macs: int
    multiplier: str | None
    """The multiplier's name, or None where the products are the model's own."""
    kernel: str | None
    """The native kernel, or None where torch multiplied."""
    formats: str | None = None
    """Those of input and weight, where a layer multiplies codes."""


@dataclass(frozen=True, repr=False)
class Coverage(Tabular):
    """The multiply-accumulates of one forward pass. It prints as a table."""

    rows: tuple[Row, ...]
    uncounted: tuple[str, ...] = ()
    """The operators that ran and may multiply, but whose MACs are not known."""

    @property
    def approximate_macs(self) -> int:
        """Those that went through a multiplier, be it `exact_int8`."""
        return sum(row.macs for row in self.rows if row.multiplier is not None)

    @property
    def exact_macs(self) -> int:
        """Those that stayed in float."""
        return sum(row.macs for row in self.rows if row.multiplier is None)

    def _table(self) -> Table:
        lines = []
        for row in self.rows:
            unconverted = "exact (integer)" if row.formats else "exact (float)"
            how = (row.multiplier or unconverted, row.kernel or "-", row.formats or "-")
            lines.append((row.name or "(model)", row.type, f"{row.macs:,}", *how))
        approximate, exact = self.approximate_macs, self.exact_macs
        share = 10_000 * approximate // max(1, approximate + exact)  # Only all is 100%.
        notes = [f"{approximate:,} approximate MACs ({share / 100:g}%), {exact:,} exact"]
        if self.uncounted:
            notes.append(f"Not counted, so the share may be lower: {', '.join(self.uncounted)}")
        headings = "Layer", "Type", "MACs", "Multiplier", "Kernel", "Formats"
        return Table(headings, [lines], {0, 1, 3, 4, 5}, notes)

    def __repr__(self) -> str:
        return self._table().text()


def coverage(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Coverage:
    """Runs `model(*inputs, **keywords)` once in eval mode, and counts the MACs of every module.

    Print the result for a table. The model is left as it was.
    """
    root = unwrap(model)
    keep_unfused(root)  # Or its layers might run here, under hooks, and nowhere else.
    counter = _Counter(root)
    layers = products(root).values()
    with restored(root), evaluating(root), observe(layers, counter.claim), _unfused():
        counter.follow_calls()
        with counter:
            root(*inputs, **keywords)

    totals: dict[Row, int] = {}
    for row in counter.rows:
        key = replace(row, macs=0)
        totals[key] = totals.get(key, 0) + row.macs
    rows = tuple(replace(row, macs=macs) for row, macs in totals.items())
    return Coverage(rows, tuple(counter.uncounted))


class _Counter(TorchDispatchMode):
    """Makes a row for each operator that multiplies, under the module that is running."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows: list[Row] = []
        self.uncounted: dict[str, None] = {}
        self._names = {module: name for name, module in model.named_modules()}
        self._running = [model]

    def follow_calls(self) -> None:
        def leave(*_: object) -> None:
            self._running.pop()

        for module in self._names:
            if not isinstance(module, jit.ScriptModule):  # Those take no hooks.
                module.register_forward_pre_hook(lambda m, _: self._running.append(m), prepend=True)
                module.register_forward_hook(leave, always_call=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.name().partition(".")[0]
        if name not in FORMULAS:
            with self:  # In inference mode, operators such as linear arrive whole.
                out = func.decompose(*args, **kwargs)
            if out is not NotImplemented:
                return out
            if _may_multiply(name):
                self.uncounted[name] = None
            return func(*args, **kwargs)

        out = func(*args, **kwargs)
        multiplier = kernel = None
        if name == "approx_linear::block_linear":
            multiplier, kernel = "(functional)", args[-2]
        elif name.startswith("approx_linear::"):
            kernel = None if out.is_meta else _C.last_choice().plan.kernel
            is_exact = args[_SPEC] == _C.EXACT_SPEC and not args[_ACCUMULATOR]
            multiplier = None if is_exact else "(functional)"
        self._add(self._running[-1], FORMULAS[name](args, out), multiplier, kernel)
        return out

    def claim(self, layer: ApproxModule, seen: Observation) -> None:
        """Gives the latest rows to their layer, whose weight another module may have used."""
        if seen.macs:
            name = layer.multiplier.name if is_approximate(layer) else None
            formats = None if seen.x.format is None else f"{seen.x.format} x {seen.w.format}"
            parts = [self.rows.pop()]
            while self.rows and sum(part.macs for part in parts) < seen.macs:
                parts.append(self.rows.pop())  # A transposed convolution makes several calls.
            self._add(layer, seen.macs, name, parts[-1].kernel, formats)

    def _add(
        self,
        module: nn.Module,
        macs: int,
        multiplier: str | None,
        kernel: str | None,
        formats: str | None = None,
    ) -> None:
        if macs:
            kind = recipe_of(module).base.__name__.removeprefix("Approx")
            self.rows.append(Row(self._names[module], kind, macs, multiplier, kernel, formats))


def _may_multiply(operator: str) -> bool:
    """Nothing is known of an operator from another library, so any of those may."""
    library, _, name = operator.partition("::")
    if library in _OF_TORCH:
        return _MULTIPLIES.search(name.replace("gamma", "").replace("cumm", "")) is not None
    return library != "approx_linear"


@contextmanager
def _unfused() -> Iterator[None]:
    """Makes float attention layers run as operators that can be counted."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
