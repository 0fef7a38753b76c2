"""Turns what a user lists (names, objects, files, folders) into multipliers, or into errors."""

import csv
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from approx_linear.formats.codes import Signs
from approx_linear.multipliers import Multiplier, MultiplierLike, load, multiplier
from approx_linear.multipliers.builtin import BUILTINS, builtin_name
from approx_linear.multipliers.parts import COSTS

Multipliers: TypeAlias = MultiplierLike | Iterable[MultiplierLike] | Mapping[str, MultiplierLike]
Sheet: TypeAlias = list[dict[str, str]]
"""The rows of a folder's cost sheets, each without its empty cells."""

_DOCUMENTS = (".md", ".rst", ".pdf", ".html", ".png", ".svg", ".json", ".jsonl", ".py")
_LONGEST_HEADING = 4096
_SIGNED: dict[str, bool | Signs] = {
    "true": True,
    "false": False,
    **{f"{x},{w}".lower(): (x, w) for x in (False, True) for w in (False, True)},
}


class Candidate(NamedTuple):
    name: str
    multiplier: Multiplier | None
    error: str | None = None


def gather(given: Multipliers, taken: Iterable[str] = ()) -> list[Candidate]:
    """One candidate for each multiplier, in order, under names that differ, also from `taken`."""
    if isinstance(given, Mapping):
        found = [
            _attempt(name, partial(multiplier, each))._replace(name=str(name))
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
    names = set(taken)
    for index, (label, m, error) in enumerate(found):
        name, copy = label, 1
        while name in names:
            copy += 1
            name = f"{label} ({copy})"
        names.add(name)
        # An assignment shows the multiplier's own name. A built-in's is what earns it the proxy.
        if m is not None and m.name != name and not builtin_name(m):
            m = m.replace(name=name)
        found[index] = Candidate(name, m, error)
    return found


def _attempt(label: str, read: Callable[[], Multiplier]) -> Candidate:
    try:
        m = read()
    except Exception as error:  # Whatever a file does to its reader, the other files go on.
        return Candidate(label, None, str(error) or type(error).__name__)
    return Candidate(m.name, m)


def _expand(item: object) -> Iterator[Candidate]:
    if isinstance(item, Multiplier):
        yield Candidate(item.name, item)
    elif not isinstance(item, str | os.PathLike):
        raise TypeError(
            f"a multiplier is given as a {type(item).__name__}; pass names such as 'drum:k=4', "
            "Multipliers, files or a folder"
        )
    elif not item or item in BUILTINS or not os.path.exists(path := Path(item).expanduser()):  # noqa: PTH110
        yield _attempt(os.fspath(item), partial(multiplier, item))
    elif path.is_dir():
        yield from _folder(path)
    else:
        yield from _file(path, [])


def _folder(folder: Path) -> Iterator[Candidate]:
    files = [file for file in sorted(folder.iterdir()) if not _is_passed_over(file)]
    sheets = [file for file in files if _is_sheet(file)]
    sheet: Sheet = []
    for file in sheets:
        try:
            with file.open(encoding="utf-8-sig", errors="replace", newline="") as lines:
                for row in csv.DictReader(lines, skipinitialspace=True):
                    sheet.append({k.strip(): cell.strip() for k, cell in row.items() if k and cell})
        except csv.Error as error:
            yield Candidate(file.name, None, f"cannot read the costs in {file}: {error}")
    for file in files:
        if file not in sheets:
            yield from _file(file, sheet)


def _is_passed_over(file: Path) -> bool:
    is_note = file.name.upper().startswith((".", "README", "LICENSE", "LICENCE", "MAKEFILE"))
    return is_note or file.suffix.lower() in _DOCUMENTS or file.is_dir()


def _is_sheet(file: Path) -> bool:
    if file.suffix.lower() != ".csv" or not file.is_file() or not os.access(file, os.R_OK):
        return False
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        columns = {cell.strip('" \r\n') for cell in lines.readline(_LONGEST_HEADING).split(",")}
    return "name" in columns and not columns.isdisjoint(COSTS)


def _file(file: Path, sheet: Sheet) -> Iterator[Candidate]:
    """An .npz that is not one multiplier may be a library, with one in each of its arrays."""
    whole = _attempt(file.name, partial(_load, file, None, sheet))
    keys = _array_names(file) if whole.error else []
    parts = [_attempt(key, partial(_load, file, key, sheet)) for key in keys]
    yield from parts if any(part.multiplier for part in parts) else [whole]


def _array_names(file: Path) -> list[str]:
    if file.suffix.lower() != ".npz" or not file.is_file():
        return []
    try:
        with zipfile.ZipFile(file) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile):
        return []


def _row(sheet: Sheet, *names: str) -> dict[str, str]:
    """All that the sheets say of one multiplier."""
    merged: dict[str, str] = {}
    for row in (row for row in sheet if row.get("name") in names):
        for column in row.keys() & {"signed", *COSTS}:
            if (first := merged.setdefault(column, row[column])) != row[column]:
                raise ValueError(
                    f"{column} of {names[0]} is given as both {first} and {row[column]}; keep one"
                )
    return merged


def _load(file: Path, key: str | None, sheet: Sheet) -> Multiplier:
    row = _row(sheet, key) if key else _row(sheet, file.stem, file.name)
    signed = _SIGNED.get("".join(row.get("signed", "").lower().split()).strip("()"))
    m = load(file, key=key, signed=signed, name=key)
    row = row or _row(sheet, m.name)
    try:
        power, area, delay = (float(row[cost]) if row.get(cost) else None for cost in COSTS)
    except ValueError as error:
        raise ValueError(f"a cost of {m.name} is no number ({error}); leave it empty") from None
    return m.replace(power_mw=power, area_um2=area, delay_ns=delay)
