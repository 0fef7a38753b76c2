"""The circuits that a study chose, as Verilog files."""

import os
import warnings
from pathlib import Path

from approx_linear.analysis.synthesis import rtl_of
from approx_linear.arithmetic import Arithmetic
from approx_linear.formats.files import write_files
from approx_linear.formats.rtl import Rtl, comment, identifier
from approx_linear.report.pareto import pareto
from approx_linear.report.records import SearchRecord, SweepRecord


def write_verilog(record: SweepRecord | SearchRecord, folder: str | os.PathLike[str]) -> list[Path]:
    uses: dict[tuple[str, Rtl], list[str]] = {}
    without: dict[str, None] = {}
    for place, arithmetic in _chosen(record).items():
        m = arithmetic.effective_multiplier
        try:
            uses.setdefault((m.name, rtl_of(m)), []).append(f"{place} ({_formats(arithmetic)})")
        except ValueError as error:
            without[str(error)] = None
    for reason in without:
        warnings.warn(f"no Verilog was written for one circuit: {reason}", stacklevel=3)

    texts: dict[str, str] = {}
    for (name, rtl), places in uses.items():
        module, copy = identifier(name), 1
        while module in texts:
            copy += 1
            module = f"{identifier(name)}_{copy}"
        texts[module] = rtl.file(name, module, comment(f"Chosen for {', '.join(places)}."))
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    files = {path / f"{module}.v": [text.encode()] for module, text in texts.items()}
    write_files({os.fspath(file): pieces for file, pieces in files.items()})
    return list(files)


def _chosen(record: SweepRecord | SearchRecord) -> dict[str, Arithmetic]:
    if isinstance(record, SearchRecord):
        if record.best is None:
            raise ValueError("no assignment kept within max_drop, so none was chosen; raise it")
        return dict(zip(record.setup.layers, record.best.arithmetics, strict=True))
    rows = [row for row in record.rows if row.energy is not None]
    if not rows:
        raise ValueError("no energy is known, so the sweep has no front; pass synthesize=True")
    front = pareto([row.energy or 0 for row in rows], [row.drop or 0 for row in rows])
    return {f"the front as {rows[i].name}": rows[i].arithmetics[0] for i in front}


def _formats(arithmetic: Arithmetic) -> str:
    return " x ".join(map(str, arithmetic.formats or ["float"]))
