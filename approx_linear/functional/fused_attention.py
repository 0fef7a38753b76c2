"""Attention's forward pass as one native operator, where the tensor cores can run both products."""

from typing import NamedTuple

import torch
from torch import Tensor

from approx_linear import _C
from approx_linear.arithmetic import Format, Operand
from approx_linear.arithmetic.scales import Scales
from approx_linear.arithmetic.tracing import run_while_tracing
from approx_linear.functional import operators, probabilities, zeros
from approx_linear.functional.contraction import is_recorded, scales_of
from approx_linear.functional.scores import Block, Masks, Scores
from approx_linear.functional.site import Site
from approx_linear.multipliers.circuit import Circuit

# Those of csrc/cuda/attention.h.
_MOST_FEATURES, _MOST_TERMS, _MOST_KEYS = 256, 32, 1 << 18


class _Reach(NamedTuple):
    """The longest sums of a table that the kernel can take, as each of the two products."""

    features: int = 0
    keys: int = 0


def suits(qk: Site, pv: Site, query: Tensor, key: Tensor, value: Tensor, masks: Masks) -> bool:
    """Whether `attend` can run this call, which has no dropout and keeps no probabilities."""
    if not query.is_cuda or not _is_plain(qk) or not _is_plain(pv) or probabilities.needs_range(pv):
        return False
    mask, formats = masks.mask, pv.settings.arithmetic._formats
    assert formats is not None
    if formats[0].signed and formats[0].asymmetric:  # A probability of 0 would not have the code 0.
        return False
    if formats[0]._given is not None and formats[0].asymmetric:
        return False
    if is_recorded(query, key, mask) or is_recorded(value, value):
        return False
    if torch.float64 in (query.dtype, key.dtype, value.dtype):
        return False
    features, keys = (query.shape[-1], value.shape[-1]), key.shape[-2]
    return (
        all(count % 8 == 0 and count <= _MOST_FEATURES for count in features)
        and min(query.numel(), key.numel(), value.numel()) > 0
        and (query.dim() < 3 or key.shape[-3] == value.shape[-3])
        and features[0] <= _reach(qk).features
        and keys <= _reach(pv).keys
        and _has_tensor_cores(query.device.index)
    )


def attend(
    qk: Site,
    pv: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    gain: float,
    dtype: torch.dtype,
) -> Tensor:
    """All three have the same leading dimensions, but for the heads. `gain` scales the query."""
    first, second = qk.settings.arithmetic, pv.settings.arithmetic
    assert first._formats is not None
    assert second._formats is not None
    (q_format, k_format), (p_format, v_format) = first._formats, second._formats
    probabilities.check_formats(first._formats)
    p_scales = v_scales = None
    if v_format.per == "tensor" or p_format._given is not None:
        p_scales, v_scales = probabilities.find_scales(pv, value, value)
    q_scales, k_scales = qk.stored_scales(query, key)
    is_checked = probabilities.may_be_diffuse(pv, key.shape[-2], query, p_scales)
    if is_checked or isinstance(gain, Tensor) or (q_format._follows_range and q_scales is None):
        query, gain = query * gain, 1.0
    q, k = _tokens(query, q_format, q_scales), _tokens(key, k_format, k_scales)
    v = _tokens(value, v_format, v_scales)

    if is_checked:
        last = Block(query.shape[-2] - 1, query.shape[-2], key.shape[-2])
        scores = Scores(qk, _as_rows(q), _as_rows(k), tuple(query.shape[:-2]), masks, dtype)
        probabilities.warn_if_diffuse(pv, scores.probabilities(last, 0), p_scales)

    mask = masks.mask
    if mask is not None:
        mask = mask if mask.dtype is torch.bool else mask.float()
        mask = _by_head(mask.expand(*query.shape[:-1], key.shape[-2]))
    p = (None if p_scales is None else p_scales[0], p_format)
    multipliers = (first._effective, second._effective)
    out = operators.attention((q, k, v), p, mask, masks.is_causal, gain, multipliers, dtype)
    return out if query.dim() == 4 else out.reshape(*query.shape[:-1], value.shape[-1])


def _is_plain(site: Site) -> bool:
    settings = site.settings
    formats = settings.arithmetic._formats
    if site.moves or site.report is not None or settings.arithmetic._modelled is not None:
        return False
    is_plain = formats is not None and not settings.arithmetic._is_blocked
    return is_plain and settings.kernel in (None, "factored")


def _by_head(stack: Tensor) -> Tensor:
    """[batch, head, token, feature]"""
    return stack if stack.dim() == 4 else stack[None, None].flatten(0, -4)


def _tokens(values: Tensor, format: Format, scales: Scales | None) -> Operand:
    """The kernel itself fits the scales of single tokens."""
    if format.per == "row":
        return Operand(_by_head(values), format)
    return Operand(
        _by_head(values), format, *(scales or scales_of(values, format, 0, "an operand"))
    )


def _as_rows(tokens: Operand) -> Operand:
    """As `Scores` takes them."""
    rows = tokens._replace(values=tokens.values.flatten(0, 1))
    assert rows.format is not None
    if rows.scale is not None:
        return rows
    return Operand(rows.values, rows.format, *operators.scales(rows.values, 2, rows.format))


def _reach(site: Site) -> _Reach:
    m = site.settings.arithmetic._effective
    if max(m.bits) > 8:
        return _Reach()
    m._circuit.note("attention_reaches", _examine)
    reaches: tuple[_Reach, _Reach] = m._circuit.attention_reaches  # type: ignore[attr-defined]
    formats = site.settings.arithmetic._formats
    assert formats is not None
    return reaches[1] if formats[0].asymmetric or formats[1].asymmetric else reaches[0]


def _examine(circuit: Circuit) -> tuple[_Reach, _Reach]:
    """Without zero points and with them, since their terms too must fit a sum's 32 bits."""
    spec = circuit.prepared[1]
    fields = {name: int(number) for name, number in (item.split("=") for item in spec.split())}
    if not 0 <= fields.get("terms", -1) <= _MOST_TERMS:
        return _Reach(), _Reach()
    # A value's offset is added for every key, which is right only if m(0, v) cancels it.
    skips_zeros = "w_offset" not in fields or zeros.is_absorbing(circuit)

    def reach(zero_point_terms: int) -> _Reach:
        longest = (2**31 - 1) // max(fields.get("largest", 0) + zero_point_terms, 1)
        return _Reach(longest, min(longest, _MOST_KEYS) if skips_zeros else 0)

    return reach(0), reach(1 << sum(circuit.bits))


@run_while_tracing
def _has_tensor_cores(index: int) -> bool:
    return _C.describe_device(index).capability >= 80
