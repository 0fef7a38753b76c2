"""The place in a model's code from which a torch function is being called.

A place is a text that is the same in eager mode and under torch.compile, and in a checkpoint still
fits after the file has been edited elsewhere or reformatted. It has one part for each function from
the module's `forward` to the call: that function's name, and a digest of the names in the call's
expression.
"""

import bisect
import dis
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeAlias

import torch
from torch import nn

from approx_linear.arithmetic.tracing import run_while_tracing, traced_frame, traced_local

Span: TypeAlias = tuple[tuple[int, int], tuple[int, int]]
"""The line and column at which an expression starts, and those at which it ends."""

ROUTED_CALL = "_call_routed"
"""The name of the function that calls the forward of a routed module."""

_MODULE_CALL = nn.Module._call_impl.__code__
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_OFFLOADING = f"{os.sep}accelerate{os.sep}hooks.py"
# By the identity and the instruction of each frame. An entry keeps its code objects alive.
_known: dict[tuple[int, ...], tuple[str, list[CodeType]]] = {}


def current_place(
    is_in_model: Callable[[nn.Module], bool], caller: nn.Module | None = None
) -> str | None:
    """The place within the routed module that is running, or within `caller`.

    It is None if another module was called on the way, be it only a hook of that one which runs.
    A module that is not in the model and holds nothing counts as a function.
    """
    if torch.compiler.is_dynamo_compiling():
        return _traced_place()
    frame: FrameType | None = sys._getframe(1)
    key: tuple[int, ...] = ()
    codes = []
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL:
            called = frame.f_locals["self"]
            if called is caller:
                break
            if called._parameters or called._modules or is_in_model(called):
                return None
        if code.co_name == ROUTED_CALL:
            break
        key += (id(code), frame.f_lasti)
        codes.append(code)
        frame = frame.f_back
    if key not in _known:
        frames = zip(codes, key[1::2], strict=True)
        calls = [(code, _instruction(code, at)) for code, at in frames if _is_the_models(code)]
        _known[key] = (_describe(calls), codes)
    return _known[key][0]


@run_while_tracing
def _traced_place() -> str | None:
    """The same from the frames that Dynamo is interpreting."""
    frame = traced_frame()
    called, calls = [cls for _, cls in frame.nn_module_stack.values()], []
    while frame is not None and frame.f_code.co_name != ROUTED_CALL:
        if _is_the_models(frame.f_code):
            calls.append((frame.f_code, frame.current_instruction))
        frame = frame.parent
    if frame is None:  # A part of the forward was compiled alone, perhaps for other callers too.
        return None if called else "compiled alone"
    if called := called[len(frame.nn_module_stack) :]:
        own = {type(each) for each in traced_local("module", frame).modules()}
        if any(cls in own or cls.__module__.startswith("torch.") for cls in called):
            return None
    return _describe(calls)


def _is_the_models(code: CodeType) -> bool:
    return not (code.co_filename.startswith(_LIBRARIES) or code.co_filename.endswith(_OFFLOADING))


def _describe(calls: Iterable[tuple[CodeType, Any]]) -> str:
    parts = [
        f"{code.co_name}:{_expressions(code).get(_span(instruction), instruction.offset)}"
        for code, instruction in calls
    ]
    return "/".join(reversed(parts))


def _instruction(code: CodeType, offset: int) -> dis.Instruction:
    """The offset may lie in the inline cache behind an instruction."""
    return [each for each in dis.get_instructions(code) if each.offset <= offset][-1]


def _span(instruction: Any) -> Span | None:
    """Python 3.10 records no columns."""
    at = getattr(instruction, "positions", None)
    if at is None or None in at:
        return None
    return (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)


def _expressions(code: CodeType) -> dict[Span | None, str]:
    """A digest of the names in each call and operation, numbered where several have the same."""
    names: list[tuple[Span, str]] = []
    calls: set[Span] = set()
    for instruction in dis.get_instructions(code):
        span, value = _span(instruction), instruction.argval
        if span is not None and instruction.opname.startswith(("CALL", "BINARY_OP")):
            calls.add(span)
        elif span is not None and instruction.opname.startswith("LOAD"):
            loaded = value if "FAST_LOAD" in instruction.opname.replace("_BORROW", "") else [value]
            names += [(span, name) for name in loaded if isinstance(name, str)]
    names.sort()
    found: dict[Span | None, str] = {}
    counts: Counter[int] = Counter()
    for start, end in sorted(calls):
        first, last = (bisect.bisect_left(names, at, key=lambda n: n[0][0]) for at in (start, end))
        digest = zlib.crc32(" ".join(sorted({name for _, name in names[first:last]})).encode())
        found[start, end] = f"{digest:08x}.{counts[digest]}"
        counts[digest] += 1
    return found
