"""A TFLite flatbuffer as plain records. Only this module touches the schema package."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_IDENTIFIER = b"TFL3"
_DTYPES = {"int8": "i1", "int32": "<i4", "int64": "<i8"}
_WINDOW = ("Padding", "StrideH", "StrideW", "FusedActivationFunction")
_CONVOLUTION = (*_WINDOW, "DilationHFactor", "DilationWFactor")
# The fields to read from each table of options.
_FIELDS = {
    "AddOptions": ("FusedActivationFunction",),
    "ConcatenationOptions": ("Axis", "FusedActivationFunction"),
    "Conv2DOptions": _CONVOLUTION,
    "DepthwiseConv2DOptions": _CONVOLUTION,
    "FullyConnectedOptions": ("FusedActivationFunction", "KeepNumDims", "WeightsFormat"),
    "Pool2DOptions": (*_WINDOW, "FilterHeight", "FilterWidth"),
    "ReducerOptions": ("KeepDims",),
    "SoftmaxOptions": ("Beta",),
}
_ENUMS = {
    "FusedActivationFunction": "ActivationFunctionType",
    "Padding": "Padding",
    "WeightsFormat": "FullyConnectedOptionsWeightsFormat",
}


@dataclass(frozen=True, eq=False)
class TensorRecord:
    name: str
    dtype: str
    """The schema's name in lower case, such as "int8" or "float32"."""
    shape: tuple[int, ...]
    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    quantized_dimension: int
    is_sparse: bool
    data: bytes
    """Empty unless it is a constant."""

    def array(self) -> NDArray[Any]:
        """A constant's values."""
        dtype = np.dtype(_DTYPES[self.dtype])
        if len(self.data) != math.prod(self.shape) * dtype.itemsize:
            raise damaged(
                f"{self.name!r} has the shape {list(self.shape)}, but {len(self.data)} bytes"
            )
        return np.frombuffer(self.data, dtype).reshape(self.shape).copy()


@dataclass(frozen=True)
class OperatorRecord:
    kind: str
    """The schema's name, such as "CONV_2D"."""
    inputs: tuple[TensorRecord | None, ...]
    """None stands for an optional input that is left out."""
    outputs: tuple[TensorRecord, ...]
    options: dict[str, Any]
    """By the schema's names, with the name of an enum's member in place of its number."""


@dataclass(frozen=True)
class Graph:
    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]
    operators: tuple[OperatorRecord, ...]


def damaged(cause: str) -> ValueError:
    return ValueError(f"the file is damaged ({cause}); copy or export it again")


def read_graph(content: bytes) -> Graph:
    """The main subgraph. Any other runs only through an operator of control flow."""
    import tflite  # It is some 200 modules, which few programs need.

    if content[4:8] != _IDENTIFIER:
        raise ValueError(
            f"it starts with {content[:24]!r}, so it is no TFLite model; pass the .tflite file "
            "that the converter wrote"
        )
    try:
        return _Reader(tflite, content).graph()
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error):
        raise damaged(f"its tables do not fit its {len(content):,} bytes") from None


class _Reader:
    """Python's flatbuffers has no verifier: a bad offset raises whatever it runs into."""

    def __init__(self, schema: Any, content: bytes) -> None:
        self._schema, self._content = schema, content
        self._model = schema.Model.GetRootAs(content)
        self._buffers = _tables(self._model, "Buffers")
        self._kinds = dict(enumerate(map(self._kind, _tables(self._model, "OperatorCodes"))))

    def graph(self) -> Graph:
        main = _tables(self._model, "Subgraphs")[0]
        tensors = dict(enumerate(map(self._tensor, _tables(main, "Tensors"))))
        operators = [
            OperatorRecord(
                self._kinds[operator.OpcodeIndex()],
                tuple(None if i == -1 else tensors[i] for i in _numbers(operator, "Inputs")),
                tuple(tensors[i] for i in _numbers(operator, "Outputs")),
                self._options(operator),
            )
            for operator in _tables(main, "Operators")
        ]
        ends = (tuple(tensors[i] for i in _numbers(main, end)) for end in ("Inputs", "Outputs"))
        return Graph(next(ends), next(ends), tuple(operators))

    def _member(self, enum: str, number: int) -> str:
        members = vars(getattr(self._schema, enum)).items()
        return next((name for name, value in members if value == number), f"{enum} {number}")

    def _kind(self, code: Any) -> str:
        name = self._member("BuiltinOperator", code.BuiltinCode())
        return f"{_text(code.CustomCode())} (custom)" if name == "CUSTOM" else name

    def _tensor(self, tensor: Any) -> TensorRecord:
        numbers, buffer = tensor.Quantization(), self._buffers[tensor.Buffer()]
        if buffer.DataLength():
            data = buffer.DataAsNumpy().tobytes()
        else:  # Newer converters may put the constants after the flatbuffer.
            data = self._content[buffer.Offset() : buffer.Offset() + buffer.Size()]
        return TensorRecord(
            _text(tensor.Name()),
            self._member("TensorType", tensor.Type()).lower(),
            _numbers(tensor, "Shape"),
            _numbers(numbers, "Scale") if numbers else (),
            _numbers(numbers, "ZeroPoint") if numbers else (),
            numbers.QuantizedDimension() if numbers else 0,
            tensor.Sparsity() is not None,
            data,
        )

    def _options(self, operator: Any) -> dict[str, Any]:
        name = self._member("BuiltinOptions", operator.BuiltinOptionsType())
        if name not in _FIELDS:
            return {}
        table, options = operator.BuiltinOptions(), getattr(self._schema, name)()
        options.Init(table.Bytes, table.Pos)
        found = {field: getattr(options, field)() for field in _FIELDS[name]}
        return found | {f: self._member(e, found[f]) for f, e in _ENUMS.items() if f in found}


def _tables(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]


def _numbers(table: Any, field: str) -> tuple[Any, ...]:
    is_empty = getattr(table, f"{field}Length")() == 0
    return () if is_empty else tuple(getattr(table, f"{field}AsNumpy")().tolist())


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")
