"""`approx-linear export`: a multiplier in another tool's layout."""

import argparse

from approx_linear.arithmetic import Arithmetic
from approx_linear.cli import arguments
from approx_linear.cli.inspection import operands
from approx_linear.cli.output import Result
from approx_linear.multipliers.parts import COSTS

SUMMARY = (
    "Write a built-in, a table file, a C model or a Verilog design as a table file or Verilog."
)
EXAMPLE = "mul8u_2AC.v mul8u_2AC.bin --layout tfapprox"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_multiplier(parser, "IN")
    parser.add_argument(
        "out", type=arguments.output, metavar="OUT", help="such as .npz, .csv, .npy, .h, .bin or .v"
    )
    parser.add_argument("--layout", help="a tool's layout, such as tfapprox, adapt or approxtorch")
    parser.add_argument("--name", help="the name to store")
    for cost in COSTS:
        flag = f"--{cost.replace('_', '-')}"
        parser.add_argument(flag, type=float, metavar="X", help="a cost to store")


def run(args: argparse.Namespace) -> Result:
    costs = {cost: getattr(args, cost) for cost in COSTS}
    m = arguments.read_multiplier(args)
    if isinstance(m, Arithmetic):
        raise ValueError(
            f"{args.multiplier!r} has formats, which a table file cannot hold; export the "
            "multiplier alone"
        )
    m = m.replace(name=args.name, **costs)
    m.save(args.out, args.layout)
    codes = {"signed": m.signed, "signs": m.signs, "bits": m.bits}
    data = {"name": m.name, **codes, "path": str(args.out)}
    return Result(data, f"Wrote {m.name} ({operands(m)}) to {args.out}")
