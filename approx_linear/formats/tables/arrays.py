"""What NumPy's, torch's and safetensors' files have in common: arrays by name."""

import io
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from approx_linear.formats.limits import TABLE, Limit, check_shape
from approx_linear.formats.records import State
from approx_linear.formats.tables import triples
from approx_linear.formats.tables.grid import NOT_A_PRODUCT, Grid, are_products, pick

Arrays: TypeAlias = Mapping[str, Callable[[], NDArray[Any]]]
"""Each is read when it is called."""

_GRADIENT_NAMES = (("gradient_x", "gradient_w"), ("d_x", "d_w"))


def read(arrays: Arrays, key: str | None) -> State | Grid:
    """A multiplier in our own format, or else the table that is among the arrays."""
    if key is None and "header" in arrays:
        return State({entry: _as_tensor(array()) for entry, array in arrays.items()})

    pair = next((pair for pair in _GRADIENT_NAMES if arrays.keys() >= {*pair}), ())
    values = _real(arrays[pick([entry for entry in arrays if entry not in pair], key)]())
    valid = are_products(values)
    if not valid.all():
        at = np.unravel_index(valid.argmin(), values.shape)
        raise ValueError(f"{values[at]} at {list(map(int, at))} {NOT_A_PRODUCT}")
    if values.ndim == 2 and 3 in values.shape and not pair:  # No operand has three codes.
        return triples.from_array(values if values.shape[1] == 3 else values.T)
    slopes = [_real(arrays[entry]()) for entry in pair]
    if any(slope.shape != values.shape for slope in slopes):
        raise ValueError(f"{' and '.join(pair)} must have the shape of the table, {values.shape}")
    return Grid(values, gradients=(slopes[0], slopes[1]) if slopes else None)


def only(arrays: Arrays, key: str) -> Arrays:
    """What `read` needs of them for this key."""
    return {name: arrays[name] for name in chain([key], *_GRADIENT_NAMES) if name in arrays}


def from_tensor(tensor: Tensor, name: str) -> NDArray[Any]:
    check_shape(tensor.shape, f"the tensor {name!r}")  # A small file can hold a huge expanded one.
    with library_errors("tensor"):
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        array = (tensor.float() if is_narrow else tensor).numpy(force=True)
    if is_narrow and (np.abs(array) > (exact := 2 / torch.finfo(tensor.dtype).eps)).any():
        warnings.warn(
            f"the array is {tensor.dtype}, which rounds whole numbers beyond {exact:.0f}, "
            "so it may no longer hold the circuit's products; save it as int32",
            stacklevel=2,
        )
    return array


def open_zip(data: bytes, limit: Limit = TABLE) -> zipfile.ZipFile:
    """The archive, once its contents are known to be within the limit."""
    with library_errors("archive"):
        archive = zipfile.ZipFile(io.BytesIO(data))
    limit.check(sum(member.file_size for member in archive.infolist()), "the unpacked archive")
    methods = {member.compress_type for member in archive.infolist()}
    if methods - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:  # Others unpack without a bound.
        raise ValueError("the archive is not compressed as NumPy or torch do it; save it again")
    return archive


@contextmanager
def library_errors(what: str) -> Iterator[None]:
    """Other libraries' readers meet damaged bytes with exceptions of any type."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise ValueError(f"the {what} cannot be read ({reason}); save it again") from error


def _real(array: NDArray[Any]) -> NDArray[np.float64]:
    if array.dtype.kind not in "iuf":
        raise ValueError(f"the array has dtype {array.dtype}; save the products as integers")
    with np.errstate(invalid="ignore", over="ignore"):
        return np.atleast_1d(array.squeeze()).astype(np.float64)


def _as_tensor(array: NDArray[Any]) -> Tensor:
    with library_errors("array"):
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
