"""Picks the writer for a table file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from approx_linear.formats.records import State, TruthTable
from approx_linear.formats.tables import (
    c_array,
    delimited,
    numpy_file,
    raw,
    safetensors_file,
    torch_file,
    triples,
)

STATE_WRITERS: dict[str, Callable[[State], bytes]] = {
    "npz": numpy_file.write_npz,
    "pt": torch_file.write,
    "safetensors": safetensors_file.write,
}
TABLE_WRITERS: dict[str, Callable[[TruthTable], bytes]] = {
    "npy": numpy_file.write_npy,
    "csv": partial(delimited.write_labelled, separator=","),
    "tsv": partial(delimited.write_labelled, separator="\t"),
    "approxflow": partial(delimited.write, separator=" "),
    "approxtorch": partial(delimited.write, separator="\t"),
    "tram": triples.write,
    "adapt": partial(c_array.write, for_cuda=False),
    "transaxx": partial(c_array.write, for_cuda=True),
    "tfapprox": raw.write,
}
_LAYOUTS = (*STATE_WRITERS, *TABLE_WRITERS, "approxtrain", "verilog")
_SUFFIXES = {
    **{f".{layout}": layout for layout in ("npz", "pt", "safetensors", "npy", "csv", "tsv")},
    ".pth": "pt",
    ".txt": "approxtorch",
    ".h": "adapt",
    ".cuh": "transaxx",
    ".bin": "tfapprox",
    ".v": "verilog",
}


def find_layout(file: Path, layout: str | None, is_float: bool) -> str:
    """The layout that was asked for, or else the one that goes with the suffix."""
    if layout is None:
        layout = _SUFFIXES.get(file.suffix.lower())
        if layout is None:
            raise ValueError(
                f"no layout goes with the name {file.name!r}; end it in .npz to keep everything, "
                f"or in one of {', '.join(list(_SUFFIXES)[1:])}, or pass layout="
            )
        if layout == "tfapprox" and is_float:
            layout = "approxtrain"
    if layout not in _LAYOUTS:
        raise ValueError(f"layout is {layout!r}; pass one of {', '.join(map(repr, _LAYOUTS))}")
    return layout
