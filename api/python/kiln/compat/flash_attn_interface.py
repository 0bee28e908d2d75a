"""FlashAttention 3's functions, with the keywords that vLLM and SGLang add, on kiln.torch.attention.

`num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata`, `fa_version`, `ver` and the `max_seqlen`
arguments only guide FlashAttention's scheduling, and have no effect here. Any other argument is honoured, or
raises.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._flash import Cache, Rotation, attend, is_local

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, seq, heads, dim]. With `return_attn_probs`, returns `(out, lse)`."""
    shared = (softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale), attention_chunk)
    return attend(q, k, v, *shared, qv=qv, deterministic=deterministic, return_lse=return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is [batch, seq, 3, heads, dim], or with `num_heads_q` [batch, seq, heads + 2 * kv_heads, dim]."""
    spare = 0 if num_heads_q is None else qkv.shape[2] - num_heads_q
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.dim() == 4 and num_heads_q is not None and spare > 0 and spare % 2 == 0:
        q, k, v = qkv.split_with_sizes([num_heads_q, spare // 2, spare // 2], 2)
    else:
        raise ValueError(
            f"qkv: the shape is {list(qkv.shape)}, but must be [batch, seq, 3, heads, dim], "
            "or [batch, seq, num_heads_q + 2 * kv_heads, dim]"
        )
    shared = (softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale), attention_chunk)
    return attend(q, k, v, *shared, deterministic=deterministic, return_lse=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    ver: int = 3,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    block_table: Tensor | None = None,
    s_aux: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    fa_version: int = 3,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:
    """Over [tokens, heads, dim], or with `block_table` over pages. If asked, returns `(out, lse)`."""
    if cp_world_size != 1:
        raise NotImplementedError(
            "cp_world_size: Kiln has no causal mask over keys that are dealt out to ranks"
        )
    shared = (softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale), attention_chunk)
    return attend(
        q,
        k,
        v,
        *shared,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_k,
        seqlens_q=seqused_q,
        seqlens_kv=seqused_k,
        page_table=block_table,
        qv=_either(qv=qv, q_v=q_v),
        sinks=_either(sinks=sinks, s_aux=s_aux),
        dropout=dropout_p,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_lse=return_attn_probs or return_softmax_lse,
        out=out,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    ver: int = 3,
    s_aux: Tensor | None = None,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    fa_version: int = 3,
) -> Any:
    """Writes `k` and `v`, if given, into the caches at `cache_seqlens`, and attends to the caches.

    `cache_seqlens` is left as it was. With `return_softmax_lse`, returns `(out, lse)`.
    """
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    table = _either(page_table=page_table, block_table=block_table)
    cache = Cache(k_cache, v_cache, batch, cache_seqlens, cache_batch_idx, table)
    queries_advance = causal or is_local(window_size) or attention_chunk > 0
    rotation = Rotation.of(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, queries_advance)
    q = cache.append(q, cu_seqlens_q, (k, v), cu_seqlens_k_new, rotation, (k_descale, v_descale))
    shared = (softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale), attention_chunk)
    return attend(
        q,
        cache.k,
        cache.v,
        *shared,
        cu_seqlens_q=cu_seqlens_q,
        seqlens_kv=cache.lengths,
        kv_starts=cache_leftpad,
        page_table=cache.page_table,
        qv=qv,
        sinks=_either(sinks=sinks, s_aux=s_aux),
        return_lse=return_softmax_lse,
        out=out,
    )


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Joins [splits, batch, seq, heads, dim] by their [splits, batch, seq, heads]. Returns `(out, lse)`."""
    if out_partial.shape[:-1] != lse_partial.shape:
        raise ValueError(
            f"lse_partial: the shape is {list(lse_partial.shape)}, but must be {list(out_partial.shape[:-1])}"
        )
    lse = lse_partial.logsumexp(0)
    weights = (lse_partial - lse).exp()[..., None]
    # A split that saw no key counts for nothing, whatever it holds.
    joined = torch.where(lse_partial[..., None] == -torch.inf, 0, weights * out_partial).sum(0)
    return joined.to(out_dtype or out_partial.dtype) if out is None else out.copy_(joined), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *_: object,
    **__: object,
) -> Tensor:
    """Kiln schedules on the device, so this is a placeholder that callers can store and pass on."""
    return cache_seqlens.new_zeros(1)


def is_fa_version_supported(fa_version: int, device: object = None) -> bool:
    return fa_version_unsupported_reason(fa_version) is None


def fa_version_unsupported_reason(fa_version: int, device: object = None) -> str | None:
    return None if fa_version in (2, 3) else "Kiln has the interfaces of FlashAttention 2 and 3"


def _either(**synonyms: Tensor | None) -> Tensor | None:
    first, second = synonyms.values()
    if first is not None and second is not None:
        raise ValueError(f"{', '.join(synonyms)}: they are the same argument, so give one")
    return second if first is None else first
