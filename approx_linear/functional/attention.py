"""Scaled dot-product attention over two approximate products. docs/arithmetic.md defines it."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from approx_linear.arithmetic import Adder, ArithmeticLike
from approx_linear.arithmetic.scales import Scales
from approx_linear.functional import fused_attention, operators, probabilities
from approx_linear.functional.contraction import Contraction, operands_of, output_dtype
from approx_linear.functional.gradients import Gradient
from approx_linear.functional.scores import Block, Masks, Scores, fold
from approx_linear.functional.settings import settings_of
from approx_linear.functional.site import Layer, Site

# A block holds about this many scores. A GPU needs more of them to hide its launches.
_SCORES_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 25}
# Each block lays the keys and values out again, which fewer queries than this would not repay.
_FEWEST_QUERIES = 32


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
    exact, and a masked key contributes nothing. With `per_token`, no token's scale depends on any
    other token, so causal attention is causal to the bit.
    """
    site = Site(settings_of(multiplier, gradient, kernel, fields, has_weight=False))
    return attend(
        site, site, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )[0]


def attend(
    qk: Layer | Site,
    pv: Layer | Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output of attention whose two products are `qk` and `pv`, and its probabilities.

    Without `need_weights` those are None, and the queries go by blocks.
    """
    query, key, value = _broadcast(query, key, value, attn_mask, enable_gqa)
    dtype, _ = output_dtype(query, key), output_dtype(query, value)
    gain = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    masks = Masks(attn_mask, is_causal)
    if (
        not isinstance(qk, Site)
        and not isinstance(pv, Site)
        and (qk._has_hooks() or pv._has_hooks())
    ):
        out, whole = _by_calls(qk, pv, query * gain, key, value, masks, dropout_p, dtype)
        return out, whole.to(dtype) if need_weights else None
    first, second = (each if isinstance(each, Site) else each._site() for each in (qk, pv))
    operands = (first, second, query, key, value, masks)
    if not need_weights and dropout_p == 0 and fused_attention.suits(*operands):
        return fused_attention.attend(*operands, gain, dtype), None

    query = query * gain
    heads, shape = tuple(query.shape[:-2]), (*query.shape[:-1], value.shape[-1])
    query, key, value = (t.flatten(0, -3) if heads else t[None] for t in (query, key, value))
    if first.settings.arithmetic._formats is not None:
        probabilities.check_formats(first.settings.arithmetic._formats)
    stored = first.stored_scales(query, key)
    q, k = operands_of(Contraction(query, key), first.settings.arithmetic, stored[0], stored[1])
    scores = Scores(first, q, k, heads, masks, dtype)

    # Observers count every product, as hardware that applies the mask afterwards would.
    skips = is_causal and first.report is None and second.report is None
    # An adder circuit may change a sum by adding 0, so no block may leave its zeros out.
    skips = skips and not isinstance(second.settings.arithmetic.accumulator, Adder)
    blocks = _blocks(query, key.shape[1], skips, is_whole=need_weights)
    scores = scores.with_codes() if len(blocks) > 1 else scores
    p: Tensor | None = None
    extent = value  # Unread, unless the probabilities need a range.
    if len(blocks) == 1 and (need_weights or probabilities.needs_range(second)):
        p = extent = scores.probabilities(blocks[0], dropout_p)
    elif probabilities.needs_range(second):
        extent = _extent(scores, blocks, dropout_p)
    p_scales, v_scales = probabilities.find_scales(second, extent, value)

    # Every scale is known from here on, but for those that each row of probabilities gets.
    values = probabilities.prepare(second, value, v_scales)
    weighing = _Weighing(scores, second, p_scales, values, dropout_p)
    out = _block(weighing, blocks[0], p) if len(blocks) == 1 else _by_blocks(weighing, blocks)
    return out.view(shape), p.to(dtype) if need_weights and p is not None else None


class _Weighing(NamedTuple):
    """All that the blocks of one call share."""

    scores: Scores
    pv: Site
    p_scales: Scales | None
    values: probabilities.Values
    dropout_p: float


def _blocks(query: Tensor, keys: int, skips: bool, is_whole: bool) -> list[Block]:
    """`skips` leaves out the keys that a causal mask hides from a whole block."""
    heads, queries, _ = query.shape
    if is_whole or torch.compiler.is_exporting():  # A loop would fix an exported program's shapes.
        return [Block(0, queries, keys)]
    most = _SCORES_AT_ONCE["cuda" if query.is_cuda else "cpu"]
    if queries <= _FEWEST_QUERIES or heads * queries * keys <= most:
        return [Block(0, queries, keys)]
    step = max(most // (heads * keys), _FEWEST_QUERIES)
    spans = [(start, min(start + step, queries)) for start in range(0, queries, step)]
    return [Block(start, stop, min(stop, keys) if skips else keys) for start, stop in spans]


def _extent(scores: Scores, blocks: list[Block], dropout_p: float) -> Tensor:
    """Values with the range of all probabilities, whichever of them dropout keeps."""
    unobserved = scores._replace(site=scores.site._replace(report=None))
    with torch.no_grad():
        found = torch.cat([operators.ranges(unobserved.probabilities(b, 0)) for b in blocks])
    return found / (1 - dropout_p) if 0 < dropout_p < 1 else found


def _by_blocks(weighing: _Weighing, blocks: list[Block]) -> Tensor:
    """[H, L, V]. The backward pass computes each block's probabilities again."""
    scores, _, _, values, dropout_p = weighing

    def compute(block: Block, _: Tensor) -> Tensor:
        """`checkpoint` restores the generators of only those devices that its arguments are on."""
        return _block(weighing, block)

    run: Any = compute
    on_device = scores.q.values.new_empty(0)
    inputs = (scores.q.values, scores.k.values, values.w.values, scores.masks.mask)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
        run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=dropout_p != 0)
    heads, features = scores.q.values.shape[0], values.w.values.shape[1]
    # The longest rows come first, so that every later block fits in the memory that they free.
    parts = [run(b, on_device).view(heads, b.stop - b.start, features) for b in blocks[::-1]]
    return torch.cat(parts[::-1], dim=1)


