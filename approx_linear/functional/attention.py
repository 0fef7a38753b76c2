"""Scaled dot-product attention over two approximate products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from approx_linear.arithmetic import ArithmeticLike
from approx_linear.functional.gradients import Gradient
from approx_linear.functional.matmul import matmul

Matmul: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    multiplier: ArithmeticLike = "exact",
    *,
    gradient: Gradient = None,
    kernel: str | None = None,
    **fields: Any,
) -> Tensor:
    """Torch's function of this name, with `multiplier` in both of its products.

    The scaled query and the probabilities are the first operands. The masks and the softmax are
    exact, and a query that may attend to nothing gives zeros.
    """
    product = partial(matmul, multiplier=multiplier, gradient=gradient, kernel=kernel, **fields)
    return attend(
        product, product, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )[0]


def attend(
    qk: Matmul,
    pv: Matmul,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output and the probabilities of attention whose two products are `qk` and `pv`."""
    _check_shapes(query, key, value, enable_gqa)
    if enable_gqa:
        key, value = _repeat_heads(key, query.shape[-3]), _repeat_heads(value, query.shape[-3])
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = qk(query * scale, key.mT)

    fully_masked = None
    if attn_mask is not None:
        mask = additive_mask(attn_mask, scores.dtype, keeps=True)
        if attn_mask.dtype is torch.float16:  # Its lowest value plus a score may overflow.
            mask = mask.float()
        if is_causal:
            mask = torch.where(_is_future(scores), -math.inf, mask)
        # A row of -inf alone would make the softmax, and its gradient, NaN.
        fully_masked = mask.isneginf().all(-1, keepdim=True)
        scores = scores + mask.masked_fill(fully_masked, 0)
    elif is_causal:
        scores = scores.masked_fill(_is_future(scores), -math.inf)

    probabilities = scores.softmax(-1).to(value.dtype)
    if fully_masked is not None:
        probabilities = probabilities.masked_fill(fully_masked, 0)
    if dropout_p != 0:
        probabilities = torch.nn.functional.dropout(probabilities, dropout_p)
    out = pv(probabilities, value)
    # The multiplier need not make 0 of a probability of 0.
    return out if fully_masked is None else out.masked_fill(fully_masked, 0), probabilities


def additive_mask(mask: Tensor, dtype: torch.dtype, keeps: bool) -> Tensor:
    """A mask to add to the scores. `keeps` tells whether True means "attend" or "ignore"."""
    if mask.is_floating_point():
        return mask
    if mask.dtype != torch.bool:
        raise ValueError(f"a mask is {mask.dtype}; convert it to torch.bool or to floats")
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask if keeps else mask, -math.inf)


def _is_future(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


def _repeat_heads(values: Tensor, heads: int) -> Tensor:
    if heads % values.shape[-3] != 0:
        raise ValueError(
            f"the query has {heads} heads, and the key or the value {values.shape[-3]}; give "
            "them a number of heads that divides the query's"
        )
    copies = heads // values.shape[-3]
    return values if copies == 1 else values.repeat_interleave(copies, dim=-3)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, has_heads: bool) -> None:
    if (
        min(query.dim(), key.dim(), value.dim()) < (3 if has_heads else 2)
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        lead = "..., heads" if has_heads else "..."
        raise ValueError(
            f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}; reshape them to [{lead}, L, E], [{lead}, S, E] and "
            f"[{lead}, S, V]"
        )
