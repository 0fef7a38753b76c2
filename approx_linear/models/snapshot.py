"""Putting a model back exactly as it was."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from approx_linear._interrupts import finishing
from approx_linear.functional.contraction import is_distributed
from approx_linear.nn.ranks import reshard

T = TypeVar("T")

ATOMIC_FRAMES = 5
"""What `atomically` adds to the `stacklevel` of a warning that its work gives."""

_traits = operator.attrgetter("requires_grad", "dtype", "device")


class Snapshot:
    """A model's classes, attributes, hooks, modes and buffers at one moment.

    `restore` undoes any `convert`, `calibrate`, `freeze`, `train` or `eval` since, and may run
    many times. With `parameters`, the parameters are copied and put back too, wherever they went.
    """

    def __init__(self, model: nn.Module, *, parameters: bool = False) -> None:
        reshard(model)
        self._model = model
        self._modules = [(m, type(m), dict(vars(m))) for m in model.modules()]
        attributes = [value for *_, state in self._modules for value in state.values()]
        # A hook's handle refers to the very dictionary that holds it, so those are refilled.
        containers = [value for value in attributes if isinstance(value, dict | set)]
        self._containers = [(v, v.copy()) for v in containers if v]
        self._empty = [v for v in containers if not v]  # Most are.
        tensors = [*model.buffers(), *(model.parameters() if parameters else ())]
        tensors = [t for t in tensors if not nn.parameter.is_lazy(t)]
        self._values = [(t, local_part(t).clone()) for t in tensors]
        self._grads = [(t, t.requires_grad, t.grad) for t in tensors if isinstance(t, nn.Parameter)]
        # `to` gives a module other buffers, but its parameters and their gradients other memory.
        self._memory = [(t, t.data) for p, _, g in self._grads for t in (p, g) if t is not None]
        self._parameters = [
            (t, value, _traits(t), is_distributed(t))
            for t, value in self._values
            if isinstance(t, nn.Parameter)
        ]

    def has_same_parameters(self) -> bool:
        """Whether the parameters that were copied still have their values, memory and gradients."""
        return all(p.grad is grad for p, _, grad in self._grads) and all(
            _traits(p) == traits
            and (p.is_meta or torch.equal(local_part(p) if is_shard else p, value))
            for p, value, traits, is_shard in self._parameters
        )

    def restore(self) -> None:
        reshard(self._model)
        for module, cls, state in self._modules:
            if type(module) is not cls:  # A ScriptModule would pass it on to the module within.
                module.__class__ = cls
            vars(module).clear()
            vars(module).update(state)
        for container in filter(None, self._empty):
            container.clear()
        for container, content in self._containers:
            container.clear()
            container.update(content)
        for tensor, data in self._memory:
            if (tensor.dtype, tensor.device) != (data.dtype, data.device):
                tensor.data = data
        for parameter, requires_grad, grad in self._grads:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
            if parameter.grad is not grad:
                parameter.grad = grad
        for tensor, value in self._values:
            _refill(local_part(tensor), value)


def local_part(tensor: Any) -> Tensor:
    """The values that this rank holds, without a copy."""
    part: Tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    return part.detach()


def _refill(tensor: Tensor, value: Tensor) -> None:
    # Writing to an unchanged tensor would invalidate a graph that still awaits its backward pass.
    if not tensor.is_meta and not torch.equal(tensor, value):
        with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
            tensor.copy_(value)


@contextmanager
def restored(model: nn.Module, *, parameters: bool = False) -> Iterator[Snapshot]:
    """Whatever the block does to the model is undone when it ends, by an error or not."""
    snapshot = Snapshot(model, parameters=parameters)
    try:
        yield snapshot
    finally:
        snapshot.restore()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. It sets the flags itself, since `train()` would unfreeze."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        reshard(model)


def atomically(work: Callable[[], T], *models: nn.Module) -> T:
    """Calls `work`. If that raises, or Ctrl-C stops it, the models are put back as they were."""
    snapshots = [Snapshot(model) for model in models]
    had_gradients, modes = (
        torch.is_grad_enabled(),
        torch.overrides._get_current_function_mode_stack(),
    )

    def run() -> T:
        result = work()
        snapshots.clear()
        return result

    def undo() -> None:
        if not snapshots:
            return
        # Ctrl-C can come between a context manager's start and the block that would end it.
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)
        torch.set_grad_enabled(had_gradients)
        for snapshot in snapshots:
            snapshot.restore()

    return finishing(run, undo)
