"""The functions that transformers calls for attn_implementation="kiln", and in continuous batching."""

import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._arguments import FLOATS, autocast, needs_gradient
from .._attention import attention
from .._attention_backward import WIDEST_HEAD
from .._sdpa import HEAD_MULTIPLE
from ._mask import Description, Layout, Mask, as_additive, can_read
from ._parts import PLAIN_TYPES, Part, why_not_gemm

# Models hand on whatever they were called with. Any other tensor than these, which are honoured or have no
# part in attention, may be meant to change the scores.
KNOWN_TENSORS = frozenset(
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
        "position_bias",
        "position_ids",
        "s_aux",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
    }
)
# Without a backward pass, as in latent attention.
WIDE_HEAD_SIZES = ((512, 512), (576, 512))


class StockAttention(NamedTuple):
    """Where a module's calls went before."""

    implementation: str
    eager: Callable[..., Any]
    supports_sdpa: bool
    # Only where Kiln's rotary function computes the same as the module's.
    rotary: Callable[..., Any] | None = None
    stock_class: type | None = None
    joins_projections: bool = False  # so that a stand-in can take the module's place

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

    return _attend_on_kiln(query, key, value, layout, keywords), None


def _attend_on_kiln(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, keywords: dict[str, Any]
) -> Any:
    q, k, v = autocast(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    options: dict[str, Any] = {
        "causal": "bottom_right" if layout.causal else None,
        "window": (layout.left, layout.right),
        "scale": keywords.get("scaling"),
        "softcap": keywords.get("softcap"),
        "sinks": keywords.get("s_aux"),
        "bias": keywords.get("position_bias"),
        "dropout": keywords.get("dropout") or 0.0,
        "deterministic": bool(keywords.get("deterministic")),
    }
    if layout.matrix is not None and layout.matrix.dtype == torch.bool:
        options["mask"] = layout.matrix
    elif layout.matrix is not None:
        options["bias"] = layout.matrix if options["bias"] is None else layout.matrix + options["bias"]
    if layout.query_offsets is not None:
        offsets = {"cu_seqlens_q": layout.query_offsets, "cu_seqlens_kv": layout.key_offsets}
        o = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options | offsets)
        return o.unflatten(0, q.shape[:2])
    if layout.key_count is not None:
        k, v = k[:, : layout.key_count], v[:, : layout.key_count]
        if options["bias"] is not None:
            options["bias"] = options["bias"][..., : layout.key_count]
    return attention(q, k, v, seqlens_kv=layout.key_counts, kv_starts=layout.key_starts, **options)


def attend_paged(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    cache: Any,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor | dict[str, Tensor],
    read_index: list[Tensor],
    write_index: list[Tensor],
    **keywords: Any,
) -> tuple[Tensor, None]:
    """For `generate_batch`, whose one row holds the new tokens of all its requests."""
    window = getattr(module, "sliding_window", None)
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k["sliding_attention" if window else "full_attention"]
    k, v = cache.update(key, value, module.layer_idx, read_index, write_index)
    k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    keywords = {name: keywords[name] for name in ("scaling", "softcap", "s_aux") if name in keywords}
    offsets = cu_seq_lens_q.int(), cu_seq_lens_k.int()
    layout = Layout(True, window - 1 if window else -1, query_offsets=offsets[0], key_offsets=offsets[1])
    part = getattr(module, "_kiln", None) or Part("attention", details=StockAttention.of(module))
    if reason := _why_not(query, k, v, keywords):
        part.go_back(reason)
        seen = _packed_causal_matrix(*offsets, query.shape[2], k.shape[2], window)
        additive = as_additive(seen, query.dtype)
        return _attend_as_before(part.details, module, query, k, v, additive, keywords)[0], None
    return _attend_on_kiln(query, k, v, layout, keywords), None


