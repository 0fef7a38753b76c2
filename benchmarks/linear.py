"""Checks `int_linear` against the reference, then times it beside its peers.

    python benchmarks/linear.py
    python benchmarks/linear.py --device cuda --sections shapes rows

APPROX_LINEAR_REFERENCE names the folder with EvoApproxLib's tables. Without it, the section
"circuits" measures nothing and a noisy table stands in for mul8u_12N4.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import circuits
import peers
import torch
import torch.nn.functional as F
from measure import milliseconds, threads, two_core_gains, with_peak_bytes
from report import Table, Target, print_machine, print_targets
from torch import Tensor

import approx_linear as al
from approx_linear import _C


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"

    def gmacs(self, ms: float) -> float:
        return self.m * self.n * self.k / ms / 1e6


CUBE = Shape(4096, 4096, 4096)
ONE_ROW = Shape(1, 4096, 4096)
GPU_SHAPES = [
    CUBE,
    Shape(12608, 3072, 768),
    Shape(12608, 768, 3072),
    Shape(200704, 64, 576),
    Shape(12544, 256, 2304),
    Shape(3136, 512, 4608),
    Shape(128, 4096, 4096),
]
CPU_SHAPES = [Shape(1024, 512, 512), Shape(3136, 64, 576), Shape(256, 768, 768)]
# In each, one operand expanded to four terms would pass the memory target.
LARGE_SHAPES = {
    "cuda": [Shape(16384, 16384, 16384), Shape(1 << 20, 64, 1152), Shape(256, 65536, 16384)],
    "cpu": [Shape(1 << 18, 32, 1152), Shape(32, 16384, 16384)],
}


def sample(size: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` indices, with the first and the last among them."""
    drawn = torch.randperm(size)[:count]
    return torch.cat([drawn, torch.tensor([0, size - 1])]).unique().to(device)


