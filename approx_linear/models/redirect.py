"""Takes a call of one of torch's products apart, and hands each piece to a site.

Which site that is, a subclass says: the `Router` looks it up, and `Discovery` makes a note.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from approx_linear.functional.attention import attend
from approx_linear.models import experts
from approx_linear.models.listing import listing_of, weight_call
from approx_linear.models.origins import BUFFER, LAYER, Origin, Origins, Source
from approx_linear.models.roles import Roles
from approx_linear.models.rules import (
    RULES,
    SOFTMAXES,
    Attention,
    Convolution,
    GroupedProduct,
    MatrixProduct,
    Multiply,
    Product,
    Rule,
)
from approx_linear.models.tags import inputs_of, tensors_in
from approx_linear.nn.intercept import Interceptor, is_wrapper
from approx_linear.nn.parameter import convolve, multiply_by_weight

_NO_KEYWORDS: dict[str, Any] = {}


class Redirector(Interceptor):
    """A site is a module here. Where there is None, torch computes the call."""

    module: nn.Module
    """Whose code is running."""
    origins: Origins | None = None
    roles: Roles | None = None

    def place(self) -> str | None:
        """That of the present call, or None if it is not `module` that makes it."""
        raise NotImplementedError

    def weight_site(self, source: Source, place: str) -> Any:
        raise NotImplementedError

    def expert_sites(self, source: Source) -> Sequence[Any] | None:
        raise NotImplementedError

    def attention_sites(self, place: str) -> Sequence[Any] | None:
        raise NotImplementedError

    def multiply_activations(self, product: Any, place: str, call: Callable[[], Tensor]) -> Tensor:
        raise NotImplementedError

    def _holds(self, module: nn.Module) -> bool:
        """Whether it is the running module, or below it."""
        raise NotImplementedError

    def meet_softmax(self) -> None:
        """Comes before a softmax is followed."""

    def warn(self, place: str, text: str) -> None:
        """About a call that runs otherwise than the user may think."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Most calls are no products, and a decoding model waits for each of these lines.
        if func in RULES:
            return self._product(RULES[func], func, args, kwargs or _NO_KEYWORDS)
        out = func(*args, **kwargs) if kwargs else func(*args)
        if func in SOFTMAXES:
            self.meet_softmax()
        if self.origins is not None or self.roles is not None:
            self._follow(func, args, kwargs or _NO_KEYWORDS, out)
        return out

    def carry(self, input: Tensor, output: Tensor) -> None:
        if self.roles is not None:
            self.roles.carry(input, output)

    def derive(self, input: Tensor, output: Tensor) -> None:
        if self.origins is not None and self.origins.of(output) is None:
            self.origins.follow(Tensor.clone, (input,), _NO_KEYWORDS, [input], [output])

    def _follow(self, func: Any, args: Any, kwargs: Mapping[str, Any], out: Any) -> None:
        outputs = tensors_in(args[0] if func is Tensor.__setitem__ else out)
        if outputs:
            inputs = inputs_of(func, args, kwargs)
            if self.origins is not None:
                self.origins.follow(func, args, kwargs, inputs, outputs)
            if self.roles is not None:
                self.roles.follow(func, inputs, outputs)

    def _product(self, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def call() -> Any:
            return func(*args, **kwargs)

        if any(is_wrapper(argument) for argument in args):
            return NotImplemented
        if any(isinstance(argument, fx.Proxy) for argument in args):
            raise NotImplementedError(
                f"{type(self.module).__name__} multiplies in its own code, where symbolic_trace "
                "would lose the multipliers; trace it with torch.export.export"
            )
        named = {k: v for k, v in kwargs.items() if v is not None or not k.startswith("out")}
        product = None
        if rule.arrange is not None and "out" not in named and "out_dtype" not in named:
            product = rule.arrange(*args, **named)
        if product is None or not (_is_float(product.first) and _is_float(product.second)):
            out = call()
            self._follow(func, args, kwargs, out)
            return out

        place = self.place()
        if isinstance(product, Attention):
            sites = None if place is None else self.attention_sites(place)
            if sites is None:
                return call()
            query, key, arguments, keywords = product
            return attend(sites[0], sites[1], query, key, *arguments, **keywords)[0]

        first, second = self._weight(product.first), self._weight(product.second)
        if place is None or (
            # A learnt initial state takes the site of the states that follow it.
            self._prepares_a_weight(rule, product) and not _is_listed(second, place)
        ):
            out = call()
            if self.origins is not None and not rule.takes_weight:
                self.origins.follow(func, args, kwargs, [product.first, product.second], [out])
        elif second is not None and not (first and self._is_foreign(second[0])):
            out = self._weighted(product, *second, place, is_first=False)
        elif first is not None and isinstance(product, MatrixProduct):
            out = self._weighted(product, *first, place, is_first=True)
        else:
            return self.multiply_activations(product, place, call)
        out = call() if out is None else out
        self.carry(product.first, out)
        return out

    def _weight(self, operand: Tensor) -> tuple[Source, Origin] | None:
        origin = None if self.origins is None else self.origins.of(operand)
        source = None if origin is None else self._source(origin)
        return None if origin is None or source is None else (source, origin)

    def _source(self, origin: Origin) -> Source | None:
        """The parameter that names the site. Of tied ones, it is one that the module holds."""
        sources = [source for source in origin.sources if source.rank != BUFFER]
        if len(sources) > 1:
            sources = [source for source in sources if not self._is_foreign(source)] or sources
            highest = max([source.rank for source in sources])
            sources = [source for source in sources if source.rank == highest]
        return sources[0] if sources else None

    def _is_foreign(self, source: Source) -> bool:
        return not self._holds(source.owner)

    def _prepares_a_weight(self, rule: Rule, product: Product) -> bool:
        """Whether both operands are the module's stored tensors, so no input has a part in it."""
        if self.origins is None or rule.takes_weight:
            return False
        origins = (self.origins.of(product.first), self.origins.of(product.second))
        if origins[0] is None or origins[1] is None:
            return False
        return all(o and not all(self._is_foreign(s) for s in o.sources) for o in origins)

    def _weighted(
        self, product: Any, source: Source, origin: Origin, place: str, is_first: bool
    ) -> Tensor | None:
        if isinstance(product, MatrixProduct):
            weight = product.first if is_first else product.second
            axis = product.free_axes[0 if is_first else 1]
            by = self._multiplier(weight, axis, source, origin, place)
            return None if by is None else product.compute(swapped(by) if is_first else by)
        if isinstance(product, GroupedProduct):
            stacked = self._experts(source) if origin.is_stack else None
            if not origin.is_stack:
                self.warn(place, "multiplies groups by a part of a stack, and stays exact there")
            x, stack, ends = product
            return None if stacked is None else experts.in_groups(stacked, x, stack.mT, ends)
        site = self.weight_site(source, place)
        return None if site is None else convolve(site, *product)

    def _multiplier(
        self, weight: Tensor, axis: int | None, source: Source, origin: Origin, place: str
    ) -> Multiply | None:
        """How to multiply by a weight whose outputs lie along `axis`."""
        if origin.parts is not None and origin.parts[0] == axis:
            _, sizes, parts = origin.parts
            found = [self._part(weight, part, place) for part in parts]
            return partial(_in_parts, found, sizes) if any(found) else None
        is_whole = axis is not None and (origin.is_stack or origin.picked is not None)
        if source.experts and (is_whole or origin.expert is not None):
            stacked = self._experts(source)
            if stacked is None or origin.expert is not None:
                return None if stacked is None else stacked[origin.expert or 0]
            if origin.picked is None:
                return partial(_by_stack, stacked, None, None)
            stack, chosen = origin.picked
            return partial(_by_stack, stacked, stack if axis == -2 else stack.mT, chosen)
        layers = [
            s.owner for s in origin.sources if s.rank == LAYER and s.owner is not source.owner
        ]
        if any(_is_distinct(layer, source.owner) for layer in layers):
            self.warn(place, "mixes the weights of unlike layers, and runs them as the first")
        site = self.weight_site(source, place)
        return None if site is None else partial(multiply_by_weight, site)

    def _part(self, weight: Tensor, origin: Origin, place: str) -> Multiply | None:
        source = self._source(origin)
        whole = Origin(origin.sources, expert=origin.expert)
        return None if source is None else self._multiplier(weight, None, source, whole, place)

    def _experts(self, source: Source) -> list[Multiply] | None:
        sites = self.expert_sites(source)
        return None if sites is None else [partial(multiply_by_weight, site) for site in sites]


def by_activations(site: Any, product: Product, is_swapped: bool) -> Tensor | None:
    """The result of a product of two activations, if a site can give it."""
    if isinstance(product, Convolution):
        return convolve(site, *product)
    if not isinstance(product, MatrixProduct):
        return None

    def by(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
        return _biased(site(x, rows.mT), bias)

    return product.compute(swapped(by) if is_swapped else by)


def swapped(by: Multiply) -> Multiply:
    """The same product, with the call's second operand as the multiplier's first."""
    return lambda x, rows, bias: _biased(by(rows, x, None).mT, bias)


def _is_listed(weight: tuple[Source, Origin] | None, place: str) -> bool:
    if weight is None:
        return False
    return weight_call(weight[0].name, place) in listing_of(weight[0].owner).calls


def _biased(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + bias.to(out.dtype)


def _by_stack(
    stacked: Sequence[Multiply],
    stack: Tensor | None,
    chosen: Tensor | None,
    x: Tensor,
    rows: Tensor,
    bias: Tensor | None,
) -> Tensor:
    if stack is None or chosen is None:
        return _biased(experts.in_turn(stacked, x, rows), bias)
    stack = stack.to(rows.dtype)
    if chosen.dim() == 0:
        return _biased(experts.as_chosen(stacked, x[None], stack, chosen[None])[0], bias)
    x = x.expand(*x.shape[:-3], rows.shape[0], *x.shape[-2:]).movedim(-3, 0)
    return _biased(experts.as_chosen(stacked, x, stack, chosen).movedim(0, -3), bias)


def _in_parts(
    parts: Sequence[Multiply | None],
    sizes: Sequence[int],
    x: Tensor,
    rows: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Each part of a concatenated weight goes through its own site."""
    biases = [None] * len(parts) if bias is None else bias.split(list(sizes))
    pieces = zip(parts, rows.split(list(sizes)), biases, strict=True)
    return torch.cat([(by or nn.functional.linear)(x, w, b) for by, w, b in pieces], -1)


def _is_distinct(one: nn.Module, other: nn.Module) -> bool:
    """Whether two layers have other weights and multiply otherwise."""
    weights = [layer._parameters.get("weight") for layer in (one, other)]
    if torch.compiler.is_compiling() or (weights[0] is not None and weights[0] is weights[1]):
        return False
    return getattr(one, "arithmetic", None) != getattr(other, "arithmetic", None)


def _is_float(operand: object) -> bool:
    return (
        isinstance(operand, Tensor)
        and operand.is_floating_point()
        and operand.layout in (torch.strided, torch.jagged)
    )
