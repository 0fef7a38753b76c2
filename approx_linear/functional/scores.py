"""From queries and keys to probabilities, for a block of queries at a time."""

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear.arithmetic import Operand
from approx_linear.functional.codes import with_codes
from approx_linear.functional.contraction import multiply, multiply_exactly
from approx_linear.functional.site import Site

_BLOCKS_BETWEEN_TRIMS = 8


class Block(NamedTuple):
    """The queries from `start` to `stop` of every head, against the first `keys` keys."""

    start: int
    stop: int
    keys: int


class Masks(NamedTuple):
    mask: Tensor | None
    """Broadcasts against [..., L, S]. Floats are added to the scores, and True means "attend"."""
    is_causal: bool

    def probabilities(self, scores: Tensor, block: Block, dropout_p: float) -> Tensor:
        """In float32 or wider. A hidden key gets exactly 0."""
        p = self._softmax(scores, block)
        return torch.nn.functional.dropout(p, dropout_p) if dropout_p != 0 else p

    def _softmax(self, scores: Tensor, block: Block) -> Tensor:
        mask, (start, stop, keys) = self.mask, block
        scores = scores if scores.dtype is torch.float64 else scores.float()
        is_seen = None
        if self.is_causal:
            is_seen = scores.new_ones(stop - start, keys, dtype=torch.bool).tril_(start)
        if mask is None:
            return (scores if is_seen is None else scores.where(is_seen, -math.inf)).softmax(-1)

        if mask.dim() > 1 and mask.shape[-2] > stop - start:
            mask = mask[..., start:stop, :]
        if mask.dim() > 0 and mask.shape[-1] > keys:
            mask = mask[..., :keys]
        if mask.dtype is not torch.bool:
            mask = mask.to(scores.dtype)
            scores, mask = scores + mask, mask != -math.inf
        is_seen = mask if is_seen is None else mask & is_seen
        # A row of -inf alone would make the softmax, and its gradient, NaN.
        hidden = torch.where(is_seen.any(-1, keepdim=True), -math.inf, 0.0).to(scores.dtype)
        return scores.where(is_seen, hidden).softmax(-1).where(is_seen, 0)


class Scores(NamedTuple):
    """The operands of attention's first product, with their scales."""

    site: Site
    q: Operand
    """[H, L, E], where H counts the heads of the whole batch."""
    k: Operand
    """[G, S, E]. Each of the G matrices serves H / G consecutive heads, as further rows."""
    heads: tuple[int, ...]
    """The dimensions that H flattens."""
    masks: Masks
    dtype: torch.dtype

    def with_codes(self) -> "Scores":
        """The same, with the keys quantised once for many blocks."""
        k, m = self.k, self.site.settings.arithmetic._effective
        if k.format is None or self.site.in_float or self.site.settings.arithmetic._is_blocked:
            return self
        rows = with_codes(k._replace(values=k.values.flatten(0, 1)), m)
        assert rows.codes is not None
        return self._replace(
            k=rows._replace(values=k.values, codes=rows.codes.view(k.values.shape))
        )

    def probabilities(self, block: Block, dropout_p: float) -> Tensor:
        """As [..., heads, queries, keys]."""
        site, (start, stop, keys) = self.site, block
        if self.q.values.is_cpu and not torch.compiler.is_compiling():
            _trim_heap(block)
        q, k = _rows(self.q, start, stop), _rows(self.k, 0, keys)
        q = q._replace(values=fold(q.values, k.values.shape[0]))
        if site.in_float:
            scores = multiply_exactly(q.values, k.values, None, None)
        elif q.format is None:
            scores = multiply(q, k, None, None, site.settings, self.dtype)
        else:
            if self.dtype is torch.float64:
                q, k = (o._replace(values=o.values.float()) for o in (q, k))
            scores = multiply(q, k, None, None, site.settings, torch.float32)
        if site.report is not None:
            site.report(q, k, scores)
        return self.masks.probabilities(
            scores.view(*self.heads, stop - start, keys), block, dropout_p
        )


def _trim_heap(block: Block) -> None:
    """glibc cannot reuse a freed aligned buffer for one of the same size once small ones fence it
    in. Left alone, the process would grow by a block at a time, to the size of all the scores.
    """
    start, stop, _ = block
    if start and start // (stop - start) % _BLOCKS_BETWEEN_TRIMS == 0:
        ctypes.CDLL(None).malloc_trim(0)


def fold(stack: Tensor, groups: int) -> Tensor:
    """[..., M, K] as [groups, rows, K]: the heads that share their keys are rows of one matrix."""
    rows = math.prod(stack.shape[:-1]) // groups if groups else stack.shape[-2]
    return stack.reshape(groups, rows, stack.shape[-1])


def _rows(operand: Operand, start: int, stop: int) -> Operand:
    """Some rows of each matrix, with their scales."""
    values, format, scale, zero_point, codes = operand
    if stop - start == values.shape[1]:
        return operand
    if scale is not None and scale.numel() > 1:
        scale, zero_point = (
            None
            if each is None
            else each.view(values.shape[:2])[:, start:stop].contiguous().view(-1)
            for each in (scale, zero_point)
        )
    codes = None if codes is None else codes[:, start:stop]
    return Operand(values[:, start:stop], format, scale, zero_point, codes)
