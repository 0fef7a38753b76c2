"""Argument types that several commands share."""

import argparse
import re
from pathlib import Path
from typing import get_args

import torch

from approx_linear.arithmetic import Arithmetic, resolve
from approx_linear.arithmetic.spec import parse, with_fields
from approx_linear.formats.inference import Order
from approx_linear.formats.wiring import Encoding, Reverse
from approx_linear.multipliers import Multiplier, load

_HINTS: tuple[str, ...] = ("signed", "bits", "order", "key", "format", "function", "top", "ports")
_HINTS += ("parameters", "tie", "encoding", "reverse", "product_bits", "shift")


def device(text: str) -> torch.device:
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    if text != "cpu" and int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"{text!r} is missing: torch finds {count} CUDA devices")
    return torch.device(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


def function(text: str) -> str:
    module, _, name = text.rpartition(":")
    if not module or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not module:function or file.py:function")
    return text


def output(text: str) -> Path:
    """Checked at the start, so that a long run does not end with nowhere to write."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def settings(text: str) -> dict[str, int | str | list[int]]:
    """Such as "N=8,MODE=fast", or "start=0:1:0" for a value in each clock cycle."""
    found: dict[str, int | str | list[int]] = {}
    for item in text.split(","):
        name, _, value = map(str.strip, item.partition("="))
        if not name or not value:
            raise argparse.ArgumentTypeError(f"{item!r} is not name=value, as in N=8")
        try:
            numbers = [int(number, 0) for number in value.split(":")]
            found[name] = numbers if numbers[1:] else numbers[0]
        except ValueError:
            found[name] = value
    return found


def folder(text: str) -> Path:
    path = Path(text).expanduser()
    if path.exists() and not path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a file; name a folder")
    return path


def bits(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:x(\d+))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a width, such as 8, or two, as in 8x4")
    return int(match[1]), int(match[2] or match[1])


def add_synthesis(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--synthesize", action="store_true", help="cost every circuit through Yosys and ABC")
    add(
        "--liberty",
        action="append",
        metavar="FILE",
        help="the same on these cells; may be repeated",
    )


def add_multiplier(parser: argparse.ArgumentParser, metavar: str) -> None:
    """One multiplier, and the arguments of `load` for a file that leaves a doubt."""
    parser.add_argument("multiplier", metavar=metavar, help="a built-in's name or a file")
    add = parser.add_argument_group("reading a file (inferred unless given)").add_argument
    add("--signed", action="store_const", const=True, help="the operands are signed")
    add("--unsigned", action="store_const", const=False, dest="signed", help="they are not")
    # Whole spellings, since an optional value would swallow the file in `--signed table.csv`.
    for flag, signs, operand in (
        ("--signed=false,true", (False, True), "weight"),
        ("--signed=true,false", (True, False), "activation"),
    ):
        add(flag, action="store_const", const=signs, dest="signed", help=f"only the {operand} is")
    add("--bits", type=bits, help="8, or 8x4 for activation and weight")
    add("--order", choices=get_args(Order), help="of a table's rows and columns")
    add("--key", help="the table's name in a file of several arrays")
    add("--format", help="of the floats that it multiplies, such as bfloat16")
    add("--function", help="the function of a C model")
    add("--top", help="the top module of a Verilog design")
    add("--ports", nargs=3, metavar=("X", "W", "PRODUCT"), help="that module's ports")
    add("--parameters", type=settings, metavar="N=8,...", help="of a module or a C function")
    add("--tie", type=settings, metavar="INPUT=0,...", help="the values of further inputs")
    add("--encoding", choices=get_args(Encoding), help="of a circuit's operands and product")
    add("--reverse", choices=get_args(Reverse), help="the pins whose bits are in reverse order")
    add("--product-bits", type=int, metavar="N", help="use only this many low bits of the output")
    add("--shift", type=int, metavar="N", help="shift the output left by this many bits")


def read_multiplier(args: argparse.Namespace) -> Arithmetic | Multiplier:
    hints = {key: getattr(args, key) for key in _HINTS if getattr(args, key) is not None}
    text: str = args.multiplier
    if not hints:
        return resolve(text)
    file, fields = parse(text)
    if not Path(file).expanduser().exists():
        raise ValueError(
            f"{file!r} is no file, and the options for reading one do not apply to a "
            "built-in; give its parameters in its name, as in drum:bits=6,signed=false"
        )
    m = load(Path(file), **hints)
    return with_fields(m, fields, text) if fields else m
