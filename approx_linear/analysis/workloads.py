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

from approx_linear.analysis.codes import codes_of
from approx_linear.analysis.histograms import Histogram, count, histogram_of
from approx_linear.analysis.passes import Passes, accumulate
from approx_linear.arithmetic import ArithmeticLike
from approx_linear.formats.codes import Signs, check_signs, signed_argument
from approx_linear.formats.files import write_file
from approx_linear.formats.limits import HEADER, HISTOGRAM, WORKLOAD
from approx_linear.formats.names import printable
from approx_linear.formats.tables.arrays import Arrays, open_zip
from approx_linear.formats.tables.numpy_file import read_npz
from approx_linear.models.batches import Forward
from approx_linear.multipliers import Metrics
from approx_linear.nn import ApproxModule
from approx_linear.nn.observers import Observation

# Format 2 adds mixed signs. Any other workload is written in format 1, which every release reads.
_VERSION = 2


class Workload(Mapping[str, Histogram]):
    """The histogram of each layer, by the layer's name."""

    def __init__(self, histograms: Mapping[str, Histogram]) -> None:
        self._histograms = dict(histograms)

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
        layers = [
            {"name": name, "signed": signed_argument(h.signs), "bits": h.bits}
            for name, h in self.items()
        ]
        version = 1 if all(h.signs[0] == h.signs[1] for h in self.values()) else 2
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
                layers = enumerate(header["layers"])
                return Workload({at["name"]: _read(arrays, i, at["signed"]) for i, at in layers})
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

    def __repr__(self) -> str:
        return "\n".join(f"{printable(name) or '(model)'}: {h!r}" for name, h in self.items())


def workload(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_batches: int | None = None,
    forward: Forward | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> Workload:
    """Counts the codes that each integer multiplier of a converted model meets on the batches.

    The model runs as it is, in eval mode. The arguments are those of `calibrate`.
    """
    passes = Passes(model, batches, max_batches, forward, progress, distributed)
    histograms: dict[str, Histogram] = {}
    passes.run("Counting codes", functools.partial(record, histograms))
    histograms = passes.summed(histograms)
    if not histograms:
        raise ValueError(
            "no batch reached an integer multiplier; convert the model to one, such as "
            "'exact_int8', and pass at least one batch of inputs"
        )
    return Workload({name: histograms[name] for name in passes.layers if name in histograms})


def record(
    histograms: dict[str, Histogram], name: str, layer: ApproxModule, seen: Observation
) -> None:
    if not seen.multiplier.is_float:
        for codes in codes_of(seen):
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
