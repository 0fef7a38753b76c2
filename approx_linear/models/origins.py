"""Follows parameters through the calls that prepare them, so a weight is known by its origin.

A tensor that depends on the module's inputs has no origin: it is an activation.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from approx_linear.arithmetic.tracing import run_while_tracing, traced_local
from approx_linear.models.tags import CASTS, Tags
from approx_linear.nn import ApproxModule

# Pruning, spectral_norm and weight_norm compute an attribute from parameters with these suffixes.
_SUFFIXES = ("_orig", "_g", "_v")
_aten = torch.ops.aten
_tensor: Any = Tensor
# Dynamo reports the properties as operators.
_BATCH_TRANSPOSES = frozenset({_tensor.mT.__get__, _aten.mT})
_TRANSPOSES = _BATCH_TRANSPOSES | {_tensor.T.__get__, _aten.numpy_T, Tensor.t, torch.t}
_SWAPS = frozenset({Tensor.transpose, torch.transpose, Tensor.swapaxes, torch.swapaxes})
_PERMUTES = frozenset({Tensor.permute, torch.permute})
_JOINS = frozenset({torch.cat, torch.concat, torch.concatenate})

BUFFER, VECTOR, MATRIX, LAYER = range(4)


class Source(NamedTuple):
    owner: nn.Module
    name: str
    rank: int
    """Of several sources, the highest names the site. `LAYER` is the weight of a layer."""
    experts: int
    """How many matrices it stacks, or 0."""


class Origin(NamedTuple):
    """What is known of a tensor that depends on no activation, unless to choose among experts."""

    sources: tuple[Source, ...] = ()
    """The parameters and buffers that it was made of. A tied one is there under every name."""
    is_stack: bool = False
    """Whether its first axis still counts the source's experts."""
    expert: int | None = None
    picked: tuple[Tensor, Tensor] | None = None
    """A stack and indices, of which it is `stack[indices]`."""
    parts: tuple[int, tuple[int, ...], tuple[Any, ...]] | None = None
    """Of a concatenation of matrices: the axis from the end, and each part's size and Origin."""


class Origins:
    def __init__(self) -> None:
        self._tags: Tags[Origin] = Tags()
        self._parameters: dict[int, list[Tensor]] = {}
        """By their storage. It stays empty under Dynamo, which traces every step."""

    def of(self, tensor: Tensor) -> Origin | None:
        origin = self._tags.get(tensor)
        return self._of_detached(tensor) if origin is None and self._parameters else origin

    def add(self, module: nn.Module) -> None:
        """Notes the tensors that the module and those below it hold at this moment."""
        for owner in _holders(module):
            for name, tensor, is_parameter in _stored(owner):
                source = _source(owner, name, tensor, is_parameter)
                known = self._tags.get(tensor)
                others = () if known is None else known.sources
                if not any(other.owner is owner for other in others):
                    self._tags.set(tensor, Origin((*others, source), source.experts > 0))
                if known is None and is_parameter and (storage := _storage(tensor)):
                    self._parameters.setdefault(storage, []).append(tensor)
        for value in _attributes(module):
            if isinstance(value, Tensor) and self._tags.get(value) is None:
                self._tags.set(value, Origin())

    def follow(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        found = [self.of(tensor) for tensor in inputs]
        origins = [origin for origin in found if origin is not None]
        if inputs and not origins:
            return
        if found and found[0] is not None and found[0].is_stack:
            if func is Tensor.__getitem__ and (picked := _pick(found[0], args[0], args[1])):
                self._tags.set(outputs[0], picked)
                return
            if func in (Tensor.unbind, torch.unbind) and (*args[1:], *kwargs.values(), 0)[0] == 0:
                for expert, output in enumerate(outputs):
                    self._tags.set(output, Origin(found[0].sources, expert=expert))
                return
        for output in outputs:
            if len(origins) == len(inputs):
                self._tags.set(output, _derive(func, args, kwargs, inputs, origins, output))
            elif output is inputs[0] and found[0] is not None:  # Activations were written to it.
                for written in (output, output._base):
                    if written is not None and not isinstance(written, nn.Parameter):
                        self._tags.set(written, None)

    def _of_detached(self, tensor: Tensor) -> Origin | None:
        """Under no_grad, an autograd.Function that returns its argument detaches it unseen."""
        for parameter in self._parameters.get(_storage(tensor), ()):
            origin, offset = self._tags.get(parameter), tensor.storage_offset()
            start = parameter.storage_offset()
            if origin and tensor._base is None and start <= offset < start + parameter.numel():
                is_whole = (tensor.shape, tensor.stride()) == (parameter.shape, parameter.stride())
                return origin if is_whole else Origin(origin.sources)
        return None


def _storage(tensor: Tensor) -> int:
    """0 where it has none to tell it by."""
    if torch.compiler.is_dynamo_compiling():
        return 0
    try:
        return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]
    except RuntimeError:
        return 0


def _attributes(module: nn.Module) -> Iterable[object]:
    if not torch.compiler.is_dynamo_compiling():
        return vars(module).values()
    attributes = vars(module)
    return [attributes.get(name) for name in _traced_tensor_names().split()]


