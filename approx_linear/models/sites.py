"""The places in a model where a multiplier can go, and the globs that name them."""

import difflib
import fnmatch
import functools
import re
from dataclasses import dataclass, field

from torch import fx, jit, nn

from approx_linear.models.batches import unwrap
from approx_linear.models.classes import hides_forward, recipe_of
from approx_linear.models.listing import Entry, Kind, child_at, listing_of, weight_call, weight_key
from approx_linear.models.quantised import graphs
from approx_linear.models.quantised.quantisers import holds_codes, is_recurrent
from approx_linear.models.source import Calls, calls
from approx_linear.models.twins import product_keys, registration_of, twin_of
from approx_linear.nn import ApproxModule

# The implementations of attention in Hugging Face's models that call torch's own products.
_PLAIN_ATTENTION = (None, "eager", "sdpa")
_KEEPS_ITS_CLASS = (fx.GraphModule, jit.ScriptModule)
# Another child would change what these compute.
_SEALED = (nn.Sequential, nn.ModuleList, nn.ModuleDict, *_KEEPS_ITS_CLASS)


@dataclass(eq=False)
class Site:
    """One product: that of `owner` itself, or of its child `key`, which may not exist yet."""

    names: list[str]
    """Several, if the module is registered more than once."""
    kind: Kind
    owner: nn.Module
    key: str = ""
    role: str = ""
    """That of an `Entry`, "part" in a layer with several products, or "node" in a graph."""

    @property
    def layer(self) -> ApproxModule | None:
        module = child_at(self.owner, self.key) if self.key else self.owner
        return module if isinstance(module, ApproxModule) else None


@dataclass(eq=False)
class Unseen(Site):
    """Stands for all sites of one kind that a later run may show in `owner`."""

    is_likely: bool = False
    """Whether the code suggests that there are any."""

    @property
    def layer(self) -> None:
        return None


@dataclass
class Survey:
    """A model's sites, and what each of its modules computes in its own code."""

    sites: list[Site] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)
    calls: dict[nn.Module, Calls] = field(default_factory=dict)
    _by_name: dict[str, list[Site]] = field(default_factory=dict)
    """The sites at and below each name."""

    def add(self, site: Site) -> None:
        if isinstance(site, Unseen):
            self.unseen.append(site)
        else:
            self.sites.append(site)
        for name in site.names:
            parts = name.split(".")
            for count in range(1, len(parts) + 1):
                self._by_name.setdefault(".".join(parts[:count]), []).append(site)

    def matching(self, pattern: str) -> list[Site]:
        """The sites that a glob names, or that lie inside a module that it names."""
        if pattern in self._by_name:
            return self._by_name[pattern]
        matches = re.compile(fnmatch.translate(pattern)).match
        return [site for name, sites in self._by_name.items() if matches(name) for site in sites]

    def nearest(self, pattern: str, kind: Kind) -> list[str]:
        names = [
            name
            for name, sites in self._by_name.items()
            if any(site.kind is kind and is_expected(site) for site in sites)
        ]
        stem = pattern.strip("*.")
        containing = [name for name in names if stem in name]
        return containing[:3] or difflib.get_close_matches(stem, names, cutoff=0)


def is_expected(site: Site) -> bool:
    return not isinstance(site, Unseen) or site.is_likely


def survey(model: nn.Module) -> Survey:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)

    found = Survey()
    added: set[nn.Module | None] = set()  # Children that are sites of their parent.
    lent: set[nn.Module] = set()  # Children whose parameters their parent may multiply by.
    for module, prefixes in names.items():
        if module in added or "parametrizations" in prefixes[0].split("."):
            continue
        for kind, key, role in _places(module, found.calls):
            full = [".".join(filter(None, (prefix, key))) for prefix in prefixes]
            found.add(Site(full, kind, module, key, role))
            added.update((child_at(module, key), child_at(module, key.partition(".")[0])))
        if (own := found.calls.get(module)) is not None:
            lent.update(module.children() if own.weighted else ())
            for kind, is_likely in _unseen(module, own, module in lent).items():
                found.add(Unseen(prefixes, kind, module, is_likely=is_likely))
    return found


def _places(module: nn.Module, known: dict[nn.Module, Calls]) -> list[tuple[Kind, str, str]]:
    base = recipe_of(module).base
    twin = twin_of(base)
    if twin is not None and (_would_clash(module, twin) or holds_codes(module)):
        return [(Kind.UNSUPPORTED, "", "")]
    own = calls(module, base)
    if parts := product_keys(module):
        if own.unsupported:  # A subclass whose forward would never call its products.
            return [(Kind.UNSUPPORTED, "", "")]
        kinds = {"qk": Kind.ATTENTION, "pv": Kind.ATTENTION}
        return [(kinds.get(key, Kind.LAYER), key, "part") for key in parts] + _listed(module, own)

    known[module] = own
    places = []
    if isinstance(module, ApproxModule) or twin is not None:
        has_weight = getattr(module, "activations", 1) == 1 or twin is not None
        places.append((Kind.LAYER if has_weight else Kind.ATTENTION, "", ""))
    elif _leaves_products(module, own):
        places.append((Kind.UNSUPPORTED, "", ""))
    places += [(Kind.LAYER, key, "node") for key in graphs.product_nodes(module)]
    places += [(Kind.UNSUPPORTED, key, "node") for key in graphs.nodes_without_layer(module)]
    return places + _listed(module, own)


