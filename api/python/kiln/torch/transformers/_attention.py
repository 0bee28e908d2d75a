"""The function that transformers calls for attn_implementation="kiln"."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._arguments import autocast, needs_gradient
from .._attention import attention
from ._mask import Description, Layout, Mask, Packing, can_read
from ._parts import Part, why_not_gemm

# Models hand on whatever they were called with. Any other tensor may be meant to change the scores.
BYSTANDERS = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "encoder_hidden_states",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "position_ids",
        "s_aux",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
    }
)
MOST_HEAD_SIZE, HEAD_MULTIPLE = 256, 8


class StockAttention(NamedTuple):
    """Where a module's calls went before."""

    implementation: str
    eager: Callable[..., Any]
    supports_sdpa: bool
    rotary: Callable[..., Any] | None = None  # its rotary function, if Kiln's computes the same

    @staticmethod
    def of(module: nn.Module) -> "StockAttention | None":
        """None unless the module calls transformers' AttentionInterface."""
        found = _read_class(module.__class__)
        if found is None or not hasattr(module, "config"):
            return None
        implementation = module.config._attn_implementation or "eager"
        return found if implementation == "kiln" else found._replace(implementation=implementation)


@cache
def _read_class(cls: type[nn.Module]) -> StockAttention | None:
    for base in cls.__mro__:
        for method in vars(base).values():
            function = inspect.unwrap(method) if inspect.isfunction(method) else None
            if function is None or "ALL_ATTENTION_FUNCTIONS" not in function.__code__.co_names:
                continue
            eager = [
                function.__globals__[name]
                for name in function.__code__.co_names
                if "eager" in name and name in function.__globals__
            ]
            classes = [
                each for each in vars(sys.modules[function.__module__]).values() if isinstance(each, type)
            ]
            supports_sdpa = any(vars(each).get("_supports_sdpa") for each in classes)
            if eager:
                # As transformers would choose, but for softcap and sinks, which its "sdpa" drops.
                return StockAttention("default", eager[0], supports_sdpa)
    return None


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, seq, dim], and returns [batch, seq, heads, dim] and any probabilities."""
    part = getattr(module, "_kiln", None) or Part("attention", details=StockAttention.of(module))
    if isinstance(attention_mask, Mask):
        _find_documents(module, attention_mask.description, keywords.get("position_ids"))
    layout = _why_not(query, key, value, keywords) or _layout_of(
        module, part.details, attention_mask, query, key, value, keywords
    )
    if isinstance(layout, str):
        part.go_back(layout)
        return _attend_as_before(part.details, module, query, key, value, attention_mask, keywords)

    q, k, v = autocast(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    options: dict[str, Any] = {
        "causal": "bottom_right" if layout.causal else None,
        "window": (layout.left, layout.right),
        "scale": keywords.get("scaling"),
        "softcap": keywords.get("softcap"),
        "sinks": keywords.get("s_aux"),
        "deterministic": bool(keywords.get("deterministic")),
    }
    if layout.queries is None or layout.keys is None:
        if layout.key_count is not None:
            k, v = k[:, : layout.key_count], v[:, : layout.key_count]
        return attention(q, k, v, seqlens_kv=layout.key_counts, **options), None

    options |= {"cu_seqlens_q": layout.queries.offsets, "cu_seqlens_kv": layout.keys.offsets}
    o = attention(_pack(q, layout.queries), _pack(k, layout.keys), _pack(v, layout.keys), **options)
    return _unpack(o, layout.queries, q.shape[:2]), None


def _attend_as_before(
    stock: StockAttention | None,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Other implementations than these two look themselves up in the config, and so cannot be called."""
    needs_eager = (
        keywords.get("softcap") or keywords.get("s_aux") is not None or keywords.get("output_attentions")
    )
    is_eager = (
        stock is not None
        and stock.implementation != "sdpa"
        and (stock.implementation == "eager" or needs_eager or not stock.supports_sdpa)
    )
    if isinstance(mask, Mask):
        mask = mask.description.for_implementation("eager" if is_eager else "sdpa")
    return (stock.eager if stock and is_eager else sdpa_attention_forward)(module, q, k, v, mask, **keywords)


