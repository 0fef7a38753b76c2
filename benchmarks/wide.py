"""Times integer multipliers of 9 to 16 bits beside bfloat16, in one product of 4096^3.

    python benchmarks/wide.py [FOLDER] [--count N]

FOLDER holds C models, such as EvoApproxLib's of 12 and 16 bits. Each result is checked against the
reference first. The times are those of a bfloat16 layer, so they include quantising the operands.
"""

import argparse
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from measure import milliseconds
from report import Table, Target, print_machine, print_targets
from torch import Tensor

import approx_linear as al
from approx_linear import _C, reference

SIDES = {"cuda": 4096, "cpu": 512}
CHECKED_LINES = 16
BUILT_INS = [
    "exact_int16",
    "drum:bits=16,k=6",
    "kulkarni:bits=16",
    "truncated:bits=12",
    "truncated:bits=16",
    "truncated:bits=16,columns=16",
]

# In times bfloat16's time: for truncated:bits=16, and for a share of the C models.
BUILT_IN_GOAL, MODEL_GOAL, MODEL_SHARE = 15, 60, 60 / 81


def sample(folder: Path | None, count: int | None) -> list[Path]:
    """Evenly spread over the files in order of name."""
    files = sorted(folder.glob("*.c")) if folder else []
    count = min(count or len(files), len(files))
    return [files[(2 * i + 1) * len(files) // (2 * count)] for i in range(count)]


def load(path: Path, device: torch.device) -> al.Multiplier:
    """With its builds made, so that several can compile at once."""
    # Some of EvoApproxLib's are too far from exact for their signs to be inferred.
    named = re.match(r"mul(\d+)([su])_", path.name)
    m = al.load(path, bits=int(named[1]), signed=named[2] == "s") if named else al.load(path)
    if device.type == "cuda":
        al.kernels(m, device)
    return m


def time_linear(m: al.Multiplier, x: Tensor, w: Tensor) -> float:
    call = partial(al.functional.linear, x, w, None, m)
    lines = slice(None, None, len(x) // CHECKED_LINES - 1)
    expected = reference.linear(x[lines].cpu(), w[lines].cpu(), None, m, reference.ranges(x).cpu())
    torch.testing.assert_close(call()[lines, lines].cpu(), expected, rtol=0, atol=0)
    if m.terms is None and x.is_cuda:  # Seconds a call: once is enough.
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start)
    return milliseconds(call, x.device, budget_ms=30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="of C models")
    parser.add_argument("--count", type=int, help="time only so many of them")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    device = torch.device(args.device)
    print_machine(device)
    with ThreadPoolExecutor() as pool:
        models = list(pool.map(partial(load, device=device), sample(args.folder, args.count)))

    torch.manual_seed(0)
    side = SIDES[device.type]
    x, w = torch.randn(2, side, side, device=device, dtype=torch.bfloat16)
    baseline = milliseconds(partial(torch.nn.functional.linear, x, w), device)
    title = f"Linear layers of {side}^3; bfloat16 takes {baseline:.3f} ms"
    table = Table(title, "Multiplier", ["Terms", "Kernel", "ms", "Times bfloat16"])

    def ratio(name: str, m: al.Multiplier) -> float:
        terms, ms = m.terms, time_linear(m, x, w)
        table.row(name, terms, _C.last_choice().plan.kernel, ms, ms / baseline)
        return ms / baseline

    ratios = {name: ratio(name, al.multiplier(name)) for name in BUILT_INS}
    met = [ratio(m.name, m) <= MODEL_GOAL for m in models]
    if device.type == "cuda":
        name = "truncated:bits=16"
        targets = [Target(name, ratios[name], "times bfloat16", BUILT_IN_GOAL, at_most=True)]
        if met:
            name = f"C models within {MODEL_GOAL} times bfloat16"
            targets.append(Target(name, sum(met), f"of {len(met)}", round(MODEL_SHARE * len(met))))
        print_targets(targets)


if __name__ == "__main__":
    main()