def _block(weighing: _Weighing, block: Block, p: Tensor | None = None) -> Tensor:
    """The block's output, from its probabilities if those are known."""
    scores, pv, p_scales, values, dropout_p = weighing
    p = scores.probabilities(block, dropout_p) if p is None else p
    if block.stop == scores.q.values.shape[1]:
        probabilities.warn_if_diffuse(pv, p, p_scales)
    rows = fold(p, values.w.values.shape[0])
    return probabilities.weigh(pv, rows, p_scales, values.first(block.keys), scores.dtype)


def _by_calls(
    qk: Layer,
    pv: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    dropout_p: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The same result from one call of each layer, for hooks that expect the whole operands."""

    def call(layer: Layer, input: Tensor, other: Tensor) -> Tensor:
        if other.dim() > 2 and other.shape[-3] != input.shape[-3]:
            other = other.repeat_interleave(input.shape[-3] // other.shape[-3], dim=-3)
        site = layer._site()
        is_float = site.in_float or site.settings.arithmetic._formats is None
        common = dtype if is_float else torch.float32
        with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):
            return layer(input.to(common), other.to(common))

    whole = Block(0, query.shape[-2], key.shape[-2])
    p = masks.probabilities(call(qk, query, key.mT), whole, dropout_p)
    return call(pv, p, value).to(dtype), p


def additive_mask(mask: Tensor, dtype: torch.dtype, keeps: bool) -> Tensor:
    """A mask to add to the scores. `keeps` tells whether True means "attend" or "ignore"."""
    _check_mask_dtype(mask)
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask if keeps else mask, -math.inf)


def _check_mask_dtype(mask: Tensor) -> None:
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise ValueError(f"a mask is {mask.dtype}; convert it to torch.bool or to floats")


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Views with the same leading dimensions, but that key and value may have fewer heads."""
    _check_shapes(query, key, value, enable_gqa)
    lead = query.shape[:-2]
    shapes = [lead, key.shape[:-2], value.shape[:-2]]
    if enable_gqa:
        shapes = [(*shape[:-1], lead[-1]) for shape in shapes]  # type: ignore[misc]
    fits = shapes[0] == shapes[1] == shapes[2]
    if mask is not None:
        _check_mask_dtype(mask)
        scores = (*lead, query.shape[-2], key.shape[-2])
        sizes = [
            size in (1, own) for size, own in zip(mask.shape[::-1], scores[::-1], strict=False)
        ]
        if not all(sizes[:2]):
            raise ValueError(
                f"the mask has shape {list(mask.shape)}; reshape it to [..., {scores[-2]}, "
                f"{scores[-1]}], where any dimension may be 1"
            )
        fits = fits and mask.dim() <= query.dim() and all(sizes)
        shapes.append(mask.shape[:-2])
    if fits:
        return query, key, value
    try:
        lead = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise ValueError(
            f"attention's operands have the leading dimensions {[list(s) for s in shapes]}; they "
            "must be equal or 1, or pass enable_gqa=True for fewer heads of keys and values"
        ) from None
    key, value = (
        each.expand(*lead[:-1], each.shape[-3] if each.dim() > 2 else 1, -1, -1)
        for each in (key, value)
    )
    return query.expand(*lead, -1, -1), key, value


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
    for shared in (key, value) if has_heads else ():
        if query.shape[-3] % shared.shape[-3] != 0:
            raise ValueError(
                f"the query has {query.shape[-3]} heads, and the key or the value "
                f"{shared.shape[-3]}; give them a number of heads that divides the query's"
            )
