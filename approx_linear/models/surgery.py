"""Turns float modules into approximate ones and back, in place."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import nn

from approx_linear import multipliers
from approx_linear.arithmetic import Arithmetic
from approx_linear.models.batches import device_of
from approx_linear.models.classes import change_class, recipe_of
from approx_linear.models.listing import Kind, awaited, set_awaited
from approx_linear.models.quantised import graphs
from approx_linear.models.router import Routes
from approx_linear.models.sites import Site, Survey, attention_keys
from approx_linear.models.twins import has_own_forward
from approx_linear.multipliers import Multiplier
from approx_linear.nn import ApproxMatmul, ApproxModule, ApproxMultiheadAttention
from approx_linear.nn.options import without_weight_options
from approx_linear.nn.parameter import ApproxParameterProduct
from approx_linear.nn.state import LayerState
from approx_linear.nn.stored import BUFFERS

Choice: TypeAlias = Arithmetic | Multiplier | None

EXACT = multipliers.multiplier("exact")

_LAYER_STATE = vars(ApproxMatmul()).keys() - vars(nn.Module()).keys()
# Where a float module keeps the ranges of its products, by key, until they are converted again.
_KEPT_RANGES = "_approx_kept_ranges"


def assign(survey: Survey, choices: Mapping[Site, Choice], options: Mapping[str, Any]) -> None:
    """Gives each site its multiplier, or returns it to float for None."""
    for site in survey.sites:
        if not site.key and site in choices:
            _assign_layer(site.owner, choices[site], options)
    for sites in groups(survey):
        _assign_children(sites, choices, options)
    states: dict[tuple[object, ...], LayerState] = {}
    for site in survey.unseen:
        if site not in choices:
            continue
        choice, old = choices[site], awaited(site.owner).get(site.kind.value)
        key = (site.kind, old, id(choice))
        if choice is not None and key not in states:
            states[key] = configured(site.kind, old, choice, options, None)
        set_awaited(site.owner, site.kind, states.get(key))


def configured(
    kind: Kind, old: LayerState | None, choice: Choice, options: Mapping[str, Any], rows: int | None
) -> LayerState:
    """The state that a site would get. It raises what converting the site would."""
    has_weight = kind is Kind.LAYER
    own = options if has_weight else without_weight_options(options)
    state = LayerState(1 if has_weight else 2) if old is None else old
    return state.configured({"multiplier": choice, **own}, rows)


def groups(survey: Survey) -> list[list[Site]]:
    """The children of which a module has all or none. The float ones among them are exact."""
    found: dict[tuple[nn.Module, str], list[Site]] = {}
    for site in survey.sites:
        if site.key and site.kind is not Kind.UNSUPPORTED:
            is_joint = site.role in ("part", "node", "qk", "pv")
            group = site.kind.value if site.role != "part" else ""
            name = group if is_joint else site.key.partition(".")[0]
            found.setdefault((site.owner, name), []).append(site)
    return list(found.values())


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
    change_class(module, is_approximate=True, routes=recipe_of(module).routes or routes)
    module._init_approx()
    module.ranges = _take_ranges(module, "")


def _make_float(layer: ApproxModule) -> None:
    _keep_ranges(layer, {"": layer})
    change_class(layer, is_approximate=False)
    for name in BUFFERS:
        delattr(layer, name)
    for name in _LAYER_STATE:
        del vars(layer)[name]


def _keep_ranges(owner: nn.Module, layers: Mapping[str, Any]) -> None:
    if kept := {key: layer.ranges for key, layer in layers.items() if layer.ranges is not None}:
        vars(owner)[_KEPT_RANGES] = vars(owner).get(_KEPT_RANGES, {}) | kept


def _take_ranges(owner: nn.Module, key: str) -> Any:
    kept = dict(vars(owner).pop(_KEPT_RANGES, {}))
    ranges = kept.pop(key, None)
    if kept:
        vars(owner)[_KEPT_RANGES] = kept
    return ranges


def _assign_children(
    sites: list[Site], choices: Mapping[Site, Choice], options: Mapping[str, Any]
) -> None:
    owner = sites[0].owner
    is_needed = any(choices.get(site) is not None for site in sites) or (
        sites[0].role == "part" and is_approximate(owner._modules.get("out_proj"))
    )
    if not is_needed and all(site.layer is None for site in sites):
        return
    add_children(sites)
    for site in sites:
        if site in choices:
            _assign_layer(site.layer, choices[site], options)
    was_reset = not is_needed and any(site in choices for site in sites)
    if was_reset and not any(is_approximate(site.layer) for site in sites):
        remove_children(sites)


def is_approximate(layer: nn.Module | None) -> bool:
    """Whether it is a layer that multiplies otherwise than the unconverted model does."""
    return isinstance(layer, ApproxModule) and not layer._is_exact()


def add_children(sites: list[Site]) -> None:
    """Gives the owner of a group an exact layer for each site that has none."""
    owner: Any = sites[0].owner
    missing = [site for site in sites if site.layer is None]
    if missing and sites[0].role == "part":
        _add_parts(owner)
    elif missing and sites[0].role == "node":
        graphs.insert_layers(owner)
    elif missing:
        if sites[0].kind is Kind.ATTENTION:
            routes = recipe_of(owner).routes or Routes()
            change_class(owner, routes=routes._replace(products=attention_keys(owner)))
        for site in missing:
            _add_child(site)
    for site in missing:
        layer: Any = site.layer
        layer.ranges = _take_ranges(owner, site.key)


def _add_parts(owner: Any) -> None:
    out_proj = getattr(owner, "out_proj", None)
    is_float = isinstance(owner, nn.MultiheadAttention) and not isinstance(out_proj, ApproxModule)
    if is_float:  # Left to the parent, it would lose its class.
        _make_layer(out_proj)
    change_class(owner, is_approximate=True)
    owner._init_approx()
    if is_float:
        _make_float(owner.out_proj)


def _add_child(site: Site) -> None:
    owner, (first, _, rest) = site.owner, site.key.partition(".")
    layer: ApproxModule = (
        ApproxParameterProduct()
        if site.kind is Kind.LAYER
        else ApproxMatmul(role=site.role if site.kind is Kind.ATTENTION else None)
    )
    layer.to(device_of(owner)).train(owner.training)
    if rest and first not in owner._modules:
        owner.add_module(first, nn.ModuleList().train(owner.training))
    (owner.get_submodule(first) if rest else owner).add_module(rest or first, layer)


def remove_children(sites: list[Site]) -> None:
    owner = sites[0].owner
    if sites[0].role == "part" and not recipe_of(owner).is_approximate:
        return  # A class of the user's, with no float form.
    _keep_ranges(owner, {site.key: site.layer for site in sites if site.layer is not None})
    if sites[0].role == "node":
        graphs.remove_layers(owner)
        return
    for site in sites:
        owner._modules.pop(site.key.partition(".")[0], None)
    routes = recipe_of(owner).routes
    if sites[0].role == "part":
        for number, hook in list(owner._forward_pre_hooks.items()):
            if getattr(hook, "__module__", None) == ApproxMultiheadAttention.__module__:
                del owner._forward_pre_hooks[number]
        change_class(owner, is_approximate=False)
    elif routes is not None and not any(key in owner._modules for key in routes.products):
        change_class(owner, routes=routes._replace(products=()))
