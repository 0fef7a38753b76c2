"""From the arguments of `convert` to the multiplier of each site."""

import fnmatch
import re
import warnings
from collections.abc import Mapping
from typing import TypeAlias

from torch import nn

from approx_linear.arithmetic import ArithmeticLike, resolve
from approx_linear.models.assignment import Assignment
from approx_linear.models.classes import recipe_of
from approx_linear.models.listing import Kind
from approx_linear.models.sites import Site, Survey, Unseen, is_expected
from approx_linear.models.surgery import Choice
from approx_linear.models.twins import TransposedLinear, twin_of

Choices: TypeAlias = ArithmeticLike | Mapping[str, ArithmeticLike | None] | None

_WHAT = {
    Kind.LAYER: "linear or convolution layer",
    Kind.ATTENTION: "attention product",
    Kind.MATMUL: "other product of two activations",
}
_OBSERVED_NAME = re.compile(r"(^|\.)(matmul_\d+|(qk|pv)_\d+|\w+_product(_\d+)?(\.\d+)?)$")
_OF_FORMAT_1 = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.MultiheadAttention)


def choose(found: Survey, given: Choices, kind: Kind) -> dict[Site, Choice]:
    """What the argument for one kind of site says."""
    kinds = (kind, Kind.UNSUPPORTED) if kind is Kind.LAYER else (kind,)
    if not isinstance(given, Mapping):
        sites = [site for site in (*found.sites, *found.unseen) if site.kind in kinds]
        return dict.fromkeys(sites, _resolve(given))

    choices: dict[Site, Choice] = {}
    patterns: dict[str, tuple[list[Site], Choice]] = {}
    last: dict[Site, str] = {}
    for pattern, value in given.items():
        if not isinstance(pattern, str):
            raise TypeError(f"a key is a {type(pattern).__name__}; use names or globs like 'fc*'")
        matches = [s for s in found.matching(pattern) if s.kind in kinds or _names(pattern, s)]
        expected = [site for site in matches if is_expected(site)]
        if not expected and not (value is None and (matches or _OBSERVED_NAME.search(pattern))):
            raise ValueError(_describe_miss(found, pattern, kind))
        if value is not None and all(site.kind is Kind.UNSUPPORTED for site in expected):
            raise ValueError(
                f"{pattern!r} matches only {describe(expected[0])}, which cannot be converted; "
                "leave it out, or map it to None"
            )
        if isinstance(given, Assignment) and given._is_format_1:
            matches = [site for site in matches if _is_in_format_1(site, pattern)]
        choice = _resolve(value)
        choices |= dict.fromkeys(matches, choice)
        last |= dict.fromkeys(matches, pattern)
        patterns[pattern] = [site for site in matches if not isinstance(site, Unseen)], choice
    _warn_of_hidden(patterns, last)
    return choices


def describe(site: Site) -> str:
    return f"{site.names[0] or 'the model'} ({recipe_of(site.owner).base.__name__})"


def _names(pattern: str, site: Site) -> bool:
    """Whether a pattern asks for a product of two activations, in whichever argument it stands."""
    if isinstance(site, Unseen) or site.kind not in (Kind.ATTENTION, Kind.MATMUL):
        return False
    if site.kind is Kind.MATMUL and "matmul" in pattern.rpartition(".")[2]:
        return any(fnmatch.fnmatchcase(name, pattern) for name in site.names)
    return pattern in site.names


def _is_in_format_1(site: Site, pattern: str) -> bool:
    """Its globs were written when no other layers could be converted."""
    if isinstance(site, Unseen) or site.role in ("weight", "experts"):
        return pattern in site.names and not isinstance(site, Unseen)
    twin = twin_of(recipe_of(site.owner).base)
    is_old = twin in (None, TransposedLinear) or isinstance(site.owner, _OF_FORMAT_1)
    return is_old or pattern in site.names


def _resolve(choice: ArithmeticLike | None) -> Choice:
    return None if choice is None else resolve(choice)


def _warn_of_hidden(patterns: dict[str, tuple[list[Site], Choice]], last: dict[Site, str]) -> None:
    """A name that stands before a wider glob has no effect."""
    for pattern, (sites, choice) in patterns.items():
        if not sites or any(last[site] == pattern for site in sites):
            continue
        later = last[sites[0]]
        is_wider = len({*patterns[later][0]}) > len({*sites})
        if is_wider and patterns[later][1] != choice:
            warnings.warn(
                f"{pattern!r} has no effect, since {later!r} comes later and the last match wins; "
                "put the wider glob first",
                stacklevel=4,
            )


def _describe_miss(found: Survey, pattern: str, kind: Kind) -> str:
    others = {site.kind for site in found.matching(pattern) if is_expected(site)}
    if kind is Kind.LAYER and Kind.ATTENTION in others:
        return f"{pattern!r} matches only attention products; put it in attention="
    if kind is not Kind.MATMUL and Kind.MATMUL in others:
        return f"{pattern!r} matches only other products of two activations; put it in matmul="
    if _OBSERVED_NAME.search(pattern.replace("*", "0")):
        return f"{pattern!r} matches no known site; pass example= for convert to find such sites"
    nearest = found.nearest(pattern, kind)
    hint = f"the nearest names are {', '.join(map(repr, nearest))}" if nearest else "there is none"
    return f"{pattern!r} matches no {_WHAT[kind]}; {hint}"
