"""Times the tensor-core paths at 4096^3 beside torch's own products.

    python benchmarks/terms.py

Each result is checked against the reference first. Tables multiply codes, as `torch._int_mm` does.
The times of float multipliers include rounding their bfloat16 operands.
"""

import argparse
from functools import partial

import circuits
import torch
from functions import time_linear
from linear import CUBE, Case, Shape
from measure import milliseconds
from report import Table, Target, print_machine, print_targets

import approx_linear as al
from approx_linear import _C

CPU_SHAPE = Shape(256, 256, 256)
FLOATS = ["lmul:format=e4m3", "float_mitchell:format=e5m2", "float_truncated"]


def of_terms(count: int) -> al.Multiplier:
    if count in (1, 4):
        return al.multiplier("exact_int8") if count == 1 else circuits.four_terms()
    x, w = torch.randint(-7, 8, (2, 256, count))
    return al.Multiplier.from_table(x @ w.T, signed=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    shape = CUBE if device.type == "cuda" else CPU_SHAPE
    print_machine(device)
    torch.manual_seed(0)

    x, w = torch.randn(2, shape.m, shape.k, device=device, dtype=torch.bfloat16)
    half = milliseconds(partial(torch.nn.functional.linear, x, w), device, 20)
    int_mm = Case(shape, of_terms(1), device).int_mm()
    assert int_mm is not None
    title = f"{shape}; bfloat16 takes {half:.3f} ms, and torch._int_mm {int_mm:.3f}"
    table, times = Table(title, "Multiplier", ["ms", "Times bfloat16", "Plan"]), {}
    for count in (1, 2, 3, 4, 5, 8, 9, 16):
        m = of_terms(count)
        times[count] = ms = Case(shape, m, device).ours()
        table.row(f"{m.terms} terms", ms, ms / half, _C.last_choice().plan)
    ratios = {}
    for name in FLOATS:
        ratios[name] = time_linear(al.multiplier(name), x, w) / half
        table.row(name, ratios[name] * half, ratios[name], _C.last_choice().plan)
    if device.type == "cuda":
        print_targets(
            [
                Target("1 term", times[1] / int_mm, "times torch._int_mm", 1, at_most=True),
                Target("5 terms", times[5] / times[4], "times 4 terms", 1.35, at_most=True),
                Target(FLOATS[0], ratios[FLOATS[0]], "times bfloat16", 12, at_most=True),
            ]
        )


if __name__ == "__main__":
    main()
