"""Turns what a user lists (names, objects, files, folders) into candidates, or into errors."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from approx_linear.arithmetic import AccumulatorLike, Arithmetic, ArithmeticLike, resolve
from approx_linear.arithmetic.adder import accumulator_of
from approx_linear.arithmetic.spec import parse, with_fields
from approx_linear.formats import costs
from approx_linear.formats.c.reading import CPP_SUFFIXES
from approx_linear.formats.codes import Signs
from approx_linear.formats.hdl.design import is_design, parts_of_others
from approx_linear.formats.hdl.files import NETLISTS, VERILOG, VHDL
from approx_linear.multipliers import Multiplier, load
from approx_linear.multipliers.builtin import BUILTINS
from approx_linear.multipliers.loading import library
from approx_linear.multipliers.parts import COSTS
from approx_linear.study.energy import has_builtin_name
from approx_linear.study.ranges import (
    ALL_BUILTINS,
    Parameters,
    builtins,
    label,
    own_parameters,
    parameters,
    spelled_out,
    variant,
)

Multipliers: TypeAlias = ArithmeticLike | Iterable[ArithmeticLike] | Mapping[str, ArithmeticLike]
Loader: TypeAlias = Callable[[bool | Signs | None], Multiplier]
Sheet: TypeAlias = list[costs.Row]
"""The rows of a folder's cost sheets."""

_DOCUMENTS = (".md", ".rst", ".pdf", ".html", ".png", ".svg", ".json", ".jsonl", ".py")
# Among designs, a file with another suffix that does not load is a script, a log or the like.
_OF_MULTIPLIERS = (
    *(*VERILOG, *VHDL, *NETLISTS, ".c", ".h", *CPP_SUFFIXES),
    *(
        ".csv",
        ".tsv",
        ".txt",
        ".xlsx",
        ".mat",
        ".npy",
        ".npz",
        ".pt",
        ".pth",
        ".safetensors",
        ".raw",
        ".bin",
    ),
)
_MOST_NMED = 1 / 16  # About a quarter of the mean exact product.


class Candidate(NamedTuple):
    name: str
    value: Arithmetic | Multiplier | None
    """As it was given: a multiplier alone keeps each layer's formats. None goes with `error`."""
    error: str | None = None
    arithmetics: Mapping[str, Arithmetic] = MappingProxyType({})
    """What each studied layer computes with it, once `scope.fit` has found out."""

    @staticmethod
    def of(value: Arithmetic | Multiplier) -> "Candidate":
        return Candidate(str(value) if isinstance(value, Arithmetic) else value.name, value)

    @property
    def multiplier(self) -> Multiplier | None:
        return self.value.multiplier if isinstance(self.value, Arithmetic) else self.value


def gather(given: Multipliers, taken: Iterable[str] = ()) -> list[Candidate]:
    """One candidate for each multiplier, in order, under names that differ, also from `taken`."""
    if isinstance(given, Mapping):
        found = [
            _attempt(name, partial(resolve, each))._replace(name=str(name))
            for name, each in given.items()
        ]
    else:
        is_many = isinstance(given, Iterable) and not isinstance(given, str)
        items = list(given) if is_many else [given]  # type: ignore[arg-type]
        found = [candidate for item in items for candidate in _expand(item)]
    if not found:
        raise ValueError(
            f"there is no multiplier in {given!r:.200}; pass names, Multipliers, files or a folder"
        )
    return named_apart(found, taken)


def named_apart(candidates: Iterable[Candidate], taken: Iterable[str]) -> list[Candidate]:
    """The candidates, with a number after each name that came before or is `taken`."""
    names, renamed = set(taken), []
    for candidate in candidates:
        name, value, copy = candidate.name, candidate.value, 1
        while name in names:
            copy += 1
            name = f"{candidate.name} ({copy})"
        names.add(name)
        # An assignment shows the multiplier's own name. A built-in's is what earns it the proxy.
        if isinstance(value, Multiplier) and value.name != name and not has_builtin_name(value):
            value = value.replace(name=name)
        renamed.append(candidate._replace(name=name, value=value))
    return renamed


def with_accumulators(
    candidates: Sequence[Candidate], accumulators: Iterable[AccumulatorLike]
) -> Iterator[Candidate]:
    """Each candidate with each accumulator, or with the error of a pair that does not fit."""
    is_many = isinstance(accumulators, Iterable) and not isinstance(accumulators, str)
    found = [accumulator_of(each) for each in (accumulators if is_many else [accumulators])]  # type: ignore[arg-type]
    if not found:
        raise ValueError("accumulators is empty; pass some, such as 'saturate:bits=20', or None")
    yield from (candidate for candidate in candidates if candidate.value is None)
    for candidate, accumulator in itertools.product(usable(candidates), found):
        build = partial(Arithmetic, candidate.value, accumulator=accumulator)  # type: ignore[arg-type]
        yield _attempt(f"{candidate.name}; accumulator={accumulator}", build)


