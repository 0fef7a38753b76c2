"""Gathers a VHDL design from a user's folder, for GHDL to turn into Verilog."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from approx_linear.formats.hdl import files
from approx_linear.formats.options import check_parameters
from approx_linear.toolchain import ghdl

_COMMENT = re.compile(r"--[^\n]*|/\*.*?\*/", re.DOTALL)
_UNIT = re.compile(
    r"\b(?:entity|package(?: body)?|architecture \w+ of) (\w+) is\b(?! new\b)", re.IGNORECASE
)
_USE = re.compile(r"\b(?:work ?\. ?|component )(\w+)|: ?(\w+) (?:port|generic) map\b")
_GENERICS = re.compile(r"\bgeneric ?\((.*?)\) ?; ?port\b", re.IGNORECASE)


class VhdlProject:
    """VHDL files, and folders that hold helpers. Names are kept in lower case."""

    def __init__(self, source: Sequence[Path], top: str | None, label: str) -> None:
        folders = [path for path in source if path.is_dir()]
        listed = [path for path in source if path not in folders]
        self._folders = [*(file.parent for file in listed[:1]), *folders]
        self._units: dict[Path, dict[str, str]] = {}
        given = listed or next(filter(None, files.nearby(folders, files.VHDL)), [])
        units = {name: text for file in given for name, text in self._open(file).items()}
        entities = [n for n, text in units.items() if re.search(r"(?i)\bport ?\(", text)]
        if top is not None:
            files.check_top(top.lower(), entities, label)
        elif not entities:
            raise ValueError(f"{label} has no entity with ports; pass the circuit's own file")
        self.top = (top or "").lower() or files.find_top(
            entities, lambda name: _uses(units.get(name, "")), source[0].stem, label
        )
        self._listed = listed
        self.top_file = self._define(self.top, given)
        self._text = units[self.top]

    @property
    def parameters(self) -> dict[str, str]:
        generics = _GENERICS.search(re.split(r"(?i)\barchitecture\b", self._text)[0])
        return {
            name.split()[-1]: declaration.partition(":=")[2].strip()
            for declaration in (generics[1].split(";") if generics else ())
            for name in declaration.partition(":")[0].split(",")
        }

    def verilog(self, values: Mapping[str, int | str], label: str, timeout: float) -> str:
        spellings = {name.lower(): name for name in self.parameters}
        known = (spellings.get(name.lower(), name) for name in values)
        check_parameters(dict.fromkeys(known), self.parameters, self.top)
        needed = [*dict.fromkeys([self.top_file, *self._listed])]
        for file in needed:
            for name in _uses(" ".join(self._open(file).values())):
                places = (
                    ps for ps in self._places(needed) if any(name in self._open(p) for p in ps)
                )
                if (paths := next(places, None)) and paths is not needed:
                    needed.append(self._define(name, paths))
        texts = {str(file): _read(file) for file in reversed(needed)}
        return ghdl.to_verilog(texts, self.top, values, label, timeout)

    def _places(self, needed: list[Path]) -> Iterator[list[Path]]:
        yield needed
        yield from files.nearby(self._folders, files.VHDL)

    def _define(self, name: str, paths: Sequence[Path]) -> Path:
        texts = {path: self._open(path)[name] for path in paths if name in self._open(path)}
        return files.one_definition(name, texts)

    def _open(self, file: Path) -> dict[str, str]:
        """Each entity with its architectures, and each package with its body."""
        if file not in self._units:
            before, *parts = _UNIT.split(" ".join(_COMMENT.sub("", _read(file)).split()))
            units = self._units[file] = {}
            for name, text in zip(parts[::2], parts[1::2], strict=True):
                units[name.lower()] = f"{units.get(name.lower(), before)} {text} architecture"
        return self._units[file]


def _read(file: Path) -> str:
    """Vivado's name for the library of a project's own files is `work` everywhere else."""
    return re.sub(r"(?i)\bxil_defaultlib\b", "work", files.read(file))


def _uses(text: str) -> list[str]:
    return [*dict.fromkeys(map("".join, _USE.findall(text.lower())))]
