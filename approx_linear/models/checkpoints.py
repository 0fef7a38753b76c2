"""What only a whole model can save and load: its sites, and which of its products were in float.

A product in float has no keys of its own, and a layer sees only the keys below it. So only the
model can tell such a checkpoint from a float one, which leaves every multiplier as it is.
docs/checkpoints.md has the format.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from approx_linear.models.classes import recipe_of
from approx_linear.models.listing import (
    AWAITED,
    LISTING,
    Entry,
    Kind,
    Listing,
    child_at,
    listing_of,
    set_awaited,
)
from approx_linear.models.packing import unpack
from approx_linear.models.parents import keep_unfused
from approx_linear.models.routing import route
from approx_linear.models.sites import registered_keys, survey
from approx_linear.models.surgery import EXACT, add_children, assign, groups
from approx_linear.multipliers.headers import read_header, write_header
from approx_linear.nn import ApproxModule, loading
from approx_linear.nn.checkpoint import KEY_PREFIX, padded
from approx_linear.nn.parameter import ApproxParameterProduct

Path: TypeAlias = tuple[str, ...]

CHECKPOINTED = "_checkpoint_wrapped_module"
"""The child of a `checkpoint_wrapper`."""

_HEADER = f"{KEY_PREFIX}header"
_SITES = f"{KEY_PREFIX}sites"
_VERSION = 2
_SITES_BYTES = 4096
_KEY = re.compile(r"\w+(\.\d+)?")
_KEY_COUNTS = {"weight": (0, 1), "qk": (1,), "pv": (1,), "matmul": (1,), "attention": (2,)}


class _Saved(NamedTuple):
    """A checkpoint, by the paths of modules."""

    layers: dict[Path, Tensor]
    """The header of each."""
    listings: dict[Path, Tensor]
    present: set[Path]
    """The modules that have any key at or below them."""


def follow_checkpoints(model: nn.Module) -> None:
    """Gives the model and its modules their hooks while they have a use for them."""
    is_plain_layer = isinstance(model, ApproxModule) and not (model._modules or _has_sites(model))
    _set_load_hook(model, _is_converted(model) and not is_plain_layer)
    _follow_modules(model)


def load_into_float(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Converts a float model as a checkpoint says. The state needs none of the parameters."""
    found = survey(model)
    saved = [s for s in found.sites if any(f"{name}.{_HEADER}" in state for name in s.names)]
    assign(found, {site: EXACT for site in saved if site.kind is not Kind.UNSUPPORTED}, {})
    route(model, found)
    _follow_modules(model)
    _set_load_hook(model, True)
    if unknown := model.load_state_dict(state, strict=False).unexpected_keys:
        names = sorted({key.rpartition(".")[0] for key in unknown})
        raise ValueError(
            f"the checkpoint has approximate products that this {type(model).__name__} lacks, "
            f"such as {names[0]!r}; load it with the class and the library version that saved it"
        )
    keep_unfused(model)


def _follow_modules(model: nn.Module) -> None:
    for module in model.modules():
        has_sites = _has_sites(module)
        numbers = [n for n, hook in module._state_dict_hooks.items() if hook is _save_sites]
        if has_sites and not numbers:
            module.register_state_dict_post_hook(_save_sites)
            vars(module)[_SITES] = None  # torch.distributed.checkpoint looks up each key.
        for number in () if has_sites else numbers:
            del module._state_dict_hooks[number]
            vars(module).pop(_SITES, None)
        if module is not model and has_sites:  # So that its part of a checkpoint loads alone.
            _set_load_hook(module, True)
        elif module is not model and _load_hooks(module) and not _is_converted(module):
            _set_load_hook(module, False)


def _is_converted(model: nn.Module) -> bool:
    return any(isinstance(m, ApproxModule) or AWAITED in vars(m) for m in model.modules())


def _has_sites(module: nn.Module) -> bool:
    """Whether it is routed, or has children that take the products of its weights."""
    return recipe_of(module).routes is not None or any(_children(module))


def _children(module: nn.Module) -> list[str]:
    keys = [key for entry in listing_of(module).calls.values() for key in entry.keys]
    return [key for key in keys if child_at(module, key) is not None]


def _load_hooks(module: nn.Module) -> list[int]:
    hooks = module._load_state_dict_pre_hooks.items()
    return [n for n, wrapped in hooks if getattr(wrapped, "hook", None) is _restore_floats]


def _set_load_hook(module: nn.Module, is_wanted: bool) -> None:
    numbers = _load_hooks(module)
    if is_wanted and not numbers:
        module.register_load_state_dict_pre_hook(_restore_floats)
    for number in () if is_wanted else numbers:
        del module._load_state_dict_pre_hooks[number]


