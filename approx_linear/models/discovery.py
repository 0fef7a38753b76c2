"""Finds a model's sites by watching it run."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, jit, nn

from approx_linear.models.classes import recipe_of
from approx_linear.models.listing import (
    LISTING,
    Entry,
    Kind,
    awaited,
    experts_call,
    listing_of,
    weight_call,
    weight_key,
)
from approx_linear.models.origins import LAYER, Origins, Source
from approx_linear.models.places import current_place
from approx_linear.models.quantised.quantisers import keep_origin, weight_quantiser
from approx_linear.models.redirect import Redirector, by_activations
from approx_linear.models.roles import Roles
from approx_linear.models.rules import GroupedProduct, MatrixProduct, learn_operators
from approx_linear.models.sites import attention_keys, can_be_routed, takes_children
from approx_linear.models.source import calls
from approx_linear.models.twins import TransposedLinear, has_own_forward, registration_of, twin_of
from approx_linear.nn import ApproxMatmul, ApproxModule
from approx_linear.nn.intercept import unintercepted
from approx_linear.nn.parameter import ApproxParameterProduct


@dataclass(eq=False)
class Call:
    """One place that multiplies, however often it ran."""

    owner: nn.Module
    """Whose listing it goes into: the module that holds the weight, or else the one that calls."""
    role: str
    number: int
    source: Source | None = None
    is_swapped: bool = False
    is_matrix: bool = False
    is_the_owners: bool = False
    """Whether the module that holds the weight made the call."""
    stand_ins: list[ApproxModule] = field(default_factory=list)
    """Float layers that took its products, one for each site."""


class Discovery(Redirector):
    """Notes every product of the runs within `watching`, all of which stay in float.

    With `on_stand_in`, they go through layers that can be observed, and it is told of each.
    """

    origins: Origins
    roles: Roles

    def __init__(
        self, model: nn.Module, on_stand_in: Callable[[ApproxModule], None] | None = None
    ) -> None:
        self.origins, self.roles = Origins(), Roles()
        self.calls: dict[tuple[nn.Module, str], Call] = {}
        self._model, self._on_stand_in = model, on_stand_in
        self._running: list[nn.Module] = []
        self._ran: dict[nn.Module, None] = {}
        self._following: dict[nn.Module, None] = {}
        self._below: dict[nn.Module, set[nn.Module]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        learn_operators()
        self.origins.add(self._model)
        modes = torch._C._len_torch_function_stack()
        with ExitStack() as stack:
            stack.callback(_pop_modes, modes)
            if "torch._dynamo" in sys.modules:  # A part of the model may have been compiled.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in _watched(self._model):
                stack.enter_context(module.register_forward_pre_hook(self._enter))
                leave = module.register_forward_hook(self._leave, prepend=True, always_call=True)
                stack.enter_context(leave)
                if (quantiser := weight_quantiser(module)) is not None:
                    stack.enter_context(quantiser.register_forward_hook(keep_origin))
                registration = registration_of(recipe_of(module).base)
                if registration and not recipe_of(module).routes and "forward" not in vars(module):
                    vars(module)["forward"] = registration.forward.__get__(module)
                    stack.callback(vars(module).pop, "forward")
            self.__enter__()  # type: ignore[no-untyped-call]
            yield

    @contextmanager
    def running(self, module: nn.Module) -> Iterator[None]:
        """For a routed forward, which may have been called without its hooks."""
        self._enter(module)
        try:
            yield
        finally:
            self._leave(module)

    def place(self) -> str | None:
        if not self._running or not can_be_routed(self.module):
            return None
        if twin_of(recipe_of(self.module).base) is TransposedLinear:  # A layer, though not torch's.
            return None
        is_in_model = self._modules_of(self._model).__contains__
        place = current_place(is_in_model, self.module)
        # torch's own layers have no place, but those of its QAT multiply in their own code.
        return place if place or has_own_forward(recipe_of(self.module).base) else None

    def weight_site(self, source: Source, place: str) -> Any:
        call = self._note_weight(source, weight_call(source.name, place), "weight")
        stand_ins = self._stand_ins(call, [ApproxParameterProduct])
        return None if stand_ins is None else stand_ins[0]

    def expert_sites(self, source: Source) -> Sequence[Any] | None:
        call = self._note_weight(source, experts_call(source.name), "experts")
        return self._stand_ins(call, [ApproxParameterProduct] * source.experts)

    def attention_sites(self, place: str) -> Sequence[Any] | None:
        call, routes = self._note(self.module, place, "attention"), recipe_of(self.module).routes
        if not (routes and routes.products) and Kind.ATTENTION.value not in awaited(self.module):
            return None  # The fused kernel needs less memory.
        return self._stand_ins(call, [ApproxMatmul, self._probabilities_layer])

    def multiply_activations(self, product: Any, place: str, call: Callable[[], Tensor]) -> Tensor:
        if isinstance(product, GroupedProduct):
            return call()
        is_matrix = isinstance(product, MatrixProduct)
        first, second = (is_matrix and self.roles.are_probabilities(t) for t in product[:2])
        noted = self._note(self.module, place, "matmul")
        noted.is_matrix = is_matrix
        if first or second:
            noted.role, noted.is_swapped = "pv", not first
        build = self._probabilities_layer if first or second else ApproxMatmul
        stand_ins = self._stand_ins(noted, [build])
        out = by_activations(stand_ins[0], product, noted.is_swapped) if stand_ins else None
        out = call() if out is None else out
        if is_matrix and not (first or second):
            self.roles.start(out, noted.number)
        return out

    def settle(self) -> dict[ApproxModule, tuple[nn.Module, str]]:
        """Adds the calls to their modules' listings. Returns the site of each stand-in."""
        self._take_turns()
        entries = {call.owner: dict(listing_of(call.owner).calls) for call in self.calls.values()}
        sites: dict[ApproxModule, tuple[nn.Module, str]] = {}
        # A layer's own forward has the first claim to it.
        for (owner, name), call in sorted(self.calls.items(), key=lambda c: not c[1].is_the_owners):
            entry = entries[owner].get(name) or self._entry(call, entries[owner])
            if entry is not None:
                entries[owner][name] = entry
                places = [(owner, key) for key in entry.keys or [""]]
                sites.update(zip(call.stand_ins, places, strict=False))
        for module in {**self._ran, **entries, **self._following}:
            self._list(module, entries.get(module, listing_of(module).calls))
        return sites

    def _take_turns(self) -> None:
        """Gives their roles to the products of attention that has no softmax."""
        by_owner: dict[nn.Module, list[Call]] = {}
        for call in self.calls.values():
            if call.is_matrix:
                by_owner.setdefault(call.owner, []).append(call)
        for owner, own in by_owner.items():
            has_softmax = any(c.role == "pv" or c.number in self.roles.reached for c in own)
            if not has_softmax and calls(owner, recipe_of(owner).base).takes_turns:
                for turn, call in enumerate(own):
                    call.role = "pv" if turn % 2 else "qk"

    def _list(self, module: nn.Module, entries: dict[str, Entry]) -> None:
        """A listing that would only repeat what reading the code shows is left out."""
        old, read = listing_of(module), calls(module, recipe_of(module).base)
        entries = entries if any(entry.keys for entry in entries.values()) else {}
        follows = old.follows_weights or module in self._following
        is_known = read.weighted or has_own_forward(recipe_of(module).base)
        has_run = old.has_run or module in self._ran
        if entries or (follows and not is_known) or (has_run and (read.attention or read.matmul)):
            vars(module)[LISTING] = old._replace(
                calls=entries, follows_weights=follows, has_run=has_run
            )

    def _entry(self, call: Call, entries: dict[str, Entry]) -> Entry | None:
        owner, role, source = call.owner, call.role, call.source
        taken = {key.partition(".")[0] for entry in entries.values() for key in entry.keys}

        def free(stem: str) -> str:
            names = (f"{stem}_{n}" if n else stem for n in range(len(taken) + 1))
            return next(name for name in names if name not in taken)

        if source is not None and source.rank == LAYER:
            is_called = owner in self._ran and not has_own_forward(recipe_of(owner).base)
            if not is_called and all(entry.keys for entry in entries.values()):
                return Entry(role, ())
        if not takes_children(owner):
            return None
        if source is not None:
            registration = registration_of(recipe_of(owner).base)
            if registration and source.name in registration.weights:
                entry = Entry("weight", (weight_key(source.name),))
                return entries.get(weight_call(source.name), entry) if role == "weight" else None
            key = free(weight_key(source.name))
            keys = [f"{key}.{e}" for e in range(source.experts)] if role == "experts" else [key]
            return Entry(role, tuple(keys))

        qk, pv = attention_keys(owner)
        if role == "attention":
            return Entry(role, (free(qk), free(pv)))
        if role == "pv":
            if call.number in self.roles.reached:
                warnings.warn(
                    f"one call in {type(owner).__name__} gives scores and also takes "
                    "probabilities, and is pv in both; give each product a module of its own",
                    stacklevel=2,
                )
            return Entry(role, (free(pv),), call.is_swapped)
        if role == "qk" or call.number in self.roles.reached:
            return Entry("qk", (free(qk),))
        names = (f"matmul_{n}" for n in range(len(taken) + len(dir(owner))))
        return Entry(role, (next(n for n in names if n not in taken and not hasattr(owner, n)),))

    def _note(self, owner: nn.Module, name: str, role: str) -> Call:
        if (owner, name) not in self.calls:
            self.calls[owner, name] = Call(owner, role, len(self.calls))
        return self.calls[owner, name]

    def _note_weight(self, source: Source, name: str, role: str) -> Call:
        call = self._note(source.owner, name, role)
        call.source = source
        call.is_the_owners |= source.owner is self.module
        # From the module that holds the weight down to the one that multiplies by it.
        for module in reversed(self._running):
            self._following[module] = None
            if source.owner in self._modules_of(module):
                break
        return call

    def _holds(self, module: nn.Module) -> bool:
        return module in self._modules_of(self.module)

    def _modules_of(self, module: nn.Module) -> set[nn.Module]:
        if module not in self._below:
            self._below[module] = set(module.modules())
        return self._below[module]

    def _probabilities_layer(self) -> ApproxMatmul:
        """With the formats of the module's `pv`, which warns if they lose diffuse rows."""
        pv = self.module._modules.get(attention_keys(self.module)[1])
        arithmetic = pv.arithmetic if isinstance(pv, ApproxMatmul) else "exact"
        return ApproxMatmul(role="pv", multiplier=arithmetic)

    def _stand_ins(self, call: Call, builders: list[Any]) -> list[ApproxModule] | None:
        if self._on_stand_in is not None and not call.stand_ins:
            call.stand_ins = [build().eval() for build in builders]
            for layer in call.stand_ins:
                self._on_stand_in(layer)
        return call.stand_ins or None

    def _enter(self, module: nn.Module, *_: object) -> None:
        self._running.append(module)
        self._ran[module] = None
        self.module = module
        if module._parameters:  # Sharding and offloading put parameters in place only now.
            unintercepted(self.origins.add, module)

    def _leave(self, module: nn.Module, *_: object) -> None:
        if self._running and self._running[-1] is module:
            self._running.pop()
            self.module = self._running[-1] if self._running else self._model


def _watched(model: nn.Module) -> list[nn.Module]:
    """Parametrisations prepare weights, and a ScriptModule takes no hooks."""
    return [
        module
        for name, module in model.named_modules()
        if "parametrizations" not in name.split(".") and not isinstance(module, jit.ScriptModule)
    ]


def _pop_modes(count: int) -> None:
    """Ctrl-C may come while the mode is lifted, so it is not always there to be popped."""
    while torch._C._len_torch_function_stack() > count:
        torch._C._pop_torch_function_stack()
