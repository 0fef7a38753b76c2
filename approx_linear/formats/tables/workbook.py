"""Excel's .xlsx files, through openpyxl."""

import io
import re
import warnings
import zipfile
from collections.abc import Callable
from functools import partial

from approx_linear.formats.limits import check_shape
from approx_linear.formats.tables.arrays import library_errors


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return "xl/workbook.xml" in archive.namelist()


def read(data: bytes) -> dict[str, Callable[[], str]]:
    """Each worksheet that holds numbers, as text with tabs. A formula gives its saved result."""
    try:
        import openpyxl
    except ImportError:
        raise RuntimeError("an .xlsx file needs openpyxl; run `pip install openpyxl`") from None
    with library_errors("workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of styles and extensions that it would not save again.
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state wrong ones.
        names = [sheet.title for sheet in book.worksheets if any(map(_has_number, sheet.values))]

    def text(name: str) -> str:
        lines: list[str] = []
        cells = 0
        rows = book[name].values
        while True:
            with library_errors("workbook"):
                if (row := next(rows, None)) is None:
                    return "\n".join(lines)
            check_shape([cells := cells + len(row) + 1], f"the worksheet {name!r}")
            lines.append(_line(row))

    return {name: partial(text, name) for name in names}


def _has_number(row: tuple[object, ...]) -> bool:
    return re.search(r"(?:^|\t)[-+(.]?\d", _line(row)) is not None


def _line(row: tuple[object, ...]) -> str:
    return "\t".join("" if cell is None else " ".join(str(cell).split()) for cell in row).rstrip()
