"""Digests of a model and of an `evaluate` function, which are the same in every process.

They follow the user's code to the values that it reads. Installed libraries count by name only.
"""

import dis
import enum
import functools
import hashlib
import inspect
import os
import re
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from approx_linear.multipliers import Multiplier
from approx_linear.nn.state import LayerState

Parts: TypeAlias = Iterable[tuple[str, object]]
Outline: TypeAlias = dict[tuple[str, ...], str]
"""The digest of each part of a value, by the path of names that leads to it."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, PurePath)
_SHOWN_BY_REPR = (torch.dtype, torch.device, np.generic, Number, bytearray, date, re.Pattern)
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
# State of a module or a DataLoader that passes, and has no say in a score.
_TRANSIENT = frozenset({"training", "_iterator"})
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")
_OUTLINE_WIDTH = 64
_DEEPEST = 100
_BYTES_AT_ONCE = 1 << 26


class Identity:
    """Walks values. It reads each tensor once, and takes `known` objects for their names."""

    def __init__(self, known: Mapping[str, object] = {}, *, variables: bool = True) -> None:
        self._known = {id(value): name for name, value in known.items()}
        self._variables = variables
        self._arrays: dict[int, tuple[object, str]] = {}
        self._seen: dict[int, tuple[object, str]] = {}

    def outline(self, value: object) -> Outline:
        self._seen = {}
        found: Outline = {}
        self._outline(value, (), found, 0)
        return found

    def _outline(self, value: object, path: tuple[str, ...], found: Outline, depth: int) -> None:
        if isinstance(value, _PLAIN):
            found[path] = repr(value)
            return
        if id(value) in self._known or id(value) in self._seen:
            found[path] = self._known.get(id(value)) or self._seen[id(value)][1]
            return
        self._seen[id(value)] = value, "/".join(path)
        own, named = self._split(value)
        parts = list(named) if depth < _DEEPEST else []
        found[path] = own
        is_folded = len(parts) > _OUTLINE_WIDTH
        inner: Outline = {} if is_folded else found
        for name, part in parts:
            self._outline(part, (*path, name), inner, depth + 1)
        if is_folded:
            found[path] = digest(found[path], inner)

    def _split(self, value: Any) -> tuple[str, Parts]:
        """What a value is in itself, and the values that it holds."""
        if isinstance(value, Tensor | np.ndarray):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, _array_digest(value)
            return self._arrays[id(value)][1], ()
        if isinstance(value, Multiplier):
            return value._circuit.fingerprint, ()
        if isinstance(value, LayerState):  # Freezing has no say in a score.
            return "layer", [("settings", value.effective), ("adjustment", value.adjustment)]
        if isinstance(value, _SHOWN_BY_REPR):
            return repr(value), ()
        if isinstance(value, set | frozenset):
            return repr(sorted(repr(item) for item in value if _is_plain(item))), ()
        if isinstance(value, list | tuple | deque):
            # With its length, a log that grows is left out whole.
            return f"sequence {len(value)}", ((str(i), item) for i, item in enumerate(value))
        if isinstance(value, dict | MappingProxyType):
            return "dict", (
                (repr(key) if _is_plain(key) else f"#{index}", item)
                for index, (key, item) in enumerate(value.items())
            )
        if isinstance(value, CodeType):
            return digest(value.co_code, value.co_names), [("constants", value.co_consts)]
        if isinstance(value, FunctionType):
            return f"{value.__module__}.{value.__qualname__}", self._function(value)
        if isinstance(value, MethodType):
            return "method", self._code_only(function=value.__func__, self=value.__self__)
        if isinstance(value, functools.partial):
            by_place = {str(index): part for index, part in enumerate((value.func, *value.args))}
            return "partial", self._code_only(**by_place, **value.keywords)
        if isinstance(value, type):
            return f"{value.__module__}.{value.__qualname__}", _methods(value)
        if isinstance(value, ModuleType):
            return value.__name__, ()
        if inspect.isbuiltin(value):
            return value.__name__, self._code_only(self=value.__self__)
        wrapped = inspect.getattr_static(value, "__wrapped__", None)  # As by functools.cache.
        variables = _attributes(value) if self._variables else ()
        return "object", [("(class)", type(value)), ("(wrapped)", wrapped), *variables]

    def _code_only(self, /, **parts: object) -> Parts:
        return [(name, part) for name, part in parts.items() if self._variables or callable(part)]

    def _function(self, function: FunctionType) -> Parts:
        parts: dict[str, object] = {"wrapped": getattr(function, "__wrapped__", None)}
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                parts[name] = cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
        if _is_library(function.__globals__.get("__name__")):
            return [("(code)", code), *self._code_only(**parts)]
        parts |= {"(defaults)": function.__defaults__, "(named)": function.__kwdefaults__}
        reads = [(step.opname, step.argval) for step in _instructions(code)]
        for operation, name in reads:
            if operation == "LOAD_GLOBAL" and name in function.__globals__:
                parts[name] = function.__globals__[name]
        attributes = [
            name for operation, name in reads if operation in ("LOAD_ATTR", "LOAD_METHOD")
        ]
        for prefix, module in list(parts.items()):
            if isinstance(module, ModuleType) and not _is_library(module.__name__):
                parts |= {f"{prefix}.{a}": vars(module)[a] for a in attributes if a in vars(module)}
        return [("(code)", code), *self._code_only(**parts)]


def digest(*values: object) -> str:
    """Of values whose `repr` says all about them."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def unchanged(before: Outline, after: Outline) -> Outline:
    """Leaves out what a call changed, such as a counter or a log: its output, not its input."""
    changed = {path for path, value in before.items() if after.get(path) != value}
    return {
        path: value
        for path, value in before.items()
        if not any(path[:end] in changed for end in range(len(path) + 1))
    }


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.cache
def _is_library(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    if package in ("approx_linear", "numpy", "torch", *sys.stdlib_module_names):
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return any(file.startswith(folder + os.sep) for folder in _LIBRARIES)


def _methods(cls: type) -> Iterator[tuple[str, object]]:
    for index, base in enumerate(cls.__mro__):
        if _is_library(base.__module__):
            continue
        for name, member in vars(base).items():
            member = member.fget if isinstance(member, property) else member
            member = getattr(member, "__func__", member)
            if isinstance(member, FunctionType) or not name.startswith("_"):
                yield f"{index}.{name}", member


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    if (pickled := _pickled(value)) is not None:
        yield "(pickled)", pickled
        return
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in ("argparse", "collections", "types"):
        return  # Loggers, files, locks and their like.
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    state = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    for name, part in sorted({**state, **getattr(value, "__dict__", {})}.items()):
        if isinstance(value, nn.Module) and "_hooks" in name and isinstance(part, dict):
            part = list(part.values())  # Their keys count the hooks of the whole process.
        if not (name in _TRANSIENT and isinstance(value, nn.Module | DataLoader)):
            yield name, part


def _pickled(value: object) -> object:
    """What a library's object would pickle. Images and data frames show their data nowhere else."""
    cls = type(value)
    is_custom = any(
        getattr(cls, name, None) is not getattr(object, name, None) for name in _PICKLING
    )
    is_walked = isinstance(value, nn.Module | Iterator | SimpleNamespace)
    if is_walked or not is_custom or not _is_library(cls.__module__):
        return None
    try:
        return value.__reduce_ex__(4)[1:3]
    except Exception:  # Each library refuses in its own way.
        return None


def _array_digest(array: Any) -> str:
    total = hashlib.sha256(f"{array.dtype} {tuple(array.shape)}".encode())
    if isinstance(array, np.ndarray):
        for rows in np.array_split(np.atleast_1d(array), array.nbytes // _BYTES_AT_ONCE + 1):
            total.update(repr(rows.tolist()).encode() if rows.dtype.hasobject else rows.tobytes())
    elif array.layout != torch.strided:
        return _array_digest(array.to_dense())
    elif array.is_quantized:
        return _array_digest(array.dequantize())
    elif not array.is_meta and array.numel():
        whole = torch.atleast_1d(array.detach())
        for part in whole.split(max(1, _BYTES_AT_ONCE // whole[0].nbytes)):
            flat = part.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()
