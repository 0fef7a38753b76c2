"""NumPy's .npy and .npz files."""

import io
import math
import zipfile
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from approx_linear.formats.limits import check_shape
from approx_linear.formats.records import State, TruthTable
from approx_linear.formats.tables.arrays import Arrays, from_tensor, library_errors

MAGIC = b"\x93NUMPY"


def read_npy(data: bytes) -> NDArray[Any]:
    file, npy = io.BytesIO(data), np.lib.format
    with library_errors("NumPy array"):
        is_first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(
            file
        )
    check_shape(shape, "the array")
    if dtype.hasobject:
        raise ValueError("the array holds Python objects, which are never loaded; save integers")
    if math.prod(shape) * dtype.itemsize > len(data):
        raise ValueError(f"the file is too short for its array of shape {shape}; save it again")
    with library_errors("NumPy array"):
        array = npy.read_array(io.BytesIO(data), allow_pickle=False)
    return from_tensor(torch.from_numpy(array), "table") if dtype == np.float16 else array


def read_npz(archive: zipfile.ZipFile) -> Arrays:
    def read(member: zipfile.ZipInfo) -> NDArray[Any]:
        with library_errors("archive"), archive.open(member) as file:
            data = file.read(member.file_size)
        return read_npy(data)

    members = (member for member in archive.infolist() if member.filename.endswith(".npy"))
    return {member.filename.removesuffix(".npy"): partial(read, member) for member in members}


def write_npy(table: TruthTable) -> bytes:
    file = io.BytesIO()
    np.save(file, table.products)
    return file.getvalue()


def write_npz(state: State) -> bytes:
    file = io.BytesIO()
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in state.tensors.items()}
    np.savez_compressed(file, **arrays)
    return file.getvalue()
