"""The processes that share a study under torch.distributed, or the one that runs it alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    def __init__(self, distributed: bool) -> None:
        is_shared = distributed and dist.is_available() and dist.is_initialized()
        self.own, self.count = (dist.get_rank(), dist.get_world_size()) if is_shared else (0, 1)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails they all raise, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"))
            raise
        dist.all_gather_object(outcomes, (result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise RuntimeError(f"rank {rank} of the study failed with {failure}")
        return [result for result, _ in outcomes]
