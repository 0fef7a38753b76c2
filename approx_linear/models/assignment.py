"""The arithmetic of each product of a model, and its JSON. docs/studies.md has the format."""

import base64
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from approx_linear.arithmetic import Arithmetic, resolve
from approx_linear.arithmetic.state import read_fields, write_fields
from approx_linear.formats.files import write_file
from approx_linear.formats.latex import Table, Tabular
from approx_linear.formats.limits import ASSIGNMENT
from approx_linear.multipliers import Multiplier, state
from approx_linear.multipliers.builtin import _from_name, builtin_name
from approx_linear.multipliers.headers import write_header
from approx_linear.multipliers.parts import COSTS

_FORMAT = "approx_linear.assignment"
# Format 2 adds Arithmetics, globs that reach every layer, and multipliers of their own format 2.
# Without those, format 1 is written, for every release.
_VERSION = 2
_MOST_DEFLATION = 1032  # zlib packs no more bytes into one.


class Assignment(dict[str, Arithmetic | Multiplier | None], Tabular):
    """A dict from the names of products to multipliers or Arithmetics, or to None for float."""

    _is_format_1 = False

    def to_json(self) -> dict[str, Any]:
        """Plain data that holds the multipliers and given scales themselves, and names no file."""
        # `convert` takes a name, so one may have been put in. Equal multipliers may differ in cost.
        values = {id(given): resolve(given) for given in self.values() if given is not None}
        multipliers: dict[str, Any] = {}
        entries = {key: _write_layer(value, multipliers) for key, value in values.items()}
        is_plain = all(
            isinstance(m, Multiplier) and m.signs[0] == m.signs[1] and m.technology is None
            for m in values.values()
        )
        is_plain &= all(m["header"]["version"] == 1 for m in multipliers.values() if "header" in m)
        # The globs of format 1 reach fewer kinds of layer.
        is_plain &= self._is_format_1 or not any(set(name) & set("*?[") for name in self)
        return {
            "format": _FORMAT,
            "version": 1 if is_plain else _VERSION,
            "layers": {name: entries.get(id(given)) for name, given in self.items()},
            "multipliers": multipliers,
        }

    def _table(self) -> Table:
        names = (getattr(value, "name", None) or str(value or "float") for value in self.values())
        lines = [(layer or "(model)", name) for layer, name in zip(self, names, strict=True)]
        return Table(("Layer", "Multiplier"), [lines], {0, 1})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON for `convert(model, path)`."""
        data = self.to_json()
        text = json.dumps(data, indent=2) + "\n"
        ASSIGNMENT.check(max(len(text), _unpacked_bytes(data)), "the assignment")
        write_file(path, text.encode())

    @staticmethod
    def load(source: str | os.PathLike[str] | Mapping[str, Any]) -> "Assignment":
        """From a JSON file, or from what `json.load` made of one.

        A plain object from globs to the names of built-ins or files works too.
        """
        where, data = "the assignment", source
        if not isinstance(source, Mapping):
            where = os.fspath(source)
            text = ASSIGNMENT.read(Path(source).expanduser())
            try:
                data = json.loads(text)
            except (RecursionError, ValueError) as error:
                raise ValueError(f"{where} is not JSON ({error}); save it again") from None
        if not isinstance(data, Mapping):
            raise ValueError(f"{where} holds no JSON object; map layers to multipliers in one")
        if data.get("format") != _FORMAT:
            return Assignment({k: None if m is None else resolve(m) for k, m in data.items()})
        if isinstance(data.get("version"), int) and data["version"] > _VERSION:
            raise ValueError(
                f"{where} was saved in format {data['version']}, and this release reads up to "
                f"format {_VERSION}; upgrade approx_linear"
            )
        with _damage_in(where):
            size = _unpacked_bytes(data)
        ASSIGNMENT.check(size, f"once unpacked, {where}")
        with _damage_in(where):
            known = {label: _read(entry) for label, entry in data["multipliers"].items()}
            layers = data["layers"].items()
            loaded = Assignment({name: _read_layer(entry, known) for name, entry in layers})
        loaded._is_format_1 = data.get("version") == 1
        return loaded


def is_saved_assignment(value: object) -> bool:
    """Whether `convert` was given an assignment's JSON, as a path or as loaded."""
    if isinstance(value, Mapping):
        return bool(value.get("format") == _FORMAT)
    return isinstance(value, str | os.PathLike) and Path(value).suffix.lower() == ".json"


