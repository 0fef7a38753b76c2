"""The buffers that hold a layer's ranges, which have one shape whether it is calibrated or not.

`_ranges_share` is 1 in a calibrated layer and 0 in any other, whose `_ranges` are 0 too. So a copy
or a weighted average of the buffers of several layers, divided by its share, is the average over
the calibrated ones. That is how ranges reach an `AveragedModel` that was made before they existed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from approx_linear.nn.frozen import is_capturing, version_of
from approx_linear.nn.ranges import check_ranges
from approx_linear.nn.ranks import is_in_ddp

BUFFERS = ("_ranges", "_ranges_share")


@dataclass(frozen=True, eq=False)
class Reading:
    """What the host knows of the share, so that a call need not wait for the device to tell it."""

    is_calibrated: bool
    share: Tensor | None = None
    version: int | None = None
    is_in_ddp: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Reading, (self.is_calibrated,)


class RangeHolder(nn.Module):
    """As buffers the ranges follow the module between devices, and DDP starts all ranks alike."""

    activations: ClassVar[int] = 1
    """How many of the two operands are activations. Each has a row in `ranges`."""

    _reading: Reading
    _buffers: dict[str, Any]

    def _stored_ranges(self) -> Tensor | None:
        reading, buffers = self._reading, self._buffers
        if not torch.compiler.is_compiling():
            share: Tensor = buffers["_ranges_share"]
            version = reading.version
            if share is not reading.share or (version is not None and share._version != version):
                reading = self._read_share(share)
        return buffers["_ranges"] if reading.is_calibrated else None

    def _store_ranges(self, ranges: Any, device: torch.device | None) -> None:
        """Without a device they stay where they are. On "meta" they would lose their values."""
        device = device or self._buffers["_ranges"].device
        new = None if ranges is None else check_ranges(ranges, self.activations, device)
        old = self._stored_ranges()
        if self._buffers["_ranges"].device == device and _are_equal(old, new):
            return  # A CUDA graph may have been captured with these buffers.
        self._replace_ranges(new, device)

    def _replace_ranges(self, ranges: Tensor | None, device: torch.device) -> None:
        with torch.inference_mode(False):
            share = torch.full((), float(ranges is not None), dtype=torch.float32, device=device)
            values = share.new_zeros(self.activations, 2) if ranges is None else ranges.to(device)
        self._buffers.update(_ranges=values, _ranges_share=share)
        self._non_persistent_buffers_set.update(BUFFERS)
        vars(self)["_reading"] = Reading(ranges is not None, share, version_of(share))

    def _read_share(self, share: Tensor) -> Reading:
        """Something else has written to the buffers, or has put others in their place."""
        old, is_wrapped = self._reading, is_in_ddp()
        if (
            (is_wrapped and old.is_in_ddp and share is old.share)  # It rewrites them on each step.
            or type(share) is not Tensor
            or share.is_meta
            or torch._C._functorch.is_functorch_wrapped_tensor(share)
            or (share.is_cuda and is_capturing())
        ):
            return old
        value = share.item()
        if value > 0 and value != 1:
            with torch.inference_mode(share.is_inference()):
                self._buffers["_ranges"].div_(value)
                share.fill_(1)
        vars(self)["_reading"] = Reading(value > 0, share, version_of(share), is_wrapped)
        return self._reading

    def _move_ranges(self, ranges: Tensor, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            moved = ranges.to(device)
        if not moved.is_meta and not torch.compiler.is_exporting():
            self._buffers["_ranges"] = moved
            if not torch.compiler.is_compiling():
                self._replace_ranges(moved, device)
        return moved

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The ranges change device. They keep their dtype, and through `to_empty` their values."""
        ranges, before = self._stored_ranges(), {name: self._buffers[name] for name in BUFFERS}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        device = self._buffers["_ranges"].device
        self._buffers.update(before)
        if device.type != "meta" and any(tensor.device != device for tensor in before.values()):
            self._replace_ranges(ranges, device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_reading" not in state:  # Format 1 had no share, and None for ranges.
            ranges = self._buffers["_ranges"]
            like = next(self.parameters(), state["_approx"].place) if ranges is None else ranges
            self._replace_ranges(ranges, torch.device("cpu") if like.is_meta else like.device)


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)
