"""The `approx-linear` command. Each subcommand is a module that follows `Command`."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn, Protocol

from approx_linear._version import __version__
from approx_linear.cli import demo, export, info, inspection, listing, search, sweep
from approx_linear.cli.output import Result
from approx_linear.formats.names import printable

PROGRAM = "approx-linear"


class Command(Protocol):
    SUMMARY: str
    EXAMPLE: str

    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    def run(self, args: argparse.Namespace) -> Result | None:
        """None prints nothing, as on all ranks but the first."""


COMMANDS: dict[str, Command] = {
    "info": info,
    "demo": demo,
    "list": listing,
    "inspect": inspection,
    "export": export,
    "sweep": sweep,
    "search": search,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see `{self.prog} --help`\n")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        super().exit(status or _print("", end=""), message)  # Flushes the help or the version.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        description="Approximate multipliers in every product of a PyTorch model.",
        epilog=f"example:\n  {PROGRAM} demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.SUMMARY,
            description=command.SUMMARY,
            epilog=f"example:\n  {PROGRAM} {name} {command.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.add_argument("--traceback", action="store_true", help="show errors in full")
    return parser


def _say(kind: str, message: object) -> None:
    print(f"{PROGRAM}: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def _fail(message: str) -> int:
    _say("error", message)
    return 1


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    _say("warning", message)


def _print(text: str, end: str = "\n") -> int:
    """Escapes what the terminal would obey or its encoding lacks, and returns a status."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    data = "\n".join(map(printable, text.split("\n"))).encode(encoding, "backslashreplace")
    try:
        print(data.decode(encoding), end=end, flush=True)
    except OSError as error:
        # Python flushes stdout once more as it exits, and would report that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail(f"cannot write the output ({error.strerror})")
    return 0


def _json(data: object) -> str:
    """JSON has no number for NaN or Inf, so they become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            result = COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if args.traceback:
            raise
        return _fail(str(error) or type(error).__name__)
    if result is None:
        return 0
    status = _print(_json(result.data) if args.json else result.text)
    return _fail(result.failure) if result.failure else status
