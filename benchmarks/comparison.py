"""One call of ours beside its baseline: their times, their memory and their kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from measure import milliseconds, with_peak_bytes
from report import Table
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import approx_linear as al

Call = Callable[[], Tensor]
PROFILED_KERNELS = 20


@dataclass(frozen=True)
class Bench:
    device: torch.device
    multiplier: al.Multiplier
    is_toy: bool
    profiles: bool
    table: Table

    def times(self, label: str, ours: Call, baseline: Call, budget_ms: float = 100) -> float:
        """Prints a row, and returns our time over the baseline's."""
        found = []
        for call in (ours, baseline):
            call()
            found.append(milliseconds(call, self.device, 0 if self.is_toy else budget_ms))
        self.table.row(label, *found, found[0] / found[1])
        if self.profiles:
            print_profile(ours, self.device)
        return found[0] / found[1]

    def mebibytes(self, label: str, ours: Call, baseline: Call) -> tuple[float, float]:
        """The peaks beyond what was in use before, such as weights and inputs."""
        first, second = (with_peak_bytes(call, self.device)[1] / 2**20 for call in (ours, baseline))
        self.table.row(label, first, second, first / second if second else None)
        return first, second

    def graphed(self, call: Call) -> Call:
        """The call as a CUDA graph. On the CPU it stays as it is."""
        if self.device.type != "cuda":
            return call
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = call()

        def replay(owner: Call = call) -> Tensor:  # The graph reads the tensors that `call` holds.
            graph.replay()
            return out

        return replay


def print_profile(call: Call, device: torch.device) -> None:
    """The kernels that take the most time; on the CPU, the operators."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        call()
        if on_gpu:
            torch.cuda.synchronize()
    field = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    events = [(getattr(e, field) / 1000, e.count, e.key) for e in trace.key_averages()]
    events = sorted((event for event in events if event[0] > 0), reverse=True)
    total = (sum(e[0] for e in events), sum(e[1] for e in events), "all")
    for ms, count, name in [total, *events[:PROFILED_KERNELS]]:
        for noise in ("void ", "approx::", "cuda::", "at::native::", "(anonymous namespace)::"):
            name = name.replace(noise, "")
        print(f"    {ms:8.3f} ms {count:5} x  {name[:120]}")