@run_while_tracing
def _traced_tensor_names() -> str:
    """The Dynamo of torch 2.11 cannot list an object's attributes."""
    attributes = vars(traced_local("module"))
    return " ".join(name for name, value in attributes.items() if isinstance(value, Tensor))


def _holders(module: nn.Module) -> Iterator[nn.Module]:
    """A parametrisation's tensors count as those of the module that it belongs to."""
    yield module
    for name, child in module._modules.items():
        if child is not None and name != "parametrizations":
            yield from _holders(child)


def _stored(owner: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    attributes = vars(owner)
    for name, parameter in owner._parameters.items():
        computed = name.rpartition("_")[0]
        if name.endswith(_SUFFIXES) and computed in attributes:
            yield computed, attributes[computed], True
            name = computed
        if parameter is not None:
            yield name, parameter, True
    for name, buffer in owner._buffers.items():
        if buffer is not None:
            yield name, buffer, False
    # A replica of DataParallel, and a module under FSDP's first version, hold plain tensors.
    for name in (*attributes.get("_former_parameters", ()), "weight"):
        if isinstance(attributes.get(name), Tensor):
            yield name, attributes[name], True
    if "parametrizations" in owner._modules:
        lists: Any = owner._modules["parametrizations"]
        for name, steps in lists.items():
            for parameter in steps.parameters():
                yield name, parameter, True
            for buffer in steps.buffers():
                yield name, buffer, False
            if parametrize._cache_enabled and (id(owner), name) in parametrize._cache:
                cached: Any = parametrize._cache[id(owner), name]
                yield name, cached, True


def _source(owner: nn.Module, name: str, tensor: Tensor, is_parameter: bool) -> Source:
    if not is_parameter:
        return Source(owner, name, BUFFER, 0)
    if name == "weight" and (isinstance(owner, ApproxModule | nn.Linear | _ConvNd)):
        return Source(owner, name, LAYER, 0)
    dims = 0 if isinstance(tensor, nn.UninitializedParameter) else tensor.dim()
    experts = tensor.shape[0] if dims == 3 and tensor.shape[0] > 1 else 0
    return Source(owner, name, MATRIX if dims > 1 else VECTOR, experts)


def _pick(origin: Origin, stack: Tensor, index: Any) -> Origin | None:
    """The origin of `stack[index]`, if that chooses experts."""
    first = index[0] if isinstance(index, tuple) and index else index
    if isinstance(first, Tensor) and first.dim() == 0 and not torch.compiler.is_compiling():
        first = int(first)
    if isinstance(first, int):
        return Origin(origin.sources, expert=first % stack.shape[0])
    if isinstance(index, Tensor) and index.dim() <= 1 and index.dtype is not torch.bool:
        return Origin(origin.sources, picked=(stack, index))
    return None


def _derive(
    func: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    inputs: Sequence[Tensor],
    origins: Sequence[Origin],
    output: Tensor,
) -> Origin:
    if len(origins) == 1 and func in CASTS:
        return origins[0]
    if len(origins) == 1 and _transposes(func, args, output.dim()):
        sources, is_stack, expert, picked, parts = origins[0]
        picked = None if picked is None else (picked[0].mT, picked[1])
        parts = None if parts is None else (-3 - parts[0], parts[1], parts[2])
        return Origin(sources, is_stack, expert, picked, parts)

    found: list[Source] = []
    for origin in origins:
        for source in origin.sources:
            # A bias or a gain does not make a weight of the matrix that it is applied to.
            is_applied = source.rank == VECTOR and len(inputs) > 1 and output.dim() > 1
            source = Source(source.owner, source.name, BUFFER, 0) if is_applied else source
            if not any(s.owner is source.owner and s[1:] == source[1:] for s in found):
                found.append(source)
    if func in _JOINS and output.dim() == 2:
        axis = (*args[1:], *kwargs.values(), 0)[0] % 2 - 2
        sizes = tuple(part.shape[axis] for part in inputs if part.dim() == 2)
        return Origin(tuple(found), parts=(axis, sizes, tuple(origins)))
    experts = [origin.expert for origin in origins if origin.expert is not None]
    is_moved = func in _TRANSPOSES or func in _SWAPS or func in _PERMUTES
    is_stack = not is_moved and any(
        origin.is_stack and tensor.shape == output.shape
        for tensor, origin in zip(inputs, origins, strict=True)
    )
    return Origin(tuple(found), is_stack, experts[0] if len(set(experts)) == 1 else None)


def _transposes(func: Any, args: Sequence[Any], dims: int) -> bool:
    """Whether the call swaps the last two axes, and no others."""
    if dims < 2:
        return False
    if func in _SWAPS:
        return sorted([axis % dims for axis in args[1:]]) == [dims - 2, dims - 1]
    if func in _PERMUTES and len(args) > 1:
        order = args[1] if isinstance(args[1], tuple | list) else args[1:]
        return [axis % dims for axis in order] == [*range(dims - 2), dims - 1, dims - 2]
    return func in _TRANSPOSES and (dims == 2 or func in _BATCH_TRANSPOSES)
