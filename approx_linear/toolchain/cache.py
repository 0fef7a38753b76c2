"""Build products on disk, named by a digest of everything that went into them.

An entry is one file, written in a scratch folder and renamed into place once it is whole. There
are no locks: two runs may both build an entry, and a killed run leaves only its scratch folder.
Its name ends in a digest of its bytes, since loading a damaged library would kill the process.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs

_VERSION = "v1"
_SCRATCH = "scratch-"
_CHECKSUM_DIGITS = 16
_ABANDONED_AFTER_S = 24 * 60 * 60


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        total.update(len(data).to_bytes(8, "little") + data)
    return total.hexdigest()


def folder() -> Path:
    """The cache's folder, which exists and can be written."""
    root = os.environ.get("APPROX_LINEAR_CACHE") or platformdirs.user_cache_dir("approx_linear")
    path = Path(root, _VERSION).expanduser().absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise RuntimeError(
            f"the cache folder {path} cannot be written ({error.strerror}); set "
            "APPROX_LINEAR_CACHE to a folder that can"
        ) from None
    return path


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder on the cache's file system."""
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder()) as path:
        yield Path(path)


def find(
    key: Sequence[str | bytes], suffix: str, is_current: Callable[[Path], bool] = Path.is_file
) -> Path | None:
    """The entry for `key`, if one is whole."""
    for entry in folder().glob(f"{digest(*key)}-*{suffix}"):
        with contextlib.suppress(OSError):
            if entry.name != _name(key, suffix, entry):
                entry.unlink()
            elif is_current(entry):
                return entry
    return None


def cached(
    key: Sequence[str | bytes],
    suffix: str,
    build: Callable[[Path], object],
    is_current: Callable[[Path], bool] = Path.is_file,
) -> Path:
    """The entry for `key`. If none is whole, `build(path)` writes it in a scratch folder."""
    if entry := find(key, suffix, is_current):
        return entry
    cache = folder()
    _remove_abandoned(cache)
    with scratch() as work:
        built = work / f"entry{suffix}"
        build(built)
        return built.replace(cache / _name(key, suffix, built))


def _name(key: Sequence[str | bytes], suffix: str, file: Path) -> str:
    return f"{digest(*key)}-{digest(file.read_bytes())[:_CHECKSUM_DIGITS]}{suffix}"


def _remove_abandoned(cache: Path) -> None:
    for path in cache.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(path)