def usable(candidates: Iterable[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.value is not None]


def _attempt(label: str, read: Callable[[], Arithmetic | Multiplier]) -> Candidate:
    try:
        return Candidate.of(read())
    except Exception as error:  # Whatever a file does to its reader, the other files go on.
        return Candidate(label, None, str(error) or type(error).__name__)


def _expand(item: object) -> Iterator[Candidate]:
    if isinstance(item, Arithmetic | Multiplier):
        yield Candidate.of(item)
    elif not isinstance(item, str | os.PathLike):
        raise TypeError(
            f"a multiplier is given as a {type(item).__name__}; pass names such as 'drum:k=4', "
            "Multipliers, Arithmetics, files or a folder"
        )
    elif _is_on_disk(item):
        path = Path(item).expanduser()
        yield from _folder(path) if path.is_dir() else _file(path, [])
    elif isinstance(item, str):
        yield from _text(item)
    else:
        yield _attempt(os.fspath(item), partial(resolve, item))


def _text(text: str) -> Iterator[Candidate]:
    """A text such as "circuits/; weight_format=int4" gives its fields to every circuit there."""
    try:
        source, fields = parse(text)
        several = _several(source)
    except ValueError as error:
        yield Candidate(text, None, str(error))
        return
    if several is None:
        yield _attempt(text, partial(resolve, text))
        return
    for found in several:
        if found.multiplier is None or not fields:
            yield found
        else:
            name = found.name + text.partition(source)[2]
            yield _attempt(name, partial(with_fields, found.multiplier, fields, name))


def _several(source: str) -> list[Candidate] | None:
    """What a file, a folder or a text with ranges holds, or None for one plain name."""
    if _is_on_disk(source):
        return list(_expand(source))
    place, _, settings = source.rpartition(":")
    if "=" in settings and _is_on_disk(place):
        return _with_parameters(Path(place).expanduser(), parameters(settings))
    names = spelled_out(source)
    if source.partition(":")[0].strip() == ALL_BUILTINS:
        names = [name for each in names for name in builtins(each)]
    elif names == [source]:
        return None
    # A setting need not exist at every width of a range.
    found = [_attempt(name, partial(resolve, name)) for name in names]
    return usable(found) or found[:1]


def _with_parameters(path: Path, settings: list[Parameters]) -> list[Candidate]:
    """Each design of a folder takes the parameters that it has, and comes once for each setting."""
    if not path.is_dir():
        return [_attempt(label(path.name, s), partial(variant, path, s)) for s in settings]
    found: list[Candidate] = []
    varied, unused = set(), set(settings[0])
    designs = [f for f in sorted(path.iterdir()) if not _is_passed_over(f) and is_design(f)]
    parts = parts_of_others(designs)
    for file in (design for design in designs if design not in parts):
        names = own_parameters(file, settings[0])
        own = {
            label(file.name, kept): kept for kept in ({n: s[n] for n in names} for s in settings)
        }
        if names:
            found += (_attempt(name, partial(variant, file, each)) for name, each in own.items())
            varied.add(file)
            unused -= {*names}
    if unused:
        raise ValueError(f"no design in {path} has the parameter {min(unused)}; leave it out")
    return [*found, *_folder(path, varied)]


def _is_on_disk(item: str | os.PathLike[str]) -> bool:
    """A built-in's name hides a file's. `Path.exists` would raise on a name that is too long."""
    return bool(item) and item not in BUILTINS and os.path.exists(Path(item).expanduser())  # noqa: PTH110


def _folder(folder: Path, done: Collection[Path] = ()) -> Iterator[Candidate]:
    files = [file for file in sorted(folder.iterdir()) if not _is_passed_over(file)]
    sheets = [file for file in files if costs.is_sheet(file)]
    parts = parts_of_others(files)
    sheet: Sheet = []
    for file in sheets:
        try:
            sheet += costs.read(file)
        except ValueError as error:
            yield Candidate(file.name, None, f"cannot read the costs in {file}: {error}")
    if any(map(is_design, files)):
        parts |= {file for file in files if file.suffix.lower() not in _OF_MULTIPLIERS}
    found = [
        each
        for file in files
        if file not in sheets and file not in done
        for each in _file(file, sheet)
        if file not in parts or _multiplies(each)
    ]
    names = {*(each.name for each in found), *(n for f in files for n in (f.name, f.stem))}
    rowless = [
        each.name
        for each in usable(found)
        if all(getattr(each.multiplier, cost) is None for cost in COSTS)
    ]
    costs.warn_of_unmatched(sheet, names, rowless)
    yield from found


def _multiplies(candidate: Candidate) -> bool:
    """A helper may be a narrower multiplier, or only lie near one, as a row of Booth's does."""
    return candidate.multiplier is not None and candidate.multiplier.metrics().nmed <= _MOST_NMED


def _is_passed_over(file: Path) -> bool:
    is_note = file.name.upper().startswith((".", "README", "LICENSE", "LICENCE", "MAKEFILE"))
    return is_note or file.suffix.lower() in _DOCUMENTS or file.is_dir()


def _file(file: Path, sheet: Sheet) -> Iterator[Candidate]:
    """An .npz that is not one multiplier may be a library, with one in each of its arrays."""
    read = partial(_load, lambda signed: load(file, signed=signed), sheet, file.stem, file.name)
    whole = _attempt(file.name, read)
    arrays = _library(file) if whole.error else {}
    parts = [_attempt(key, partial(_load, each, sheet, key)) for key, each in arrays.items()]
    yield from parts if any(part.multiplier for part in parts) else [whole]


def _library(file: Path) -> Mapping[str, Loader]:
    try:
        return library(file) if file.suffix.lower() == ".npz" else {}
    except (OSError, ValueError):  # The file's own row says why.
        return {}


def _load(loader: Loader, sheet: Sheet, *names: str) -> Multiplier:
    row = costs.row_of(sheet, *names)
    m = loader(costs.signed_in(row))
    return m.replace(name=None, **costs.costs_in(row or costs.row_of(sheet, m.name), m.name))
