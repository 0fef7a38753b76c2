"""The histograms of a whole model, and their file."""

import functools
import io
import json
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from approx_linear.analysis import widths
from approx_linear.analysis.codes import codes_of
from approx_linear.analysis.histograms import Histogram, count, histogram_of
from approx_linear.analysis.passes import Passes, accumulate
from approx_linear.analysis.widths import Sums
from approx_linear.arithmetic import AccumulatorLike, ArithmeticLike
from approx_linear.formats.codes import Signs, check_signs, signed_argument
from approx_linear.formats.files import write_file
from approx_linear.formats.latex import MISSING, Table, Tabular
from approx_linear.formats.limits import HEADER, HISTOGRAM, WORKLOAD
from approx_linear.formats.names import printable
from approx_linear.formats.tables.arrays import Arrays, open_zip
from approx_linear.formats.tables.numpy_file import read_npz
from approx_linear.models.batches import Forward
from approx_linear.multipliers import Metrics
from approx_linear.nn import ApproxModule
from approx_linear.nn.observers import Observation

# Format 2 adds mixed signs and the sums. Without those, format 1 is written, for every release.
_VERSION = 2


class Workload(Mapping[str, Histogram], Tabular):
    """The histogram of each layer, by the layer's name."""

    _sums: Mapping[str, Sums] = {}  # An old pickle has none.

    def __init__(
        self, histograms: Mapping[str, Histogram], sums: Mapping[str, Sums] | None = None
    ) -> None:
        self._histograms, self._sums = dict(histograms), dict(sums or {})

    @property
    def sum_bits(self) -> dict[str, int | None]:
        """For each layer, the fewest bits with which a saturating sum changes none of its outputs.

        That is with the chunks, tree and order of the layer's accumulator. It is None where an
        unsigned multiplier takes a sum below zero.
        """
        return {name: sums.bits for name, sums in self._measured_sums().items()}

    def overflows(self, accumulator: AccumulatorLike) -> dict[str, float]:
        """The fraction of each layer's sums that a wrapping or saturating accumulator changes.

        It must be among the `accumulators` that were measured, or else some layers' own.
        """
        (key,) = map(widths.key_of, widths.overflowing([accumulator]))
        measured = self._measured_sums().items()
        found = {name: s.overflows[key] / s.outputs for name, s in measured if key in s.overflows}
        if not found:
            raise ValueError(
                f"the overflows of {key!r} were not counted; pass accumulators=[{key!r}] to "
                "workload"
            )
        return found

    def _measured_sums(self) -> Mapping[str, Sums]:
        if not self._sums:
            raise ValueError("this workload holds no sums; measure it again, with sums=True")
        return self._sums

    def total(self) -> Histogram:
        """The histogram of all layers together."""
        return functools.reduce(operator.add, self.values())

    def metrics(self, multiplier: ArithmeticLike) -> Metrics:
        """The multiplier's error over every product of the model."""
        return self.total().metrics(multiplier)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an `.npz` file, which NumPy alone can read. docs/recover.md has the format."""
        if Path(path).suffix != ".npz":
            raise ValueError(f"the path is {os.fspath(path)!r}; pass one that ends in .npz")
        layers: list[dict[str, Any]] = [
            {"name": name, "signed": signed_argument(h.signs), "bits": h.bits}
            for name, h in self.items()
        ]
        for layer, name in zip(layers, self, strict=True):
            layer |= {"sums": self._sums[name]._asdict()} if name in self._sums else {}
        is_plain = not self._sums and all(h.signs[0] == h.signs[1] for h in self.values())
        version = 1 if is_plain else 2
        arrays: dict[str, Any] = {"header": json.dumps({"version": version, "layers": layers})}
        for index, h in enumerate(self.values()):
            counts = {"x": h.x, "w": h.w, "pairs": h.pairs}
            arrays |= {f"{key}_{index}": c.numpy() for key, c in counts.items() if c is not None}
        file = io.BytesIO()
        np.savez_compressed(file, **arrays)
        _open(file.getvalue(), path)  # What could not be loaded must not replace a file.
        write_file(path, file.getvalue())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Workload":
        """Reads what `save` wrote."""
        arrays = _open(WORKLOAD.read(Path(path).expanduser()), path)
        try:
            header = json.loads(str(arrays["header"]()))
            if (version := header["version"]) <= _VERSION:
                layers = header["layers"]
                return Workload(
                    {at["name"]: _read(arrays, i, at["signed"]) for i, at in enumerate(layers)},
                    {at["name"]: _read_sums(**at["sums"]) for at in layers if "sums" in at},
                )
        except (KeyError, RecursionError, TypeError, ValueError):
            raise ValueError(
                f"{os.fspath(path)} holds no workload; pass a file that Workload.save wrote"
            ) from None
        raise ValueError(
            f"{os.fspath(path)} was saved in format {version}, and this release reads up to format "
            f"{_VERSION}; upgrade approx_linear"
        )

    def __getitem__(self, name: str) -> Histogram:
        return self._histograms[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._histograms)

    def __len__(self) -> int:
        return len(self._histograms)

    def _table(self) -> Table:
        tried = dict.fromkeys(key for sums in self._sums.values() for key in sums.overflows)
        lines = []
        for name, h in self.items():
            zeros = (f"{int(counts[0]) / max(1, h.macs):.1%}" for counts in (h.x, h.w))
            line = [name or "(model)", h._format(), f"{h.macs:,}", *zeros]
            if sums := self._sums.get(name):
                rates = {key: f"{n / sums.outputs:.3%}" for key, n in sums.overflows.items()}
                line += [str(sums.bits or MISSING), *(rates.get(key, MISSING) for key in tried)]
            lines.append(line)
        headings = ["Layer", "Operands", "MACs", "x = 0", "w = 0"]
        headings += ["Sum bits", *(f"Overflows of {key}" for key in tried)] * bool(self._sums)
        return Table(headings, [lines], {0, 1})

    def __repr__(self) -> str:
        lines = []
        for name, h in self.items():
            parts = [f"{printable(name) or '(model)'}: {h!r}"]
            if sums := self._sums.get(name):
                parts.append(f"sums of {sums.bits} bits" if sums.bits else "sums below zero")
                rates = ((key, count / sums.outputs) for key, count in sums.overflows.items())
                parts += (f"{rate:.3%} overflow {printable(key)}" for key, rate in rates)
            lines.append(", ".join(parts))
        return "\n".join(lines)


def workload(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_batches: int | None = None,
    forward: Forward | None = None,
    progress: bool = True,
    distributed: bool = True,
    sums: bool = True,
    accumulators: AccumulatorLike | Iterable[AccumulatorLike] = (),
) -> Workload:
    """Counts the codes that each integer multiplier of a converted model meets on the batches.

    The model runs as it is, in eval mode. `sums` also finds the bits that each layer's running sum
    needs, and how often each of `accumulators` and the layer's own overflows. The other arguments
    are those of `calibrate`.
    """
    tried = widths.overflowing(accumulators)
    if tried and not sums:
        raise ValueError("accumulators are given, but sums is false; leave one of them out")
    passes = Passes(model, batches, max_batches, forward, progress, distributed)
    histograms: dict[str, Histogram] = {}
    totals: dict[str, Sums] = {}

    def watch(name: str, layer: ApproxModule, seen: Observation) -> None:
        m, own = seen.multiplier, layer.arithmetic.accumulator
        for codes in () if m.is_float else codes_of(seen, own):
            accumulate(histograms, name, count(codes, m))
            if sums:
                accumulate(totals, name, widths.measure(codes, m, own, tried, totals.get(name)))

    passes.run("Counting codes", watch)
    histograms, totals = passes.summed(histograms), passes.summed(totals)
    if not histograms:
        raise ValueError(
            "no batch reached an integer multiplier; convert the model to one, such as "
            "'exact_int8', and pass at least one batch of inputs"
        )
    names = [name for name in passes.layers if name in histograms]
    return Workload({n: histograms[n] for n in names}, {n: totals[n] for n in names if sums})


def record(
    histograms: dict[str, Histogram], name: str, layer: ApproxModule, seen: Observation
) -> None:
    if not seen.multiplier.is_float:
        for codes in codes_of(seen, layer.arithmetic.accumulator):
            accumulate(histograms, name, count(codes, seen.multiplier))


def _open(data: bytes, path: str | os.PathLike[str]) -> Arrays:
    """The arrays of a file, once their sizes are known to be within the limits."""
    try:
        archive = open_zip(data, WORKLOAD)
        for member in archive.infolist():
            limit = HEADER if member.filename == "header.npy" else HISTOGRAM
            limit.check(member.file_size, f"its array {member.filename!r}")
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)} holds no workload: {error}") from None
    return read_npz(archive)


def _read(arrays: Arrays, index: int, signed: bool | Signs) -> Histogram:
    x, w = (torch.from_numpy(arrays[f"{key}_{index}"]()) for key in "xw")
    pairs = arrays.get(f"pairs_{index}")
    return histogram_of(
        check_signs(signed), x, w, None if pairs is None else torch.from_numpy(pairs())
    )


def _read_sums(outputs: int, bits: int | None, overflows: dict[str, int]) -> Sums:
    numbers = (outputs, 0 if bits is None else bits, *dict(overflows).values())
    if not all(isinstance(number, int) and number >= 0 for number in numbers) or not outputs:
        raise ValueError("the counts of sums are damaged")
    return Sums(outputs, bits, dict(overflows))
