"""The progress bar of a loop over batches or trials."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch.distributed as dist
from tqdm import tqdm

T = TypeVar("T")

# Seconds before the first update and between updates. A log keeps each one, so it gets few.
_TERMINAL_PAUSE = 0.2
_LOG_PAUSE = 10.0


def progress(
    items: Iterable[T], label: str, total: int | None = None, *, show: bool = True
) -> Iterator[T]:
    """Yields the items, with a bar on stderr. Quick loops print nothing, nor do ranks above 0."""
    if not show or (dist.is_available() and dist.is_initialized() and dist.get_rank() != 0):
        return iter(items)
    pause = _TERMINAL_PAUSE if sys.stderr.isatty() else _LOG_PAUSE
    return iter(tqdm(items, label, total, delay=pause, mininterval=pause, miniters=1))