def _listed(module: nn.Module, own: Calls) -> list[tuple[Kind, str, str]]:
    """The sites in children of the module that `convert` adds."""
    listing, routes = listing_of(module), recipe_of(module).routes
    roles: dict[str, tuple[Kind, str]] = {}
    is_read = own.attention and not listing.has_run and twin_of(recipe_of(module).base) is None
    entries = [*entries_of(module).values()]
    has_attention = any(entry.kind is Kind.ATTENTION for entry in entries)
    if (routes and routes.products) or (is_read and not has_attention and takes_children(module)):
        entries.insert(0, Entry("attention", attention_keys(module)))
    for entry in entries:
        for index, key in enumerate(entry.keys):
            roles[key] = (
                entry.kind,
                ("qk", "pv")[index] if entry.role == "attention" else entry.role,
            )
    if routes and routes.products:  # Of the first two, only those that it has.
        absent = [key for key in routes.products if key not in module._modules]
        listed = {key for entry in entries[1:] for key in entry.keys}
        roles = {key: role for key, role in roles.items() if key in listed or key not in absent}
    return [(kind, key, role) for key, (kind, role) in roles.items()]


def entries_of(module: nn.Module) -> dict[str, Entry]:
    """Those of its listing, and one for each weight that was registered with its class."""
    registration = registration_of(recipe_of(module).base)
    names = () if registration is None else registration.weights
    for name in names:
        if not hasattr(module, name):
            raise ValueError(
                f"{type(module).__name__} was registered with the weight {name!r}, which it "
                f"lacks; name one of {list(module._parameters)}"
            )
    registered = {weight_call(name): Entry("weight", (weight_key(name),)) for name in names}
    return registered | listing_of(module).calls


def registered_keys(module: nn.Module) -> list[str]:
    registration = registration_of(recipe_of(module).base)
    return [] if registration is None else [weight_key(name) for name in registration.weights]


def _unseen(module: nn.Module, own: Calls, is_lent: bool) -> dict[Kind, bool]:
    """The kinds of site that a run may show, and whether the code suggests each."""
    if not takes_children(module):
        return {}
    base, has_run = recipe_of(module).base, listing_of(module).has_run
    is_layer = isinstance(module, ApproxModule) or twin_of(base) is not None
    multiplies = (own.weighted or own.matmul) and not has_run
    found = {}
    names = [name for name, p in module._parameters.items() if p is not None]
    if (parametrised := module._modules.get("parametrizations")) is not None:
        names += parametrised._modules
    if is_layer:
        names = [name for name in names if not name.startswith(("weight", "bias"))]
    if names and (own.matmul or own.weighted or has_matrices(module)):
        found[Kind.LAYER] = multiplies or is_lent
    if own.is_users:
        found[Kind.ATTENTION], found[Kind.MATMUL] = False, own.matmul and not has_run
    return found


def has_matrices(module: nn.Module) -> bool:
    tensors = [p for p in module._parameters.values() if p is not None]
    is_parametrised = "parametrizations" in module._modules
    return is_parametrised or any(nn.parameter.is_lazy(p) or p.dim() > 1 for p in tensors)


def attention_keys(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's first `qk` and `pv`."""
    routes = recipe_of(module).routes
    if routes is not None and routes.products:
        return routes.products
    return tuple(f"approx_{key}" if hasattr(module, key) else key for key in ("qk", "pv"))


def can_be_routed(module: nn.Module) -> bool:
    return not isinstance(module, _KEEPS_ITS_CLASS) and not product_keys(module)


def takes_children(module: nn.Module) -> bool:
    return not isinstance(module, _SEALED)


def _leaves_products(module: nn.Module, own: Calls) -> bool:
    """Whether a module that is no layer multiplies in a way that no conversion reaches."""
    if is_recurrent(module):
        return not any(listing_of(part).calls for part in module.modules())
    if own.attention:
        kernel = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if kernel not in _PLAIN_ATTENTION or not takes_children(module):
            return True
    multiplies = own.weighted or own.matmul or isinstance(module, jit.ScriptModule)
    # torch's quantised layers.
    is_packed = hasattr(module, "_packed_params") or hasattr(module, "_all_weight_values")
    is_sealed = multiplies and not takes_children(module) and has_matrices(module)
    return own.unsupported or is_sealed or (is_packed and hasattr(module, "weight"))


def _would_clash(module: nn.Module, twin: type) -> bool:
    """Whether the module has attributes that its twin would hide, or hides its twin's forward."""
    if isinstance(module, twin):
        return False
    taken = {*vars(module), *module._parameters, *module._buffers, *module._modules}
    return hides_forward(module) or bool(taken & {*product_keys(module), *_added_attributes(twin)})


@functools.cache
def _added_attributes(twin: type) -> set[str]:
    original = next(cls for cls in twin.__mro__ if cls.__module__.startswith("torch."))
    return {*dir(twin)} - {*dir(original)}


def product_names(model: nn.Module, *, attention: bool = True) -> list[str]:
    """The name of every known site, converted or not, in module order.

    Without `attention`, it leaves out all products of two activations.
    """
    kinds = (Kind.LAYER, Kind.ATTENTION, Kind.MATMUL) if attention else (Kind.LAYER,)
    return [site.names[0] for site in survey(unwrap(model)).sites if site.kind in kinds]


def products(model: nn.Module) -> dict[str, ApproxModule]:
    """The layer behind each converted product, by the name that `convert` knows it by."""
    return {name: m for name, m in unwrap(model).named_modules() if isinstance(m, ApproxModule)}
