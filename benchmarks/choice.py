"""Times the automatic kernel choice against every plan that could be forced.

    python benchmarks/choice.py
    python benchmarks/choice.py --csv plans.csv    # every timing, to fit the planner's costs to

Plans that are predicted to be over six times slower than the choice are left out.
"""

import argparse
import csv
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import circuits
import torch
from measure import milliseconds
from report import Table, Target, print_machine, print_targets
from torch import Tensor

import approx_linear as al
from approx_linear import _C
from approx_linear.functional import operators
from approx_linear.functional.contraction import Contraction, operands_of
from approx_linear.functional.window import Window

# M, N, K
MATRICES = {
    "cuda": [
        *((m, 4096, 4096) for m in (1, 4, 16, 128, 1024, 4096)),
        (32, 256, 256),
        (512, 512, 512),
        (64, 1000, 2048),
        (12608, 3072, 768),
        (12608, 768, 3072),
        (200704, 64, 576),
        (12544, 256, 2304),
        (3136, 512, 4608),
    ],
    "cpu": [
        *((m, 1024, 1024) for m in (1, 8)),
        (4, 300, 700),
        (32, 256, 256),
        (600, 130, 40),
        (3000, 3, 900),
        (1024, 512, 512),
        (3136, 64, 576),
    ],
}
# Batch, input channels, image side, output channels, kernel side, groups
CONVOLUTIONS = {
    "cuda": [
        (64, 64, 56, 256, 1, 1),
        (64, 256, 56, 64, 1, 1),
        (64, 128, 28, 128, 3, 1),
        (64, 1024, 14, 256, 1, 1),
        (64, 512, 7, 512, 3, 1),
        (64, 16, 112, 96, 1, 1),
        (64, 144, 56, 144, 3, 144),
        (64, 256, 28, 256, 3, 32),
    ],
    "cpu": [
        (16, 1, 28, 16, 3, 1),
        (16, 16, 14, 32, 3, 1),
        (2, 64, 28, 128, 1, 1),
        (4, 64, 28, 64, 3, 64),
    ],
}


BUDGET_MS = {"cuda": 0.3, "cpu": 10}
TURNS = {"cuda": 3, "cpu": 9}


class Case(NamedTuple):
    name: str
    call: Callable[[], Tensor]
    expected: Tensor
    """The first few rows, or the first image."""


class Timing(NamedTuple):
    plan: str
    predicted_ms: float
    ms: float


def multipliers() -> list[al.Multiplier]:
    names = ["exact_int8", "kulkarni:signed=false", "truncated:columns=7"]
    published = [circuits.published().get(name) for name in ("mul8u_KEM", "mul8u_RCG")]
    chosen = [*map(al.multiplier, names), circuits.four_terms(), *published, circuits.full_rank()]
    return [m for m in chosen if m is not None]


def cases(m: al.Multiplier, device: torch.device) -> Iterator[Case]:
    for rows, columns, depth in MATRICES[device.type]:
        x, w = (torch.randn(lines, depth, device=device) for lines in (rows, columns))
        formats = al.Arithmetic(m, per_channel=False).formats
        x, w = formats[0].quantize(x).codes, formats[1].quantize(w).codes
        call = partial(al.functional.int_linear, x, w, m)
        yield Case(f"{rows}x{columns}x{depth}", call, al.reference.int_linear(x[:1], w, m).int())

    for batch, inputs, side, outputs, taps, groups in CONVOLUTIONS[device.type]:
        x = torch.randn(batch, inputs, side, side, device=device).relu()
        w = torch.randn(outputs, inputs // groups, taps, taps, device=device)
        x_range, pad = operators.ranges(x, 0), taps // 2
        window = Window(padding_before=(pad, pad), padding_after=(pad, pad), groups=groups)
        first, second = operands_of(Contraction(x, w, None, window), al.Arithmetic(m))
        frozen = second._replace(codes=operators.quantize(second))
        call = partial(operators.contract, first, frozen, None, window, m, x.dtype)
        expected = al.reference.conv2d(
            x[:1], w, None, m, padding=(pad, pad), groups=groups, input_range=x_range
        )
        yield Case(f"{batch}x{inputs}x{side}>{outputs} k{taps} g{groups}", call, expected)


def time_plans(case: Case, device: torch.device) -> list[Timing]:
    """The automatic choice comes first."""
    timings: list[Timing] = []
    for rank in itertools.count():
        _C.set_limits(plan_rank=rank)
        result, choice = case.call(), _C.last_choice()
        predicted_ms = 1000 * choice.plan.seconds
        if rank == choice.candidates or (timings and predicted_ms > 6 * timings[0].predicted_ms):
            break
        if not torch.equal(result[:1], case.expected):
            raise SystemExit(f"{choice.plan} is wrong at {case.name}")
        ms = milliseconds(case.call, device, BUDGET_MS[device.type])
        timings.append(Timing(str(choice.plan), predicted_ms, ms))
    _C.set_limits()
    return timings


def duel(case: Case, rival: int, device: torch.device) -> tuple[float, float]:
    """Times the choice and a rival anew, since the least of many short timings is a lucky one.

    They take turns, since a shared machine's speed drifts, and the turn of the median ratio counts.
    """

    def time_of(rank: int) -> float:
        _C.set_limits(plan_rank=rank)
        return milliseconds(case.call, device, BUDGET_MS[device.type])

    turns = [(time_of(0), time_of(rival)) for _ in range(TURNS[device.type])]
    _C.set_limits()
    chosen, other = sorted(turns, key=lambda turn: turn[0] / turn[1])[len(turns) // 2]
    return chosen, min(chosen, other)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=MATRICES, default=default_device)
    parser.add_argument("--csv", type=Path, help="write every timing here")
    args = parser.parse_args()
    device = torch.device(args.device)

    torch.manual_seed(0)
    print_machine(device)
    table = Table("Choices over 15% slower than the best", "case", ["terms", "ms", "best ms"])
    records, ratios = [], []
    for m in multipliers():
        for case in cases(m, device):
            timings = time_plans(case, device)
            rival = timings.index(min(timings, key=lambda t: t.ms))
            chosen, best = duel(case, rival, device) if rival else (timings[0].ms, timings[0].ms)
            ratios.append(chosen / best)
            if ratios[-1] > 1.15:
                table.row(case.name, m.terms, chosen, best)
            records += [(m.name, m.terms, case.name, *timing) for timing in timings]
    if args.csv:
        with args.csv.open("w", newline="") as file:
            csv.writer(file).writerows([("multiplier", "terms", "case", *Timing._fields), *records])

    print(f"\n{len(ratios)} cases, geometric mean {statistics.geometric_mean(ratios):.3f}")
    print_targets([Target("The worst choice", max(ratios), "times the best", 1.15, at_most=True)])


if __name__ == "__main__":
    main()
