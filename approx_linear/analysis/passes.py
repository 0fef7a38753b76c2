"""Running a converted model over a user's batches, to watch its products."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from torch import nn

from approx_linear.analysis.ranks import Ranks
from approx_linear.models.batches import Forward, first_batches, run_batch, unwrap
from approx_linear.models.parents import converted_layers
from approx_linear.models.progress import progress
from approx_linear.models.snapshot import evaluating
from approx_linear.nn import ApproxModule
from approx_linear.nn.observers import Observation, observe


class Summable(Protocol):
    def __add__(self, other: Any, /) -> Any: ...


Total = TypeVar("Total", bound=Summable)


class Passes:
    """A model with batches that can be run more than once."""

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        max_batches: int | None = None,
        forward: Forward | None = None,
        show_progress: bool = False,
        distributed: bool = False,
    ) -> None:
        self.model = unwrap(model)
        self.layers = converted_layers(self.model)
        batches = first_batches(batches, max_batches)
        if isinstance(batches, Iterator):
            batches = list(batches)
        self._batches, self._forward, self._shows = batches, forward, show_progress
        self._ranks = Ranks(distributed)
        self._has_run = False

    def run(
        self,
        label: str,
        watch: Callable[[str, ApproxModule, Observation], None],
        in_float: bool = False,
    ) -> None:
        """One pass in eval mode, which calls `watch` after each product that is not empty."""
        names = {layer: name for name, layer in self.layers.items()}

        def callback(layer: ApproxModule, seen: Observation) -> None:
            if seen.macs:
                watch(names[layer], layer, seen)

        is_spent = self._has_run
        with evaluating(self.model), observe(names, callback, in_float):
            for batch in progress(self._batches, label, show=self._shows):
                self._has_run, is_spent = True, False
                run_batch(self.model, batch, self._forward)
        if is_spent:
            raise ValueError("the batches ran out after one pass; pass a list, or set max_batches")

    def summed(self, totals: dict[str, Total]) -> dict[str, Total]:
        """The totals of all ranks, which must hold only CPU tensors."""
        merged: dict[str, Total] = {}
        for rank in self._ranks.gather(lambda: totals):
            for name, total in rank.items():
                accumulate(merged, name, total)
        return merged


def accumulate(totals: dict[str, Total], name: str, more: Total) -> Total:
    totals[name] = totals[name] + more if name in totals else more
    return totals[name]
