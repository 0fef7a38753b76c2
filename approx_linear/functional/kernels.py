"""Listing, forcing and debugging the native kernels."""

import os

import torch

from approx_linear import _C
from approx_linear.arithmetic import Arithmetic, ArithmeticLike

_INDICES: dict[str | None, int] = {None: 0} | {name: i for i, name in enumerate(_C.KERNELS)}


def kernels(multiplier: ArithmeticLike, device: torch.device | str = "cpu") -> list[str]:
    """The kernels that can run `multiplier` on `device`. Each is a valid `kernel=` argument."""
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is '{device}'; the kernels run on 'cpu' and 'cuda'")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    facts = _C.describe_device(device.index if device.type == "cuda" else -1)
    arithmetic = Arithmetic(multiplier)
    _, spec = arithmetic.effective_multiplier._native(device)
    usable = {plan.kernel for plan in _C.plans(_C.Shape(), spec, facts)}
    if (accumulator := arithmetic._modelled) is not None:
        # Whether the other kernels can run any other sum depends on its depth.
        wraps = accumulator.family == "wrap" and accumulator.chunk is None
        usable = {"ordered", *(usable if wraps and arithmetic.effective_multiplier.signed else ())}
    return [name for name in _C.KERNELS if name in usable]


def kernel_index(kernel: str | None) -> int:
    if kernel not in _INDICES:
        raise ValueError(f"kernel is {kernel!r}; pass None or one of {', '.join(_C.KERNELS)}")
    return _INDICES[kernel]


def set_debug(enabled: bool) -> None:
    """Logs every CUDA launch to stderr and waits for it, so that a fault names its own kernel.

    Setting APPROX_LINEAR_DEBUG=1 before the import does the same.
    """
    _C.set_debug(enabled)


set_debug(os.environ.get("APPROX_LINEAR_DEBUG", "0") not in ("", "0"))
