"""`multiplier` and `load`: a Multiplier from a name, or from the record that a reader finds."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeAlias

import torch

from approx_linear.formats import rtl
from approx_linear.formats.codes import Signs
from approx_linear.formats.costs import in_comments
from approx_linear.formats.hdl import files, verilog
from approx_linear.formats.inference import Hints, Order
from approx_linear.formats.limits import TABLE
from approx_linear.formats.options import Options
from approx_linear.formats.records import CModel, Mantissas, NamedCircuit, State, TruthTable
from approx_linear.formats.sources import Source, as_design, read_circuit
from approx_linear.formats.tables import approxtrain, arrays, numpy_file, reading
from approx_linear.formats.wiring import Encoding, Reverse, Wiring
from approx_linear.multipliers import compiled
from approx_linear.multipliers.base import Multiplier
from approx_linear.multipliers.builtin import _from_name, names_a_family
from approx_linear.multipliers.floats import format_name
from approx_linear.multipliers.state import from_state
from approx_linear.toolchain.child import DEFAULT_TIMEOUT

MultiplierLike: TypeAlias = Multiplier | str | os.PathLike[str]

_CACHED_FILES = 16

_cache: dict[Path, tuple[bytes, Multiplier]] = {}


def multiplier(name: MultiplierLike) -> Multiplier:
    """The built-in of a name such as `"drum:k=4"`, or what a file holds now, as `load` reads it.
    A Multiplier passes through.

    Parameters follow a colon as `key=value`, separated by commas. Every integer built-in takes
    `bits` (`8`, or `8x4` for activation and weight) and `signed` (`false`, or `(false,true)`), and
    is signed 8 x 8 by default. Those on floats take `format`, `mantissa` and `subnormals`.
    """
    if isinstance(name, Multiplier):
        return name
    if isinstance(name, os.PathLike) or (isinstance(name, str) and _is_path(name)):
        return _load_current(Path(name))
    if not isinstance(name, str):
        raise TypeError(
            f"the multiplier is a {type(name).__name__}; pass a name such as 'drum:k=4', a path, "
            "or a Multiplier from Multiplier.from_table or Multiplier.from_function"
        )
    return _from_name(name)


def load(
    path: Source,
    *,
    signed: bool | Signs | None = None,
    order: Order | None = None,
    bits: int | tuple[int, int] | None = None,
    key: str | None = None,
    format: str | torch.dtype | None = None,
    function: str | None = None,
    top: str | None = None,
    ports: Sequence[str] | None = None,
    parameters: Mapping[str, int | str] | None = None,
    tie: Mapping[str, int | Sequence[int]] | None = None,
    encoding: Encoding = "twos_complement",
    reverse: Reverse | None = None,
    product_bits: int | None = None,
    shift: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    name: str | None = None,
    power_mw: float | None = None,
    area_um2: float | None = None,
    delay_ns: float | None = None,
    technology: str | None = None,
) -> Multiplier:
    """The multiplier in a file.

    `signed`, `order` and `bits` are inferred from the reading that lies clearly nearest to the
    exact product. Pass them when none does, or to override. `signed` is one flag for both operands,
    or a pair for (activation, weight). The name defaults to the file's.

    `key` names the table in a file of several arrays. `format` reads the file as ApproxTrain's
    table of mantissas. For that and for a C function on floats, it is the format that the operands
    are rounded to first; the default, float32, rounds nothing.

    A C or C++ model or a Verilog design may also be a source string, and a design a folder or a
    list of files and folders. `function` names the C function, `top` the top module, and `ports`
    its (activation, weight, product). `parameters` sets a module's parameters or a function's
    further arguments, and `tie` a module's further inputs. Each tool and each run of the model gets
    `timeout` seconds in a child process.

    `encoding`, `reverse`, `product_bits` and `shift` describe a circuit whose pins are not two's
    complement operands and a whole product, and `format` one on the bit patterns of floats. The
    error for a circuit that is far from the exact product names those that fit.
    """
    hints = Hints.checked(signed, order, bits)
    format = None if format is None else format_name(format)
    wiring = Wiring(encoding, reverse, product_bits, shift)
    options = Options.checked(function, top, ports, parameters, tie, format, wiring, timeout)
    is_plain = (hints, options, key) == (Hints(), Options(timeout=options.timeout), None)
    found = (is_plain and _saved_builtin(path)) or read_circuit(path, hints, options)
    if isinstance(found, Multiplier):
        m = found
    elif isinstance(found, NamedCircuit):
        if key is not None:
            raise ValueError(f"key is {key!r}, but a circuit has no arrays; leave it out")
        m = _from_circuit(found)
    elif format is None:
        with _naming(found):
            m = _from_bytes(TABLE.read(found, "this"), found, hints, key)
    elif hints == Hints() and key is None:
        with _naming(found):
            entries = approxtrain.read(TABLE.read(found, "this")).entries
            m = Multiplier.from_mantissa_table(entries, format, name=found.stem)
    else:
        raise ValueError("format asks for a table of mantissas; leave out signed, order, bits, key")
    return m.replace(
        name=name, power_mw=power_mw, area_um2=area_um2, delay_ns=delay_ns, technology=technology
    )


def _is_path(text: str) -> bool:
    """A built-in's name has neither a dot nor a slash before its colon, and hides a file's."""
    family = text.partition(":")[0]
    return not names_a_family(text) and ("." in family or os.sep in family or Path(text).is_file())


def _load_current(path: Path) -> Multiplier:
    """`load`, for callers that pass a path again and again: the same bytes give the same object.

    A circuit may include other files, so it is left to the toolchain's own cache.
    """
    found = _saved_builtin(path) or read_circuit(path, Hints(), Options())
    if isinstance(found, Path):
        return _from_cache(found)
    return _from_circuit(found) if isinstance(found, NamedCircuit) else found


def _saved_builtin(source: Source) -> Multiplier | None:
    """The built-in whose Verilog a file still is, apart from comments and spacing.

    Gates of over 24 input bits would give the same products, but could not be shown to.
    """
    design = as_design(source)
    if not isinstance(design, list) or len(design) != 1 or design[0].suffix.lower() != ".v":
        return None
    text = files.read(design[0]) if design[0].is_file() else ""
    if not (name := rtl.stated_name(text)):
        return None
    try:
        m = _from_name(name)
    except ValueError:
        return None
    own = m._rtl.verilog(rtl.identifier(name)) if m._rtl else None
    is_same = own and verilog.plain(own).split() == verilog.plain(text).split()
    return m.replace(**in_comments(text)) if is_same else None


def library(file: Path) -> dict[str, Callable[[bool | Signs | None], Multiplier]]:
    """For each array of an .npz, `load` with that key, given `signed`. The file is opened once."""
    named = numpy_file.read_npz(arrays.open_zip(TABLE.read(file, "this")))

    def load_one(key: str, signed: bool | Signs | None) -> Multiplier:
        hints = Hints.checked(signed, None, None)
        with _naming(file):
            grid = arrays.read(arrays.only(named, key), key)
            assert not isinstance(grid, State)
            return _from_record(grid.table(hints, str(file))).replace(name=key)

    return {key: partial(load_one, key) for key in named}


def _from_cache(file: Path) -> Multiplier:
    """Reads the bytes every time, since neither size nor time stamp shows every edit."""
    with _naming(file):
        data = TABLE.read(file, "this")
        digest = hashlib.sha256(data).digest()
        known = _cache.pop(file, None)
        m = known[1] if known and known[0] == digest else _from_bytes(data, file, Hints(), None)
    _cache[file] = digest, m
    for oldest in list(_cache)[:-_CACHED_FILES]:
        _cache.pop(oldest, None)
    return m


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from error.__cause__


def _from_bytes(data: bytes, file: Path, hints: Hints, key: str | None) -> Multiplier:
    found = reading.read(data, file, hints, key)
    if not isinstance(found, State):
        return _from_record(found).replace(name=key or file.stem)
    try:
        saved = from_state(found.tensors)
    except TypeError as error:
        raise ValueError(f"the saved multiplier is damaged: {error}") from None
    agrees = hints.signs in (None, saved.signs) and hints.bits in (None, saved.bits)
    if agrees and hints.order != "offset":
        return saved
    if "table" not in found.tensors:
        raise ValueError(f"the file holds {saved!r}; leave out signed, order and bits")
    return _from_bytes(data, file, hints, "table").replace(name=file.stem)


def _from_circuit(found: NamedCircuit) -> Multiplier:
    m = _from_record(found.circuit).replace(name=found.name, **found.costs)
    return dataclasses.replace(m, _rtl=found.rtl)


def _from_record(record: TruthTable | Mantissas | CModel) -> Multiplier:
    if isinstance(record, CModel):
        return Multiplier(compiled.register(record), record.name)
    if isinstance(record, Mantissas):
        return Multiplier.from_mantissa_table(record.entries, approxtrain.FORMAT)
    m = Multiplier.from_table(record.products, record.signs)
    return m.with_gradients(*record.gradients) if record.gradients else m
