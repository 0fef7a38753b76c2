"""A study's records for other programs: as flat rows for JSON, and as CSV."""

import csv
import io
import os

from approx_linear.formats.files import write_file
from approx_linear.formats.names import printable
from approx_linear.report.facts import Row, facts
from approx_linear.report.records import Point, Record, SearchRecord, SensitivityRecord, SweepRecord
from approx_linear.report.text import UNKNOWN, spell

_FORMULA_STARTS = ("=", "+", "-", "@")


def sweep_rows(sweep: SweepRecord) -> list[Row]:
    rows = [
        {"multiplier": row.name, "score": row.score, "drop": row.drop, "energy": row.energy}
        | facts(row.multiplier, row.cost)
        | {"baseline": row.is_baseline, "error": row.error}
        | {"arithmetic": spell(sweep.setup.layers, row.arithmetics) or None}
        | {"formats": row.formats or None, "mac_share": sweep.setup.mac_share()}
        for row in sweep.rows
    ]
    for row in rows:  # Programs read the columns before these by their places.
        row |= {key: row.pop(key) for key in [*row] if key.startswith(("nmed", "pdp", "synth"))}
    return rows


def sensitivity_rows(sensitivity: SensitivityRecord) -> list[Row]:
    return [
        {"multiplier": row.name, "layer": row.layer, "macs": sensitivity.setup.macs.get(row.layer)}
        | {"score": row.score, "drop": row.drop, "energy": row.energy, "error": row.error}
        | {"arithmetic": row.arithmetic and str(row.arithmetic)}
        | {"formats": row.formats or None, "mac_share": sensitivity.setup.mac_share(row.layer)}
        for row in sensitivity.rows
    ]


def point_row(search: SearchRecord, point: Point) -> Row:
    return {
        "score": point.score,
        "drop": point.drop,
        "energy": point.energy,
        "confirmed_drop": point.confirmed_drop,
        "front": any(point is other for other in search.front),
        "best": point is search.best,
        "layers": search.names(point),
        "arithmetics": dict(zip(search.setup.layers, map(str, point.arithmetics), strict=False)),
        "formats": point.formats or None,
        "mac_share": search.setup.mac_share(),
    }


def write_csv(record: Record, path: str | os.PathLike[str]) -> None:
    if isinstance(record, SearchRecord):
        rows = [point_row(record, point) for point in record.points]
        for row in rows:
            for key in ("layer", "arithmetic"):
                row |= {f"{key}:{layer}": text for layer, text in row.pop(f"{key}s").items()}
            row |= {key: row.pop(key) for key in ("formats", "mac_share")}  # They come last.
    elif isinstance(record, SweepRecord):
        rows = sweep_rows(record)
    else:
        rows = sensitivity_rows(record)
    for row in rows:  # A spreadsheet would take an empty cell for 0.
        row |= {key: UNKNOWN for key in ("energy", "mac_share") if row[key] is None}
        row["energy_measure"] = record.setup.energy.label
    lines = [*map(list, rows[:1]), *(list(row.values()) for row in rows)]

    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, line) for line in lines)
    text = buffer.getvalue()
    # Excel reads UTF-8 only after a byte-order mark, which other readers trip over.
    write_file(path, text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, quoted or not, unless a ' leads."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
