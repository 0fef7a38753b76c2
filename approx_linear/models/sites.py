"""The places in a model where a multiplier can go, and the globs that name them."""

import difflib
import enum
import fnmatch
import re
from dataclasses import dataclass, field

from torch import fx, jit, nn

from approx_linear.models.batches import unwrap
from approx_linear.models.classes import recipe_of, twin_of
from approx_linear.models.source import Calls, calls
from approx_linear.nn import ApproxModule, ApproxMultiheadAttention

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
ATTENTION_PRODUCTS = ("qk", "pv")

_UNSUPPORTED = (
    nn.Bilinear,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.RNNBase,
    nn.RNNCellBase,
)
# The implementations of attention in Hugging Face's models that call torch's own products.
_PLAIN_ATTENTION = (None, "eager", "sdpa")
_LAYER_ATTRIBUTES = frozenset(dir(ApproxModule)) - frozenset(dir(nn.Module))
_ATTENTION_ATTRIBUTES = {*dir(ApproxMultiheadAttention)} - {*dir(nn.MultiheadAttention)}
# Another child would change what these compute, or their class cannot be replaced.
_SEALED = (nn.Sequential, nn.ModuleList, nn.ModuleDict, fx.GraphModule, jit.ScriptModule)


class Kind(enum.Enum):
    LAYER = enum.auto()
    ATTENTION = enum.auto()
    UNSUPPORTED = enum.auto()


@dataclass(eq=False)
class Site:
    """One product: that of `owner` itself, or of its child `key`, which may not exist yet."""

    names: list[str]
    """Several, if the module is registered more than once."""
    kind: Kind
    owner: nn.Module
    key: str = ""

    @property
    def layer(self) -> ApproxModule | None:
        module = self.owner._modules.get(self.key) if self.key else self.owner
        return module if isinstance(module, ApproxModule) else None


@dataclass
class Survey:
    """A model's sites, and what each of its modules computes in its own code."""

    sites: list[Site] = field(default_factory=list)
    calls: dict[nn.Module, Calls] = field(default_factory=dict)
    _by_name: dict[str, list[Site]] = field(default_factory=dict)
    """The sites at and below each name."""

    def add(self, prefixes: list[str], kind: Kind, owner: nn.Module, key: str = "") -> None:
        names = [".".join(filter(None, (prefix, key))) for prefix in prefixes]
        site = Site(names, kind, owner, key)
        self.sites.append(site)
        for name in names:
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
        names = [n for n, sites in self._by_name.items() if any(s.kind is kind for s in sites)]
        stem = pattern.strip("*.")
        containing = [name for name in names if stem in name]
        return containing[:3] or difflib.get_close_matches(stem, names, cutoff=0)


def survey(model: nn.Module) -> Survey:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)

    found = Survey()
    added: set[nn.Module | None] = set()  # Children that are sites of their parent.
    for module, prefixes in names.items():
        for kind, key in [] if module in added else _places(module, found.calls):
            found.add(prefixes, kind, module, key)
            added.add(module._modules.get(key))
        own = found.calls.get(module)
        if own is not None and own.weighted and not own.attention:
            # As an output layer, `F.linear(x, self.embedding.weight)` has no layer to go through.
            for child in module.children():
                if isinstance(child, nn.Embedding):
                    found.add(names[child], Kind.UNSUPPORTED, child)
    return found


def _places(module: nn.Module, known: dict[nn.Module, Calls]) -> list[tuple[Kind, str]]:
    base, _, routes = recipe_of(module)
    if isinstance(module, ApproxModule):
        return [(Kind.LAYER if module.activations == 1 else Kind.ATTENTION, "")]
    twin = twin_of(base)
    if isinstance(module, _UNSUPPORTED) or (twin is not None and _would_clash(module)):
        return [(Kind.UNSUPPORTED, "")]
    own = calls(module, base)
    if twin is ApproxMultiheadAttention:
        if own.unsupported:  # A subclass whose forward would never call the projections.
            return [(Kind.UNSUPPORTED, "")]
        projections = [(Kind.LAYER, key) for key in PROJECTIONS]
        return projections + [(Kind.ATTENTION, key) for key in ATTENTION_PRODUCTS]

    known[module] = own
    if twin is not None:
        return [(Kind.LAYER, "")]
    places = [(Kind.UNSUPPORTED, "")] if _leaves_products(module, own) else []
    if own.attention and _takes_children(module):
        free = [f"approx_{key}" if hasattr(module, key) else key for key in ATTENTION_PRODUCTS]
        keys = routes.products if routes is not None and routes.products else free
        places += [(Kind.ATTENTION, key) for key in keys]
    return places


def _takes_children(module: nn.Module) -> bool:
    return not isinstance(module, _SEALED) and "forward" not in vars(module)


def _leaves_products(module: nn.Module, own: Calls) -> bool:
    """Whether a module that is no layer multiplies in a way that no conversion reaches."""
    weights = [name for name, p in module._parameters.items() if p is not None and p.dim() > 1]
    if own.attention:  # Its other parameters tend to be tables of positions, which are added.
        kernel = getattr(getattr(module, "config", None), "_attn_implementation", None)
        projects = any(name.endswith("weight") or name in ("q", "k", "v") for name in weights)
        return projects or kernel not in _PLAIN_ATTENTION or not _takes_children(module)
    multiplies = own.weighted or own.matmul or isinstance(module, jit.ScriptModule)
    return own.unsupported or (multiplies and bool(weights))


def _would_clash(module: nn.Module) -> bool:
    """Whether the module has attributes that its twin would hide, or hides its twin's forward."""
    if isinstance(module, ApproxMultiheadAttention):
        return False
    taken = {*vars(module), *module._parameters, *module._buffers, *module._modules}
    if isinstance(module, nn.MultiheadAttention):
        return bool(taken & {"forward", *_ATTENTION_ATTRIBUTES, *PROJECTIONS, *ATTENTION_PRODUCTS})
    return "forward" in taken or bool(taken & _LAYER_ATTRIBUTES)


def product_names(model: nn.Module, *, attention: bool = True) -> list[str]:
    """The name of every product that `convert` can reach, converted or not, in module order."""
    kinds = (Kind.LAYER, Kind.ATTENTION) if attention else (Kind.LAYER,)
    return [site.names[0] for site in survey(unwrap(model)).sites if site.kind in kinds]


def products(model: nn.Module) -> dict[str, ApproxModule]:
    """The layer behind each converted product, by the name that `convert` knows it by."""
    return {name: m for name, m in unwrap(model).named_modules() if isinstance(m, ApproxModule)}