def _packed_causal_matrix(
    query_offsets: Tensor, key_offsets: Tensor, queries: int, keys: int, window: int | None
) -> Tensor:
    rows, columns = (
        torch.arange(count, dtype=torch.int32, device=key_offsets.device) for count in (queries, keys)
    )
    sequences = torch.searchsorted(query_offsets, rows, right=True).clamp(max=len(query_offsets) - 1)
    behind = (rows + (key_offsets - query_offsets)[sequences])[:, None] - columns
    return ((columns >= key_offsets[sequences - 1, None]) & (behind >= 0) & (behind < (window or keys)))[
        None, None
    ]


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
    is_eager = stock is not None and _runs_eagerly(stock, keywords)
    if isinstance(mask, Mask):
        mask = mask.description.for_implementation("eager" if is_eager else "sdpa")
    return (stock.eager if stock and is_eager else sdpa_attention_forward)(module, q, k, v, mask, **keywords)


def _runs_eagerly(stock: StockAttention, keywords: dict[str, Any]) -> bool:
    needs_eager = (
        keywords.get("softcap") or keywords.get("s_aux") is not None or keywords.get("output_attentions")
    )
    return stock.implementation != "sdpa" and bool(
        stock.implementation == "eager" or needs_eager or not stock.supports_sdpa
    )


def _why_not(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> str:
    if reason := why_not_gemm(q, k, v):
        return reason
    for name, value in keywords.items():
        is_asked_for = name in ("output_attentions", "cache") and value
        if is_asked_for or (isinstance(value, Tensor) and name not in KNOWN_TENSORS):
            return f"it is given {name}"
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or q.shape[0] != k.shape[0]
        or k.shape[:3] != v.shape[:3]
        or q.shape[1] % k.shape[1] != 0
    ):
        return "its operands broadcast"
    is_wide = (q.shape[3], v.shape[3]) in WIDE_HEAD_SIZES and not needs_gradient(q, k, v)
    if not is_wide and any(x.shape[3] % HEAD_MULTIPLE != 0 or x.shape[3] > WIDEST_HEAD for x in (q, v)):
        return f"its head size is not a multiple of {HEAD_MULTIPLE} up to {WIDEST_HEAD}"
    if not 0 <= (keywords.get("dropout") or 0) < 1:
        return "it drops everything"
    if not _broadcasts_to_scores(keywords.get("position_bias"), q, k, FLOATS):
        return "its position_bias does not broadcast to its scores"
    return "" if keywords.get("scaling") is None or keywords["scaling"] > 0 else "its scale is not positive"


def _broadcasts_to_scores(x: Tensor | None, q: Tensor, k: Tensor, dtypes: Collection[torch.dtype]) -> bool:
    if x is None:
        return True
    is_plain = type(x) in PLAIN_TYPES and x.dim() == 4 and x.dtype in dtypes and x.device == q.device
    return is_plain and all(
        size == 1 or size == full for size, full in zip(x.shape, (*q.shape[:3], k.shape[2]), strict=True)
    )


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
        layout = Layout(matrix=mask)
    elif tuple(mask.description.arguments[size] for size in ("batch_size", "q_length", "kv_length")) != (
        q.shape[0],
        q.shape[2],
        k.shape[2],
    ):
        return "its mask is for other keys"
    else:
        layout = mask.description.as_layout()
    if isinstance(layout, str):
        return layout
    has_bias = keywords.get("position_bias") is not None
    if stock is not None and _runs_eagerly(stock, keywords):
        # Eager attention adds whatever mask it is given, and may know nothing of a bias.
        if not isinstance(mask, Mask) and mask is not None and mask.dtype == torch.bool:
            return "its eager attention is given a boolean mask"
        if has_bias and "position_bias" not in stock.eager.__code__.co_varnames:
            return "its eager attention takes no position_bias"
    if not _broadcasts_to_scores(layout.matrix, q, k[:, :, : layout.key_count], (torch.bool, *FLOATS)):
        return "its mask does not broadcast to its scores"
    queries, keys = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if queries is not None or keys is not None:
        others = (layout.key_count, layout.key_counts, layout.key_starts, layout.matrix)
        if queries is None or keys is None or any(other is not None for other in others):
            return (
                "only one of cu_seq_lens_q and cu_seq_lens_k is given, or both with padding or a static cache"
            )
        layout = replace(layout, query_offsets=queries.int(), key_offsets=keys.int())
    return (
        "it has a position_bias over packed sequences"
        if has_bias and layout.query_offsets is not None
        else layout
    )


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
