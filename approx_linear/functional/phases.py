"""A transposed convolution as ordinary ones, which multiply no inserted or padded zero.

Along an axis, input i and tap k meet in output `i * stride + k * dilation`. The outputs of one
phase, their index modulo the stride, share their taps, but those near either end lack some. A run
of outputs with the same taps is an ordinary convolution with no padding, and phases with the same
runs are further output channels of it. So every product occurs in exactly one part.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from approx_linear.functional.window import Transposed, Window


class Run(NamedTuple):
    """The outputs `(start + q) * stride + phase + r` of an axis, for q < count and r < phases."""

    start: int
    count: int  # type: ignore[assignment]
    phase: int
    phases: int
    first_input: int
    first_tap: int
    taps: int
    """Phase r has the taps `first_tap + r + j * tap_step`, for j < taps."""
    tap_step: int
    input_step: int


class Part(NamedTuple):
    """An ordinary convolution, whose output channels are (channel, each axis's phase)."""

    x: Tensor
    """Reversed along `reversed_dims`, as is the output, so that the taps keep their order."""
    w: Tensor
    window: Window
    runs: tuple[Run, ...]
    reversed_dims: list[int]

    @property
    def phases(self) -> list[int]:
        return [run.phases for run in self.runs]


def parts(x: Tensor, w: Tensor, window: Transposed) -> Iterator[Part]:
    """Of values or of codes, x[B, C, ...] and w[N, C / groups, ...]. The deepest sums are first."""
    axes = len(window.stride)
    by_axis = map(_runs, x.shape[2:], w.shape[2:], window.stride, window.dilation)
    for runs in itertools.product(*by_axis):
        inputs, taps = x, w
        for dim, run in enumerate(runs, 2):
            inputs = inputs.narrow(
                dim, run.first_input, run.count + (run.taps - 1) * run.input_step
            )
            taps = taps.narrow(dim, run.first_tap, run.phases + (run.taps - 1) * run.tap_step)
            taps = taps.unfold(dim, run.phases, run.tap_step)
        taps = taps.permute(0, *range(2 + axes, 2 + 2 * axes), *range(1, 2 + axes)).flatten(0, axes)
        dims = [dim for dim, run in enumerate(runs, 2) if run.taps > 1 and inputs.shape[dim] > 1]
        steps, none = tuple(run.input_step for run in runs), (0,) * axes
        own = Window((1,) * axes, steps, none, none, window.groups, window.channels_last)
        yield Part(inputs.flip(dims) if dims else inputs, taps, own, runs, dims)


def _runs(size: int, taps: int, stride: int, dilation: int) -> list[Run]:
    common = math.gcd(stride, dilation)
    tap_step, input_step = stride // common, dilation // common
    if dilation == 1:  # The first phases have one tap more than the others.
        longer = taps % stride
        spans = [(0, longer), (longer, min(taps, stride) - longer)]
    else:
        spans = [(first, 1) for first in range(min(taps, tap_step))]

    runs = []
    for first, phases in spans:
        if phases == 0:
            continue
        shifts = [j * input_step for j in range((taps - first - 1) // tap_step + 1)]
        ends = sorted({*shifts, *(size + shift for shift in shifts)})
        for start, stop in itertools.pairwise(ends):
            if used := [j for j, shift in enumerate(shifts) if shift <= start < size + shift]:
                place = (
                    start + first * dilation // stride,
                    stop - start,
                    first * dilation % stride,
                )
                read = (start - shifts[used[-1]], first + used[0] * tap_step, len(used))
                runs.append(Run(*place, phases, *read, tap_step, input_step))
    return sorted(runs, key=lambda run: (-run.taps, -run.count))