def _why_not(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> str:
    if reason := why_not_gemm(q, k, v):
        return reason
    for name, value in keywords.items():
        is_asked_for = name in ("dropout", "output_attentions", "cache") and value
        if is_asked_for or (isinstance(value, Tensor) and name not in BYSTANDERS):
            return f"it is given {name}"
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or q.shape[0] != k.shape[0]
        or k.shape[:3] != v.shape[:3]
        or q.shape[1] % k.shape[1] != 0
    ):
        return "its operands broadcast"
    if any(x.shape[3] % HEAD_MULTIPLE != 0 or x.shape[3] > MOST_HEAD_SIZE for x in (q, v)):
        return f"its head size is not a multiple of {HEAD_MULTIPLE} up to {MOST_HEAD_SIZE}"
    return "" if keywords.get("scaling") is None or keywords["scaling"] > 0 else "its scale is not positive"


def _find_documents(module: nn.Module, mask: Description, position_ids: Tensor | None) -> None:
    """A collator packs documents into one row, and gives no attention_mask."""
    sizes = mask.arguments
    is_one_row = (
        sizes["attention_mask"] is None
        and sizes["q_length"] == sizes["kv_length"] > 1
        and sizes["batch_size"] == 1
    )
    if (
        mask.has_documents is not None
        or not is_one_row
        or position_ids is None
        or position_ids.shape != (1, sizes["q_length"])
    ):
        return
    if getattr(module, "is_causal", False) and (module.training or can_read(position_ids)):
        mask.separate_documents(position_ids)


def _layout_of(
    module: nn.Module,
    stock: StockAttention | None,
    mask: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keywords: dict[str, Any],
) -> Layout | str:
    layout: Layout | str
    if mask is None:
        layout = _without_mask(module, stock, q.shape[2], k.shape[2], keywords)
    elif not isinstance(mask, Mask):
        return "its mask is a matrix"
    elif tuple(mask.description.arguments[size] for size in ("batch_size", "q_length", "kv_length")) != (
        q.shape[0],
        q.shape[2],
        k.shape[2],
    ):
        return "its mask is for other keys"
    else:
        layout = mask.description.layout
    if isinstance(layout, str):
        return layout
    if layout.key_counts is not None and needs_gradient(q, k, v):
        return "a backward pass would go through a static cache"
    queries, keys = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return layout
    is_padded = layout.keys is not None and layout.keys.kept is not None
    if queries is None or keys is None or is_padded or layout.key_count or layout.key_counts is not None:
        return "only one of cu_seq_lens_q and cu_seq_lens_k is given, or both with padding or a static cache"
    return replace(layout, queries=Packing(queries.int()), keys=Packing(keys.int()))


def _without_mask(
    module: nn.Module, stock: StockAttention | None, queries: int, keys: int, keywords: dict[str, Any]
) -> Layout | str:
    """Each implementation has its own idea of what no mask means."""
    implementation = "default" if stock is None else stock.implementation
    if implementation == "eager":
        return Layout()
    is_causal = keywords.get("is_causal")
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if implementation == "sdpa":
        return Layout(causal) if not causal or queries in (1, keys) else "its diagonal starts at the top left"
    reach = -1 if keywords.get("sliding_window") is None else keywords["sliding_window"] - 1
    return Layout(causal, reach, -1 if causal else reach)


def _pack(x: Tensor, packing: Packing) -> Tensor:
    return x.flatten(0, 1) if packing.order is None else x[packing.order]


def _unpack(o: Tensor, packing: Packing, shape: torch.Size) -> Tensor:
    """Attention gives 0 in the rows past the last offset, which are the padding."""
    if packing.order is None:
        return o.unflatten(0, shape)
    return o.new_empty((*shape, *o.shape[1:])).index_put_(packing.order, o)
