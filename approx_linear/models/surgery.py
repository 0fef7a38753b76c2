"""Turns float modules into approximate ones and back, in place."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import fx, jit, nn

from approx_linear import multipliers
from approx_linear.arithmetic import Arithmetic
from approx_linear.models.batches import device_of
from approx_linear.models.checkpoints import follow_checkpoints
from approx_linear.models.classes import change_class, has_own_forward, recipe_of
from approx_linear.models.router import Routes
from approx_linear.models.sites import Site, Survey, products
from approx_linear.multipliers import Multiplier
from approx_linear.nn import ApproxMatmul, ApproxModule, ApproxMultiheadAttention
from approx_linear.nn.options import without_weight_options

Choice: TypeAlias = Arithmetic | Multiplier | None

EXACT = multipliers.multiplier("exact")

_LAYER_STATE = vars(ApproxMatmul()).keys() - vars(nn.Module()).keys()
# Where a float module keeps the ranges of its products, by key, until they are converted again.
_KEPT_RANGES = "_approx_kept_ranges"
# The attribute that lets each of these take a fused path, which would skip its children.
_FUSED_SWITCHES = {
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}
_KEPT_SWITCH = "_approx_kept_switch"
_KEEPS_ITS_CLASS = (ApproxModule, fx.GraphModule, jit.ScriptModule)


def assign(
    model: nn.Module,
    survey: Survey,
    choices: Mapping[Site, Choice],
    options: Mapping[str, Any],
) -> None:
    """Gives each site its multiplier, or returns it to float for None."""
    groups: dict[nn.Module, list[Site]] = {}
    for site in survey.sites:
        if site.key:
            groups.setdefault(site.owner, []).append(site)
        elif site in choices:
            _assign_layer(site.owner, choices[site], options)
    for owner, sites in groups.items():
        _assign_children(owner, sites, survey, choices, options)
    follow_checkpoints(model, _route(model, survey, in_attention=False, visited={}))
    keep_unfused(model)


def _assign_layer(module: Any, multiplier: Choice, options: Mapping[str, Any]) -> None:
    if multiplier is not None:
        if not isinstance(module, ApproxModule):
            _make_layer(module)
        own = options if module.activations == 1 else without_weight_options(options)
        module.configure(multiplier=multiplier, **own)
    elif recipe_of(module).is_approximate:
        _make_float(module)
    elif isinstance(module, ApproxModule):  # A class of the user's, with no float form.
        module._make_exact()


def _make_layer(module: Any) -> None:
    routes = Routes() if has_own_forward(recipe_of(module).base) else None
    change_class(module, is_approximate=True, routes=routes)
    module._init_approx()
    module.ranges = vars(module).pop(_KEPT_RANGES, {}).get("")


def _make_float(layer: ApproxModule) -> None:
    _keep_ranges(layer, {"": layer})
    change_class(layer, is_approximate=False, routes=None)
    del layer._ranges
    for name in _LAYER_STATE:
        del vars(layer)[name]


def _keep_ranges(owner: nn.Module, layers: Mapping[str, Any]) -> None:
    if kept := {key: layer.ranges for key, layer in layers.items() if layer.ranges is not None}:
        vars(owner)[_KEPT_RANGES] = kept


def _assign_children(
    owner: Any,
    sites: list[Site],
    survey: Survey,
    choices: Mapping[Site, Choice],
    options: Mapping[str, Any],
) -> None:
    """An attention module has all of its products or none. The float ones among them are exact."""
    keys = [site.key for site in sites]
    is_needed = any(choices.get(site) is not None for site in sites) or (
        isinstance(owner, nn.MultiheadAttention) and is_approximate(owner.out_proj)
    )
    if sites[0].layer is None:
        if not is_needed:
            return
        _add_children(owner, keys, survey)
    for site in sites:
        if site in choices:
            _assign_layer(site.layer, choices[site], options)
    was_reset = not is_needed and any(site in choices for site in sites)
    if was_reset and not any(is_approximate(site.layer) for site in sites):
        _remove_children(owner, keys)


def is_approximate(layer: nn.Module | None) -> bool:
    """Whether it is a layer that multiplies otherwise than the unconverted model does."""
    return isinstance(layer, ApproxModule) and not layer._is_exact()


def _add_children(owner: Any, keys: list[str], survey: Survey) -> None:
    if issubclass(type(owner), nn.MultiheadAttention):
        out_proj_is_float = not isinstance(owner.out_proj, ApproxModule)
        if out_proj_is_float:  # Left to the parent, it would lose its class.
            _make_layer(owner.out_proj)
        change_class(owner, is_approximate=True)
        owner._init_approx()
        if out_proj_is_float:
            _make_float(owner.out_proj)
    else:
        for key, role in zip(keys, ("qk", "pv"), strict=True):
            layer = ApproxMatmul(role=role)
            owner.add_module(key, layer.to(device_of(owner)).train(owner.training))
        change_class(owner, routes=Routes(tuple(keys), not survey.calls[owner].softmax))
    for key, ranges in vars(owner).pop(_KEPT_RANGES, {}).items():
        getattr(owner, key).ranges = ranges


def _remove_children(owner: nn.Module, keys: list[str]) -> None:
    if isinstance(owner, ApproxMultiheadAttention):
        if not recipe_of(owner).is_approximate:  # A class of the user's, with no float form.
            return
        for number, hook in list(owner._forward_pre_hooks.items()):
            if getattr(hook, "__module__", None) == ApproxMultiheadAttention.__module__:
                del owner._forward_pre_hooks[number]
    _keep_ranges(owner, {key: owner._modules.pop(key) for key in keys})
    change_class(owner, is_approximate=False, routes=None)


def _route(
    module: nn.Module, survey: Survey, in_attention: bool, visited: dict[nn.Module, bool]
) -> bool:
    """Makes every module reach the layers below it, and tells whether there are any."""
    if module in visited:
        return visited[module]
    routes = recipe_of(module).routes
    is_attention = routes is not None and bool(routes.products)
    below = [_route(c, survey, in_attention or is_attention, visited) for c in module.children()]
    has_layers = visited[module] = isinstance(module, ApproxModule) or any(below)

    own = survey.calls.get(module)
    if own is not None and not is_attention and not isinstance(module, _KEEPS_ITS_CLASS):
        # An empty route keeps a module's matrix products from an attention module around it.
        is_routed = (own.weighted and has_layers) or (own.matmul and in_attention)
        change_class(module, routes=Routes() if is_routed else None)
    return has_layers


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


def _allow_fusing(module: nn.Module, switch: str, is_allowed: bool) -> None:
    state = vars(module)
    if is_allowed and _KEPT_SWITCH in state:
        state[switch] = state.pop(_KEPT_SWITCH)
    elif not is_allowed and state.get(switch):
        state[_KEPT_SWITCH], state[switch] = state[switch], False
