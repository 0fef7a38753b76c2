"""Gathers a Verilog design from a user's folder: its top module and what that needs, no more."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from approx_linear.formats.hdl import files, verilog
from approx_linear.formats.limits import DESIGN, LIBERTY
from approx_linear.formats.options import check_parameters
from approx_linear.toolchain import yosys

# Netlists mapped to the 45 nm OSU library, such as EvoApproxLib's, use these without defining them.
_CELLS = """
module FAX1(input A, B, C, output YC, YS); assign {YC, YS} = {A & B | C & (A ^ B), A ^ B ^ C};
endmodule
module HAX1(input A, B, output YC, YS); assign YS = A ^ B, YC = A & B; endmodule
module AND2X1(input A, B, output Y); assign Y = A & B; endmodule
module BUFX2(input A, output Y); assign Y = A; endmodule
"""
_XILINX = re.compile(r"LUT\d\w*|CARRY[48]|MUXCY|XORCY|MUXF\d|MULT_AND|DSP48\w*|FD[RSCP]E|[IO]BUF")
_FILE_NAME = re.compile(r'(`include\s*)?"([^"\n]+\.\w+)"')
_SOURCE, _OWN_CELLS = Path("<source>"), Path("<cells>")


@dataclass
class _File:
    alias: str
    """Its name in Yosys's folder, since Yosys neither escapes nor decodes names."""
    text: str
    units: dict[str, verilog.Unit]
    includes: list[Path] = field(default_factory=list)
    data: dict[str, bytes] = field(default_factory=dict)
    """What it may pass to `$readmemh`, by alias."""


