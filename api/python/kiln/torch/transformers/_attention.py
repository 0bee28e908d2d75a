"""The function that transformers calls for attn_implementation="kiln"."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import autocast
from .._attention import attention
from ._mask import Mask, Packing

# Models hand on whatever they were called with. Any other tensor may be meant to change the scores.
BYSTANDERS = frozenset(
    {
        "cache_position",
        "encoder_hidden_states",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "position_ids",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
    }
)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, seq, dim], and returns [batch, seq, heads, dim] and no probabilities."""
    if dropout:
        raise NotImplementedError(
            f"dropout: Kiln has no attention dropout, and this model trains with {dropout}; "
            "set attention_dropout or attn_pdrop to 0 in its config, "
            'or use model.set_attn_implementation("sdpa")'
        )
    for name, other in others.items():
        is_request = name in ("output_attentions", "cache") and other
        if is_request or (isinstance(other, Tensor) and name not in BYSTANDERS):
            raise NotImplementedError(
                f'{name}: Kiln\'s attention does not support it; use model.set_attn_implementation("eager")'
            )

    mask = _default_mask(module, is_causal, sliding_window) if attention_mask is None else attention_mask
    if not isinstance(mask, Mask):
        raise NotImplementedError(
            "attention_mask: Kiln cannot apply a mask that is given as a matrix; pass one of [batch, keys], "
            'or use model.set_attn_implementation("sdpa")'
        )
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        mask = _with_offsets(mask, cu_seq_lens_q, cu_seq_lens_k)

    q, k, v = autocast(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    options: dict[str, Any] = {
        "causal": "bottom_right" if mask.causal else None,
        "window": (mask.left, mask.right),
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "deterministic": bool(deterministic),
    }
    if mask.queries is None or mask.keys is None:
        if mask.key_count is not None:
            k, v = k[:, : mask.key_count], v[:, : mask.key_count]
        return attention(q, k, v, seqlens_kv=mask.key_counts, **options), None

    options |= {"cu_seqlens_q": mask.queries.offsets, "cu_seqlens_kv": mask.keys.offsets}
    o = attention(_pack(q, mask.queries), _pack(k, mask.keys), _pack(v, mask.keys), **options)
    return _unpack(o, mask.queries, q.shape[:2]), None


def _default_mask(module: nn.Module, is_causal: bool | None, sliding_window: int | None) -> Mask:
    """For a model that makes no mask."""
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    reach = -1 if sliding_window is None else sliding_window - 1
    return Mask(causal, reach, -1 if causal else reach)


def _with_offsets(mask: Mask, queries: Tensor | None, keys: Tensor | None) -> Mask:
    is_padded = mask.keys is not None and mask.keys.kept is not None
    if queries is None or keys is None or is_padded or mask.key_count or mask.key_counts is not None:
        raise NotImplementedError(
            "cu_seq_lens_q, cu_seq_lens_k: Kiln takes both or neither, and not with padding or a static cache"
        )
    return replace(mask, queries=Packing(queries.int()), keys=Packing(keys.int()))


def _pack(x: Tensor, packing: Packing) -> Tensor:
    if packing.kept is None:
        return x.flatten(0, 1)
    if x.requires_grad:  # the gradient of a row past the last offset may hold anything
        x = x.where(packing.kept[..., None, None], 0)
    return x[packing.order]


def _unpack(o: Tensor, packing: Packing, shape: torch.Size) -> Tensor:
    if packing.kept is None or packing.order is None:
        return o.unflatten(0, shape)
    rows = o.new_empty((*shape, *o.shape[1:])).index_put_(packing.order, o)
    return rows.where(packing.kept[..., None, None], 0)
