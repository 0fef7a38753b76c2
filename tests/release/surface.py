"""The public names, signatures and command line, as plain data."""

import argparse
import inspect
from unittest import mock

import pytest

import approx_linear as al
from approx_linear import cli

MODULES = {"": al, "functional.": al.functional, "nn.": al.nn, "reference.": al.reference}


def public_objects():
    found = {at + name: getattr(m, name) for at, m in MODULES.items() for name in m.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def members(cls):
    """The public methods, properties and fields that the package itself gives a class."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("approx_linear")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def parameters(function):
    """The name, kind and default of each. A default that is no literal is written as `...`."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "..."

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in found]


def commands():
    """The arguments of each command, by flag or by position. The program's own are under ""."""
    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    # The default of --device would otherwise depend on the machine.
    no_gpu = mock.patch("torch.cuda.is_available", return_value=False)
    with parse as called, no_gpu, pytest.raises(SystemExit):
        cli.main([])
    program = called.call_args.args[0]
    (chooser,) = (a for a in program._actions if isinstance(a, argparse._SubParsersAction))
    return {name: _arguments(parser) for name, parser in {"": program, **chooser.choices}.items()}


def _arguments(parser):
    positional = [action for action in parser._actions if not action.option_strings]
    named = {flag: action for action in parser._actions for flag in action.option_strings}
    named |= {f"#{place}": action for place, action in enumerate(positional)}
    return {
        name: {
            "nargs": action.nargs,
            "default": repr(action.default),
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for name, action in named.items()
    }
