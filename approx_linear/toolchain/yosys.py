"""Turns Verilog into a netlist with Yosys."""

import codecs
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from approx_linear.toolchain import cache, child

Module = dict[str, Any]
"""A module as Yosys's `write_json` gives it."""

# Netlists mapped to the 45 nm OSU library, such as EvoApproxLib's, use these without defining them.
_CELLS = {
    "FAX1": "(input A, B, C, output YC, YS); assign YS = A ^ B ^ C, YC = A & B | C & (A ^ B);",
    "HAX1": "(input A, B, output YC, YS); assign YS = A ^ B, YC = A & B;",
    "AND2X1": "(input A, B, output Y); assign Y = A & B;",
    "BUFX2": "(input A, output Y); assign Y = A;",
}

# Any further optimisation would give undefined bits whichever value suits it.
_TO_GATES = (
    "proc -noopt; opt_expr -keepdc; flatten; memory_collect; memory_map; techmap; aigmap; opt_clean"
)
_ODD = re.compile(r'[\x00-\x1f"\\*?\[\ud800-\udfff]')


class Design:
    """Verilog files, or a source string."""

    def __init__(self, source: Sequence[Path] | str, timeout: float) -> None:
        self._source = source
        self._timeout = timeout
        self.label = "the Verilog source" if isinstance(source, str) else str(source[0])
        self.modules = self._run("proc -noopt", "")
        """Every module, with its instances of the others."""

    def gates(self, top: str) -> Module:
        """One module, flattened into AND and NOT gates."""
        if not re.fullmatch(r"[A-Za-z_][\w$]*", top):
            raise ValueError(f"the top module is named {top!r}; give it a plain identifier")
        used = {cell["type"] for m in self.modules.values() for cell in m["cells"].values()}
        missing = sorted(used & _CELLS.keys() - self.modules.keys())
        library = "".join(f"module {name}{_CELLS[name]} endmodule\n" for name in missing)
        return self._run(f"hierarchy -check -top {top}; {_TO_GATES}", library)[top]

    def _run(self, script: str, library: str) -> dict[str, Module]:
        program = _find_yosys()
        files = [] if isinstance(self._source, str) else [f.absolute() for f in self._source]
        text = f"{self._source}\n{library}" if isinstance(self._source, str) else library
        folder = files[0].parent if files else Path.cwd()

        def build(entry: Path) -> None:
            own, netlist, listed = (entry.with_name(n) for n in ("source.v", "out.json", "out.d"))
            own.write_text(text, encoding="utf-8")
            given = _digests(files)
            plain = [_readable(file, entry.parent / str(i)) for i, file in enumerate(files)]
            command: list[str | Path] = [program, "-q", "-q", "-p", script, *plain, own]
            command += ["-o", netlist, "-E", listed]
            what = f"reading {self.label} with Yosys"
            try:
                child.run([*command, "-f", "verilog -sv"], what, self._timeout, folder)
            except ValueError as error:
                try:  # Plain Verilog may use SystemVerilog's keywords as names.
                    child.run([*command, "-f", "verilog"], what, self._timeout, folder)
                except ValueError:
                    raise ValueError(str(error).replace(str(own), "<source>")) from None
            dependencies = os.fsdecode(listed.read_bytes()).partition(": ")[2]
            names = re.findall(r"(?:\\ |\S)+", dependencies)
            read = {folder / name.replace("\\ ", " ") for name in names} - {own, *plain}
            modules = json.loads(netlist.read_text(errors="replace"))["modules"]
            entry.write_text(json.dumps({"read": _digests(list(read)) | given, "modules": modules}))

        def is_current(entry: Path) -> bool:
            """Whether the files that Yosys read, which include included ones, are unchanged."""
            read = json.loads(entry.read_text())["read"]
            return bool(read == _digests([Path(name) for name in read]))

        tool = f"{program} {Path(program).stat().st_mtime_ns}"
        key = [tool, script, text, str(folder), json.dumps(_digests(files))]
        entry = cache.cached(key, ".json", build, is_current)
        modules: dict[str, Module] = json.loads(entry.read_text())["modules"]
        return modules


def _readable(file: Path, folder: Path) -> Path:
    """The file, or a copy in a new folder if Yosys would trip over it.

    Yosys silently finds nothing after a byte order mark, and writes a file's name into its own
    input and output unescaped.
    """
    data = file.read_bytes()
    if not data.startswith(codecs.BOM_UTF8) and not _ODD.search(str(file)):
        return file
    folder.mkdir()
    copy = folder / _ODD.sub("_", file.name)
    copy.write_bytes(data.removeprefix(codecs.BOM_UTF8))
    return copy


def _digests(files: Sequence[Path]) -> dict[str, str]:
    return {str(file): cache.digest(file.read_bytes()) if file.is_file() else "" for file in files}


def _find_yosys() -> str:
    if program := shutil.which("yosys"):
        return program
    raise RuntimeError(
        "a Verilog design needs Yosys, which is not on PATH; install it with `apt install yosys` "
        "or `conda install -c conda-forge yosys`"
    )
