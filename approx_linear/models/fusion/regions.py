"""A module's `forward` as a fused graph, which is traced at the first call that reaches it.

A module that cannot be traced runs its own code, and so its children become regions in turn.
"""

from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import nn

from approx_linear.models.fusion.modules import StandIn, is_routed
from approx_linear.models.fusion.obstacles import can_be_fused
from approx_linear.models.fusion.rewriting import Program, rewrite
from approx_linear.models.fusion.tracing import Call, Trace
from approx_linear.nn import ApproxModule
from approx_linear.nn.frozen import is_capturing, is_stale, keep_for_graph
from approx_linear.nn.intercept import unintercepted

_is_tracing = ContextVar("is_tracing", default=False)
_IS_PLAIN = "runs with gradients, or under global hooks"
_HAS_OTHER_ARGUMENTS = "takes other arguments than tensors, booleans, strings and None"


class Region(StandIn):
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._traces: dict[object, Trace] = {}
        self._programs: dict[object, Program | None] = {}
        self._modules: list[nn.Module] = []
        self._stamp: list[object] = []
        self.obstacle: str | None = None
        """Why the module last ran its own code, if that was not its layers' fault."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own `forward`, where `inspect.signature` looks for it."""
        return MethodType(type(self.module).forward, self.module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(*arguments, **keywords)
        return self._call(*arguments, **keywords)

    def _call(self, *arguments: Any, **keywords: Any) -> Any:
        is_plain = _is_tracing.get() or torch.is_grad_enabled() or _has_global_hooks()
        call = None if is_plain else Call.of(arguments, keywords)
        program = None if call is None else unintercepted(self._program, call)
        if call is None and not _is_tracing.get():
            self.obstacle = _IS_PLAIN if is_plain else _HAS_OTHER_ARGUMENTS
        if call is None or program is None:
            return self.__wrapped__(*arguments, **keywords)
        if call.tensors and call.tensors[0].is_cuda and is_capturing():
            keep_for_graph(self.module, program)
        return unintercepted(program.run, call.tensors)

    def fused_layers(self) -> list[nn.Module]:
        return [layer for each in self._programs.values() if each for layer in each.layers]

    def _program(self, call: Call) -> Program | None:
        if not self._modules or list(map(_stamp, self._modules)) != self._stamp:
            self._programs.clear()
            self._modules = list(self.module.modules())
            for module in self._modules:
                if isinstance(module, ApproxModule):
                    module._catch_up()
            self._stamp = list(map(_stamp, self._modules))
        key = call.key()
        program = self._programs.get(key)
        if key not in self._programs or (program is not None and not program.is_current()):
            # What is made here outlives the call, so it must be no inference tensor.
            with torch.inference_mode(False), torch.no_grad():
                self._programs[key] = self._build(call, key)
        return self._programs[key]

    def _build(self, call: Call, key: object) -> Program | None:
        is_observed = any(vars(module).get("_observers") for module in self._modules)
        self.obstacle = "has products in its own code" if is_routed(self.module) else None
        if is_observed or self.obstacle or not any(map(can_be_fused, self._modules)):
            return None
        if key not in self._traces or not self._traces[key].is_current():
            token = _is_tracing.set(True)
            try:
                self._traces[key] = Trace(self.module, call)
            finally:
                _is_tracing.reset(token)
        self.obstacle = self._traces[key].obstacle
        return rewrite(self._traces[key])


def _stamp(module: nn.Module) -> object:
    """It differs once anything that a program was built on has changed, but for its sources."""
    own = vars(module)
    state = own.get("_approx")
    return (
        type(module),
        own["training"],
        state,
        state and state.range_scales and state.range_scales.ranges._version,
        state and state.weight_codes and is_stale(state.weight_codes),
        own.get("_observers"),
        own.get("forward"),
        len(own["_forward_pre_hooks"]),
        len(own["_forward_hooks"]),
        *own["_modules"].values(),
    )


def _has_global_hooks() -> bool:
    hooks = nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)
