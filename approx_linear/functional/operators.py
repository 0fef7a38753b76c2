"""One wrapper for each native operator. csrc/ops/ops.h describes what they compute.

An operator's schema has no structs, so operands and windows are taken apart here. Only training.py
calls operators of its own.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from approx_linear import _C
from approx_linear.arithmetic import Accumulator, Format, Operand
from approx_linear.arithmetic.activation import IDENTITY, Activation
from approx_linear.arithmetic.blocks import fit_scales
from approx_linear.arithmetic.scales import Scales
from approx_linear.arithmetic.tracing import native, native_accumulator
from approx_linear.functional import shapes  # noqa: F401  (It registers the shape functions.)
from approx_linear.functional.window import Window
from approx_linear.multipliers import Multiplier

_OPS = torch.ops.approx_linear
_linear, _conv2d, _ranges = _OPS.linear.default, _OPS.conv2d.default, _OPS.ranges.default
_scales, _quantize = _OPS.scales.default, _OPS.quantize.default
_dequantize, _mask_clipped = _OPS.dequantize.default, _OPS.mask_clipped.default
_stack_terms, _unstack_terms = _OPS.stack_terms.default, _OPS.unstack_terms.default
_fused, _expand_weight = _OPS.fused.default, _OPS.expand_weight.default
_attention, _follow_range = _OPS.attention.default, _OPS.follow_range.default
_linear_per_token = _OPS.linear_per_token.default
_lookup_gradient = _OPS.lookup_gradient.default
_quantize_blocks, _add_blocks = _OPS.quantize_blocks.default, _OPS.add_blocks.default
_block_linear = _OPS.block_linear.default


class Bound(NamedTuple):
    """A contraction's arguments apart from those that change from call to call."""

    operands: tuple[object, ...]
    multiplier: tuple[object, ...]
    is_per_token: bool = False

    def per_token(self, format: Format) -> "Bound":
        """For a linear layer. The operator then fits a scale to each row of any input."""
        return Bound((format.asymmetric, *self.operands[2:]), self.multiplier, True)

    def run(
        self, x: Tensor, bias: Tensor | None, window: Window | None, dtype: torch.dtype
    ) -> Tensor:
        operands, multiplier, is_per_token = self
        operator = _linear_per_token if is_per_token else _linear if window is None else _conv2d
        try:
            out: Tensor = _direct(operator)(x, *operands, bias, *multiplier, dtype, *window or ())
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise
        return out


def bind(
    x: Operand,
    w: Operand,
    multiplier: Multiplier,
    kernel: int = 0,
    accumulator: Accumulator | None = None,
) -> Bound:
    device, circuit = x.values.device, multiplier._circuit
    if not is_compiling() and circuit.products_before_proof and x.values.is_cpu:
        count = x.values.numel() * _products_per_value(x.values, w.values)
        is_needed = _C.KERNELS[kernel] == "factored"
        circuit.count_products(circuit.products_before_proof if is_needed else count)
    adder = native_accumulator(accumulator, multiplier, device)
    return Bound(_unpack(x)[1:] + _unpack(w), (*native(multiplier, device), kernel, *adder))


class Tail(NamedTuple):
    """What a fused layer does after its epilogue, in this order."""

    residual: Tensor | None = None
    activation: Activation = IDENTITY
    keeps_values: bool = True
    format: Format | None = None
    """If given, codes come back too, with this one scale and zero point."""
    scales: tuple[Tensor | None, Tensor | None] = (None, None)


def fused(
    bound: Bound,
    x: Tensor,
    bias: Tensor | None,
    window: Window,
    dtype: torch.dtype,
    w_terms: Tensor | None,
    tail: Tail,
    non_finite: Tensor,
) -> list[Tensor]:
    """The values if they are kept, and then the codes if any. `x` may be codes itself.

    `non_finite`, one float32, becomes NaN if a NaN or an Inf reaches the activation.
    """
    residual, activation, keeps_values, format, scales = tail
    convolution = (x, *bound.operands, bias, *bound.multiplier, dtype, *window)
    quantiser = (*scales, "" if format is None else format.name)
    after = (w_terms, residual, *activation, keeps_values, *quantiser, non_finite)
    outputs: list[Tensor] = _call(_fused, *convolution, *after)
    return outputs


def expand_weight(bound: Bound, x: Tensor, window: Window, dtype: torch.dtype) -> Tensor:
    """The `w_terms` of `fused` for an input of this size. They are empty where of no use."""
    terms: Tensor = _call(
        _expand_weight, x, *bound.operands, None, *bound.multiplier, dtype, *window
    )
    return terms


def contract(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    window: Window | None,
    multiplier: Multiplier,
    dtype: torch.dtype,
    kernel: int = 0,
    accumulator: Accumulator | None = None,
) -> Tensor:
    """The linear operator, or with a window conv2d. An integer `dtype` gives raw sums of codes."""
    values = x.values if x.codes is None else x.codes
    return bind(x, w, multiplier, kernel, accumulator).run(values, bias, window, dtype)


def attention(
    tokens: tuple[Operand, Operand, Operand],
    probabilities: tuple[Tensor | None, Format],
    mask: Tensor | None,
    is_causal: bool,
    gain: float,
    multipliers: tuple[Multiplier, Multiplier],
    dtype: torch.dtype,
) -> Tensor:
    """Of queries times `gain`, keys and values. What has no scale gets one for each row."""
    (q, k, v), (scale, format), device = tokens, probabilities, tokens[0].values.device
    asymmetric = [int(bool(each.format and each.format.asymmetric)) for each in tokens]
    operands = (*_unpack(q), *_unpack(k), *_unpack(v), asymmetric, scale, format.name)
    circuits = (*native(multipliers[0], device), *native(multipliers[1], device))
    out: Tensor = _call(_attention, *operands, mask, is_causal, gain, *circuits, dtype)
    return out


