"""`approx-linear search`: the multiplier for each layer."""

import argparse

from approx_linear.cli import arguments, studies
from approx_linear.cli.output import Result
from approx_linear.report.export import point_row, sweep_rows
from approx_linear.study import search

SUMMARY = "Find the multiplier for each layer that gives the least energy within a drop."
EXAMPLE = "my_model:build circuits/ --confirm my_model:other_batches --save best.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies.add_arguments(parser)
    add = parser.add_argument
    add("--max-drop", type=float, default=0.01, metavar="X", help="of the score (default: 0.01)")
    add(
        "--confirm",
        type=arguments.function,
        metavar="MODULE:FUNCTION",
        help="returns other batches, on which the best must keep within the drop too; without "
        "them the search overfits, and the best is likely to drop more on new data",
    )
    add("--budget", type=arguments.count, default=300, metavar="N", help="default: 300 evaluations")
    add("--seed", type=arguments.count, default=0, metavar="N", help="default: 0")
    add("--save", type=arguments.output, metavar="FILE", help="write the best assignment as JSON")


def run(args: argparse.Namespace) -> Result | None:
    with studies.prepared(args) as (workload, study):
        if args.confirm:
            study["confirm"] = workload.with_batches(args.confirm).evaluate()
        result = search(**study, max_drop=args.max_drop, budget=args.budget, seed=args.seed)
    if not studies.is_first_rank():
        return None
    if args.save and result.best:
        result.best.assignment.save(args.save)
    studies.write(args, result)
    data = studies.describe(result.setup) | {
        "max_drop": result.max_drop,
        "evaluations": result.evaluations,
        "best": result.best and point_row(result, result.best),
        "front": [point_row(result, point) for point in result.front],
        "sweep": sweep_rows(result.sweep),
    }
    failure = f"no assignment keeps within a drop of {args.max_drop:g}; raise --max-drop"
    return Result(data, str(result), None if result.best else failure)
