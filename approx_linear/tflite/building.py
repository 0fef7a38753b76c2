"""From an operator's record to a module, once its tensors and options are seen to fit."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from approx_linear.arithmetic import Format
from approx_linear.functional.window import Window
from approx_linear.tflite import layers, operators
from approx_linear.tflite.fields import (
    axis_of,
    check_codes,
    check_size,
    constant,
    format_of,
    input_of,
    option,
    quantisation,
    require,
)
from approx_linear.tflite.fixed_point import Target
from approx_linear.tflite.schema import OperatorRecord, TensorRecord, damaged

_LARGEST_FACTOR = 2.0**30
_ACTIVATIONS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
}


class Built(NamedTuple):
    module: nn.Module
    inputs: Sequence[TensorRecord]
    """What the module is called with."""
    shape: Sequence[int]
    """What those give."""
    mixes_batch: bool = False
    """Whether it works along the first axis, so that a larger batch has no meaning."""


def build(operator: OperatorRecord) -> Built:
    require(len(operator.outputs) == 1, f"it has {len(operator.outputs)} outputs")
    stated = operator.outputs[0].shape
    built = BUILDERS[operator.kind](operator)
    require(tuple(built.shape) == stated, f"it gives {list(built.shape)}, not {list(stated)}")
    return built


def _target(operator: OperatorRecord) -> Target:
    scale, zero_point = quantisation(operator.outputs[0])
    activation = operator.options.get("FusedActivationFunction", "NONE")
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"its fused activation is {activation}; use one of {', '.join(_ACTIVATIONS)}"
        )

    def code(value: float) -> int:
        steps = float(np.float32(np.clip(value / scale, -256, 256)))
        rounded = int(math.copysign(math.floor(abs(steps) + 0.5), steps))
        return min(max(zero_point + rounded, -128), 127)

    return Target(zero_point, *map(code, _ACTIVATIONS[activation]))


def _factor(operator: OperatorRecord, scale: float) -> float:
    """From `scale` to the output's."""
    factor = scale / quantisation(operator.outputs[0])[0]
    require(factor < _LARGEST_FACTOR, f"its scales are {factor:.3g} apart")
    return factor


