"""The fields of a file's records, each checked as it is read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx_linear.arithmetic import Format
from approx_linear.tflite.schema import OperatorRecord, TensorRecord, damaged

_MOST_ELEMENTS = 2**31 - 1  # TFLite counts them in int32.


def format_of(tensor: TensorRecord) -> Format:
    """That of an activation."""
    scale, zero_point = quantisation(tensor)
    return Format("int8", scale=scale, zero_point=zero_point)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise damaged(otherwise)


def check_size(shape: Sequence[int], name: str) -> None:
    is_valid = min(shape, default=1) > 0 and math.prod(shape) <= _MOST_ELEMENTS
    require(is_valid, f"{name} has the shape {list(shape)}")


def check_codes(tensor: TensorRecord) -> None:
    if tensor.dtype != "int8" or not tensor.scale:
        raise ValueError(
            f"{tensor.name!r} is {tensor.dtype}{'' if tensor.scale else ' without a scale'}, so "
            "this is no int8 model; export it with full integer quantisation, and with "
            "inference_input_type and inference_output_type set to int8"
        )
    check_size(tensor.shape, repr(tensor.name))
    zeros, tiny = tensor.zero_point, np.finfo(np.float32).tiny
    require(
        len(zeros) == len(tensor.scale)
        and all(-128 <= zero <= 127 for zero in zeros)
        and all(tiny <= scale < math.inf for scale in tensor.scale),
        f"{tensor.name!r} has the scales {tensor.scale[:4]} and the zero points {zeros[:4]}",
    )


def quantisation(tensor: TensorRecord) -> tuple[float, int]:
    check_codes(tensor)
    require(len(tensor.scale) == 1, f"the activation {tensor.name!r} has several scales")
    return tensor.scale[0], tensor.zero_point[0]


def input_of(operator: OperatorRecord, index: int, rank: int | None = None) -> TensorRecord:
    tensor = operator.inputs[index] if index < len(operator.inputs) else None
    if tensor is None:
        raise damaged(f"input {index} is missing")
    require(rank in (None, len(tensor.shape)), f"{tensor.name!r} has not {rank} axes")
    return tensor


def constant(tensor: TensorRecord, *dtypes: str) -> NDArray[Any]:
    if tensor.is_sparse or not tensor.data or tensor.dtype not in dtypes:
        found = "sparse" if tensor.is_sparse else tensor.dtype if tensor.data else "no constant"
        raise ValueError(
            f"{tensor.name!r} is {found}; export the model with a dense {dtypes[0]} constant there"
        )
    require(min(tensor.shape, default=1) > 0, f"{tensor.name!r} has the shape {tensor.shape}")
    return tensor.array()


def option(operator: OperatorRecord, name: str) -> Any:
    require(name in operator.options, f"its option {name} is missing")
    return operator.options[name]


def axis_of(axis: int, tensor: TensorRecord) -> int:
    rank = len(tensor.shape)
    require(-rank <= axis < rank, f"{tensor.name!r} has no axis {axis}")
    return axis % rank
