"""Runs Yosys in a child process: the one in pyosys, or else an installed one."""

import codecs
import importlib.util
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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

# pyosys is a library, which ends its process on an error.
_PYOSYS = (
    "import sys; sys.path.insert(0, sys.argv[1]); from pyosys import libyosys as ys; "
    "ys.run_pass('script ' + sys.argv[2], ys.Design())"
)


class Yosys(NamedTuple):
    command: list[str]
    """Takes a script's name as one more argument."""
    binary: Path
    share: Path
    """The folder that scripts call `+/`."""
    has_slang: bool


def find() -> Yosys:
    if (package := importlib.util.find_spec("pyosys")) and package.origin:
        folder = Path(package.origin).parent
        command = [sys.executable, "-I", "-S", "-c", _PYOSYS, str(folder.parent)]
        return Yosys(command, folder / "libyosys.so", folder / "share", True)
    if program := shutil.which("yosys"):
        binary = Path(program).resolve()
        return Yosys([program, "-q", "-q", "-s"], binary, binary.parents[1] / "share/yosys", False)
    raise RuntimeError(
        "this needs Yosys; run `pip install 'approx_linear[hdl]'`, or put one on PATH with "
        "`apt install yosys` or `conda install -c conda-forge yosys`"
    )


def run(script: str, files: Mapping[str, str | bytes], what: str, timeout: float) -> str:
    """The text that a script writes to the file `result`. It is cached.

    The script runs in a folder of its own that holds `files`, by their names. `what` is the subject
    of an error's sentence, as in "reading mul.v with Yosys".
    """
    yosys = find()

    def build(entry: Path) -> None:
        work = entry.parent
        for name, data in {**files, "script.ys": script}.items():
            (work / name).write_bytes(data.encode() if isinstance(data, str) else data)
        child.run([*yosys.command, "script.ys"], what, timeout, work)
        (work / "result").rename(entry)

    key = [f"{yosys.binary} {yosys.binary.stat().st_mtime_ns}", script, *files, *files.values()]
    return cache.cached(key, ".txt", build).read_text("utf-8", "replace")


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
