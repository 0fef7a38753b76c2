"""How every file of a user's is written: a reader sees the old one or the new one, whole."""

import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from approx_linear._interrupts import finishing, uninterrupted

File: TypeAlias = str | os.PathLike[str]


def write_file(path: File, data: bytes) -> None:
    write_files({path: [data]})


def write_files(contents: Mapping[File, Iterable[bytes]]) -> None:
    """Writes each file's pieces to a draft beside it, and renames the drafts once all are whole.

    A link keeps pointing to its file, and a file keeps its permissions.
    """
    drafts: dict[Path, Path] = {}

    def write_all() -> None:
        for path, pieces in contents.items():
            try:
                write(Path(path).expanduser(), pieces)
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        uninterrupted(lambda: [draft.replace(file) for draft, file in drafts.items()])

    def write(file: Path, pieces: Iterable[bytes]) -> None:
        if file.exists() and not file.is_file():  # A pipe or a device, such as /dev/stdout.
            with file.open("wb") as stream:
                stream.writelines(pieces)
            return
        file = file.resolve()
        draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
        drafts[draft] = file
        with draft.open("xb") as stream:
            if file.exists():
                shutil.copymode(file, draft)
            stream.writelines(pieces)
            stream.flush()
            os.fsync(stream.fileno())

    def remove_drafts() -> None:
        for draft in filter(os.path.lexists, drafts):
            draft.unlink()

    finishing(write_all, remove_drafts)
