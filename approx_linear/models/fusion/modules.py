"""Which modules may be looked into, or stood in for."""

from torch import nn

from approx_linear.models.classes import recipe_of
from approx_linear.models.twins import twin_of
from approx_linear.nn import ApproxModule
from approx_linear.nn.composite import ApproxComposite


class StandIn:
    """A `forward` that is set on a module, and computes what that of its class does."""


def is_layer(module: nn.Module) -> bool:
    """Converted or not, so that `convert` changes no graph."""
    is_converted = isinstance(module, ApproxModule | ApproxComposite)
    return is_converted or twin_of(recipe_of(module).base) is not None


def is_routed(module: nn.Module) -> bool:
    return recipe_of(module).routes is not None


def can_be_skipped(module: nn.Module) -> bool:
    """Whether nothing would miss its call. The library's own hooks only have to exist."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return (
        all(str(getattr(hook, "__module__", "")).startswith("approx_linear.") for hook in hooks)
        and isinstance(vars(module).get("forward"), StandIn | None)
        and not is_routed(module)
    )


def is_torchs(module: nn.Module) -> bool:
    return recipe_of(module).base.__module__.startswith(("torch.nn.", "torch.ao.nn."))


def is_leaf(module: nn.Module) -> bool:
    """Whether a graph calls it, instead of holding what it computes."""
    is_whole = is_torchs(module) and not isinstance(module, nn.Sequential)
    return is_whole or is_layer(module) or not can_be_skipped(module)
