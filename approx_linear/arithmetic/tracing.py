"""Lets torch.compile meet a multiplier or a format that has never been used.

Dynamo cannot trace the parsing and the native code that build one. So that work runs for real while
it traces, and the graph then reads the finished object like any other input.
"""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from approx_linear.multipliers import Multiplier
from approx_linear.multipliers.circuit import Circuit, Native

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

# Attributes, because Dynamo reads a dictionary once and would miss a name that is added later.
_built = SimpleNamespace()


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes.

    torch 2.11 hands it only constants, and a method its `self`. `traced_local` gives other objects.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def traced_frame() -> Any:
    """The frame that Dynamo is interpreting, which called a `run_while_tracing` function."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tx


def traced_local(name: str, frame: Any = None) -> Any:
    """The real object in a variable of that frame, or of another."""
    return (frame or traced_frame()).symbolic_locals[name].realize().value


def from_text(build: Callable[[str], T], text: str) -> T:
    """`build(text)`, traceable."""
    if not torch.compiler.is_dynamo_compiling():
        return build(text)
    built: T = getattr(_built, _store(build, text))
    return built


def native(multiplier: Multiplier, device: torch.device) -> Native:
    """What the operators take in place of `multiplier`, traceable."""
    if torch.compiler.is_dynamo_compiling():
        # Discard the result: Dynamo would bake it in without a guard.
        multiplier._circuit.place(device)
    return multiplier._native(device)


def native_accumulator(
    accumulator: Any, multiplier: Multiplier, device: torch.device
) -> tuple[str, torch.Tensor | None]:
    """What the operators take in place of an Accumulator, or of None. Traceable."""
    if accumulator is None:
        return "", None
    circuit = multiplier._circuit
    if torch.compiler.is_dynamo_compiling():
        _place_traced(device)
    else:
        accumulator._place(circuit, device)
    return accumulator._native, accumulator._tables.get(device)


run_while_tracing(Circuit.place)
run_while_tracing(Circuit.note)
run_while_tracing(Multiplier._remember)


@run_while_tracing
def _place_traced(device: torch.device) -> None:
    traced_local("accumulator")._place(traced_local("circuit"), device)


@run_while_tracing
def _store(build: Callable[[str], object], text: str) -> str:
    # Dynamo allows no dot in an attribute's name, and a path has some.
    attribute = f"{build.__name__}_{os.fsencode(text).hex()}"
    setattr(_built, attribute, build(text))
    return attribute
