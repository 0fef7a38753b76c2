"""Checks modelled sums against the reference, then times them beside the exact sum.

    python benchmarks/accumulators.py
    python benchmarks/accumulators.py --device cpu

On the CPU, one thread runs, and the baseline is a plain C loop over the table.
"""

import argparse
from functools import partial

import circuits
import peers
import torch
from linear import CUBE, Shape, sample
from measure import milliseconds, threads
from report import Table, Target, print_machine, print_targets
from torch import Tensor

import approx_linear as al

CPU_SHAPE = Shape(1024, 512, 512)
SATURATE = "saturate:bits=18"
# It drops the carries out of its three low columns.
ADDER = "int add(int a, int b) { return (a & 248) + (b & 248) + ((a ^ b) & 7); }"


class Case:
    """Normal operands of one shape for one multiplier, with a deviation of 32 codes."""

    def __init__(self, shape: Shape, m: al.Multiplier, device: torch.device) -> None:
        self.shape, self.m, self.device = shape, m, device
        self.x, self.w = (self._operand(rows) for rows in (shape.m, shape.n))

    def _operand(self, rows: int) -> Tensor:
        values = torch.randn(rows, self.shape.k, device=self.device)
        if self.m.is_float:
            return values
        return (32 * values).round_().clamp_(-128, 127).to(torch.int8)

    def time(self, accumulator: al.Accumulator | str) -> float:
        a = al.Arithmetic(self.m, accumulator=accumulator)
        rows, columns = (sample(size, 6, self.device) for size in self.shape[:2])
        x, w = self.x[rows].cpu(), self.w[columns].cpu()
        if self.m.is_float:
            call = partial(al.functional.linear, self.x, self.w, None, a)
            expected = al.reference.linear(x, w, None, a)
        else:
            call = partial(al.functional.int_linear, self.x, self.w, a)
            expected = al.reference.int_linear(x, w, a).int()
        if not torch.equal(call()[rows][:, columns].cpu(), expected):
            raise SystemExit(f"the sums of {a} are wrong at {self.shape}")
        return milliseconds(call, self.device, 30 if self.device.type == "cuda" else 500)


def any_table() -> al.Multiplier:
    """Of full rank, and signed, so that a saturating sum depends on the order."""
    noise = torch.randint(-1408, 1409, (256, 256), generator=torch.Generator().manual_seed(0))
    table = al.multiplier("exact_int8").table() + noise
    return al.Multiplier.from_table(table, signed=True, name="noisy_int8")


def measure(shape: Shape, device: torch.device) -> tuple[dict[tuple[str, str], float], Case]:
    """The time of each (multiplier, sum) in ms."""
    tables = {"4 terms": circuits.four_terms(), "any table": any_table()}
    sums: dict[str, al.Accumulator | str] = {
        "exact": "exact",
        "wrap": "wrap:bits=18",
        "saturate": SATURATE,
        "saturate, chunk=64": f"{SATURATE},chunk=64",
        "saturate, tree=8": f"{SATURATE},tree=8",
        "lower-part OR": "loa:low=6",
        "8-bit circuit": al.load_adder(ADDER, bits=8),
    }
    cases = {name: Case(shape, m, device) for name, m in tables.items()}
    table = Table(f"{shape}: ms, and GMAC/s", "Sum", [*tables, *tables])
    times = {}
    for label, accumulator in sums.items():
        found = [case.time(accumulator) for case in cases.values()]
        table.row(label, *found, *map(shape.gmacs, found))
        times |= {(name, label): ms for name, ms in zip(cases, found, strict=True)}

    floats = Case(shape, al.multiplier("float_mitchell"), device)
    ms = times["floats", "float16"] = floats.time("float:format=float16")
    Table("After float_mitchell", "Sum", ["ms", "GMAC/s"]).row("float16", ms, shape.gmacs(ms))
    return times, cases["any table"]


def on_gpu(device: torch.device) -> list[Target]:
    times, _ = measure(CUBE, device)
    goals = {
        ("4 terms", "saturate"): 8,
        ("any table", "saturate"): 2,
        ("4 terms", "lower-part OR"): 4,
        ("4 terms", "8-bit circuit"): 1,
        ("floats", "float16"): 2,
    }
    wrapping = [
        Target(f"{m}, wrap", times[m, "wrap"] / times[m, "exact"], "x the exact sum", 1.05, True)
        for m in ("4 terms", "any table")
    ]
    return wrapping + [
        Target(", ".join(key), CUBE.gmacs(times[key]) / 1000, "TMAC/s", goal)
        for key, goal in goals.items()
    ]


def on_cpu(device: torch.device) -> list[Target]:
    with threads(1):
        times, case = measure(CPU_SHAPE, device)
        loop = peers.table_loop(case.x, case.w, case.m)
        if not torch.equal(loop(), al.functional.int_linear(case.x, case.w, case.m)):
            raise SystemExit("the table loop is wrong")
        gain = milliseconds(loop, device, 500) / times["any table", "saturate"]
    return [Target("any table, saturate", gain, "x the C loop's exact sum", 4)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    torch.manual_seed(0)
    print_machine(device)
    print_targets(on_gpu(device) if device.type == "cuda" else on_cpu(device))


if __name__ == "__main__":
    main()