def _window(
    operator: OperatorRecord, image: TensorRecord, size: Sequence[int]
) -> tuple[Window, list[int]]:
    """With the output's batch, height and width."""
    stride = option(operator, "StrideH"), option(operator, "StrideW")
    dilation = tuple(operator.options.get(f"Dilation{axis}Factor", 1) for axis in "HW")
    padding = option(operator, "Padding")
    require(
        min(*stride, *dilation, *size) > 0 and padding in ("SAME", "VALID"),
        f"its window is {list(size)}, with stride {stride}, dilation {dilation} and {padding}",
    )
    outputs, before, after = [], [], []
    for length, taps, step, gap in zip(image.shape[1:3], size, stride, dilation, strict=True):
        span = (taps - 1) * gap + 1
        outputs.append(-(-(length if padding == "SAME" else length - span + 1) // step))
        added = max(0, (outputs[-1] - 1) * step + span - length)
        before.append(added // 2)
        after.append(added - added // 2)
    check_size(np.add(image.shape, [0, *np.add(before, after), 0]).tolist(), "its padded input")
    pairs = ((pair[0], pair[1]) for pair in (dilation, before, after))
    return Window(stride, next(pairs), next(pairs), next(pairs)), [image.shape[0], *outputs]


def _product(
    operator: OperatorRecord, rank: int, channel_axis: int
) -> tuple[Tensor, Tensor, tuple[Format, Format], float, Target]:
    """The first arguments of a layer, with the weight's output channels first."""
    x, w = input_of(operator, 0), input_of(operator, 1, rank)
    x_format = format_of(x)
    check_codes(w)
    weight = torch.from_numpy(constant(w, "int8")).transpose(0, channel_axis)
    is_single = len(w.scale) == 1
    require(
        is_single or (len(w.scale), w.quantized_dimension) == (len(weight), channel_axis),
        f"{w.name!r} has {len(w.scale)} scales along axis {w.quantized_dimension}",
    )
    if any(w.zero_point) and not (is_single and rank == 2):
        raise ValueError(f"{w.name!r} has a zero point; quantise the weights symmetrically")
    stored = operator.inputs[2] if len(operator.inputs) > 2 else None
    bias = np.zeros(len(weight), np.int32) if stored is None else constant(stored, "int32").ravel()
    require(len(bias) == len(weight), f"it has {len(weight)} channels and {len(bias)} biases")
    _factor(operator, x.scale[0] * max(w.scale))
    formats = x_format, Format("int8", scale=w.scale, zero_point=w.zero_point)
    return weight, torch.from_numpy(bias), formats, operator.outputs[0].scale[0], _target(operator)


def _convolution(operator: OperatorRecord, channel_axis: int) -> Built:
    x, arguments = input_of(operator, 0, 4), _product(operator, 4, channel_axis)
    channels, *size, depth = arguments[0].shape
    groups, rest = divmod(x.shape[3], depth)
    require(
        rest == 0 and channels % groups == 0 and (channel_axis == 0 or depth == 1),
        f"its weight of {list(input_of(operator, 1).shape)} does not fit {x.shape[3]} channels",
    )
    window, shape = _window(operator, x, size)
    module = layers.Conv2d(*arguments, window._replace(groups=groups))
    return Built(module, [x], [*shape, channels])


def _fully_connected(operator: OperatorRecord) -> Built:
    x, arguments = input_of(operator, 0), _product(operator, 2, 0)
    if (layout := operator.options.get("WeightsFormat", "DEFAULT")) != "DEFAULT":
        raise ValueError(f"its weights are in the format {layout}; export them unshuffled")
    (channels, depth), keeps_axes = arguments[0].shape, operator.options.get("KeepNumDims", False)
    rows, rest = divmod(math.prod(x.shape), depth)
    is_whole = x.shape[-1:] == (depth,) if keeps_axes else rest == 0
    require(is_whole, f"its weight takes {depth} features, and its input is {list(x.shape)}")
    shape = [*(x.shape[:-1] if keeps_axes else [rows]), channels]
    return Built(layers.FullyConnected(*arguments, keeps_axes), [x], shape)


def _add(operator: OperatorRecord) -> Built:
    inputs = [input_of(operator, 0), input_of(operator, 1)]
    numbers, output = [quantisation(x) for x in inputs], operator.outputs[0]
    _factor(operator, max(numbers)[0])
    try:
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
    except ValueError:
        raise damaged(f"it adds {list(inputs[0].shape)} to {list(inputs[1].shape)}") from None
    # A batch makes each activation's first axis longer, and no constant's.
    spans_batch = [len(x.shape) == len(shape) and x.shape[:1] == shape[:1] for x in inputs]
    mixes_batch = any(
        spans and shape[:1] != (1,) if x.data else not spans
        for x, spans in zip(inputs, spans_batch, strict=True)
    )
    module = operators.Add(numbers, output.scale[0], _target(operator))
    return Built(module, inputs, shape, mixes_batch)


def _quantize(operator: OperatorRecord) -> Built:
    x = input_of(operator, 0)
    scale, zero_point = quantisation(x)
    module = operators.Quantize(zero_point, _factor(operator, scale), _target(operator))
    return Built(module, [x], x.shape)


def _pool(operator: OperatorRecord, kind: Callable[..., nn.Module]) -> Built:
    x = input_of(operator, 0, 4)
    size = option(operator, "FilterHeight"), option(operator, "FilterWidth")
    window, shape = _window(operator, x, size)
    return Built(kind(size, window, _target(operator)), [x], [*shape, x.shape[3]])


def _mean(operator: OperatorRecord) -> Built:
    x, keeps_axes = input_of(operator, 0), operator.options.get("KeepDims", False)
    axes = sorted(
        {axis_of(a, x) for a in constant(input_of(operator, 1), "int32").ravel().tolist()}
    )
    scale, zero_point = quantisation(x)
    factor, target = _factor(operator, scale), _target(operator)
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keeps_axes or a not in axes]
    return Built(
        operators.Mean(axes, keeps_axes, zero_point, factor, target), [x], shape, 0 in axes
    )


def _softmax(operator: OperatorRecord) -> Built:
    x, beta = input_of(operator, 0), option(operator, "Beta")
    scale, zero_point = quantisation(operator.outputs[0])
    require(
        zero_point == -128 and math.isclose(scale, 1 / 256, rel_tol=1e-3) and 0 < beta < math.inf,
        f"its beta is {beta}, and its output has scale {scale} and zero point {zero_point}",
    )
    return Built(operators.Softmax(beta * quantisation(x)[0]), [x], x.shape, axis_of(-1, x) == 0)


def _reshape(operator: OperatorRecord) -> Built:
    x, shape = input_of(operator, 0), operator.outputs[0].shape
    quantisation(operator.outputs[0])
    require(math.prod(shape) == math.prod(x.shape), f"it reshapes {x.shape} to {shape}")
    return Built(operators.Reshape(shape), [x], shape or [1])


def _pad(operator: OperatorRecord) -> Built:
    x, fill = input_of(operator, 0), [quantisation(operator.outputs[0])[1]]
    sides = constant(input_of(operator, 1), "int32", "int64")
    if len(operator.inputs) > 2 and operator.inputs[2] is not None:
        fill = constant(operator.inputs[2], "int8").ravel().tolist()
    is_valid = sides.shape == (len(x.shape), 2) and sides.min() >= 0 and len(fill) == 1
    require(is_valid, f"it pads {list(x.shape)} by {sides.tolist()} with {fill}")
    shape = [length + sum(added) for length, added in zip(x.shape, sides.tolist(), strict=True)]
    return Built(operators.Pad(sides.tolist(), fill[0]), [x], shape, bool(sides[0].any()))


def _concatenation(operator: OperatorRecord) -> Built:
    first, output = input_of(operator, 0), operator.outputs[0]
    parts = [input_of(operator, i, len(first.shape)) for i in range(len(operator.inputs))]
    if any(quantisation(x) != quantisation(output) for x in parts):
        raise ValueError("its inputs differ from its output in scale; requantise them first")
    require(_target(operator)[1:] == (-128, 127), "it has a fused activation")
    axis = axis_of(option(operator, "Axis"), first)
    others = {(*x.shape[:axis], *x.shape[axis + 1 :]) for x in parts}
    require(len(others) == 1, f"it joins {[list(x.shape) for x in parts]} along axis {axis}")
    shape = [*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :]]
    mixes_batch = axis == 0 or any(x.data for x in parts)
    return Built(operators.Concatenation(axis), parts, shape, mixes_batch)


BUILDERS: dict[str, Callable[[OperatorRecord], Built]] = {
    "ADD": _add,
    "AVERAGE_POOL_2D": partial(_pool, kind=operators.AveragePool2d),
    "CONCATENATION": _concatenation,
    "CONV_2D": partial(_convolution, channel_axis=0),
    "DEPTHWISE_CONV_2D": partial(_convolution, channel_axis=3),
    "FULLY_CONNECTED": _fully_connected,
    "MAX_POOL_2D": partial(_pool, kind=operators.MaxPool2d),
    "MEAN": _mean,
    "PAD": _pad,
    "PADV2": _pad,
    "QUANTIZE": _quantize,
    "RESHAPE": _reshape,
    "SOFTMAX": _softmax,
}
