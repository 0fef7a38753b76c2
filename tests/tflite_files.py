"""Writes small TFLite files with the schema package."""

import flatbuffers
import numpy as np
import tflite

OPTIONS = {
    "ADD": "AddOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "PACK": "PackOptions",
    "SHAPE": "ShapeOptions",
    "SOFTMAX": "SoftmaxOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
}


class Net:
    """Tensors are known by their numbers. Shapes leave out no axis."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.tensors, self.operators, self.inputs = [], [], []

    def tensor(self, shape, scale=(), zero_point=0, data=None, dtype="int8", axis=0):
        scale = np.atleast_1d(np.float32(scale))
        zero_point = np.full(len(scale), zero_point, np.int64)
        self.tensors.append((shape, scale, zero_point, data, dtype, axis))
        return len(self.tensors) - 1

    def input(self, shape, scale=0.05, zero_point=-7, dtype="int8"):
        self.inputs.append(self.tensor(shape, scale, zero_point, dtype=dtype))
        return self.inputs[-1]

    def constant(self, values, dtype="int32", **numbers):
        data = np.asarray(values, dtype)
        return self.tensor(data.shape, data=data, dtype=dtype, **numbers)

    def codes(self, shape, **numbers):
        return self.constant(self.random.integers(-127, 128, shape), "int8", **numbers)

    def add(self, kind, inputs, shape, scale=None, zero_point=None, **options):
        """The output has the scale and zero point of the first input, unless given others."""
        _, own_scale, own_zero, *_ = self.tensors[inputs[0]]
        scale = own_scale if scale is None else scale
        output = self.tensor(shape, scale, own_zero if zero_point is None else zero_point)
        self.operators.append((kind, inputs, output, options))
        return output

    def product(self, kind, x, weight, shape, per_channel=True, bias=True, w_zero=0, **options):
        """With random weights, and an output scale under which few outputs clip."""
        axis = 3 if kind == "DEPTHWISE_CONV_2D" else 0
        scales = np.float32(self.random.uniform(0.005, 0.02, weight[axis] if per_channel else 1))
        units = self.tensors[x][1] * scales
        w = self.codes(weight, scale=scales, zero_point=w_zero, axis=axis)
        biases = self.random.integers(-5000, 5000, weight[axis])
        inputs = [x, w, self.constant(biases, scale=units) if bias else -1]
        scale = units.max() * 100 * (np.prod(weight) / weight[axis]) ** 0.5
        if kind != "FULLY_CONNECTED":
            options = {"StrideH": 1, "StrideW": 1} | options
        return self.add(kind, inputs, shape, scale, self.random.integers(-40, 40), **options)

    def save(self, path, outputs=None):
        builder = flatbuffers.Builder()

        def table(name, **fields):
            getattr(tflite, f"{name}Start")(builder)
            for field, value in fields.items():
                getattr(tflite, f"{name}Add{field}")(builder, value)
            return getattr(tflite, f"{name}End")(builder)

        def numbers(values, dtype=np.int32):
            return builder.CreateNumpyVector(np.asarray(values, dtype))

        def tables(offsets):
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()

        buffers, tensors, codes, operators = [table("Buffer")], [], [], []
        for index, (shape, scale, zero_point, data, dtype, axis) in enumerate(self.tensors):
            if data is not None:
                builder.Prep(16, data.nbytes)
                buffers.append(table("Buffer", Data=builder.CreateByteVector(data.tobytes())))
            quantization = table(
                "QuantizationParameters",
                Scale=numbers(scale, np.float32),
                ZeroPoint=numbers(zero_point, np.int64),
                QuantizedDimension=axis,
            )
            tensors.append(
                table(
                    "Tensor",
                    Name=builder.CreateString(f"t{index}"),
                    Shape=numbers(shape),
                    Type=getattr(tflite.TensorType, dtype.upper()),
                    Buffer=0 if data is None else len(buffers) - 1,
                    Quantization=quantization,
                )
            )
        for index, (kind, inputs, output, options) in enumerate(self.operators):
            code = getattr(tflite.BuiltinOperator, kind, tflite.BuiltinOperator.CUSTOM)
            custom = {"CustomCode": builder.CreateString(kind)} if kind.islower() else {}
            codes.append(
                table("OperatorCode", BuiltinCode=code, DeprecatedBuiltinCode=code, **custom)
            )
            fields = {"Inputs": numbers(inputs), "Outputs": numbers([output])}
            if kind in OPTIONS:
                fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, OPTIONS[kind])
                fields["BuiltinOptions"] = table(OPTIONS[kind], **options)
            operators.append(table("Operator", OpcodeIndex=index, **fields))
        graph = table(
            "SubGraph",
            Tensors=tables(tensors),
            Operators=tables(operators),
            Inputs=numbers(self.inputs),
            Outputs=numbers(outputs or [self.operators[-1][2]]),
        )
        parts = {"OperatorCodes": codes, "Subgraphs": [graph], "Buffers": buffers}
        model = table("Model", Version=3, **{name: tables(part) for name, part in parts.items()})
        builder.Finish(model, b"TFL3")
        path.write_bytes(builder.Output())
        return path


def classifier():
    """Takes [batch, 8, 8, 3], and has every operator."""
    net = Net()
    x = net.input([1, 8, 8, 3])
    x = net.add("PAD", [x, net.constant([[0, 0], [1, 0], [0, 1], [0, 0]])], [1, 9, 9, 3])
    x = net.product("CONV_2D", x, [8, 3, 3, 3], [1, 9, 9, 8], FusedActivationFunction=1)
    y = net.product("DEPTHWISE_CONV_2D", x, [1, 3, 3, 8], [1, 9, 9, 8], DepthMultiplier=1)
    x = net.add("ADD", [x, y], [1, 9, 9, 8], 1.5 * net.tensors[y][1], 3)
    window = {"StrideH": 2, "StrideW": 2, "FilterHeight": 2, "FilterWidth": 2}
    pools = [net.add(f"{kind}_POOL_2D", [x], [1, 5, 5, 8], **window) for kind in ("MAX", "AVERAGE")]
    x = net.add("CONCATENATION", pools, [1, 5, 5, 16], Axis=-1)
    x = net.add("MEAN", [x, net.constant([1])], [1, 5, 16], net.tensors[x][1] / 2)
    x = net.add("RESHAPE", [x, net.constant([-1, 80])], [1, 80])
    logits = net.product("FULLY_CONNECTED", x, [10, 80], [1, 10], per_channel=False)
    x = net.add("QUANTIZE", [logits], [1, 10], 1.3 * net.tensors[logits][1], -5)
    net.add("SOFTMAX", [x], [1, 10], 1 / 256, -128, Beta=0.05 / float(net.tensors[x][1][0]))
    return net
