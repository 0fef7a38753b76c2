"""Finds the modules that multiply in their own code, by reading the bytecode of `forward`.

Without an example, that decides which modules are routed and which get `qk` and `pv`. A module
taken for multiplying runs a little slower, and one that is missed shows as exact in `coverage`.
Only in attention without a softmax does reading decide which call is which.
"""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType

from torch import nn

from approx_linear.models.rules import TABLE, Rule
from approx_linear.models.twins import registration_of


def _names(is_chosen: Callable[[Rule], bool]) -> frozenset[str]:
    functions = [function for rule in TABLE if is_chosen(rule) for function in rule.functions]
    return frozenset(function.__name__.removeprefix("linalg_") for function in functions)


# Too many things other than products go by these names.
_MATMULS = _names(lambda rule: bool(rule.arrange) and not rule.takes_weight) - {"inner", "dot"}
_WEIGHTED = _names(lambda rule: rule.takes_weight)
_UNSUPPORTED = _names(lambda rule: rule.arrange is None)
_FUSED_ATTENTION = "scaled_dot_product_attention"
_OPERAND_NAMES = (frozenset("qkv"), frozenset({"query", "key", "value"}))
_OPAQUE_PACKAGES = frozenset({"torch", "numpy", "approx_linear", *sys.stdlib_module_names})


@dataclass(frozen=True)
class Calls:
    """What a module's forward calls, apart from its children."""

    matmul: bool
    weighted: bool
    """A linear layer or a convolution as a function, or a matmul beside another module's weight."""
    softmax: bool
    attention: bool
    unsupported: bool
    """A function of torch's that multiplies, and that has no approximate form."""
    is_users: bool
    """Whether it has code from outside torch, in which a run may find what reading has missed."""
    takes_turns: bool
    """Whether it is attention without a softmax, whose products are `qk` and `pv` in turn."""


def calls(module: nn.Module, cls: type) -> Calls:
    """Follows `cls.forward` through the functions and methods that it names."""
    names: set[str] = set()
    seen: set[FunctionType] = set()
    has_qkv = False
    registration = registration_of(cls)
    pending: list[object] = [getattr(cls, "forward", None)]
    if registration is not None:
        pending = [registration.forward]
    while pending:
        function = _as_function(pending.pop(), names)
        if function is None or function in seen:
            continue
        seen.add(function)
        code = _read(function)
        names |= code.names
        has_qkv |= any(qkv.issubset(function.__code__.co_varnames) for qkv in _OPERAND_NAMES)
        pending += code.callees
        for name in code.own:
            pending.append(vars(module).get(name, getattr(cls, name, None)))
        if "super" in code.names:
            pending += [vars(base).get(function.__name__) for base in cls.__mro__]

    matmul = bool(names & _MATMULS)
    softmax = "softmax" in names or any(isinstance(c, nn.Softmax) for c in module.children())
    named = re.search("attention|attn", cls.__name__, re.IGNORECASE) is not None
    attention = _FUSED_ATTENTION in names or (matmul and (softmax or named or has_qkv))
    weighted = bool(names & _WEIGHTED) or (matmul and "weight" in names)
    unsupported = bool(names & _UNSUPPORTED)
    takes_turns = attention and not softmax and _FUSED_ATTENTION not in names
    return Calls(matmul, weighted, softmax, attention, unsupported, bool(seen), takes_turns)


def _as_function(value: object, names: set[str]) -> FunctionType | None:
    """The Python function behind a callable. One of torch's own only leaves its name."""
    if isinstance(value, functools.partial):
        value = value.func
    if inspect.ismethod(value):
        value = value.__func__
    if not callable(value) or isinstance(value, type | nn.Module):
        return None
    if inspect.isbuiltin(value) or _is_opaque(getattr(value, "__module__", None)):
        names.add(getattr(value, "__name__", "").removeprefix("linalg_"))
        return None
    function = value if isinstance(value, FunctionType) else type(value).__call__
    return function if isinstance(function, FunctionType) else None


def _is_opaque(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _OPAQUE_PACKAGES


@dataclass
class _Code:
    names: set[str] = field(default_factory=set)
    """Attributes of anything but `self`."""
    own: set[str] = field(default_factory=set)
    """Attributes of `self`."""
    callees: list[object] = field(default_factory=list)


@functools.lru_cache(maxsize=4096)
def _read(function: FunctionType) -> _Code:
    found = _Code(callees=[getattr(function, "__wrapped__", None)])
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            scope[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    _read_code(function.__code__, scope, found)
    return found


def _read_code(code: CodeType, scope: dict[str, object], found: _Code) -> None:
    owner: object = None  # What the previous instruction loaded, where that is known.
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        loaded: object = None
        if "MATRIX_MULTIPLY" in operation or instruction.argrepr in ("@", "@="):
            found.names.add("matmul")
        elif isinstance(name, CodeType):
            _read_code(name, scope, found)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            (found.own if owner is found else found.names).add(name)
            loaded = vars(owner).get(name) if isinstance(owner, ModuleType) else None
        elif "LOAD_FAST" in operation or operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            name = name[-1] if isinstance(name, tuple) else name  # Two loads in one instruction.
            if name == "self":
                loaded = found
            elif name == "super":
                found.names.add(name)
            elif "LOAD_FAST" not in operation:
                loaded = scope.get(name)
        if callable(loaded) and not isinstance(loaded, type | nn.Module):
            found.callees.append(loaded)
        owner = loaded
