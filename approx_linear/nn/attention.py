"""Multi-head attention, with each of its six products in a layer of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from approx_linear.arithmetic import ArithmeticLike
from approx_linear.functional.attention import additive_mask, attend
from approx_linear.multipliers import Multiplier
from approx_linear.nn.base import ApproxModule
from approx_linear.nn.composite import ApproxComposite, ApproxWeight
from approx_linear.nn.intercept import unintercepted
from approx_linear.nn.linear import ApproxLinear
from approx_linear.nn.matmul import ApproxMatmul
from approx_linear.nn.options import without_weight_options


class ApproxProjection(ApproxWeight):
    """The projection of query (0), key (1) or value (2), whose weight may be packed with others."""

    def __init__(self, parent: nn.MultiheadAttention, index: int) -> None:
        is_packed = parent._qkv_same_embed_dim
        name = "in_proj_weight" if is_packed else f"{'qkv'[index]}_proj_weight"
        super().__init__(parent, name, parent.embed_dim)
        first = index * parent.embed_dim if is_packed else 0
        self._rows = (first, first + parent.embed_dim)

    def _arrange(self, weight: Tensor) -> Tensor:
        return weight[self._rows[0] : self._rows[1]]


class ApproxMultiheadAttention(ApproxComposite, nn.MultiheadAttention):
    """An `nn.MultiheadAttention` with `multiplier=` in every product.

    `attention=` gives the two attention products, `qk` and `pv`, another multiplier than the
    projections `q_proj`, `k_proj`, `v_proj` and `out_proj`. The other options go to all six, but
    those of weights to the projections alone.
    """

    @staticmethod
    def _product_names(module: Any) -> list[str]:
        return ["q_proj", "k_proj", "v_proj", "qk", "pv"]

    def _take_options(self, keywords: dict[str, Any]) -> dict[str, Any]:
        options = super()._take_options(keywords)
        return {
            "attention": keywords.pop("attention", options.get("multiplier", "exact"))
        } | options

    def _init_approx(self) -> None:
        """Adds the six layers to a complete `nn.MultiheadAttention`, as `ApproxModule` does."""
        self.q_proj, self.k_proj, self.v_proj = (
            ApproxProjection(self, index) for index in range(3)
        )
        device = next(self.parameters()).device
        self.qk, self.pv = (
            ApproxMatmul(role=role).to(device).train(self.training) for role in ("qk", "pv")
        )
        out_proj: Any = self.out_proj
        if not isinstance(out_proj, ApproxModule):
            out_proj.__class__ = ApproxLinear
            out_proj._init_approx()
        self.register_forward_pre_hook(_keep_unfused)

    @property
    def attention(self) -> Multiplier:
        """The multiplier of the attention products."""
        multiplier: Multiplier = self.qk.multiplier
        return multiplier

    @attention.setter
    def attention(self, multiplier: ArithmeticLike) -> None:
        self.configure(attention=multiplier)

    def configure(self, **options: Any) -> None:
        """`multiplier` goes to the projections, `attention` to `qk` and `pv`, the rest to all."""
        products = without_weight_options(options)
        products.pop("multiplier", None)
        if "attention" in options:
            if options.pop("attention") is None:
                raise TypeError(
                    "attention is None; pass a multiplier, or 'exact' for float products"
                )
            products["multiplier"] = products.pop("attention")
        self._configure(options, products)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        self._check_inputs(query, key, value, key_padding_mask, attn_mask)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        projected = [
            layer(input, getattr(self, layer.weight_name), bias)
            for layer, input, bias in zip(
                (self.q_proj, self.k_proj, self.v_proj), (query, key, value), biases, strict=True
            )
        ]
        options = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        out, weights = self._attend(projected, query, key, *options)
        return self.out_proj(out), weights

    def _attend(
        self,
        projected: Sequence[Tensor],
        query: Tensor,
        key: Tensor,
        key_padding_mask: Tensor | None,
        need_weights: bool,
        attn_mask: Tensor | None,
        average_attn_weights: bool,
        is_causal: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """All of `forward` that lies between the three projections and `out_proj`."""
        q, k, v = map(self._as_batch, projected)
        if query.is_nested:
            key_padding_mask = _is_padding(key, k)
        is_causal = is_causal and attn_mask is None  # With a mask, it only describes the mask.
        if is_causal and (self.bias_k is not None or self.add_zero_attn):
            attn_mask = q.new_ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(1)
            is_causal = False
        mask = self._merge_masks(key_padding_mask, attn_mask, q, k, query.dim() == 3)
        k, v, mask = self._append_keys(k, v, mask)
        if query.is_nested and mask is not None:  # Rows of padding are to widen no range.
            mask = mask.masked_fill(_is_padding(query, q)[:, None, :, None], -torch.inf)

        q, k, v = (t.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
        dropout = self.dropout if self.training else 0.0
        out, weights = unintercepted(
            attend, self.qk, self.pv, q, k, v, mask, dropout, is_causal, need_weights=need_weights
        )
        out = self._like(query, out.transpose(1, 2).flatten(2))
        if weights is None:
            return out, None
        weights = weights.mean(1) if average_attn_weights else weights
        return out, weights if query.dim() == 3 else weights[0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.qk.role, self.pv.role = "qk", "pv"  # Format 1 had no roles.

    def _layers(self) -> list[ApproxModule]:
        layers, out_proj = super()._layers(), self.out_proj
        return [*layers, out_proj] if isinstance(out_proj, ApproxModule) else layers

    def _as_batch(self, tokens: Tensor) -> Tensor:
        """[batch, token, feature], from any form that the inputs may have."""
        if tokens.is_nested:
            return nn.utils.rnn.pad_sequence(list(tokens.unbind()), batch_first=True)
        if tokens.dim() == 2:
            return tokens.unsqueeze(0)
        return tokens if self.batch_first else tokens.transpose(0, 1)

    def _like(self, query: Tensor, batch: Tensor) -> Tensor:
        """The inverse of `_as_batch`."""
        if query.is_nested:
            parts = [rows[: len(part)] for rows, part in zip(batch, query.unbind(), strict=False)]
            if query.layout == torch.jagged:  # Only equal offsets let it be added to the query.
                offsets = query.offsets()  # type: ignore[attr-defined]
                return torch.nested.nested_tensor_from_jagged(torch.cat(parts), offsets)
            return torch.nested.as_nested_tensor(parts)
        if query.dim() == 2:
            return batch[0]
        return batch if self.batch_first else batch.transpose(0, 1)

    def _merge_masks(
        self, padding: Tensor | None, pairs: Tensor | None, q: Tensor, k: Tensor, is_batched: bool
    ) -> Tensor | None:
        """One additive mask that broadcasts against [batch, head, query, key]."""
        batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
        if padding is not None:
            _check_mask("key_padding_mask", padding, [(batch, keys) if is_batched else (keys,)])
            padding = additive_mask(padding, q.dtype, keeps=False).reshape(batch, 1, 1, keys)
        if pairs is None:
            return padding
        _check_mask("attn_mask", pairs, [(queries, keys), (batch * self.num_heads, queries, keys)])
        pairs = additive_mask(pairs, q.dtype, keeps=False)
        pairs = pairs.unflatten(0, (batch, self.num_heads)) if pairs.dim() == 3 else pairs
        return pairs if padding is None else pairs + padding

    def _append_keys(
        self, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Adds the tokens of `add_bias_kv` and `add_zero_attn`, which every query may see."""
        keys = k.shape[1]
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat([k, self.bias_k.to(k.dtype).expand(k.shape[0], 1, -1)], dim=1)
            v = torch.cat([v, self.bias_v.to(v.dtype).expand(v.shape[0], 1, -1)], dim=1)
        if self.add_zero_attn:
            k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
        if mask is not None and k.shape[1] != keys:
            mask = pad(mask, (0, k.shape[1] - keys))
        return k, v, mask

    def _check_inputs(
        self, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor | None
    ) -> None:
        if query.is_nested or key.is_nested or value.is_nested:
            are_nested = query.is_nested and key.is_nested and value.is_nested
            if not are_nested or any(mask is not None for mask in masks):
                raise ValueError(
                    "nested inputs came with a dense one or a mask; nest query, key and value "
                    "and pass no mask, or pad all three"
                )
            return
        batch = 0 if self.batch_first else 1
        if (
            query.dim() not in (2, 3)
            or key.dim() != query.dim()
            or key.shape[:-1] != value.shape[:-1]
            or (query.dim() == 3 and query.shape[batch] != key.shape[batch])
        ):
            form = "B, {}" if self.batch_first else "{}, B"
            raise ValueError(
                f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and "
                f"{list(value.shape)}; reshape them to [{form.format('L')}, {self.embed_dim}], "
                f"[{form.format('S')}, {self.kdim}] and [{form.format('S')}, {self.vdim}], with "
                "or without B"
            )


def _keep_unfused(module: nn.Module, inputs: object) -> None:
    """`nn.TransformerEncoderLayer` runs a fused float kernel unless a child has a hook."""


def _is_padding(nested: Tensor, padded: Tensor) -> Tensor:
    lengths = torch.tensor([len(part) for part in nested.unbind()], device=padded.device)
    return torch.arange(padded.shape[1], device=padded.device) >= lengths[:, None]


def _check_mask(name: str, mask: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if not any(mask.shape == shape for shape in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(mask.shape)}; reshape it to {expected}")