class Project:
    """Verilog files, folders that hold helpers and Liberty files, or else a source string."""

    def __init__(self, source: Sequence[Path] | str, top: str | None, label: str) -> None:
        paths = [] if isinstance(source, str) else [path.resolve() for path in source]
        folders = [path for path in paths if path.is_dir()]
        self._libraries = [path for path in paths if path.suffix.lower() in files.LIBERTY]
        listed = [path for path in paths if path not in (*folders, *self._libraries)]
        self._folders = [*dict.fromkeys([*(file.parent for file in listed[:1]), *folders])]
        self._files: dict[Path, _File] = {}
        if isinstance(source, str):
            self._open(_SOURCE, source)
            listed = [_SOURCE]
        searched = listed or next(filter(None, files.nearby(folders, files.VERILOG)), [])
        self._given = self._with_includes(searched)

        self.top = self._find_top(top, paths[0].stem if paths else "", label)
        self.top_file = self._define(self.top, self._given)
        self._listed = listed or [self.top_file]
        self._homes = {self.top: self.top_file}
        """The file of each unit that the top needs."""
        self._missing: list[str] = []
        self._resolve()

    @property
    def parameters(self) -> dict[str, str]:
        """The top module's parameters and the design's numeric macros, with their values."""
        module = self._files[self.top_file].units[self.top].text
        own = {name: module[a:b].strip() for name, (a, b) in verilog.parameters(module).items()}
        texts = (self._files[path].text for path in self._with_includes(self._read()))
        return verilog.macros("\n".join(texts)) | own

    def sources(self, values: Mapping[str, int | str]) -> yosys.Sources:
        check_parameters(values, self.parameters, self.top)
        module = self._files[self.top_file].units[self.top].text
        contents: dict[str, str | bytes] = {}
        for path in self._with_includes(self._read()):
            file = self._files[path]
            text = verilog.only(file.text, [n for n, home in self._homes.items() if home == path])
            if path == self.top_file:
                text = text.replace(module, verilog.with_parameters(module, values))
            contents |= {file.alias: verilog.with_macros(text, values) + "\n", **file.data}
        libraries = {f"cells{i}.lib": path for i, path in enumerate(self._needed_libraries())}
        contents |= {alias: LIBERTY.read_unpacked(path) for alias, path in libraries.items()}
        names = {file.alias: path for path, file in self._files.items()} | libraries
        return yosys.Sources(
            contents,
            [self._files[path].alias for path in self._read()],
            [*libraries],
            {alias: str(path) for alias, path in names.items()},
        )

    def _read(self) -> list[Path]:
        """The files that no other includes, those with packages first."""
        paths = [*dict.fromkeys([*self._listed, *self._homes.values()])]
        included = {other for path in paths for other in self._with_includes([path])[1:]}
        return sorted(
            [path for path in paths if path not in included] or paths,
            key=lambda path: all(u.kind != "package" for u in self._files[path].units.values()),
        )

    def _open(self, path: Path, text: str | None = None) -> _File:
        if path in self._files:
            return self._files[path]
        file = self._files[path] = _File(f"source{len(self._files)}.v", "", {})

        def rename(literal: re.Match[str]) -> str:
            if not (found := self._locate(literal[2], path.parent)):
                return literal[0]
            if literal[1] or found.suffix.lower() in files.VERILOG:
                file.includes.append(found)
                return f'{literal[1] or ""}"{self._open(found).alias}"'
            alias = f"{file.alias}.{len(file.data)}.mem"
            file.data[alias] = DESIGN.read(found)
            return f'"{alias}"'

        file.text = _FILE_NAME.sub(
            rename, verilog.plain(files.read(path) if text is None else text)
        )
        file.units = {unit.name: unit for unit in verilog.units(file.text)}
        return file

    def _locate(self, name: str, beside: Path) -> Path | None:
        """A path of another machine still names a file that lies beside the design."""
        name = name.replace("\\", "/")
        places = (f / n for n in (name, Path(name).name) for f in (beside, *self._folders))
        return next((place.resolve() for place in places if _is_file(place)), None)

    def _with_includes(self, paths: Sequence[Path]) -> list[Path]:
        found = [*dict.fromkeys(paths)]
        for path in found:
            found += [new for new in dict.fromkeys(self._open(path).includes) if new not in found]
        return found

    def _find_top(self, top: str | None, stem: str, label: str) -> str:
        units = (unit for path in self._given for unit in self._files[path].units.values())
        modules = {unit.name: unit for unit in units if unit.kind == "module"}
        if top is not None:
            files.check_top(top, modules, label)
            return top
        candidates = [name for name, module in modules.items() if module.input_buses > 1]
        candidates = candidates or [name for name, module in modules.items() if module.inputs]
        if not candidates:
            raise ValueError(
                f"{label} has no complete module with inputs, so it may be a testbench; pass the "
                "file of the circuit itself"
            )
        return files.find_top(
            candidates, lambda name: modules[name].uses if name in modules else [], stem, label
        )

    def _define(self, name: str, paths: Sequence[Path]) -> Path:
        texts = {p: self._files[p].units[name].text for p in paths if name in self._files[p].units}
        return files.one_definition(name, texts)

    def _resolve(self) -> None:
        waiting = [(self.top, self.top_file)]
        for name, home in waiting:
            own = [self._files[path] for path in self._with_includes([home])]
            wanted = [*self._files[home].units[name].uses]
            for file in own:
                wanted += verilog.uses(verilog.only(file.text, ())) + verilog.macro_words(file.text)
            for used in wanted:
                if used not in self._homes and used not in self._missing:
                    if found := self._search(used, home, wanted):
                        self._homes[used] = found
                        waiting.append((used, found))
                    else:
                        self._missing.append(used)

    def _search(self, name: str, user: Path, beside: list[str]) -> Path | None:
        for paths in self._places(user, beside):
            if homes := [path for path in paths if name in self._files[path].units]:
                # A netlist or an older copy of the whole design has versions of its helpers too.
                own = [path for path in homes if self.top not in self._files[path].units]
                return self._define(name, own or homes)
        return None

    def _places(self, user: Path, beside: list[str]) -> Iterator[list[Path]]:
        """Where to look for a helper, nearest first. Each file is open by then."""
        yield self._with_includes([self.top_file])
        yield self._with_includes(self._listed)
        yield self._with_includes([user])
        yield from map(self._with_includes, files.nearby(self._folders, files.VERILOG))
        if not self._libraries:
            self._open(_OWN_CELLS, _CELLS)
            yield [_OWN_CELLS]
        if any(map(_XILINX.fullmatch, beside)):  # It also defines names as plain as INV.
            yield self._with_includes([yosys.find().share / "xilinx" / "cells_sim.v"])

    def _needed_libraries(self) -> list[Path]:
        """Those that were listed, or else a neighbour that has a cell which nothing defines."""
        if self._libraries or not self._missing:
            return self._libraries
        cell = re.compile(rf'\bcell\s*\(\s*"?(?:{"|".join(map(re.escape, self._missing))})"?\s*\)')
        nearby = (path for paths in files.nearby(self._folders, files.LIBERTY) for path in paths)
        texts = ((p, LIBERTY.read_unpacked(p)) for p in nearby if ".lib" in p.name.lower())
        return next(([path] for path, text in texts if cell.search(text.decode("latin_1"))), [])


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # Any string may come here, also one that is too long for a name.
        return False
