"""How large each kind of file may be. Every reader checks before it allocates."""

import gzip
import io
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

MAX_NUMBERS = 1 << 26
"""In one array or one text: four times a 12 x 12 bit table, which leaves room for triples."""


class Limit(NamedTuple):
    mib: int
    remedy: str

    def check(self, count: int, what: str) -> None:
        if count > self.mib << 20:
            raise ValueError(
                f"{what} takes {count:,} bytes, and the limit is {self.mib} MiB; {self.remedy}"
            )

    def check_file(self, file: Path, what: str | None = None) -> None:
        """Messages name the file by `what`, or else by its path."""
        what = what or str(file)
        if file.exists() and not file.is_file():
            raise ValueError(f"{what} is a folder or a device; pass the path of a file")
        self.check(file.stat().st_size, what)

    def read(self, file: Path, what: str | None = None) -> bytes:
        self.check_file(file, what)
        return file.read_bytes()

    def read_unpacked(self, file: Path) -> bytes:
        """The same for a file that may be gzipped, of which no more than the limit is unpacked."""
        data = self.read(file)
        if not data.startswith(b"\x1f\x8b"):
            return data
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read((self.mib << 20) + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{file} is a damaged gzip file ({error}); pack it again") from None
        self.check(len(data), f"the unpacked start of {file}")
        return data


TABLE = Limit(512, "give a multiplier of more than 12 x 12 bits as a C model")
DESIGN = Limit(64, "pass the multiplier's own modules alone")
LIBERTY = Limit(256, "pass the library with tables of delays (NLDM), not that with currents (CCS)")
COST_SHEET = Limit(16, "keep only the rows of the folder's multipliers")
HEADER = Limit(16, "it is damaged, so save it again")
ASSIGNMENT = Limit(1024, "use fewer different wide tables, or name their files in plain JSON")
WORKLOAD = Limit(4096, "save the histograms of fewer layers in each file")
HISTOGRAM = Limit(1, "pass a file that Workload.save wrote")
SCORES = Limit(256, "delete it, or pass another file as store")


def check_shape(shape: Sequence[int], what: str) -> None:
    if math.prod(shape) > MAX_NUMBERS:
        raise ValueError(
            f"{what} has {' x '.join(map(str, shape))} entries, and the limit is {MAX_NUMBERS:,}; "
            f"{TABLE.remedy}"
        )
