"""`approx-linear info`: the build, the devices, and a known-answer test of every kernel."""

import argparse
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from approx_linear import _C, reference
from approx_linear._version import __version__
from approx_linear.arithmetic import Arithmetic
from approx_linear.cli.output import Result
from approx_linear.functional import int_linear, linear
from approx_linear.functional.kernels import kernels
from approx_linear.multipliers import Multiplier, multiplier
from approx_linear.report.text import table

SUMMARY = "Print the build and the devices, and test every kernel against known answers."
EXAMPLE = "--json"

_ORDERED = "ordered"  # The kernel of modelled sums.
_PASSED = "ok"
_NO_CUDA = "no kernels; install the CUDA toolkit, then reinstall with APPROX_LINEAR_CUDA=1"
# Primes, so that every kernel meets a partial tile in every direction.
_ROWS, _COLUMNS, _DEPTH = 37, 43, 257


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> Result:
    build = {
        "version": __version__,
        "location": str(Path(_C.__file__).parent),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "compiler": _C.COMPILER,
        "cuda_architectures": _C.CUDA_ARCHITECTURES.split(),
    }
    multipliers = _multipliers()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = [_examine(device, multipliers) for device in (torch.device("cpu"), *gpus)]

    rows = [
        ("approx_linear", f"{build['version']} in {build['location']}"),
        ("Python", build["python"]),
        ("torch", build["torch"]),
        ("C++ compiler", build["compiler"]),
        ("CUDA kernels", _C.CUDA_ARCHITECTURES or "not built"),
    ]
    failed = []
    for entry in devices:
        rows += [("", ""), (entry["device"], entry["description"])]
        rows += [(f"  {name}", verdict) for name, verdict in entry["kernels"].items()]
        failed += [f"{k} on {entry['device']}" for k, v in entry["kernels"].items() if v != _PASSED]
    failure = f"the known-answer test failed: {', '.join(failed)}" if failed else None
    return Result({**build, "devices": devices, "ok": not failed}, table(rows, left=2), failure)


def _multipliers() -> list[Multiplier]:
    """Asymmetric tables of each pair of signs, with and without factors; formulas; floats."""
    noise = torch.randint(2**16, (256, 256), generator=torch.Generator().manual_seed(0))
    return [
        multiplier("broken_array:rows=2,columns=5"),
        Multiplier.from_function(lambda x, w: x * (w | 3) + 64, signed=False, name="offset"),
        Multiplier.from_table(noise, signed=False, name="random"),
        multiplier("broken_array:signed=(false,true),rows=2,columns=5"),
        multiplier("broken_array:signed=(true,false),rows=2,columns=5"),
        multiplier("broken_array:bits=10,rows=2,columns=5"),
        multiplier("float_truncated"),
        multiplier("exact"),
    ]


def _examine(device: torch.device, multipliers: list[Multiplier]) -> dict[str, Any]:
    entry = {"device": str(device), "description": _describe(device)}
    if device.type == "cuda" and not _C.CUDA_ARCHITECTURES:
        return {**entry, "description": f"{entry['description']}: {_NO_CUDA}", "kernels": {}}
    usable = {m: [*kernels(m, device), *[_ORDERED] * (not m.is_float)] for m in multipliers}
    verdicts = {
        kernel: next(_faults(kernel, device, able), _PASSED)
        for kernel in _C.KERNELS
        if (able := [m for m in multipliers if kernel in usable[m]])
    }
    return {**entry, "kernels": verdicts}


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        facts = _C.describe_device(-1)
        return f"{platform.machine()}, {facts.isa.name} kernels, threads: {facts.processors}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def _faults(kernel: str, device: torch.device, multipliers: list[Multiplier]) -> Iterator[str]:
    for m in multipliers:
        try:
            if not _is_right(kernel, device, m):
                yield f"FAILED: wrong answer for the multiplier {m.name}"
        except (RuntimeError, ValueError) as error:
            yield f"FAILED: {' '.join(str(error).split())}"


def _is_right(kernel: str, device: torch.device, m: Multiplier) -> bool:
    """Checks the layer and the raw sums. The values are whole, so float sums are exact too."""
    seeded = torch.Generator().manual_seed(0)
    x, w = torch.randint(-128, 128, (_ROWS + _COLUMNS, _DEPTH), generator=seeded).split(
        [_ROWS, _COLUMNS]
    )
    a = Arithmetic(m, accumulator="loa:low=3") if kernel == _ORDERED else m
    out = linear(x.to(device, torch.float32), w.to(device, torch.float32), None, a, kernel=kernel)
    if not torch.equal(out.cpu(), reference.linear(x.float(), w.float(), None, a)):
        return False
    if m.is_float:
        return True
    x_dtype, w_dtype = (torch.int8 if signed else torch.uint8 for signed in m.signs)
    x, w = x.to(x_dtype), w.to(w_dtype)
    sums = int_linear(x.to(device), w.to(device), a, kernel=kernel)
    return torch.equal(sums.cpu().long(), reference.int_linear(x, w, a))
