"""Decides which modules run under a `Router`. No other module pays for one."""

from torch import nn

from approx_linear.models.classes import change_class, recipe_of
from approx_linear.models.listing import LISTING, Kind, awaited, listing_of
from approx_linear.models.router import WARNED, Routes
from approx_linear.models.rules import learn_operators
from approx_linear.models.sites import Survey, can_be_routed, entries_of
from approx_linear.models.source import Calls
from approx_linear.models.twins import has_own_forward, twin_of
from approx_linear.nn import ApproxModule


def route(model: nn.Module, survey: Survey) -> None:
    """Makes every module reach the sites in and below it."""
    learn_operators()
    said: set[str] = set()
    takes_weights: dict[nn.Module, bool] = {}

    def visit(module: nn.Module) -> bool:
        """Whether a weight of it, or of a module below it, has a multiplier or awaits one."""
        if module not in takes_weights:
            below = [visit(child) for child in module.children()]
            is_layer = isinstance(module, ApproxModule) and module.activations == 1
            takes_weights[module] = is_layer or any(below) or Kind.LAYER.value in awaited(module)
        return takes_weights[module]

    has_weights = visit(model)
    for module, own in survey.calls.items():
        if not can_be_routed(module):
            continue
        is_listed = listing_of(module).follows_weights
        routes = _routes(module, own, has_weights if is_listed else visit(module))
        change_class(module, routes=routes)
        if routes is None:
            vars(module).pop(WARNED, None)
            continue
        vars(module).setdefault(WARNED, said)
        if entries_of(module) != listing_of(module).calls:
            vars(module)[LISTING] = listing_of(module)._replace(calls=entries_of(module))


def _routes(module: nn.Module, own: Calls, takes_weights: bool) -> Routes | None:
    base, _, old = recipe_of(module)
    listing, products = listing_of(module), () if old is None else old.products
    has_parameters = Kind.LAYER.value in awaited(module) or any(
        entry.kind is Kind.LAYER for entry in entries_of(module).values()
    )
    is_read = own.weighted or (own.matmul and has_parameters)
    if twin_of(base) is not None:
        is_read = has_own_forward(base)
    follows_weights = takes_weights and (is_read or listing.follows_weights)

    has_matmuls = any(
        entry.kind is Kind.MATMUL and entry.keys[0] in module._modules
        for entry in listing.calls.values()
    )
    awaits = own.matmul and Kind.MATMUL.value in awaited(module)
    if not (products or follows_weights or has_matmuls or awaits):
        return None
    # Even a weight that stays in float must be known for one.
    follows_weights = follows_weights or is_read or listing.follows_weights
    return Routes(products, own.takes_turns, follows_weights, not own.softmax)
