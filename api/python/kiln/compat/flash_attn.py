"""FlashAttention 2's functions, on kiln.torch.attention.

`num_splits` and the `max_seqlen` arguments only guide FlashAttention's scheduling, and have no effect here.
Any other argument is honoured, or raises.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._flash import Cache, Rotation, attend, is_local

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Over [batch, seq, heads, dim]. The other arguments are flash_attn_varlen_func's from `dropout_p` on."""
    return flash_attn_varlen_func(q, k, v, None, None, 0, 0, *arguments, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`kv` is [batch, seq, 2, heads, dim]."""
    k, v = _unpack("kv", kv)
    return flash_attn_func(q, k, v, *arguments, **keywords)


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`qkv` is [batch, seq, 3, heads, dim]."""
    q, k, v = _unpack("qkv", qkv)
    return flash_attn_func(q, k, v, *arguments, **keywords)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Over [tokens, heads, dim]. With `return_attn_probs`, returns `(out, lse, an empty tensor)`."""
    if return_attn_probs and dropout_p > 0:
        raise NotImplementedError(
            "return_attn_probs: with dropout it asks for every probability, which Kiln never stores"
        )
    keys: dict[str, Any] = {"cu_seqlens_kv": cu_seqlens_k}
    if block_table is not None and cu_seqlens_k is not None:
        keys = {"seqlens_kv": cu_seqlens_k.diff()}
    results = attend(
        q,
        k,
        v,
        softmax_scale,
        causal,
        window_size,
        softcap,
        cu_seqlens_q=cu_seqlens_q,
        page_table=block_table,
        dropout=dropout_p,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **keys,
    )
    return (*results, q.new_empty(0)) if return_attn_probs else results


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`kv` is [tokens, 2, heads, dim]."""
    k, v = _unpack("kv", kv)
    return flash_attn_varlen_func(q, k, v, *arguments, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **keywords: Any
) -> Any:
    """`qkv` is [tokens, 3, heads, dim]."""
    q, k, v = _unpack("qkv", qkv)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **keywords
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v`, if given, into the caches at `cache_seqlens`, and attends to the caches.

    `cache_seqlens` is left as it was. With `return_softmax_lse`, returns `(out, lse)`.
    """
    cache = Cache(k_cache, v_cache, q.shape[0], cache_seqlens, cache_batch_idx, block_table)
    rotation = Rotation.of(rotary_cos, rotary_sin, rotary_interleaved, None, causal or is_local(window_size))
    return attend(
        cache.append(q, None, (k, v), None, rotation),
        cache.k,
        cache.v,
        softmax_scale,
        causal,
        window_size,
        softcap,
        seqlens_kv=cache.lengths,
        kv_starts=cache_leftpad,
        page_table=cache.page_table,
        alibi_slopes=alibi_slopes,
        return_lse=return_softmax_lse,
    )


def _unpack(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    """Into one tensor for each letter of its name."""
    if packed.dim() < 4 or packed.shape[-3] != len(name):
        raise ValueError(
            f"{name}: the shape is {list(packed.shape)}, but must be [..., {len(name)}, heads, dim]"
        )
    return packed.unbind(-3)
