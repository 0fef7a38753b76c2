"""Putting multipliers into a model."""

import warnings
import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from approx_linear.arithmetic import ArithmeticLike, resolve
from approx_linear.arithmetic.spec import check_keywords
from approx_linear.models.assignment import Assignment, is_saved_assignment
from approx_linear.models.batches import unwrap
from approx_linear.models.classes import recipe_of
from approx_linear.models.norms import restore_behind
from approx_linear.models.sites import Kind, Site, Survey, survey
from approx_linear.models.surgery import Choice, assign
from approx_linear.nn.base import weight_rows
from approx_linear.nn.options import OPTIONS, without_weight_options
from approx_linear.nn.state import LayerState

Model = TypeVar("Model", bound=nn.Module)
Choices: TypeAlias = ArithmeticLike | Mapping[str, ArithmeticLike | None] | None

_UNCHANGED: Mapping[str, None] = MappingProxyType({})
_NAMES_IN_WARNING = 5
# Modules that cannot be converted, and that a warning has named or the user has mapped to None.
_known_exact: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def convert(
    model: Model, multiplier: Choices, *, attention: Choices = _UNCHANGED, **options: Any
) -> Model:
    """Puts multipliers into the model's products, in place, and returns the model.

    `multiplier` is for the linear and convolution layers, and `attention` for the two products of
    each attention. Either is one multiplier or Arithmetic, None for float, or a mapping from globs
    to those, in which the last match wins. A glob that names a module covers all that is inside it.
    What is not named stays as it is, except that `convert(model, None)` returns all to float.
    `multiplier` may also be the JSON of a saved `Assignment`, as a path or as loaded.

    The options are those of `ApproxLinear`, and go to every product that is given a multiplier,
    but those of weights not to attention. Parameters, hooks and calibrated ranges stay, and so do a
    layer's formats unless it is given an Arithmetic. So a second call only swaps multipliers. What
    `recover` did for the products that it names is undone.
    """
    root = unwrap(model)
    if multiplier is not None and is_saved_assignment(multiplier):
        multiplier = Assignment.load(multiplier)  # type: ignore[arg-type]
    if multiplier is None and attention is _UNCHANGED:
        attention = None
    found = survey(root)
    choices = _choose(found, multiplier, Kind.LAYER) | _choose(found, attention, Kind.ATTENTION)
    unsupported = {s: choices.pop(s) for s in list(choices) if s.kind is Kind.UNSUPPORTED}
    _check(choices, options)

    is_first = all(site.layer is None for site in found.sites)
    restore_behind(root, {site.layer for site in choices})
    assign(root, found, choices, options)
    left = [site for site, m in unsupported.items() if m is not None]
    left = [site for site in left if is_first or site.owner not in _known_exact]
    _known_exact.update(site.owner for site in unsupported)
    if left:
        warnings.warn(_describe_left(left), stacklevel=2)
    elif is_first and not found.sites and multiplier is not None:
        warnings.warn(f"{type(root).__name__} has no layer to convert", stacklevel=2)
    return model


def _choose(found: Survey, assignment: Choices, kind: Kind) -> dict[Site, Choice]:
    kinds = (kind, Kind.UNSUPPORTED) if kind is Kind.LAYER else (kind,)
    if not isinstance(assignment, Mapping):
        return dict.fromkeys([s for s in found.sites if s.kind in kinds], _resolve(assignment))

    choices: dict[Site, Choice] = {}
    for pattern, choice in assignment.items():
        if not isinstance(pattern, str):
            raise TypeError(f"a key is a {type(pattern).__name__}; use names or globs like 'fc*'")
        # Its full name reaches an attention product too, so one mapping can hold a whole model.
        matches = [
            site
            for site in found.matching(pattern)
            if site.kind in kinds or (site.kind is Kind.ATTENTION and pattern in site.names)
        ]
        if not matches:
            raise ValueError(_describe_miss(found, pattern, kind))
        if choice is not None and all(site.kind is Kind.UNSUPPORTED for site in matches):
            raise ValueError(
                f"{pattern!r} matches only {_describe(matches[0])}, which cannot be converted; "
                "leave it out, or map it to None"
            )
        choices |= dict.fromkeys(matches, _resolve(choice))
    return choices


def _resolve(choice: ArithmeticLike | None) -> Choice:
    return None if choice is None else resolve(choice)


def _check(choices: Mapping[Site, Choice], options: dict[str, Any]) -> None:
    """Raises whatever the conversion would, before anything has changed."""
    check_keywords("convert", options, tuple(name for name in OPTIONS if name != "multiplier"))
    for site, choice in choices.items():
        if choice is None:
            continue
        if isinstance(site.owner, LazyModuleMixin) and site.owner.has_uninitialized_params():
            raise ValueError(f"{_describe(site)} is lazy; run the model once before converting it")
        has_weight, layer = site.kind is Kind.LAYER, site.layer
        own = {"multiplier": choice, **(options if has_weight else without_weight_options(options))}
        try:
            if layer is None:
                rows = weight_rows(site.owner) if has_weight else None
                LayerState(1 if has_weight else 2).configured(own, rows)
            else:
                layer._configured(own)
        except ValueError as error:
            raise ValueError(f"in {_describe(site)}, {error}") from None


def _describe(site: Site) -> str:
    return f"{site.names[0] or 'the model'} ({recipe_of(site.owner).base.__name__})"


def listed(names: list[str]) -> str:
    """The first few names, for a warning."""
    more = len(names) - _NAMES_IN_WARNING
    return ", ".join(names[:_NAMES_IN_WARNING]) + (f" and {more} more" if more > 0 else "")


def _describe_left(sites: list[Site]) -> str:
    names = listed([_describe(site) for site in sites])
    return (
        f"these layers multiply but cannot be converted, and stay exact: {names}. "
        "approx_linear.coverage counts their MACs; map them to None to silence this warning"
    )


def _describe_miss(found: Survey, pattern: str, kind: Kind) -> str:
    what = "linear or convolution layer" if kind is Kind.LAYER else "attention product"
    if kind is Kind.LAYER and found.matching(pattern):
        return f"{pattern!r} matches only attention products; put it in attention="
    nearest = found.nearest(pattern, kind)
    hint = f"the nearest names are {', '.join(map(repr, nearest))}" if nearest else "there is none"
    return f"{pattern!r} matches no {what}; {hint}"