def _save_sites(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Also a list that is still empty, so that calibrating adds no key."""
    listing = listing_of(module)
    calls = {name: entry._asdict() for name, entry in listing.calls.items()}
    header = write_header(_VERSION, {**listing._asdict(), "calls": calls})
    state[prefix + _SITES] = padded(header, _SITES_BYTES)


def _read_listing(header: Tensor) -> Listing:
    fields: Any = read_header(header, _VERSION, "the list of sites")
    try:
        calls = {
            name: Entry(entry["role"], tuple(entry["keys"]), bool(entry["is_swapped"]))
            for name, entry in fields["calls"].items()
        }
        for role, keys, _ in calls.values():
            is_counted = bool(keys) if role == "experts" else len(keys) in _KEY_COUNTS[role]
            if not is_counted or not all(map(_KEY.fullmatch, keys)):
                raise KeyError(keys)
        return Listing(calls, bool(fields["follows_weights"]), bool(fields["has_run"]))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the list of sites is damaged ({error!r}); save it again") from None


def _restore_floats(model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Makes the sites those of the checkpoint, and the products that it had in float exact."""
    try:
        unpack(state, prefix)
    except ValueError as error:
        rest[-1].append(str(error))
    keys = {_path(key.removeprefix(prefix)): key for key in state if key.startswith(prefix)}
    saved = _Saved(
        {key[:-1]: state[name] for key, name in keys.items() if key[-1] == _HEADER},
        {key[:-1]: state[name] for key, name in keys.items() if key[-1] == _SITES},
        {key[:count] for key in keys for count in range(len(key))},
    )
    state.pop(prefix + _SITES, None)  # Those further down are their own modules' to take.
    try:
        if saved.layers or saved.listings:
            loading.note_approximate(rest[-1])
            _load_sites(model, saved)
    except ValueError as error:
        rest[-1].append(f'in the keys "{prefix}*{_SITES}", {error}')
    for path, layer in _paths(model):
        if isinstance(layer, ApproxModule) and path not in saved.layers:
            # A product without parameters is in the checkpoint if the module around it is.
            has_parameters = next(layer.parameters(), None) is not None
            is_expert = isinstance(layer, ApproxParameterProduct) and "".join(path[-1:]).isdigit()
            around = path[:-2] if is_expert else path[:-1]
            if (path if has_parameters else around) in saved.present:
                loading.note_float(rest[-1], layer)


def _load_sites(model: nn.Module, saved: _Saved) -> None:
    paths = {module: path for path, module in reversed(_paths(model))}
    listings = {
        m: _read_listing(saved.listings[p]) for m, p in paths.items() if p in saved.listings
    }
    for module, path in paths.items():
        if path in saved.present and _children(module):
            listings.setdefault(module, Listing({}))
    changed = {m: new for m, new in listings.items() if new != listing_of(m)}
    missing = [
        key
        for module, listing in listings.items()
        for entry in listing.calls.values()
        for key in entry.keys
        if child_at(module, key) is None and (*paths[module], *key.split(".")) in saved.layers
    ]
    # What the checkpoint's model could not convert is not to be converted by a later calibration.
    outdated = [m for m, path in paths.items() if path in saved.present and AWAITED in vars(m)]
    outdated = outdated if outdated and _is_format_1(saved) else []
    if not (changed or missing or outdated):
        return

    for module in outdated:
        set_awaited(module, Kind.LAYER, None)
    for module, listing in changed.items():
        _relist(module, listing)
    found = survey(model)
    for group in groups(found):
        owner = group[0].owner
        is_saved = any((*paths[owner], *site.key.split(".")) in saved.layers for site in group)
        if is_saved and owner in listings and group[0].role != "part":
            add_children(group)
    route(model, found)
    _follow_modules(model)
    for module, path in paths.items():
        if module is not model and path in saved.listings:
            _set_load_hook(module, True)


def _relist(module: nn.Module, listing: Listing) -> None:
    """Removes the children that the new listing has no use for."""
    routes = recipe_of(module).routes
    kept = {key for entry in listing.calls.values() for key in entry.keys}
    kept |= {*(routes.products if routes else ()), *registered_keys(module)}
    for key in set(_children(module)) - kept:
        module._modules.pop(key.partition(".")[0], None)
    vars(module)[LISTING] = listing


def _is_format_1(saved: _Saved) -> bool:
    header = next(iter(saved.layers.values()), None)
    with suppress(ValueError):  # The layer reports a damaged header, under its own name.
        return header is not None and read_header(header, _VERSION, "")["version"] == 1
    return False


def _paths(model: nn.Module) -> list[tuple[Path, nn.Module]]:
    modules = model.named_modules(remove_duplicate=False)
    return [(_path(name), m) for name, m in modules if CHECKPOINTED not in m._modules]


def _path(name: str) -> Path:
    """Without torch's `checkpoint_wrapper`, which a key names only once its own hook has run."""
    return tuple(part for part in name.split(".") if part not in ("", CHECKPOINTED))
