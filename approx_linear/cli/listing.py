"""`approx-linear list`: the built-in multipliers, or those in files and folders."""

import argparse
import warnings

from approx_linear.analysis.synthesis import Cost, Flow
from approx_linear.cli import arguments
from approx_linear.cli.inspection import describe, operands
from approx_linear.cli.output import Result
from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.builtin import BUILTINS
from approx_linear.multipliers.options import Options
from approx_linear.report.facts import Row, cost_columns, fact, metric_columns
from approx_linear.report.latex import comparison
from approx_linear.report.text import table
from approx_linear.study.candidates import gather
from approx_linear.study.energy import circuit_of, warn_of_mixed_costs
from approx_linear.study.sweeps import circuits

SUMMARY = "List the built-in multipliers, or the given ones with their errors and costs."
EXAMPLE = "circuits/ drum:k=4"


class _Defaults(Options):
    """Notes each parameter that a built-in asks for."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "")
        self.found: dict[str, str] = {}

    def _take(self, key: str, default: str) -> str:
        self.found[key] = default
        return default

    def flag(self, key: str, default: bool) -> bool:
        self.found[key] = str(default).lower()
        return default


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "multipliers", nargs="*", metavar="MULTIPLIER", help="a name, a file or a folder"
    )
    arguments.add_synthesis(parser)
    parser.add_argument(
        "--latex", type=arguments.output, metavar="FILE", help="write the table for booktabs"
    )


def run(args: argparse.Namespace) -> Result:
    if args.multipliers:
        return _given(args)
    if args.latex or args.synthesize or args.liberty:
        raise ValueError("there is nothing to compare; name multipliers, such as builtins:bits=8")
    return _built_in()


def _built_in() -> Result:
    rows, lines = [], [("Name", "Parameters and defaults", "Product")]
    for name, builtin in BUILTINS.items():
        defaults = _Defaults(name)
        builtin.build(defaults)
        rows.append({"name": name, "parameters": defaults.found, "summary": builtin.summary})
        listed = ",".join(f"{key}={value}" for key, value in defaults.found.items())
        lines.append((name, listed, builtin.summary))
    hint = (
        "Parameters follow a colon, as in drum:k=3. The baselines are exact_int8 and exact_uint8."
    )
    return Result({"multipliers": rows}, f"{table(lines, left=3)}\n\n{hint}")


def _given(args: argparse.Namespace) -> Result:
    flow = Flow(args.liberty) if args.liberty or args.synthesize else None
    candidates = gather(args.multipliers)
    rows: list[Row] = []
    shown: list[Row] = []
    costs, errors = [], []
    for name, value, error, *_ in candidates:
        if value is None:
            rows.append({"name": name, "error": error})
            errors.append(f"{name}: {error}")
            continue
        m = circuit_of(value)
        costs.append(_cost(flow, m) if flow else None)
        rows.append(describe(value, costs[-1]) | {"name": name, "error": None})
        shown.append(rows[-1] | {"operands": operands(m)})
    if flow is None:
        warn_of_mixed_costs(circuits(candidates))

    columns = metric_columns(("mae", "wce", "ep", "mre", "nmed"))
    stated = {"power_mw": "Power, mW"} | cost_columns(shown, [])
    columns |= cost_columns([], costs) if flow else stated
    lines = [["Name", "Operands", *columns.values()]]
    lines += [[r["name"], r["operands"], *(_figure(r[k], k) for k in columns)] for r in shown]
    notes = [f"Costs: {method}." for method in sorted({cost.method for cost in costs if cost})]
    if args.latex:
        comparison(shown, costs, notes).latex(args.latex)
    failure = f"cannot load {'; '.join(errors)}" if errors else None
    return Result({"multipliers": rows}, "\n".join([table(lines, left=2), *notes]), failure)


def _cost(flow: Flow, m: Multiplier) -> Cost | None:
    try:
        return flow.cost(m)
    except (ValueError, TimeoutError) as error:
        warnings.warn(str(error), stacklevel=2)
        return None


def _figure(value: float | None, key: str) -> str:
    return f"{value:g}" if key == "wce" else fact(value, key)
