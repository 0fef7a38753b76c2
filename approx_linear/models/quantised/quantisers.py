"""Knows each library's quantisers by the names of their classes, and reads their numbers."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from approx_linear.arithmetic import Format
from approx_linear.formats.codes import MAX_BITS, MIN_BITS, code_range
from approx_linear.models.snapshot import evaluating
from approx_linear.nn.intercept import current_interceptor, unintercepted

_FAKE = {"torch.FakeQuantizeBase", "torchao.FakeQuantizeBase"}
_LEARNT = {"torch._LearnableFakeQuantize", "torchao.LearnableFakeQuantize"}
_BY_BLOCKS = {"torchao.FakeQuantizerBase", "torchao.AffineFakeQuantize"}
_PROXY = "brevitas.QuantProxyFromInjector"
_INTEGER_PROXIES = {
    f"brevitas.{kind}QuantProxyFromInjector" for kind in ("Act", "Weight", "Trunc", "Clamp")
}
# The children that hold a layer's quantisers, in the order in which they run.
_OF_INPUT = ("input_quant", "activation_fake_quantizer")
_OF_WEIGHT = ("weight_quant", "weight_fake_quant", "weight_fake_quantizer")
_OF_OUTPUT = ("act_quant", "trunc_quant", "output_quant")


class Grid(NamedTuple):
    """The values `scale * (code - zero_point)` for the codes from `low` to `high`."""

    scale: Tensor
    zero_point: Tensor
    low: int
    high: int
    axis: int | None = None
    """Along which the scales differ, if there are several."""

    def format(self, row_axis: int | None, groups: int = 1) -> Format:
        """For an operand whose rows lie along an axis, once for each of so many groups."""
        scale, zero_point = self.scale.flatten(), self.zero_point.flatten()
        if max(len(scale), len(zero_point)) > 1:
            if row_axis is None or self.axis != row_axis:
                raise ValueError("its scales are neither one, nor one for each output channel")
            scale, zero_point = (
                t.repeat(groups) for t in torch.broadcast_tensors(scale, zero_point)
            )
        signed = self.low < 0
        for bits in range(MIN_BITS, MAX_BITS + 1):
            least, greatest = code_range(bits, signed)
            if least <= self.low and self.high <= greatest:
                return Format(
                    f"{'' if signed else 'u'}int{bits}", scale=scale, zero_point=zero_point
                )
        raise ValueError(f"its codes have more than {MAX_BITS} bits")


Quantiser: TypeAlias = nn.Module | Grid | str
"""A module, whose numbers may change; or fixed numbers; or why no format describes it."""


def is_quantiser(module: nn.Module | None) -> bool:
    lineage = _lineage(module)
    if _PROXY in lineage:  # A Brevitas layer has its proxies even where it does not quantise.
        return bool(getattr(module, "is_quant_enabled", False))
    return not lineage.isdisjoint(_FAKE | _BY_BLOCKS)


def is_recurrent(module: nn.Module) -> bool:
    """Brevitas's own RNN and LSTM, whose cells are handed their weights as arguments."""
    return "brevitas.QuantRecurrentStackBase" in _lineage(module)


def holds_codes(layer: nn.Module) -> bool:
    """Whether torchao's `quantize_` has replaced its weight by a tensor with kernels of its own."""
    return "torchao.TorchAOBaseTensor" in _lineage(layer._parameters.get("weight"))


def is_reference(layer: nn.Module) -> bool:
    """A layer from `convert_to_reference_fx`, which has scales but no quantisers any more."""
    return "torch.ReferenceQuantizedModule" in _lineage(layer)


def input_quantiser(layer: nn.Module) -> nn.Module | None:
    return _last(layer, _OF_INPUT)


def weight_quantiser(layer: nn.Module) -> nn.Module | None:
    return _last(layer, _OF_WEIGHT)


def output_quantiser(layer: nn.Module) -> nn.Module | None:
    """That of a Brevitas layer. torch runs its own in a hook."""
    return _last(layer, _OF_OUTPUT)


def values_of(output: Any) -> Any:
    """The tensor within Brevitas's QuantTensor."""
    return output.value if "brevitas.QuantTensor" in _lineage(output) else output


def keep_origin(quantiser: nn.Module, inputs: Any, output: object) -> None:
    """A forward hook. A mode loses a weight in Brevitas's autograd Functions and TorchScript."""
    if (interceptor := current_interceptor()) is not None:
        unintercepted(interceptor.derive, inputs[0], values_of(output))


def grid_of(quantiser: Quantiser, output: Any = None, weight: Tensor | None = None) -> Grid | None:
    """The grid of the quantiser's latest `output`, or of its next. A ValueError says why not.

    It is None while the quantiser is switched off, or if only an output would tell.
    """
    if isinstance(quantiser, str):
        raise ValueError(quantiser)
    if isinstance(quantiser, Grid):
        return quantiser
    lineage = _lineage(quantiser)
    if lineage & _FAKE and not lineage & _BY_BLOCKS:
        return _of_fake_quantize(quantiser, is_learnt=bool(lineage & _LEARNT))
    if not lineage & _INTEGER_PROXIES:
        raise ValueError(f"its {type(quantiser).__name__} is no plain integer quantiser")
    return _of_quant_tensor(_probe(quantiser, weight) if output is None else output)


def _of_fake_quantize(module: Any, is_learnt: bool) -> Grid | None:
    if not module.fake_quant_enabled[0]:
        return None
    low, high = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    zero_point = module.zero_point
    if is_learnt:
        low, high = module.quant_min, module.quant_max
        zero_point = zero_point.round().clamp(low, high)
    return Grid(module.scale.detach(), zero_point.detach(), low, high, module.ch_axis)


def _probe(proxy: Any, weight: Tensor | None) -> Any:
    """A proxy tells its numbers only with an output. Some have none for a made-up input."""
    lineage = _lineage(proxy)
    if weight is None:
        is_static = "brevitas.DynamicActQuantProxyFromInjector" not in lineage
        if not is_static or "brevitas.ActQuantProxyFromInjector" not in lineage:
            return None
    elif proxy.requires_quant_input:
        return None
    with evaluating(proxy):
        return proxy.forward(proxy._zero_hw_sentinel() if weight is None else weight)


def _of_quant_tensor(output: Any) -> Grid | None:
    if values_of(output) is output:
        return None
    scale, zero_point = torch.broadcast_tensors(output.scale.detach(), output.zero_point.detach())
    axes = [axis for axis, length in enumerate(scale.shape) if length > 1]
    axis = axes[0] + output.value.dim() - scale.dim() if len(axes) == 1 else None
    bits = max(MIN_BITS, math.ceil(output.bit_width.max().item()))  # A binary value is 1 or -1.
    return Grid(scale, zero_point, *code_range(bits, bool(output.signed)), axis)


def _last(layer: nn.Module, names: tuple[str, ...]) -> nn.Module | None:
    children = [layer._modules.get(name) for name in reversed(names)]
    return next((child for child in children if is_quantiser(child)), None)


def _lineage(value: object) -> frozenset[str]:
    """Its classes, each as its top package and its name."""
    cls: type = type(value)
    return _names_of_bases(cls)


@functools.cache
def _names_of_bases(cls: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
