"""Calls whose results are stored. Each takes a device and returns a tensor."""

from functools import partial

import torch

import approx_linear as al
from approx_linear import functional as AF
from release.models import Values, float_model

INTEGER = [
    "exact_int8",
    "mitchell",
    "truncated:columns=6,signed=false",
    "drum:k=3,bits=6x4",
    "mitchell:bits=4,signed=false",
    "drum:k=6,bits=16",
    "truncated:columns=9,bits=12,signed=false",
]
SIGNED, UNSIGNED = INTEGER[1:3]
SCALINGS = {
    "default": {},
    "per_token": {"per_token": True},
    "per_tensor": {"per_channel": False},
}

EXACT = {}
"""Those that are the same to the bit on every machine."""
CLOSE = {}
"""Those that hold a float sum or a softmax, whose rounding depends on the machine."""


def _call(function, shapes, device, **keywords):
    values = Values(device)
    return function(*(values(*shape) for shape in shapes), **keywords)


def _with_range(function, shapes, device, **keywords):
    input_range = torch.tensor([[-0.6, 0.8]], device=device)
    return _call(function, shapes, device, input_range=input_range, **keywords)


def _gradients(function, shapes, device, **keywords):
    values = Values(device)
    operands = [values(*shape).requires_grad_() for shape in shapes]
    out = function(*operands, **keywords)
    return torch.cat([g.flatten() for g in torch.autograd.grad(out, operands, values(*out.shape))])


def _own_gradients(device):
    tables = tuple(Values(device)(2, 16, 16))
    return _gradients(AF.linear, LINEAR, device, multiplier="mitchell:bits=4", gradient=tables)


def _applied(input, weight, bias):
    return al.ApproxLinearFunction.apply(input, weight, bias, SIGNED, "ste")


def _int_linear(function, name, device):
    m, values = al.multiplier(name), Values(device)
    x, w = (
        ((values(rows, 37).double() + 1) * 2 ** (bits - 1)).long() - m.signed * 2 ** (bits - 1)
        for rows, bits in zip((5, 6), m.bits, strict=True)
    )
    dtype = torch.int32 if max(m.bits) > 8 else torch.int8 if m.signed else torch.uint8
    return function(x.to(dtype), w.to(dtype), multiplier=m)


def _layer(build, shapes, state, device, **options):
    layer, values = build(**options).to(device).eval(), Values(device)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(values(*parameter.shape))
    if "ranges" in state:
        layer.ranges = [(-0.6, 0.8)] * len(shapes)  # Narrower than the inputs, so codes clamp.
    if "frozen" in state:
        layer.freeze()
    return layer(*(values(*shape) for shape in shapes))


def _model(name, multiplier, is_frozen, device, **options):
    model, x = float_model(name)
    al.calibrate(al.convert(model, multiplier, **options), [x], progress=False).to(device)
    return (al.freeze(model) if is_frozen else model)(x.to(device))


LINEAR = [(2, 3, 37), (5, 37), (5,)]
CONV2D = [(2, 4, 6, 5), (4, 2, 3, 2), (4,)]
MATMUL = [(2, 3, 19), (2, 19, 4)]
_WINDOW = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
_FUNCTIONS = {
    "linear": (AF.linear, LINEAR),
    "conv1d": (partial(AF.conv1d, stride=2, padding=1, groups=2), [(2, 4, 9), (4, 2, 3), (4,)]),
    "conv2d": (partial(AF.conv2d, **_WINDOW), CONV2D),
    "depthwise": (partial(AF.conv2d, padding="same", groups=3), [(1, 3, 4, 4), (3, 1, 3, 3)]),
    "matmul": (AF.matmul, MATMUL),
}
_REFERENCES = {
    "linear": (al.reference.linear, LINEAR),
    "conv2d": (partial(al.reference.conv2d, **_WINDOW), CONV2D),
    "matmul": (al.reference.matmul, MATMUL),
}
_LAYERS = {
    "ApproxLinear": (partial(al.ApproxLinear, 37, 5), [(6, 37)]),
    "ApproxConv1d": (partial(al.ApproxConv1d, 4, 4, 3, 2, 1), [(2, 4, 9)]),
    "ApproxConv2d": (partial(al.ApproxConv2d, 4, 4, (3, 2), **_WINDOW), CONV2D[:1]),
    "ApproxMatmul": (al.ApproxMatmul, MATMUL),
}

for m in INTEGER:
    sums = torch.int64 if "bits=16" in m else torch.int32
    EXACT[f"int_linear/{m}"] = partial(_int_linear, partial(AF.int_linear, out_dtype=sums), m)
    EXACT[f"reference.int_linear/{m}"] = partial(_int_linear, al.reference.int_linear, m)
    for scaling, options in SCALINGS.items():
        for name, call in _FUNCTIONS.items():
            if (name, scaling) != ("matmul", "per_tensor"):  # Two activations have no channels.
                EXACT[f"{name}/{m}/{scaling}"] = partial(_call, *call, multiplier=m, **options)
    for name, layer in _LAYERS.items():
        for state in ("ranges", "frozen", "frozen ranges"):
            EXACT[f"{name}/{m}/{state}"] = partial(_layer, *layer, state, multiplier=m)
    for name in ("mlp", "cnn"):
        EXACT[f"{name}/{m}/calibrated"] = partial(_model, name, m, False)
        EXACT[f"{name}/{m}/frozen"] = partial(_model, name, m, True)

for m in (SIGNED, UNSIGNED):
    for name, call in _REFERENCES.items():
        EXACT[f"reference.{name}/{m}"] = partial(_call, *call, multiplier=m)
        EXACT[f"reference.{name}/{m}/ranges"] = partial(_with_range, *call, multiplier=m)
    for scaling, options in SCALINGS.items():
        key = f"{m}/{scaling}"
        for name, layer in _LAYERS.items():
            EXACT[f"{name}/{key}"] = partial(_layer, *layer, "frozen", multiplier=m, **options)
        EXACT[f"cnn/{key}"] = partial(_model, "cnn", m, False, **options)
    for gradient in ("ste", "difference:window=4", "approximate"):
        for name in ("linear", "conv2d", "matmul"):
            call = partial(
                _gradients, *_FUNCTIONS[name], multiplier=m, gradient=gradient, kernel=None
            )
            CLOSE[f"gradients/{name}/{m}/{gradient}"] = call
    attention = AF.scaled_dot_product_attention, [(1, 2, 4, 8)] * 3
    CLOSE[f"attention/{m}"] = partial(_call, *attention, multiplier=m, per_token=False)

EXACT["ApproxLinearFunction"] = partial(_call, _applied, LINEAR)
CLOSE["gradients/ApproxLinearFunction"] = partial(_gradients, _applied, LINEAR)
CLOSE["gradients/own_tables"] = _own_gradients
for m in ("exact", "lmul", "float_mitchell:format=bfloat16"):
    CLOSE[f"linear/{m}"] = partial(_call, AF.linear, LINEAR, multiplier=m)
