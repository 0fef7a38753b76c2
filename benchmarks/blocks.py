"""Checks frozen layers with block scales against the reference, then times them beside bfloat16.

python benchmarks/blocks.py
python benchmarks/blocks.py --device cpu
"""

import argparse
from functools import partial

import circuits
import torch
from measure import milliseconds
from report import Table, Target, print_machine, print_targets
from torch import Tensor

import approx_linear as al

SIDES = {"cuda": 4096, "cpu": 1024}


def layer_time(a: al.Arithmetic, x: Tensor, w: Tensor) -> float:
    """In ms, with the quantising of the input."""
    layer = al.ApproxLinear(w.shape[1], len(w), False, "meta", multiplier=a)
    layer.weight = torch.nn.Parameter(w)
    al.freeze(layer)
    # The first rows hold both operands' largest values, so a sample has the scales of the whole.
    rows = [0, 1, len(x) // 2, len(x) - 1]
    expected = al.reference.linear(x[rows].cpu(), w[rows].cpu(), None, a)
    tolerance = 2**-7 * expected.abs().max() if a.effective_multiplier.is_float else 0
    if not (layer(x)[rows][:, rows].cpu() - expected).abs().max() <= tolerance:
        raise SystemExit(f"the outputs of {a} are wrong")
    return milliseconds(partial(layer, x), x.device, 20 if x.is_cuda else 300)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    torch.manual_seed(0)
    print_machine(device)
    size, dtype = SIDES[device.type], torch.bfloat16 if device.type == "cuda" else torch.float32
    x, w = torch.randn(2, size, size, device=device, dtype=dtype)
    x[0, :2] = w[0, :2] = torch.tensor([-8, 8])
    baseline = milliseconds(partial(torch.nn.functional.linear, x, w), device, 20)
    table = Table(f"{size}^3", "Multiplier", ["Formats".rjust(32), "ms", f"x {dtype}"])

    def measure(label: str, m: al.Multiplier | str, first: str, second: str) -> float:
        found = layer_time(al.Arithmetic(m, input_format=first, weight_format=second), x, w)
        table.row(label, f"{first} x {second}", found, found / baseline)
        return found

    table.row("torch", str(dtype), baseline, 1.0)
    targets = []
    tables = {
        "1 term": al.multiplier("exact_int8"),
        "4 terms": circuits.four_terms(),
        "mitchell": al.multiplier("mitchell"),
        "full rank": circuits.full_rank(),
    }
    for label, m in tables.items():
        formats = ("auto", "auto:block=32", "auto:block=128")
        plain, short, _ = (measure(label, m, each, each) for each in formats)
        case = f"{label}, blocks of 32"
        if label in ("1 term", "4 terms"):
            targets.append(Target(case, short / baseline, "x bfloat16", 6, True))
        else:
            targets.append(Target(case, short / plain, "x its time without blocks", 1.5, True))
    mixed = measure("float_mitchell", "float_mitchell", "float16", "e2m1:block=128")
    targets.append(Target("float16 x FP4, float_mitchell", mixed / baseline, "x bfloat16", 4, True))
    measure("exact", "exact", "int8:per=row", "uint4:block=128")
    for name in ("mxfp4", "nvfp4", "e4m3"):
        measure("exact", "exact", name, name)
    if device.type == "cuda":
        print_targets(targets)


if __name__ == "__main__":
    main()