def ranges(values: Tensor, dims: int = 0) -> Tensor:
    """The (low, high) of the finite values and 0, for each index of the first `dims` dimensions."""
    found: Tensor = _call(_ranges, _quantisable(values), dims)
    return found


def scales(values: Tensor, dims: int, format: Format) -> Scales:
    """The scales and zero points that fit those ranges. A range, as values, is its own range."""
    if not format._takes_per:  # Its scales are found with its codes, if it has any.
        return values.new_empty(0, dtype=torch.float32), None
    if format.is_float:
        return fit_scales(ranges(values, dims), format._scheme)[0], None
    found = _call(_scales, _quantisable(values), dims, format.name, format.asymmetric)
    return found[0], found[1] if format.asymmetric else None


def follow_range(stored: Tensor, row: int, values: Tensor, momentum: float) -> None:
    """Moves `stored[row]` towards the values' range."""
    _call(_follow_range, stored, row, _quantisable(values), momentum)


def quantize(operand: Operand) -> Tensor:
    """The codes of values of 2 or 4 dimensions, with channels last."""
    values, *quantiser = _unpack(operand._replace(codes=None))
    codes: Tensor = _call(_quantize, _quantisable(values), *quantiser)
    return codes


def quantize_blocks(operand: Operand) -> Operand:
    """Values [rows, K] with their codes, and scales [rows, blocks] in place of those they had."""
    values, format, scale, zero_point, _ = operand
    assert format is not None
    element, rule, block, asymmetric = format._scheme
    how = element, block or max(values.shape[1], 1), rule, asymmetric
    codes, *scales = _call(_quantize_blocks, _quantisable(values), scale, zero_point, *how)
    return Operand(values, format, scales[0], scales[1] if asymmetric else None, codes)


def add_blocks(total: Tensor, sums: Tensor, x_scale: Tensor, w_scale: Tensor) -> None:
    """Adds the scaled sums [blocks, G, M, N] to the total, block after block."""
    _call(_add_blocks, total, sums, x_scale, w_scale)


def block_linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    multiplier: Multiplier,
    kernel: str,
    dtype: torch.dtype,
) -> Tensor:
    """The codes x[G, M, K] by w[G, N, K] with their block scales, on Hopper."""

    def unpack(operand: Operand) -> tuple[object, ...]:
        _, format, scale, zero_point, codes = operand
        assert format is not None
        assert codes is not None
        # The kernels load whole vectors, which a view into a larger tensor need not start on.
        is_copied = is_compiling() or not codes.is_contiguous() or codes.data_ptr() % 16
        codes = codes.clone(memory_format=torch.contiguous_format) if is_copied else codes
        return codes, scale, zero_point, format._scheme.element, format.block or codes.shape[2]

    circuit = native(multiplier, x.values.device)
    out: Tensor = _call(_block_linear, *unpack(x), *unpack(w), bias, *circuit, kernel, dtype)
    return out


def dequantize(out: Tensor, operand: Operand, map: Tensor | None = None) -> None:
    """Writes `scale * (map[code] - zero point)`, or the same of the code itself."""
    _call(_dequantize, out, *_unpack(operand), map)


def mask_clipped(grad: Tensor, operand: Operand) -> None:
    """Zeroes the gradient where the operand's values clip."""
    _call(_mask_clipped, grad, *_unpack(operand))


def stack_terms(operand: Operand, maps: Tensor, dtype: torch.dtype) -> Tensor:
    """`scale * maps[code]`, one dimension larger, less `scale * zero point` for the first term."""
    stacked: Tensor = _call(_stack_terms, *_unpack(operand), maps, dtype)
    return stacked


def unstack_terms(stacked: Tensor, operand: Operand, maps: Tensor) -> Tensor:
    """`(maps[code] * stacked).sum(-1)`, in the dtype of the operand's values."""
    sums: Tensor = _call(_unstack_terms, stacked, *_unpack(operand), maps)
    return sums


def lookup_gradient(grad: Tensor, own: Tensor, other: Operand, table: Tensor) -> Tensor:
    """The gradient of the codes `own`, through a table that is indexed [other's code, own code]."""
    found: Tensor = _call(_lookup_gradient, grad, own, *_unpack(other)[:3], table)
    return found


def uncounted() -> AbstractContextManager[object]:
    """Hides corrections from `coverage` and other counters: they are no MACs of the model."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() == 0:
        return nullcontext()
    hidden: AbstractContextManager[object] = _disable_current_modes()
    return hidden


def _products_per_value(x: Tensor, w: Tensor) -> int:
    """Roughly, since it leaves out a convolution's stride."""
    return w.numel() // max(x.shape[1], 1) if w.dim() == 4 else w.shape[-2]


def _unpack(operand: Operand) -> tuple[Tensor, Tensor | None, Tensor | None, str]:
    values, format, scale, zero_point, codes = operand
    name = "" if format is None else format.name
    return values if codes is None else codes, scale, zero_point, name


def _quantisable(values: Tensor) -> Tensor:
    values = values.detach() if values.requires_grad else values
    return values.float() if values.dtype is torch.float64 else values


def _direct(operator: Any) -> Any:
    """The operator without its Python wrapper, which only Dynamo needs."""
    return operator if is_dynamo_compiling() else operator._op


def _call(operator: Any, *arguments: object) -> Any:
    try:
        return _direct(operator)(*arguments)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """Restores the type of this one error, which the stable ABI cannot carry."""
    if str(error).startswith("out of memory"):
        raise torch.OutOfMemoryError(str(error)) from None