class Case:
    """Codes of one shape for one multiplier, and a sample of their right sums."""

    def __init__(self, shape: Shape, m: al.Multiplier, device: torch.device) -> None:
        self.shape, self.m, self.device = shape, m, device
        self.x, self.w = self._codes(shape.m), self._codes(shape.n)
        self.call = partial(al.functional.int_linear, self.x, self.w, m)
        self.rows = sample(shape.m, 6, device)
        self.columns = sample(shape.n, (1 << 22) // shape.k, device)
        self.expected = al.reference.int_linear(self.x[self.rows], self.w[self.columns], m)

    def _codes(self, rows: int) -> Tensor:
        """Normal, with a deviation of 32 about the middle of the range."""
        least, dtype = (-128, torch.int8) if self.m.signed else (0, torch.uint8)
        values = torch.empty(rows, self.shape.k, device=self.device).normal_(least + 128, 32)
        return values.round_().clamp_(least, least + 255).to(dtype)

    def check(self, who: str, sums: Tensor, tolerance: float = 0) -> None:
        error = (sums[self.rows][:, self.columns].double() - self.expected).abs().max().item()
        if not error <= tolerance:
            raise SystemExit(f"{who} is wrong by {error} for {self.m.name} at {self.shape}")

    def _time(self, who: str, call: Callable[[], Tensor], tolerance: float = 0) -> float:
        self.check(who, call(), tolerance)
        return milliseconds(call, self.device, 50 if self.device.type == "cuda" else 500)

    def ours(self) -> float:
        return self._time("int_linear", self.call)

    def table_loop(self) -> float:
        return self._time("the table loop", peers.table_loop(self.x, self.w, self.m))

    def approxtorch(self) -> float | None:
        call = peers.approxtorch(self.x, self.w, self.m)
        # Each float32 addition may round by a 2^-24th of a sum that reaches K * 2^16.
        return self._time("ApproxTorch", call, self.shape.k**2 / 2**8) if call else None

    def float32(self) -> float:
        return milliseconds(partial(F.linear, self.x.float(), self.w.float()), self.device, 20)

    def int_mm(self) -> float | None:
        """A library's product of the factors, without the time that it takes to expand them."""
        if self.m.terms is None:
            return None
        x, w = (codes.view(torch.int8).repeat(1, self.m.terms) for codes in (self.x, self.w))
        return milliseconds(partial(torch._int_mm, x, w.T), self.device, 20)


def ratio(theirs: float | None, ours: float) -> float | None:
    return None if theirs is None else theirs / ours


def summarise(
    values: Sequence[float | None], how: Callable[[list[float]], float] = statistics.geometric_mean
) -> float | None:
    measured = [value for value in values if value is not None]
    return how(measured) if measured else None


def both_multipliers() -> dict[str, al.Multiplier]:
    return {"full rank": circuits.full_rank(), "4 terms": circuits.four_terms()}


def gpu_shapes(device: torch.device) -> list[Target]:
    headings = ["ms", "TMAC/s", "float32 ms", "_int_mm ms", "ApproxTorch ms", "speed-up"]
    targets = []
    for (kind, m), goals in zip(both_multipliers().items(), [(4, 5), (25, 50)], strict=True):
        table, rows = Table(f"{m.name}, {kind}", "M x N x K", headings), []
        for shape in GPU_SHAPES:
            case = Case(shape, m, device)
            ours, peer = case.ours(), case.approxtorch()
            others = (case.float32(), case.int_mm(), peer)
            rows.append((ours, shape.gmacs(ours) / 1000, *others, ratio(peer, ours)))
            table.row(shape, *rows[-1])
        means = [summarise(column) for column in zip(*rows, strict=True)]
        table.row("geometric mean", *means)
        targets += [Target(f"GPU, {kind}", means[-1], "times ApproxTorch", goal) for goal in goals]
        if m is circuits.full_rank():
            targets.append(Target(f"GPU, {kind}, {CUBE}", rows[0][1], "TMAC/s", 12))
    return targets


def gpu_rows(device: torch.device) -> list[Target]:
    table = Table("Few rows", "M x N x K", ["multiplier   ", "ms", "float32 ms", "ApproxTorch ms"])
    one_row = []
    for shape in (Shape(16, 4096, 4096), ONE_ROW):
        for m in both_multipliers().values():
            case = Case(shape, m, device)
            ours = case.ours()
            table.row(shape, m.name, ours, case.float32(), case.approxtorch())
            one_row += [ours] if shape == ONE_ROW else []

    x, w = (torch.randn(rows, ONE_ROW.k, device=device) for rows in (ONE_ROW.m, ONE_ROW.n))
    exact = partial(al.functional.linear, x, w, multiplier=al.multiplier("exact"), kernel="reduce")
    torch.testing.assert_close(exact(), F.linear(x.double(), w.double()).float(), rtol=0, atol=2e-3)
    ours, theirs = milliseconds(exact, device), milliseconds(partial(F.linear, x, w), device)
    table.row(ONE_ROW, "exact", ours, theirs, None)
    return [
        Target(f"GPU, {ONE_ROW}, the slower table", max(one_row), "ms", 0.03, at_most=True),
        Target(f"GPU, {ONE_ROW}, exact", ours / theirs, "times F.linear", 1.1, at_most=True),
    ]


def gpu_circuits(device: torch.device) -> list[Target]:
    headings = ["terms", "ms", "ApproxTorch ms", "speed-up"]
    table, rows = Table(f"EvoApproxLib at {CUBE}", "circuit", headings), []
    for name, m in circuits.published().items():
        case = Case(CUBE, m, device)
        ours, peer = case.ours(), case.approxtorch()
        rows.append((ours, peer, ratio(peer, ours)))
        table.row(name, m.terms, *rows[-1])
    medians = [summarise([row[i] for row in rows], statistics.median) for i in range(3)]
    table.row("median", None, *medians)
    return [Target(f"GPU, median of {len(rows)} circuits", medians[-1], "times ApproxTorch", 35)]


def cpu_shapes(device: torch.device) -> list[Target]:
    headings = ["1 thread", "table loop", "float32", "speed-up", "2 threads over 1", "limit"]
    isa, targets = _C.describe_device(-1).isa, []
    goals = (10, 40) if isa in (_C.Isa.avx512, _C.Isa.amx) else (5, 5)
    for (kind, m), goal in zip(both_multipliers().items(), goals, strict=True):
        table, rows = Table(f"{m.name}, {kind}, {isa.name}, in GMAC/s", "M x N x K", headings), []
        for shape in CPU_SHAPES:
            case = Case(shape, m, device)
            with threads(1):
                one, loop, real = case.ours(), case.table_loop(), case.float32()
            with threads(2):
                case.check("int_linear on two threads", case.call())
            scalings = two_core_gains(case.call)
            rows.append((*map(shape.gmacs, (one, loop, real)), loop / one, *scalings))
            table.row(shape, *rows[-1])
        means = [summarise(column) for column in zip(*rows, strict=True)]
        table.row("geometric mean", *means)
        targets += [
            Target(f"CPU, {kind}, one thread", means[-3], "times the table loop", goal),
            Target(f"CPU, {kind}, two threads", means[-2], "times one thread", 1.7),
        ]
    return targets


def memory(device: torch.device) -> list[Target]:
    multipliers = both_multipliers()
    table, rows = Table("MiB beside operands and result", "M x N x K", list(multipliers)), []

    def extra_mib(case: Case) -> float:
        sums, peak = with_peak_bytes(case.call, device)
        case.check("int_linear", sums)
        return max(peak - sums.nbytes, 0) / 2**20

    for shape in LARGE_SHAPES[device.type]:
        rows.append([extra_mib(Case(shape, m, device)) for m in multipliers.values()])
        table.row(shape, *rows[-1])
    return [Target("Memory, the most of any case", max(map(max, rows)), "MiB", 512, at_most=True)]


SECTIONS = {
    "cuda": {"shapes": gpu_shapes, "rows": gpu_rows, "memory": memory, "circuits": gpu_circuits},
    "cpu": {"shapes": cpu_shapes, "memory": memory},
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=SECTIONS, default=default_device)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS["cuda"], help="default: all")
    parser.add_argument("--isa", choices=_C.Isa.__members__, help="default: the best of this CPU")
    args = parser.parse_args()
    if args.isa:
        _C.set_limits(isa=_C.Isa.__members__[args.isa])
    device, sections = torch.device(args.device), SECTIONS[args.device]
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; pass --device cpu")
    for name in args.sections or ():
        if name not in sections:
            parser.error(f"section {name!r} needs a GPU; the CPU has {', '.join(sections)}")

    torch.manual_seed(0)
    print_machine(device)
    print_targets([t for name in args.sections or sections for t in sections[name](device)])


if __name__ == "__main__":
    main()
