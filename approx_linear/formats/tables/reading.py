"""Tells the layout of a table file from its contents, and hands it to that layout's reader."""

from collections.abc import Callable
from pathlib import Path

from approx_linear.formats import text
from approx_linear.formats.inference import Hints
from approx_linear.formats.records import Mantissas, State, TruthTable
from approx_linear.formats.tables import (
    accounting,
    approxtrain,
    arrays,
    c_array,
    delimited,
    matlab,
    named_rows,
    numpy_file,
    raw,
    safetensors_file,
    torch_file,
    triples,
    workbook,
)
from approx_linear.formats.tables.grid import Grid, pick

_ZIP = b"PK\3\4"
_RAW_SUFFIXES = (".bin", ".raw")
_ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")


def read(data: bytes, file: Path, hints: Hints, key: str | None) -> TruthTable | Mantissas | State:
    """What the bytes of a file hold."""
    suffix = file.suffix.lower()
    found: State | Grid
    if suffix not in _RAW_SUFFIXES and (sheets := worksheets(data)) is not None:
        found = _read_text(sheets[pick([*sheets], key)]().encode(), None)
    elif (named := _arrays(data, suffix)) is not None:
        found = arrays.read(named, key)
    elif suffix in _RAW_SUFFIXES:
        _refuse_key(key)
        if hints == Hints() and approxtrain.is_mantissa_table(data):
            return approxtrain.read(data)
        found = raw.read(data, hints)
    else:
        found = _read_text(data, key)
    return found.table(hints, str(file)) if isinstance(found, Grid) else found


def worksheets(data: bytes) -> dict[str, Callable[[], str]] | None:
    """The text of each worksheet, if these are the bytes of a workbook."""
    is_workbook = data.startswith(_ZIP) and workbook.is_workbook(arrays.open_zip(data))
    return workbook.read(data) if is_workbook else None


def _arrays(data: bytes, suffix: str) -> arrays.Arrays | None:
    if suffix in _RAW_SUFFIXES and len(data).bit_count() == 1:
        return None  # Raw products may begin with any bytes.
    if data.startswith(numpy_file.MAGIC):
        return {"table": lambda: numpy_file.read_npy(data)}
    if suffix == ".mat" and matlab.is_matlab(data):
        return matlab.read(data)
    if data.startswith(_ZIP):
        archive = arrays.open_zip(data)
        if torch_file.is_torch(archive):
            return torch_file.read(data, archive)
        if "[Content_Types].xml" in archive.namelist() or "mimetype" in archive.namelist():
            raise ValueError("this is a spreadsheet or a document; save the table as .xlsx or CSV")
        return numpy_file.read_npz(archive)
    if safetensors_file.is_safetensors(data):
        return safetensors_file.read(data)
    if suffix in _ARRAY_SUFFIXES:
        raise ValueError(
            f"this does not begin as a {suffix} file does, and a bare pickle is never loaded; save "
            "the table again with numpy.save or torch.save"
        )
    return None


def _read_text(data: bytes, key: str | None) -> Grid:
    content = text.without_comments(text.decode(data))
    if c_array.is_array(content):
        return c_array.read(content, key)
    _refuse_key(key)
    if named := named_rows.triples(content):
        if not triples.columns(named):
            raise ValueError(
                f"the values are named {', '.join(named.header[:8])}; name the operands x and w"
            )
        return triples.read(named, {})
    products, gradients = triples.sections(accounting.with_minus_signs(content))
    if gradients or triples.columns(products):
        return triples.read(products, gradients)
    return delimited.read(products)


def _refuse_key(key: str | None) -> None:
    if key is not None:
        raise ValueError(f"key is {key!r}, but the file names no arrays; leave it out")
