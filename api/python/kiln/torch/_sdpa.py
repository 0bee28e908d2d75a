"""torch.nn.functional's scaled_dot_product_attention, on kiln.torch.attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._arguments import autocast, check_tensor
from ._attention import attention
from ._attention_inputs import HALVES

HEAD_MULTIPLE = 8


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As in torch.nn.functional, for f16 and bf16. The operands are [..., heads, seq, dim]."""
    query, key, value = autocast(query, key, value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x, HALVES if x is query else [query.dtype])
        if x.dim() < 2:
            raise ValueError(f"{name}: the shape is {list(x.shape)}, but must be [..., seq, dim]")
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (query, key, value))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    kv_heads = max(k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if kv_heads not in (1, heads) and not enable_gqa:
        raise ValueError(f"key: it has {kv_heads} heads and query has {heads}, which needs enable_gqa=True")

    def flat(x: Tensor, count: int) -> Tensor:
        return x.expand(*batch, count, *x.shape[-2:]).flatten(0, -4)

    options: dict[str, Any] = {
        "causal": "top_left" if is_causal else None,
        "scale": scale,
        "dropout": dropout_p,
    }
    if attn_mask is not None:
        mask = _with_rank(attn_mask, q.dim())
        options["mask" if mask.dtype == torch.bool else "bias"] = (
            mask if mask.dim() == 4 else flat(mask, mask.shape[-3])
        )
    operands = (flat(x, count).transpose(1, 2) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads)))
    o: Tensor = attention_at_any_size(*operands, **options).transpose(1, 2).unflatten(0, batch)
    return o[(0,) * (o.dim() - rank)]


def attention_at_any_size(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, **options: Any) -> Any:
    """Pads head sizes that the kernels do not take."""
    size, value_size = q.shape[-1], v.shape[-1]
    if size % HEAD_MULTIPLE == 0 and value_size % HEAD_MULTIPLE == 0:
        return attention(q, k, v, scale=scale, **options)
    out = options.pop("out", None)
    q, k, v = (pad(x, (0, -x.shape[-1] % HEAD_MULTIPLE)) for x in (q, k, v))
    results = attention(q, k, v, scale=size**-0.5 if scale is None else scale, **options)
    o, *others = results if isinstance(results, tuple) else (results,)
    o = o[..., :value_size] if out is None else out.copy_(o[..., :value_size])
    return (o, *others) if others else o


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.dim())]
