"""`approx-linear list`: the built-in multipliers, or those in files and folders."""

import argparse

from approx_linear.cli.inspection import describe, operands
from approx_linear.cli.output import Result
from approx_linear.multipliers.builtin import BUILTINS
from approx_linear.multipliers.options import Options
from approx_linear.report.text import UNKNOWN, table
from approx_linear.study.candidates import gather
from approx_linear.study.energy import circuit_of

SUMMARY = "List the built-in multipliers, or the given ones with their errors and power."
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


def run(args: argparse.Namespace) -> Result:
    return _given(args.multipliers) if args.multipliers else _built_in()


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


def _given(given: list[str]) -> Result:
    rows, errors = [], []
    lines = [("Name", "Operands", "MAE", "WCE", "EP", "MRE", "Power, mW")]
    for name, value, error, _ in gather(given):
        if value is None:
            rows.append({"name": name, "error": error})
            errors.append(f"{name}: {error}")
            continue
        m, row = circuit_of(value), describe(value) | {"name": name, "error": None}
        figures = f"{row['mae']:.4g}", f"{row['wce']:g}", f"{row['ep']:.2%}", f"{row['mre']:.2%}"
        power = UNKNOWN if m.power_mw is None else f"{m.power_mw:g}"
        rows.append(row)
        lines.append((name, operands(m), *figures, power))
    failure = f"cannot load {'; '.join(errors)}" if errors else None
    return Result({"multipliers": rows}, table(lines, left=2), failure)
