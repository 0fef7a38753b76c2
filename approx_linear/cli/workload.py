"""The `module:function` that gives `sweep` and `search` a model, its batches and a metric."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from approx_linear.models.batches import _TARGETS, run_batch, to_device, unwrap

Metric = Callable[[Any, Any], Any]


class Workload(NamedTuple):
    model: nn.Module
    batches: Iterable[Any]
    metric: Metric

    @staticmethod
    def load(source: str) -> "Workload":
        found = _call(source, "(model, batches, metric)")
        kinds = nn.Module, Iterable, Callable
        parts = found if isinstance(found, tuple | list) else [found]
        if len(parts) != len(kinds) or not all(map(isinstance, parts, kinds)):  # type: ignore[arg-type]
            given = ", ".join(type(part).__name__ for part in parts)
            raise TypeError(f"{source} returned ({given}); return (model, batches, metric)")
        model, batches, metric = parts
        return Workload(unwrap(model).eval(), _batches(batches, source), metric)

    def with_batches(self, source: str) -> "Workload":
        """The same model and metric, on the batches that another `module:function` returns."""
        return self._replace(batches=_batches(_call(source, "batches"), source))

    def evaluate(self) -> Callable[[nn.Module], float]:
        return partial(_score, self.batches, self.metric)

    def example(self) -> Any:
        """What the model is called with for the first batch."""
        calls = []
        hook = self.model.register_forward_pre_hook(
            lambda _, args, kwargs: calls.append(args or kwargs), with_kwargs=True
        )
        with hook, torch.no_grad():
            run_batch(self.model, next(iter(self.batches)), labels=False)
        return calls[0]


def _score(batches: Iterable[Any], metric: Metric, model: nn.Module) -> float:
    """The mean of `metric(output, target)`, with each batch weighted by its length."""
    total, count = 0.0, 0
    for batch in batches:
        target = to_device(_target(batch), model)
        value = torch.as_tensor(
            metric(run_batch(model, batch, labels=False), target), dtype=torch.float64
        )
        length = _length(batch)
        total, count = total + length * value.mean().item(), count + length
    return total / count


def _target(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next((value for key, value in batch.items() if key in _TARGETS), batch)
    return batch[-1] if isinstance(batch, tuple | list) else batch


def _length(batch: Any) -> int:
    """That of the first tensor in it."""
    if isinstance(batch, Mapping | tuple | list):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next((_length(part) for part in parts if isinstance(part, Tensor | Mapping)), 1)
    return len(batch) if isinstance(batch, Tensor) and batch.dim() else 1


def _call(source: str, returns: str) -> Any:
    where, _, name = source.rpartition(":")
    function = getattr(_import(where), name, None)
    if not callable(function):
        raise ValueError(f"{where} has no function {name!r}; name one that returns {returns}")
    return function()


def _batches(found: Any, source: str) -> Iterable[Any]:
    batches = list(found) if isinstance(found, Iterator) else found
    first = next(iter(batches), None) if isinstance(batches, Iterable) else None
    if first is None or isinstance(first, nn.Module):
        raise ValueError(f"{source} returned no batches; return a list or a DataLoader")
    return cast(Iterable[Any], batches)


def _import(where: str) -> ModuleType:
    """A module as seen from the current folder, or a .py file, which can import its neighbours."""
    is_file = where.endswith(".py")
    file = Path(where).expanduser().resolve()
    if is_file and not file.is_file():
        raise FileNotFoundError(f"there is no file {where}; pass file.py:function")
    sys.path.insert(0, str(file.parent if is_file else Path.cwd()))
    if not is_file:
        return importlib.import_module(where)
    for module in list(sys.modules.values()):  # Two of its functions share what it loads.
        if getattr(module, "__dict__", {}).get("__file__") == str(file):
            return module
    # A file such as test.py or code.py must not be taken for the module that Python has already.
    name = f"{file.stem}_workload" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
