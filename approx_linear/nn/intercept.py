"""Keeps a product's own torch calls from the mode that redirects a model's calls to products."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


class Interceptor(TorchFunctionMode):
    """A mode that `unintercepted` lifts."""

    def carry(self, input: Tensor, output: Tensor) -> None:
        """Tells it of a layer's product, which it has not seen."""

    def derive(self, input: Tensor, output: Tensor) -> None:
        """Tells it that `output` is `input` quantised, by steps that it may have missed."""


def current_interceptor() -> Interceptor | None:
    depth = torch._C._len_torch_function_stack()
    mode = torch._C._get_function_stack_at(depth - 1) if depth else None
    return mode if isinstance(mode, Interceptor) else None


def is_intercepted() -> bool:
    depth = torch._C._len_torch_function_stack()
    return depth > 0 and isinstance(torch._C._get_function_stack_at(depth - 1), Interceptor)


def is_wrapper(operand: object) -> bool:
    """Such as Brevitas's QuantTensor: given to torch's function, it calls that again on tensors."""
    return isinstance(operand, tuple) and hasattr(operand, "__torch_function__")


def unintercepted(function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    """Calls `function` without the innermost mode, if that is an `Interceptor`."""
    if not is_intercepted():
        return function(*arguments, **keywords)
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*arguments, **keywords)
    finally:
        torch._C._push_on_torch_function_stack(mode)
