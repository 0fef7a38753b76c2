"""The digests under which a score is stored. They are the same in every process.

Nothing can know what `evaluate` reads, so none of them covers it: see ledger.py.
"""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from approx_linear._version import __version__
from approx_linear.arithmetic import Arithmetic
from approx_linear.arithmetic.state import write_fields
from approx_linear.models.batches import device_of
from approx_linear.models.snapshot import local_part

_DIGITS = 32
_BYTES_AT_ONCE = 1 << 26


def digest(*values: object) -> str:
    """Of values whose `repr` says all about them."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:_DIGITS]


def model_key(model: nn.Module) -> str:
    """Of its modules' classes, plain attributes and tensors, and of where and how it runs."""
    modules = [
        (name, type(module).__name__, len(module._forward_hooks), _plain_attributes(module))
        for name, module in model.named_modules()
    ]
    named = (*model.named_parameters(), *model.named_buffers())
    tensors = [(name, _tensor_key(local_part(tensor))) for name, tensor in named]
    device = device_of(model)
    kind = device and device.type
    mode = kind and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return digest(__version__, torch.__version__, kind, mode, modules, tensors)


class ArithmeticKeys:
    """Keys of whole Arithmetics. `==` would not do, since it passes over gradient tables."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Arithmetic, str]] = {}  # Holding one keeps its id taken.

    def __call__(self, arithmetics: Mapping[str, Arithmetic]) -> str:
        for arithmetic in arithmetics.values():
            if id(arithmetic) not in self._known:
                self._known[id(arithmetic)] = arithmetic, _arithmetic_key(arithmetic)
        return digest(sorted((name, self._known[id(a)][1]) for name, a in arithmetics.items()))


def _arithmetic_key(arithmetic: Arithmetic) -> str:
    """Names and costs change no score."""
    m = arithmetic.effective_multiplier
    fields, tensors = write_fields(arithmetic)
    numbers = [_tensor_key(tensor) for tensor in (*tensors.values(), *(m._gradients or ()))]
    return digest(m._circuit.fingerprint, fields, numbers)


def _plain_attributes(module: nn.Module) -> list[tuple[str, object]]:
    attributes = sorted(vars(module).items())
    return [(name, value) for name, value in attributes if name != "training" and _is_plain(value)]


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _tensor_key(tensor: Tensor) -> str:
    if tensor.layout != torch.strided:
        return _tensor_key(tensor.to_dense())
    if tensor.is_quantized:
        return _tensor_key(tensor.dequantize())
    total = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if not tensor.is_meta and tensor.numel():
        whole = torch.atleast_1d(tensor.detach())
        for part in whole.split(max(1, _BYTES_AT_ONCE // whole[0].nbytes)):
            flat = part.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()
