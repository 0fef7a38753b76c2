"""What keeps a layer from fusing, in words for the user."""

from torch import nn

from approx_linear.models.fusion.modules import can_be_skipped
from approx_linear.models.twins import TransposedLinear
from approx_linear.nn import ApproxConv1d, ApproxConv2d, ApproxLinear, ApproxModule
from approx_linear.nn.attention import ApproxProjection

_AXES: dict[type, int] = {
    **dict.fromkeys((ApproxLinear, ApproxProjection, TransposedLinear), 0),
    ApproxConv1d: 1,
    ApproxConv2d: 2,
}
# Anything else that an arithmetic or a format may state keeps its layer from fusing.
_FIELDS = {"input_format", "weight_format"}
_PARAMETERS = {"asymmetric", "per", "scale", "zero_point"}


def can_be_fused(layer: nn.Module) -> bool:
    return isinstance(layer, ApproxModule) and not obstacles_of(layer)


def obstacles_of(layer: ApproxModule) -> list[str]:
    """Each completes "it ..."."""
    if axes_of(layer) is None:
        return ["is no plain Linear, Conv1d or Conv2d"]
    arithmetic, codes = layer._approx.effective.arithmetic, layer._approx.weight_codes
    formats = arithmetic.formats
    if formats is None:
        return ["multiplies floats"]
    if arithmetic._is_blocked:
        return ["has block scales or a scaled float format"]
    stated = arithmetic._stated().keys() - _FIELDS
    stated |= {name for format in formats for name in format._parameters().keys() - _PARAMETERS}
    is_per_tensor = formats[0].per == "tensor"
    found = {
        **{f"has its {name} set": True for name in sorted(stated)},
        "has a scale for each token": not is_per_tensor,
        "has no stored range, which approx_linear.calibrate would give it": (
            is_per_tensor and formats[0]._given is None and layer.ranges is None
        ),
        "has a weight that is not frozen, as when it is parametrised, sharded or offloaded": (
            codes is None or codes.source is not layer._own_weight()
        ),
        "pads with other values than zeros": getattr(layer, "padding_mode", "zeros") != "zeros",
        "has hooks or a forward of its own": not can_be_skipped(layer),
    }
    return [obstacle for obstacle, applies in found.items() if applies]


def axes_of(layer: nn.Module) -> int | None:
    """None for another kind of layer, or for a subclass that computes in its own way."""
    for cls, axes in _AXES.items():
        methods = ("forward", "_conv_forward")
        is_same = (getattr(type(layer), m, None) is getattr(cls, m, None) for m in methods)
        if isinstance(layer, cls) and all(is_same):
            return axes
    return None