@contextmanager
def _damage_in(where: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"{where} is damaged ({error!r}); save it again") from None


def _unpacked_bytes(data: Mapping[str, Any]) -> int:
    entries = [*data["multipliers"].values(), *data["layers"].values()]
    arrays = [entry.get("arrays", {}) for entry in entries if isinstance(entry, Mapping)]
    return sum(_bytes_of(packed) for named in arrays for packed in named.values())


def _bytes_of(packed: Mapping[str, Any]) -> int:
    size = math.prod(map(int, packed["shape"])) * np.dtype(packed["dtype"]).itemsize
    if not 0 < size <= _MOST_DEFLATION * len(packed["zlib_base64"]):
        raise ValueError(f"an array has shape {packed['shape']}")
    return int(size)


def _write_layer(value: Arithmetic | Multiplier, multipliers: dict[str, Any]) -> Any:
    """A layer's entry. Its multiplier goes into `multipliers`, unless it is there already."""
    if isinstance(value, Arithmetic):
        fields, tensors = write_fields(value)
        label = _write_layer(value.multiplier, multipliers)
        arrays = {key: _pack(tensor) for key, tensor in tensors.items()}
        return {"multiplier": label, "fields": fields, "arrays": arrays}
    entry, label, copy = _write(value), value.name, 1
    while multipliers.setdefault(label, entry) != entry:
        copy += 1
        label = f"{value.name} ({copy})"
    return label


def _read_layer(entry: Any, known: Mapping[str, Multiplier]) -> Arithmetic | Multiplier | None:
    if not isinstance(entry, Mapping):
        return None if entry is None else known[entry]
    tensors = {key: _unpack(packed) for key, packed in entry["arrays"].items()}
    return Arithmetic(known[entry["multiplier"]], **read_fields(entry["fields"], tensors))


def _write(m: Multiplier) -> dict[str, Any]:
    if m._gradients is None and m.technology is None and (name := builtin_name(m)):
        return {"builtin": name, **{c: getattr(m, c) for c in COSTS if getattr(m, c) is not None}}
    tensors = state.to_state(m)
    header = json.loads(bytes(tensors.pop("header").tolist()))
    return {"header": header, "arrays": {key: _pack(tensor) for key, tensor in tensors.items()}}


def _read(entry: Mapping[str, Any]) -> Multiplier:
    if "builtin" in entry:
        return _from_name(entry["builtin"]).replace(**{cost: entry.get(cost) for cost in COSTS})
    header = write_header(entry["header"]["version"], entry["header"])
    return state.from_state(
        {"header": header} | {k: _unpack(a) for k, a in entry["arrays"].items()}
    )


def _pack(tensor: Tensor) -> dict[str, Any]:
    array = tensor.numpy()
    data = base64.b64encode(zlib.compress(array.tobytes())).decode()
    return {"dtype": array.dtype.str, "shape": list(array.shape), "zlib_base64": data}


def _unpack(packed: Mapping[str, Any]) -> Tensor:
    dtype, size = np.dtype(packed["dtype"]), _bytes_of(packed)
    stream = zlib.decompressobj()
    data = stream.decompress(base64.b64decode(packed["zlib_base64"]), size + 1)
    if not stream.eof:  # Only its end has the checksum.
        raise ValueError("an array's data does not match its shape")
    return torch.from_numpy(np.frombuffer(data, dtype).reshape(packed["shape"]).copy())
