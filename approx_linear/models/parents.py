"""Keeps torch's attention and encoder layers from skipping an approximate child.

They read their children's weights instead of calling them: `nn.MultiheadAttention` always, and the
encoder on its fused path.
"""

import gc
import warnings
import weakref

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from approx_linear.models.listing import Kind
from approx_linear.models.sites import products, survey
from approx_linear.models.surgery import add_children
from approx_linear.nn import ApproxModule, ApproxMultiheadAttention

# The attribute that lets each of these take a fused path.
_FUSED_SWITCHES = {
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}
_KEPT_SWITCH = "_approx_kept_switch"
# Those that do not show by their class that they belong to an attention layer.
_output_projections: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def converted_layers(model: nn.Module) -> dict[str, ApproxModule]:
    """The model's products by name, made sure to run even if they were put in by hand."""
    layers = products(model)
    if not layers:
        raise ValueError(
            f"this {type(model).__name__} has no converted layer; call approx_linear.convert first"
        )
    keep_unfused(model)
    return layers


def keep_unfused(model: nn.Module) -> None:
    """Turns torch's fused paths off around approximate layers, and back on where none is left."""
    for module in model.modules():
        for cls, switch in _FUSED_SWITCHES.items():
            if isinstance(module, cls):
                has_layers = any(isinstance(m, ApproxModule) for m in module.modules())
                _allow_fusing(module, switch, not has_layers)


def attention_around(layer: nn.Module) -> list[nn.Module]:
    """The float attention layers whose output projection this is. No module knows its parent."""
    if not isinstance(layer, NonDynamicallyQuantizableLinear) and layer not in _output_projections:
        return []
    return [
        module
        for module in gc.get_objects()
        if issubclass(type(module), nn.MultiheadAttention)
        and not isinstance(module, ApproxMultiheadAttention)
        and vars(module).get("_modules", {}).get("out_proj") is layer
    ]


def make_calling(attention: nn.Module) -> None:
    """Makes a float attention layer call its output projection. Its other products stay exact."""
    sites = [site for site in survey(attention).sites if site.owner is attention]
    if any(site.kind is Kind.UNSUPPORTED for site in sites):
        warnings.warn(
            f"{type(attention).__name__} never calls its out_proj, which so stays exact; use "
            "approx_linear.ApproxMultiheadAttention",
            stacklevel=2,
        )
    elif parts := [site for site in sites if site.role == "part"]:
        add_children(parts)


def mark_converted_alone(layer: nn.Module) -> None:
    """A hook on any of its children keeps an encoder layer off the fused path."""
    hooks = layer._forward_pre_hooks
    numbers = [number for number, hook in hooks.items() if hook is _be_called]
    if isinstance(layer, ApproxModule) and isinstance(layer, nn.Linear):
        if not numbers:
            layer.register_forward_pre_hook(_be_called)
    else:
        for number in numbers:
            del hooks[number]


def _be_called(layer: nn.Module, inputs: object) -> None:
    pass


def _allow_fusing(module: nn.Module, switch: str, is_allowed: bool) -> None:
    state = vars(module)
    if is_allowed and _KEPT_SWITCH in state:
        state[switch] = state.pop(_KEPT_SWITCH)
    elif not is_allowed and state.get(switch):
        state[_KEPT_SWITCH], state[switch] = state[switch], False


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs just before any module is given a child."""
    if isinstance(parent, nn.TransformerEncoderLayer) and isinstance(child, ApproxModule):
        _allow_fusing(parent, _FUSED_SWITCHES[nn.TransformerEncoderLayer], False)
        if _KEPT_SWITCH not in vars(parent):  # Its constructor has yet to set the switch.
            mark_converted_alone(child)
    if name != "out_proj" or child is None or not isinstance(parent, nn.MultiheadAttention):
        return
    if not isinstance(child, ApproxModule | NonDynamicallyQuantizableLinear):
        _output_projections.add(child)
    elif isinstance(child, ApproxModule) and not isinstance(parent, ApproxMultiheadAttention):
        parent._modules[name] = child
        make_calling(parent)


nn.modules.module.register_module_module_registration_hook(_on_registration)
