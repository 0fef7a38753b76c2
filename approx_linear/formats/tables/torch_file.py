"""A tensor, or a dict of tensors, as `torch.save` writes it. Nothing else is unpickled."""

import io
import pickletools
import re
import zipfile
from functools import partial

import torch
from torch import Tensor

from approx_linear.formats.records import State
from approx_linear.formats.tables.arrays import Arrays, from_tensor, library_errors

# weights_only alone also admits bytearray(size), and whatever the process has declared safe.
_TENSOR_PARTS = re.compile(
    r"collections OrderedDict|torch\._utils _rebuild_(tensor_v[23]|parameter)"
    r"|torch(\.storage)? \w+Storage|torch (u?int|b?float)\d\w*"
)


def is_torch(archive: zipfile.ZipFile) -> bool:
    return bool(_pickles(archive))


def read(data: bytes, archive: zipfile.ZipFile) -> Arrays:
    for member in _pickles(archive):
        with library_errors("torch file"), archive.open(member) as file:
            steps = pickletools.genops(file.read(member.file_size))
            names = {str(argument) for step, argument, _ in steps if step.name == "GLOBAL"}
        if others := sorted(name for name in names if not _TENSOR_PARTS.fullmatch(name)):
            raise ValueError(
                f"the file holds a {others[-1].replace(' ', '.')}, and only tensors are loaded; "
                "save a tensor of products, or call Multiplier.save"
            )
    with library_errors("torch file"):
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    entries = saved.items() if isinstance(saved, dict) else [("table", saved)]
    return {str(k): partial(from_tensor, v, str(k)) for k, v in entries if isinstance(v, Tensor)}


def write(state: State) -> bytes:
    file = io.BytesIO()
    torch.save(dict(state.tensors), file)
    return file.getvalue()


def _pickles(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [member for member in archive.infolist() if member.filename.lower().endswith(".pkl")]
