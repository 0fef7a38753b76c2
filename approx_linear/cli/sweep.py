"""`approx-linear sweep`: a model's score under each of many multipliers."""

import argparse

from approx_linear.cli import studies
from approx_linear.cli.output import Result
from approx_linear.report.export import sensitivity_rows, sweep_rows
from approx_linear.study import sensitivity, sweep

SUMMARY = "Score a model with each multiplier in every layer."
EXAMPLE = "my_model:build circuits/ drum:k=4 --sensitivity --html report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies.add_arguments(parser)
    parser.add_argument("--sensitivity", action="store_true", help="also score each layer alone")


def run(args: argparse.Namespace) -> Result | None:
    with studies.prepared(args) as (_, study):
        result = sweep(**study)
        by_layer = [sensitivity(**study)] if args.sensitivity else []
    if not studies.is_first_rank():
        return None
    studies.write(args, result, *by_layer)
    data = studies.describe(result.setup) | {"rows": sweep_rows(result)}
    if by_layer:
        data["sensitivity"] = sensitivity_rows(*by_layer)
    return Result(data, "\n\n".join(map(str, [result, *by_layer])))
