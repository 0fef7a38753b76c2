"""MATLAB's .mat files, through SciPy."""

import io
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx_linear.formats.limits import check_shape
from approx_linear.formats.tables.arrays import Arrays, library_errors

_NUMBERS = ("double", "single", "int", "uint")
_LEAST_PRODUCTS = 16
# SciPy does not tell the sizes of what these hold before it has unpacked them.
_CONTAINERS = {
    "struct": "save its fields with save(file, '-struct', '{}')",
    "cell": "save the matrix that is in it, such as {}{{1}}",
    "sparse": "save full({})",
}


def is_matlab(data: bytes) -> bool:
    """The format of `-v4` has no signature. It begins with a small int32, as no text does."""
    return data.startswith(b"MATLAB ") or b"\0\0" in data[:4]


def read(data: bytes) -> Arrays:
    """The arrays that could be tables, since `save` writes loop counters and all."""
    if data.startswith(b"MATLAB 7.3"):
        raise ValueError("this is MATLAB's HDF5 format; save it again with save(..., '-v7')")
    try:
        from scipy.io import loadmat, whosmat
    except ImportError:
        raise RuntimeError("a .mat file needs SciPy; run `pip install scipy`") from None

    def array(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        check_shape(shape, f"the array {name!r}")
        with library_errors("MATLAB file"):
            return np.asarray(loadmat(io.BytesIO(data), variable_names=[name])[name])

    with library_errors("MATLAB file"):
        variables = whosmat(io.BytesIO(data))
    found = {
        name: partial(array, name, shape)
        for name, shape, kind in variables
        if kind.startswith(_NUMBERS) and np.prod(shape, dtype=float) >= _LEAST_PRODUCTS
    }
    for name, _, kind in () if found else variables:
        if kind in _CONTAINERS:
            raise ValueError(
                f"{name!r} is a {kind} array, and only plain matrices are read; "
                + _CONTAINERS[kind].format(name)
            )
    return found
