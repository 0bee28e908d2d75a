"""FlashAttention 3's functions, on kiln.torch.attention.

`num_splits`, `pack_gqa` and the `max_seqlen` arguments only guide FlashAttention's scheduling, and have no
effect here. Any other argument is honoured, or raises NotImplementedError.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch import attention
from ..torch._arguments import check_tensor

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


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
    _refuse(qv=qv, attention_chunk=attention_chunk, sm_margin=sm_margin)
    options = _options(softmax_scale, causal, window_size, softcap, q_descale, k_descale, v_descale)
    return attention(q, k, v, return_lse=return_attn_probs, deterministic=deterministic, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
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
    """Attention over [tokens, heads, dim]. With `return_attn_probs`, returns `(out, lse)`."""
    _refuse(seqused_q=seqused_q, qv=qv, attention_chunk=attention_chunk, sm_margin=sm_margin)
    options = _options(softmax_scale, causal, window_size, softcap, q_descale, k_descale, v_descale)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_kv": cu_seqlens_k, "seqlens_kv": seqused_k}
    return attention(q, k, v, return_lse=return_attn_probs, deterministic=deterministic, **options)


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
) -> Any:
    """Writes `k` and `v`, if given, into the caches at `cache_seqlens`, and attends to the caches.

    `cache_seqlens` is left as it was. With `return_softmax_lse`, returns `(out, lse)`.
    """
    _refuse(qv=qv, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens)
    _refuse(cache_leftpad=cache_leftpad, cu_seqlens_k_new=cu_seqlens_k_new, attention_chunk=attention_chunk)
    _refuse(scheduler_metadata=scheduler_metadata, sm_margin=sm_margin)
    options = _options(softmax_scale, causal, window_size, softcap, q_descale, k_descale, v_descale)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k, v: appending needs both of them, and cache_seqlens")

    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if cache_batch_idx is not None:
        check_tensor("cache_batch_idx", cache_batch_idx, [torch.int32], q.device, [batch])
        # A row of a dense cache is one long page.
        page_table = cache_batch_idx[:, None] if page_table is None else page_table[cache_batch_idx]
    elif page_table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    added = 0 if k is None else k.shape[1]
    capacity = k_cache.shape[1] * (1 if page_table is None else page_table.shape[1])
    lengths = capacity if cache_seqlens is None else cache_seqlens
    if isinstance(lengths, int):
        if not 0 <= lengths <= capacity - added:
            raise ValueError(f"cache_seqlens: {lengths} keys and {added} new ones do not fit in {capacity}")
        lengths = q.new_full((batch,), lengths, dtype=torch.int32)
    check_tensor("cache_seqlens", lengths, [torch.int32], q.device, [batch])
    if k is not None and v is not None:
        _append(k_cache, v_cache, k, v, lengths, page_table)
        lengths = lengths + added

    options |= {"cu_seqlens_q": cu_seqlens_q, "seqlens_kv": lengths, "page_table": page_table}
    return attention(q, k_cache, v_cache, return_lse=return_softmax_lse, **options)


def _append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Tensor, page_table: Tensor | None
) -> None:
    batch, added = lengths.shape[0], k.shape[1]
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_tensor(name, new, [cache.dtype], cache.device, (batch, added, *cache.shape[2:]))
    places = lengths[:, None] + torch.arange(added, device=k.device)
    if page_table is None:
        rows = torch.arange(batch, device=k.device)[:, None]
    else:
        page_size = k_cache.shape[1]
        rows, places = page_table.gather(1, places // page_size), places % page_size
    k_cache[rows, places] = k.detach()
    v_cache[rows, places] = v.detach()


def _refuse(**arguments: Tensor | int | None) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"{name}: Kiln does not support this argument of FlashAttention")


def _options(
    scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, *descales: Tensor | None
) -> dict[str, Any]:
    left, right = (max(side, -1) for side in window_size)
    return {
        "scale": scale,
        "causal": "bottom_right" if causal else None,
        "window": (left, -1 if causal else right),
        "softcap": max(softcap, 0.0),
        **{f"{x}_scale": _one_scale(f"{x}_descale", each) for x, each in zip("qkv", descales, strict=True)},
    }


def _one_scale(name: str, descale: Tensor | None) -> Tensor | None:
    """Only the strides can show, with no read from the device, that all its elements are equal."""
    if descale is None:
        return None
    if any(size > 1 and stride != 0 for size, stride in zip(descale.shape, descale.stride(), strict=True)):
        raise NotImplementedError(
            f"{name}: Kiln has one scale for a tensor, not one for each sequence and head; "
            "pass one element, or one that is expanded"
        )
    return descale[(0,) * descale.dim()]
