"""Products with a stack of matrices, each of which has a site and so a range of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from approx_linear.models.rules import Multiply


def in_turn(experts: Sequence[Multiply], x: Tensor, stack: Tensor) -> Tensor:
    """x[..., E, M, K] times stack[E, N, K]. The axis E of `x` may be broadcast."""
    x = x.expand(*x.shape[:-3], len(experts), *x.shape[-2:])
    return torch.stack([by(x.select(-3, e), stack[e], None) for e, by in enumerate(experts)], -3)


def in_groups(experts: Sequence[Multiply], x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """The rows of x[M, K] up to `ends[e]` go to expert e. Any beyond the last give zeros."""
    if torch.compiler.is_compiling():
        rows = torch.arange(x.shape[0], device=x.device)
        return as_chosen(experts, x, stack, (rows[:, None] >= ends).sum(1))
    parts, start = [], 0
    for expert, end in enumerate(ends.tolist()):
        if end > start:
            parts.append(experts[expert](x[start:end], stack[expert], None))
        start = end
    like = parts[0] if parts else x
    return torch.cat([*parts, like.new_zeros(x.shape[0] - start, stack.shape[1])])


def as_chosen(experts: Sequence[Multiply], x: Tensor, stack: Tensor, chosen: Tensor) -> Tensor:
    """x[g] goes to expert `chosen[g]`."""
    if torch.compiler.is_compiling():
        # A graph cannot depend on the choice, so each expert gets every row. Zeros widen no range.
        chosen = chosen.reshape(-1, *[1] * (x.dim() - 1))
        out = None
        for expert, by in enumerate(experts):
            own = by(x.where(chosen == expert, 0), stack[expert], None)
            out = own.where(chosen == expert, 0 if out is None else out)
        assert out is not None
        return out
    chosen, order = (chosen % len(experts)).sort(stable=True)
    ends = chosen.bincount(minlength=len(experts)).cumsum(0) * x.shape[1:-1].numel()
    out = in_groups(experts, x[order].reshape(-1, x.shape[-1]), stack, ends)
    return out.reshape(*x.shape[:-1], stack.shape[1])[order.argsort()]
