"""Putting multipliers into a model."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from approx_linear.arithmetic.spec import check_keywords
from approx_linear.models import parents
from approx_linear.models.assignment import Assignment, is_saved_assignment
from approx_linear.models.batches import device_of, run_example, unwrap
from approx_linear.models.checkpoints import follow_checkpoints
from approx_linear.models.choices import Choices, choose, describe
from approx_linear.models.classes import recipe_of
from approx_linear.models.discovery import Discovery
from approx_linear.models.listing import Kind, awaited, listing_of
from approx_linear.models.norms import restore_behind
from approx_linear.models.quantised.scales import keep_scales, release
from approx_linear.models.routing import route
from approx_linear.models.sites import Site, Survey, Unseen, is_expected, products, survey
from approx_linear.models.snapshot import ATOMIC_FRAMES, atomically, evaluating
from approx_linear.models.surgery import (
    Choice,
    add_children,
    assign,
    configured,
    groups,
    remove_children,
)
from approx_linear.nn import ApproxModule
from approx_linear.nn.holder import weight_rows
from approx_linear.nn.observers import observe
from approx_linear.nn.options import OPTIONS, without_weight_options
from approx_linear.nn.state import LayerState

Model = TypeVar("Model", bound=nn.Module)

_UNCHANGED: Mapping[str, None] = MappingProxyType({})
_NAMES_IN_WARNING = 5
# Modules that cannot be converted, and that a warning has named or the user has mapped to None.
_known_exact: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def convert(
    model: Model,
    multiplier: Choices,
    *,
    attention: Choices = _UNCHANGED,
    matmul: Choices = _UNCHANGED,
    example: Any = None,
    **options: Any,
) -> Model:
    """Puts multipliers into the model's products, in place, and returns the model.

    `multiplier` is for the products with a weight, `attention` for `qk` and `pv`, and `matmul` for
    any other product of two activations. Each is one multiplier or Arithmetic, None for float, or a
    mapping from globs to those, in which the last match wins. A glob that names a module covers all
    that is inside it. What is not named stays as it is, except that `convert(model, None)` returns
    all to float. `multiplier` may also be the JSON of a saved `Assignment`, as a path or as loaded.

    `example` is the model's input, a tuple of its arguments or a dict of its keywords. The model
    runs on it once, which shows the products in its own code. `calibrate` shows them too.

    The options are those of `ApproxLinear`, and go to every product that is given a multiplier,
    but those of weights not to the others. Parameters, hooks and calibrated ranges stay, and so do
    a layer's formats unless it is given an Arithmetic. So a second call only swaps multipliers.
    What `recover` did for the products that it names is undone. In a model that is quantised
    already, a format that is left out is that of the model's own quantiser.
    """
    root = unwrap(model)
    check_keywords("convert", options, tuple(name for name in OPTIONS if name != "multiplier"))
    if multiplier is not None and is_saved_assignment(multiplier):
        multiplier = Assignment.load(multiplier)  # type: ignore[arg-type]
    if multiplier is None and attention is _UNCHANGED and matmul is _UNCHANGED:
        attention = matmul = None
    if multiplier is not None and (vars(root).get("_tp_size") or 1) > 1:
        raise NotImplementedError(
            "transformers has split this model by tensor parallelism, which approximate products "
            "do not support; load it without a tp_plan, and shard it with fully_shard"
        )
    around = parents.attention_around(root)

    def change() -> None:
        is_first = not products(root)
        if example is not None:
            _find_sites(root, example)
        found = survey(root)
        choices = choose(found, multiplier, Kind.LAYER)
        choices |= choose(found, attention, Kind.ATTENTION) | choose(found, matmul, Kind.MATMUL)
        apply_choices(root, found, choices, options, example, around)

        unsupported = {site: m for site, m in choices.items() if site.kind is Kind.UNSUPPORTED}
        left = [site for site, m in unsupported.items() if m is not None]
        left = [site for site in left if is_first or site.owner not in _known_exact]
        is_empty = not found.sites and not any(map(is_expected, found.unseen))
        if left:
            warnings.warn(_describe_left(left), stacklevel=2 + ATOMIC_FRAMES)
        elif is_first and is_empty and multiplier is not None:
            warnings.warn(
                f"{type(root).__name__} has no layer to convert", stacklevel=2 + ATOMIC_FRAMES
            )
        _known_exact.update(site.owner for site in unsupported)

    atomically(change, root, *around)
    return model


def apply_choices(
    model: nn.Module,
    found: Survey,
    choices: Mapping[Site, Choice],
    options: dict[str, Any],
    example: Any = None,
    around: Sequence[nn.Module] = (),
) -> None:
    """The work of `convert` on a surveyed model. After an error the caller must restore it.

    `around` are the float attention layers whose output projection the model is.
    """
    choices = {site: m for site, m in choices.items() if site.kind is not Kind.UNSUPPORTED}
    _check(choices, options)
    restore_behind(model, {site.layer for site in choices})
    release(model, [site.layer for site, choice in choices.items() if choice is None])
    assign(found, choices, options)
    for module in around if isinstance(model, ApproxModule) else ():
        parents.make_calling(module)
    parents.mark_converted_alone(model)
    _connect(model, found)
    _keep_scales(model, choices, example)


def adopt_sites(
    model: nn.Module, discovery: Discovery
) -> dict[ApproxModule, tuple[nn.Module, str]]:
    """Lists what a discovery saw, and gives each new site what earlier conversions meant for it.

    Returns the owner and the key of the site behind each of the discovery's stand-ins.
    """
    known = {(site.owner, site.key) for site in survey(model).sites}
    sites = discovery.settle()
    found = survey(model)
    for group in groups(found):
        owner = group[0].owner
        new = {site: _inherited(site) for site in group if (owner, site.key) not in known}
        if any(new.values()) or any(site.layer is not None for site in group):
            add_children(group)
        for site, state in new.items():
            if state is not None and site.layer is not None:
                options = {name: state.option(name) for name in ("gradient", "range_momentum")}
                site.layer.configure(
                    multiplier=state.settings.arithmetic, kernel=state.settings.kernel, **options
                )
        if _is_refuted(group):
            remove_children(group)
    _connect(model, found)
    return sites


def _inherited(site: Site) -> LayerState | None:
    """Until it was found, a call went through the layer of its weight, or the first qk or pv."""
    owner, routes = site.owner, recipe_of(site.owner).routes
    donor: nn.Module | None = owner if site.key.startswith("weight_product") else None
    if site.kind is Kind.ATTENTION and routes is not None and routes.products:
        donor = owner._modules.get(routes.products[site.role == "pv"])
    return donor._approx if isinstance(donor, ApproxModule) else awaited(owner).get(site.kind.value)


def _is_refuted(group: list[Site]) -> bool:
    """Whether the code suggested attention in a module whose products all have other sites."""
    owner = group[0].owner
    kinds = {entry.kind for entry in listing_of(owner).calls.values()}
    if group[0].role not in ("qk", "pv") or not listing_of(owner).has_run:
        return False
    is_left = Kind.MATMUL in kinds and Kind.MATMUL.value not in awaited(owner)
    return Kind.ATTENTION not in kinds and not is_left


def _find_sites(model: nn.Module, example: Any) -> None:
    discovery, device = Discovery(model), device_of(model)
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    layers = observe(products(model).values(), lambda *_: None, in_float=True)
    with torch.random.fork_rng(gpus), evaluating(model), layers, discovery.watching():
        run_example(model, example)
    adopt_sites(model, discovery)


def _connect(model: nn.Module, found: Survey) -> None:
    route(model, found)
    follow_checkpoints(model)
    parents.keep_unfused(model)


def _keep_scales(model: nn.Module, choices: Mapping[Site, Choice], example: Any) -> None:
    chosen = {site.names[0]: site.layer for site, m in choices.items() if m is not None}
    layers = {name or "the model": layer for name, layer in chosen.items() if layer is not None}
    if reasons := keep_scales(model, layers, example):
        parts = [f"{listed(names)} will {reason}" for reason, names in reasons.items()]
        warnings.warn(
            "these layers do not quantise as the model does, so even an exact multiplier changes "
            f"their outputs: {'; '.join(parts)}. State their formats, or map them to None, to "
            "silence this warning",
            stacklevel=4 + ATOMIC_FRAMES,
        )


def _check(choices: Mapping[Site, Choice], options: dict[str, Any]) -> None:
    """Raises what the conversion would, with the name of the site."""
    for site, choice in choices.items():
        if choice is None or isinstance(site, Unseen):
            continue
        if isinstance(site.owner, LazyModuleMixin) and site.owner.has_uninitialized_params():
            raise ValueError(f"{describe(site)} is lazy; run the model once before converting it")
        has_weight = site.kind is Kind.LAYER
        try:
            if site.layer is None:
                rows = weight_rows(site.owner) if has_weight and not site.key else None
                configured(site.kind, None, choice, options, rows)
            else:
                own = options if site.layer.activations == 1 else without_weight_options(options)
                site.layer._configured({"multiplier": choice, **own})
        except ValueError as error:
            raise ValueError(f"in {describe(site)}, {error}") from None


def listed(names: list[str]) -> str:
    """The first few names, for a warning."""
    more = len(names) - _NAMES_IN_WARNING
    return ", ".join(names[:_NAMES_IN_WARNING]) + (f" and {more} more" if more > 0 else "")


def _describe_left(sites: list[Site]) -> str:
    names = listed([describe(site) for site in sites])
    return (
        f"these layers multiply but cannot be converted, and stay exact: {names}. "
        "approx_linear.coverage counts their MACs; map them to None to silence this warning"
    )
