"""Scales and zero points that a user gives."""

import hashlib
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from approx_linear.arithmetic.tracing import run_while_tracing

Scales: TypeAlias = tuple[Tensor, Tensor | None]
"""The float32 scales of an operand's rows, or one for all, and as many int32 zero points if any."""

_FLOAT32 = np.finfo(np.float32)


class GivenScales:
    """One scale and zero point, or one of each for every row or block. It never changes."""

    def __init__(
        self, scale: Any, zero_point: Any, name: str, limits: tuple[int, int], by_block: bool
    ) -> None:
        scales, shape = _read(scale, "scale", by_block)
        with np.errstate(over="ignore"):
            rounded = scales.astype(np.float32)
        _check(
            scales,
            (rounded >= _FLOAT32.tiny) & np.isfinite(rounded),
            "scale",
            f"a positive, finite number from {_FLOAT32.tiny:.3g} to {_FLOAT32.max:.3g}",
        )
        zeros, zeros_shape = _read(0 if zero_point is None else zero_point, "zero_point", by_block)
        _check(
            zeros,
            (zeros == zeros.round()) & (zeros >= limits[0]) & (zeros <= limits[1]),
            "zero_point",
            f"a code of {name}, which is a whole number from {limits[0]} to {limits[1]}",
        )
        if 1 not in (len(scales), len(zeros)) and shape != zeros_shape:
            raise ValueError(
                f"there are {len(scales)} scales and {len(zeros)} zero points; give as many of "
                "each, or a single one of either"
            )
        self.scale, self.zero_point = map(
            np.array, np.broadcast_arrays(rounded, zeros.astype("i4"))
        )
        self.count, self.has_zero_point = len(self.scale), bool(self.zero_point.any())
        self.shape = shape or zeros_shape
        self.digest = hashlib.sha256(self.scale.tobytes() + self.zero_point.tobytes()).hexdigest()
        self._placed: dict[torch.device, Scales] = {}

    def shaped(self, numbers: NDArray[Any]) -> Tensor:
        """A copy of the scales or the zero points, as [], [rows] or [rows, blocks]."""
        return torch.tensor(numbers, device="cpu").view(self.shape)

    def on(self, device: torch.device) -> Scales:
        """As the operators take them. They are copied to each device once."""
        if torch.compiler.is_dynamo_compiling() or device not in self._placed:
            self._place(device)
        return self._placed[device]

    @run_while_tracing
    def _place(self, device: torch.device) -> None:
        if device in self._placed:
            return
        # The tensors outlive this call, so they must be neither inference nor fake tensors.
        with torch.inference_mode(False), _disable_current_modes():
            scale, zeros = (torch.tensor(a, device=device) for a in (self.scale, self.zero_point))
        self._placed.setdefault(device, (scale, zeros if self.has_zero_point else None))


def _read(given: Any, what: str, by_block: bool) -> tuple[NDArray[np.float64], tuple[int, ...]]:
    """The numbers, and their shape. A vector may have further dimensions of 1, as in [N, 1, 1]."""
    is_real = isinstance(given, Tensor) and given.is_floating_point()
    given = given.double() if is_real else given  # NumPy has no bfloat16.
    try:
        values = np.asarray(given.numpy(force=True) if isinstance(given, Tensor) else given)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{what} is {given!r:.80}; pass a real number, or a tensor of them")
    if by_block and values.size > 1:
        if values.ndim != 2:
            raise ValueError(f"{what} has shape {list(values.shape)}; give it as [rows, blocks]")
        return values.astype(np.float64).ravel(), values.shape
    if values.size == 0 or values.size != (len(values) if values.ndim else 1):
        raise ValueError(
            f"{what} has shape {list(values.shape)}; give one number, or one for each row as [N] "
            "or [N, 1]"
        )
    return values.astype(np.float64).ravel(), (values.size,) if values.size > 1 else ()


def _check(values: NDArray[np.float64], is_valid: NDArray[np.bool_], what: str, rule: str) -> None:
    if not is_valid.all():
        index = int(is_valid.argmin())
        place = f"[{index}]" if len(values) > 1 else ""
        raise ValueError(f"{what}{place} is {values[index]:.9g}; give {rule}")
