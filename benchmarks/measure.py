"""Times a call, and finds its peak memory, on either device."""

import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

MIN_RUNS, MAX_RUNS = 3, 100
TURNS, CALLS_A_TURN = 25, 4


def milliseconds(call: Callable[[], object], device: torch.device, budget_ms: float = 100) -> float:
    """The median time of a call, over as many runs as fit in the budget, after one to warm up."""
    time_runs = _time_on_gpu if device.type == "cuda" else _time_on_cpu
    (first,) = time_runs(call, device, 1)
    runs = min(max(int(budget_ms / max(first, 1e-3)), MIN_RUNS), MAX_RUNS)
    return statistics.median(time_runs(call, device, runs))


def _time_on_cpu(call: Callable[[], object], device: torch.device, runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return times


@cache
def _larger_than_l2(device: torch.device) -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device=device)


def _time_on_gpu(call: Callable[[], object], device: torch.device, runs: int) -> list[float]:
    """CUDA events around each run. Overwriting a large buffer first empties the L2 cache."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    with torch.cuda.device(device):
        for start, end in events:
            _larger_than_l2(device).zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def with_peak_bytes(
    call: Callable[[], torch.Tensor], device: torch.device
) -> tuple[torch.Tensor, int]:
    """The result of a call, and the most memory that it held beyond what was in use before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(), torch.cuda.max_memory_allocated(device) - before
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak resident size.
    before = _peak_resident_bytes()
    return call(), _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def two_core_gains(call: Callable[[], object]) -> tuple[float, float] | tuple[None, None]:
    """How much faster two threads are than one, and how much faster two unrelated calls are.

    The second is the machine's limit. The three take turns, since a shared machine's speed drifts.
    """
    if len(os.sched_getaffinity(0)) < 2:
        return None, None

    def elapsed() -> float:
        return sum(_time_on_cpu(call, torch.device("cpu"), CALLS_A_TURN))

    gains, limits = [], []
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as neighbour:
        for _ in range(TURNS):
            with threads(1):
                alone, other = elapsed(), neighbour.submit(elapsed)
                limits.append(2 * alone / max(elapsed(), other.result()))
            with threads(2):
                call()
                gains.append(alone / elapsed())
    return statistics.median(gains), statistics.median(limits)
