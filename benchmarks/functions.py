"""Times the multipliers that have no 8-bit table: those on floats and those of 9 to 16 bits.

    python benchmarks/functions.py

Each is checked against the reference first. The times include rounding or quantising the operands.
"""

import argparse
from functools import partial

import torch
from measure import milliseconds
from report import Table, Target, print_machine, print_targets
from torch import Tensor

import approx_linear as al
from approx_linear import reference

SIDES = {"cuda": 4096, "cpu": 512}
IMAGES = {"cuda": (32, 144, 56, 56), "cpu": (2, 144, 56, 56)}
CHECKED_LINES = 16

# Leaves out the product of the two low bytes, and sets one bit in its place.
C_MODEL = """
int32_t multiply(int16_t x, int16_t w) {
  const int32_t high = (x & ~255) * w, middle = (x & 255) * (w & ~255);
  return (high + middle) | 0x40;
}
"""


def multipliers() -> dict[str, tuple[al.Multiplier, float | None]]:
    """Each with its target on a GPU, in TMAC/s."""
    seeded = torch.Generator().manual_seed(0)
    mantissas = al.Multiplier.from_mantissa_table(torch.randint(256, (128, 128), generator=seeded))
    table = al.Multiplier.from_function(lambda x, w: x * w & ~15, bits=12)
    built_ins = {
        "float_mitchell": 5,
        "lmul": 5,
        "lmul:format=e4m3": None,
        "float_truncated": None,
        "kulkarni:bits=16": 1,
        "drum:bits=16,k=6": None,
        "mitchell:bits=16": None,
        "truncated:bits=16": None,
    }
    return {
        **{name: (al.multiplier(name), goal) for name, goal in built_ins.items()},
        "bfloat16 mantissa table": (mantissas, 2),
        "16-bit C model": (al.load(C_MODEL), 1),
        "12 x 12 table": (table, None),
    }


def check(out: Tensor, expected: Tensor, m: al.Multiplier) -> None:
    """Sums of floats depend on their order, and everything else is exact."""
    tolerance = 1e-4 * float(expected.abs().max()) if m.is_float else 0
    rounding = torch.finfo(out.dtype).eps if m.is_float and out.itemsize == 2 else 0
    torch.testing.assert_close(out.cpu(), expected, rtol=rounding, atol=tolerance)


def time_linear(m: al.Multiplier, x: Tensor, w: Tensor) -> float:
    call = partial(al.functional.linear, x, w, None, m)
    rows, columns = (slice(None, None, max(len(v) // CHECKED_LINES - 1, 1)) for v in (x, w))
    x_range = None if m.is_float else reference.ranges(x).cpu()
    expected = reference.linear(x[rows].cpu(), w[columns].cpu(), None, m, x_range)
    check(call()[rows, columns], expected, m)
    return milliseconds(call, x.device, budget_ms=30)


def time_depthwise(m: al.Multiplier, x: Tensor, w: Tensor) -> float:
    call = partial(al.functional.conv2d, x, w, padding=1, groups=len(w), multiplier=m)
    x_range = None if m.is_float else reference.ranges(x).cpu()
    first = x[-1:, :4].cpu(), w[:4].cpu()
    expected = reference.conv2d(*first, None, m, padding=(1, 1), groups=4, input_range=x_range)
    check(call()[-1:, :4], expected, m)
    return milliseconds(call, x.device, budget_ms=30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    side, on_gpu = SIDES[device.type], device.type == "cuda"
    print_machine(device)

    torch.manual_seed(0)
    x, w = torch.randn(2, side, side, device=device)
    images = torch.randn(IMAGES[device.type], device=device)
    filters = torch.randn(images.shape[1], 1, 3, 3, device=device)
    unit, macs_per_ms = ("TMAC/s", 1e9) if on_gpu else ("GMAC/s", 1e6)
    title = f"Linear layers of {side}^3 and of one row; 3 x 3 depthwise on {list(images.shape)}"
    table = Table(title, "Multiplier", [unit, "One row, ms", "Depthwise, ms"])
    targets = []
    for name, (m, goal) in multipliers().items():
        rate = side**3 / time_linear(m, x, w) / macs_per_ms
        table.row(name, rate, time_linear(m, x[:1], w), time_depthwise(m, images, filters))
        if goal and on_gpu:
            targets.append(Target(f"{name} at {side}^3", rate, unit, goal))
    if targets:
        print_targets(targets)


if __name__ == "__main__":
    main()
