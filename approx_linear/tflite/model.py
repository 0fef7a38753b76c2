"""A TFLite graph as one module."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from approx_linear.tflite.building import BUILDERS, build
from approx_linear.tflite.fields import constant, format_of
from approx_linear.tflite.operators import Constant
from approx_linear.tflite.schema import Graph, OperatorRecord, TensorRecord, damaged, read_graph

_LARGEST_FILE_BYTES = 2**31 - 1  # That of a flatbuffer.
_ON_SHAPES = ("PACK", "SHAPE", "STRIDED_SLICE")


def load_tflite(path: str | os.PathLike[str]) -> "TFLiteModel":
    """An int8 TFLite model as a module, in eval mode and with exact products.

    It takes and returns int8 codes in the file's layout, at any batch size, and equals LiteRT's
    reference kernels to the bit. `convert` gives its convolutions and fully connected layers a
    multiplier, which gets the stored codes.
    """
    file = Path(path).expanduser()
    try:
        if (size := file.stat().st_size) > _LARGEST_FILE_BYTES:
            raise ValueError(f"it has {size:,} bytes; pass a model of less than 2 GiB")
        with torch.device("cpu"), torch.inference_mode(False):
            return TFLiteModel(read_graph(file.read_bytes())).eval()
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from None


def _on_codes(graph: Graph) -> dict[int, OperatorRecord]:
    """The operators by their places, but those that only work out a RESHAPE's new shape.

    Keras writes such operators where the batch is open. The RESHAPE's output states the shape too.
    """
    needed: set[TensorRecord | None] = set(graph.outputs)
    kept = {}
    for index, operator in reversed([*enumerate(graph.operators)]):
        if operator.kind not in _ON_SHAPES or needed.intersection(operator.outputs):
            needed.update(operator.inputs[:1] if operator.kind == "RESHAPE" else operator.inputs)
            kept[index] = operator
    return dict(reversed(kept.items()))


class Step(NamedTuple):
    """One call of a child. Values are numbered: the model's inputs, then each step's output."""

    name: str
    inputs: tuple[int, ...]


class TFLiteModel(nn.Module):
    """Each operator is a child, named for its kind and its place in the file, as "conv_2d_0".

    `input_shapes`, `input_formats` and `output_formats` have one entry for each input or output.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        if not graph.inputs or not graph.outputs:
            raise damaged("it has no input or no output")
        self.input_shapes = tuple(tensor.shape for tensor in graph.inputs)
        self.input_formats = tuple(map(format_of, graph.inputs))
        operators = _on_codes(graph)
        if unknown := sorted({operator.kind for operator in operators.values()} - BUILDERS.keys()):
            raise ValueError(
                f"it uses {', '.join(unknown)}; export a model of {', '.join(BUILDERS)} alone"
            )
        self.output_formats = tuple(map(format_of, graph.outputs))
        self._steps: list[Step] = []
        self._mixes_batch = ""
        """The name of an operator that works along the first axis, if there is one."""

        numbers = {tensor: number for number, tensor in enumerate(graph.inputs)}

        def add(name: str, module: nn.Module, inputs: tuple[int, ...], out: TensorRecord) -> None:
            numbers[out] = len(graph.inputs) + len(self._steps)
            self.add_module(name, module)
            self._steps.append(Step(name, inputs))

        def number_of(tensor: TensorRecord) -> int:
            if tensor not in numbers:
                if not tensor.data:
                    raise damaged(f"nothing computes {tensor.name!r}")
                codes = torch.from_numpy(constant(tensor, "int8"))
                add(f"constant_{len(self._steps)}", Constant(codes), (), tensor)
            return numbers[tensor]

        for index, operator in operators.items():
            name = f"{operator.kind.lower()}_{index}"
            try:
                built = build(operator)
                add(name, built.module, tuple(map(number_of, built.inputs)), operator.outputs[0])
            except ValueError as error:
                raise ValueError(f"in operator {index} ({operator.kind}), {error}") from None
            if built.mixes_batch or all(tensor.data for tensor in built.inputs):
                self._mixes_batch = name
        self._outputs = tuple(map(number_of, graph.outputs))
        last_uses = {number: step.name for step in self._steps for number in step.inputs}
        self._last_uses = {n: name for n, name in last_uses.items() if n not in self._outputs}

    def forward(self, input: Tensor, *others: Tensor) -> Tensor | tuple[Tensor, ...]:
        """A tuple only if the model has several outputs."""
        self._check((input, *others))
        values = dict(enumerate((input, *others)))
        for number, (name, inputs) in enumerate(self._steps, len(values)):
            values[number] = getattr(self, name)(*[values[n] for n in inputs])
            values = {n: value for n, value in values.items() if self._last_uses.get(n) != name}
        outputs = tuple(values[number].contiguous() for number in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _check(self, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) != len(self.input_shapes):
            raise TypeError(
                f"the model got {len(inputs)} inputs; pass {len(self.input_shapes)}, in the order "
                "of model.input_shapes"
            )
        for index, (codes, shape) in enumerate(zip(inputs, self.input_shapes, strict=True)):
            if not isinstance(codes, Tensor) or codes.dtype != torch.int8:
                kind = codes.dtype if isinstance(codes, Tensor) else f"a {type(codes).__name__}"
                raise TypeError(
                    f"input {index} is {kind}; pass a torch.int8 tensor, such as "
                    f"model.input_formats[{index}].quantize(values).codes"
                )
            if codes.dim() != len(shape) or codes.shape[1:] != shape[1:]:
                wanted = ", ".join(["batch", *map(str, shape[1:])])
                raise ValueError(
                    f"input {index} has the shape {list(codes.shape)}; pass [{wanted}], as in the "
                    "file, where images have their channels last"
                )
            if self._mixes_batch and codes.shape != shape:
                raise ValueError(
                    f"input {index} has the shape {list(codes.shape)}, but {self._mixes_batch} "
                    f"fixes the first axis; pass {list(shape)}, as in the file"
                )
