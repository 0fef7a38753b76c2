"""Calling a model on a batch as a DataLoader yields it."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Any, Any], object]

_TARGETS = frozenset({"label", "labels", "label_ids", "target", "targets"})
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`, DistributedDataParallel and DataParallel."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def device_of(model: nn.Module) -> torch.device | None:
    """That of its first tensor, or where accelerate runs the model if that one is offloaded."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    for module in model.modules() if first is not None and first.is_meta else ():
        hook = vars(module).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if (device := getattr(each, "execution_device", None)) is not None:
                return torch.device(device)
    return None if first is None else first.device


def to_device(batch: Any, model: nn.Module) -> Any:
    """The batch with its tensors on the device of the model's first parameter."""
    device = device_of(model)
    return batch if device is None else _move(batch, device)


def _move(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _move(value, device) for key, value in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(_move(item, device) for item in batch)
    return batch


def first_batches(batches: Iterable[Any], max_batches: int | None) -> Iterable[Any]:
    """At most so many of the batches. A lone tensor or dict is one batch."""
    if max_batches is not None and max_batches < 1:
        raise ValueError(f"max_batches is {max_batches!r}; pass at least 1, or None for all")
    batches = [batches] if isinstance(batches, Tensor | Mapping) else batches
    return batches if max_batches is None else itertools.islice(batches, max_batches)


def run_example(model: nn.Module, example: Any) -> Any:
    """Calls the model on its input, a tuple of its arguments or a dict of its keywords."""
    example = to_device(example, model)
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if type(example) in (tuple, list) else model(example)


def run_batch(
    model: nn.Module, batch: Any, forward: Forward | None = None, *, labels: bool = True
) -> Any:
    """Calls the model on what it takes of a tensor, a tuple or a dict.

    Without `labels`, it gets those only if it needs them. The user's `forward` makes the call
    instead, if there is one.
    """
    if forward is not None:
        return forward(model, to_device(batch, model))
    parameters = inspect.signature(model.forward).parameters.values()
    if isinstance(batch, tuple | list) and not isinstance(batch, nn.utils.rnn.PackedSequence):
        if batch and isinstance(batch[0], Mapping):
            return run_batch(model, batch[0], labels=labels)
        required = sum(p.kind in _POSITIONAL and p.default is p.empty for p in parameters)
        return model(*to_device(list(batch[: max(1, required)]), model))
    if not isinstance(batch, Mapping):
        return model(to_device(batch, model))

    needed = {p.name for p in parameters if labels or p.default is p.empty}
    inputs = {k: v for k, v in batch.items() if k not in _TARGETS or k in needed}
    named = {p.name: inputs[p.name] for p in parameters if p.name in inputs}
    if named.keys() - _TARGETS or (named and len(named) == len(inputs)):
        return model(**to_device(named, model))
    tensors = {
        key: value
        for key, value in inputs.items()
        if isinstance(value, Tensor) and key not in _TARGETS
    }
    if all(p.kind not in _POSITIONAL for p in parameters):
        return model(**to_device(tensors | named, model))
    if len(tensors) != 1:
        raise ValueError(
            f"the batch has the keys {list(batch)}, and the model takes "
            f"{[p.name for p in parameters]}; pass forward=lambda model, batch: model(...)"
        )
    return model(*to_device(list(tensors.values()), model), **to_device(named, model))
