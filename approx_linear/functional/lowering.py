"""3-D and transposed convolutions on the conv2d operator.

Each output is one whole sum of the operator's, in the order of the weight's channels and taps.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from approx_linear.arithmetic import Operand
from approx_linear.functional import operators, phases
from approx_linear.functional.codes import encode, repeated, with_codes
from approx_linear.functional.settings import Settings
from approx_linear.functional.window import AnyWindow, Transposed, Window


def convolve(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    window: AnyWindow,
    settings: Settings,
    dtype: torch.dtype,
) -> Tensor:
    """The output is no view, so that an autograd function may return it."""
    w = with_codes(w, settings.arithmetic._effective)
    w = w if w.codes is None else w._replace(values=w.codes, codes=None)
    return _convolve(x, w, bias, window, settings, dtype)


def _convolve(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    window: AnyWindow,
    settings: Settings,
    dtype: torch.dtype,
) -> Tensor:
    """The values of `w` are its codes, if it has a format."""
    if isinstance(window, Transposed):
        return transposed(x, w, bias, window, settings, dtype, _convolve)
    if len(window.stride) == 3:
        return _volume(x, w, bias, window, settings, dtype)
    m, accumulator = settings.arithmetic._effective, settings.arithmetic._modelled
    bound = operators.bind(x, w, m, settings.kernel_index, accumulator)
    return bound.run(x.values, bias, window, dtype)


def _volume(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    window: Window,
    settings: Settings,
    dtype: torch.dtype,
) -> Tensor:
    values, taps = x.values, w.values.shape[2:]
    if x.format is None:
        padded = window.pad(values)
    else:
        padded = _padded(encode(x, settings.arithmetic._effective), x.zero_point, window)
    accumulator = settings.arithmetic._modelled
    is_by_rows = accumulator is not None and accumulator.order == "channels_last"
    out = (_by_rows if is_by_rows else _by_slices)(x, padded, w, bias, window, settings, dtype)
    out = out.clone(memory_format=layout(window))
    if x.format is not None:  # No code stands for NaN or Inf.
        is_finite = torch.unflatten(values.isfinite(), 1, (window.groups, -1)).all(2)
        is_spoilt = window.patches(window.pad(~is_finite), taps).any((5, 6, 7, 8))
        by_group = torch.unflatten(out, 1, (window.groups, -1))
        by_group.masked_fill_(is_spoilt.transpose(0, 1).unsqueeze(2), torch.nan)
    return out


def _by_slices(
    x: Operand,
    padded: Tensor,
    w: Operand,
    bias: Tensor | None,
    window: Window,
    settings: Settings,
    dtype: torch.dtype,
) -> Tensor:
    """Each output slice is an image, whose channels are the codes of the slices that it reads."""
    taps = w.values.shape[2]
    depth = (padded.shape[2] - (taps - 1) * window.dilation[0] - 1) // window.stride[0] + 1
    images = repeated(x, window.slices(padded, taps), depth)
    filters = w._replace(values=w.values.flatten(1, 2))
    slices = _convolve(images, filters, bias, window.in_plane(), settings, dtype)
    return torch.unflatten(slices, 0, (padded.shape[0], depth)).transpose(1, 2)


def _by_rows(
    x: Operand,
    padded: Tensor,
    w: Operand,
    bias: Tensor | None,
    window: Window,
    settings: Settings,
    dtype: torch.dtype,
) -> Tensor:
    """Each output row is an image of the rows that it reads, so channels can be summed last."""
    for axis in (0, 1):
        gap = window.dilation[axis]
        span = (w.values.shape[2 + axis] - 1) * gap + 1
        padded = padded.unfold(2 + axis, span, window.stride[axis])[..., ::gap]
    rows = padded.permute(0, 2, 3, 1, 5, 6, 4)
    images = repeated(x, rows.flatten(4, 5).flatten(0, 2), rows.shape[1] * rows.shape[2])
    filters = w._replace(values=w.values.flatten(2, 3))
    along = Window((1, window.stride[2]), (1, window.dilation[2]), groups=window.groups)
    out = _convolve(images, filters, bias, along, settings, dtype)
    return torch.unflatten(out.squeeze(2), 0, rows.shape[:3]).movedim(3, 1)


def _padded(codes: Tensor, zero_point: Tensor | None, window: Window) -> Tensor:
    """With the code of each volume's real zero around it."""
    padded = window.pad(codes)
    if zero_point is None or padded is codes:
        return padded
    padded.copy_(zero_point.view(-1, 1, 1, 1, 1))
    window.crop(padded).copy_(codes)
    return padded


def transposed(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    window: Transposed,
    settings: Settings,
    dtype: torch.dtype,
    ordinary: Callable[..., Tensor],
) -> Tensor:
    """`ordinary` runs each ordinary convolution, and takes the arguments of `convolve`."""
    images, channels, axes = x.values.shape[0], w.values.shape[0], len(window.stride)
    sizes = [(axis, x.values.shape[2 + axis], w.values.shape[2 + axis]) for axis in range(axes)]
    ends = [max(window.reach(*s), window.padding[s[0]] + window.outputs(*s)) for s in sizes]
    shape = [-(-end // stride) * stride for end, stride in zip(ends, window.stride, strict=True)]
    full = torch.empty(
        (images, channels, *shape),
        dtype=dtype,
        device=x.values.device,
        memory_format=layout(window),
    )
    if bias is None:  # Some outputs may have no product.
        full.zero_()
    else:
        full.copy_((bias if x.format is None else bias.float()).view(-1, *[1] * axes))

    for part in phases.parts(x.values, w.values, window):
        count = math.prod(part.phases)
        own_bias = None if bias is None else bias[:, None].expand(-1, count).flatten()
        operands = x._replace(values=part.x), repeated(w, part.w, count)
        out = ordinary(*operands, own_bias, part.window, settings, dtype)
        _place(out.flip(part.reversed_dims) if part.reversed_dims else out, part, full, window)

    out = full
    for size in sizes:
        out = out.narrow(2 + size[0], window.padding[size[0]], window.outputs(*size))
    return full if out.shape == full.shape else out.clone(memory_format=layout(window))


def _place(out: Tensor, part: phases.Part, full: Tensor, window: Transposed) -> None:
    """Interleaves the part's phases into the whole output."""
    axes, target = len(part.runs), full
    for axis, run in enumerate(part.runs):
        dim = 2 + 2 * axis
        target = torch.unflatten(
            target, dim, (target.shape[dim] // window.stride[axis], window.stride[axis])
        )
        target = target.narrow(dim, run.start, run.count).narrow(dim + 1, run.phase, run.phases)
    order = [dim for axis in range(axes) for dim in (2 + axes + axis, 2 + axis)]
    target.copy_(torch.unflatten(out, 1, (full.shape[1], *part.phases)).permute(0, 1, *order))


def layout(window: AnyWindow) -> torch.memory_format:
    if not window.channels_last:
        return torch.contiguous_format
    return torch.channels_last_3d if len(window.stride) == 3 else torch.channels_last
