"""Appends to transformers' static cache with two launches, where its own code takes five."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from .._formula import formula
from .._host import is_eager
from ._mask import Mask
from ._parts import why_not


def on_kiln(cache: Any, mask: object) -> Any:
    """A write past the end is dropped, so Kiln takes over only where its mask has checked for room."""
    layout = mask.description.layout if isinstance(mask, Mask) else None
    is_plain = getattr(type(cache), "update", None) is Cache.update and "update" not in vars(cache)
    has_room = layout is not None and layout.key_counts is not None
    return _Appending(cache) if is_plain and has_room and not cache.offloading else cache


@formula("bhtD bhtE s bhsD bhsE", "=keys =values")
def _append(keys: Any, values: Any, places: Any, k: Any, v: Any) -> tuple[Any, Any]:
    return keys.index_copy(2, places, k), values.index_copy(2, places, v)


@formula("1", "=length")
def _advance(length: Any) -> tuple[Any]:
    return (length + 1,)


class _Appending:
    """Stands for a cache in one call of an attention module."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(
        self, k: Tensor, v: Tensor, index: int, *others: Any, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        layer: Any = self._cache.layers[index] if index < len(self._cache.layers) else None
        if type(layer) is not StaticLayer or not layer.is_initialized or not _can_append(layer, k, v):
            return self._cache.update(k, v, index, *others, **keywords)
        return _append_to(layer, k, v)


def _append_to(layer: Any, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    keys, values, length = layer.keys, layer.values, layer.cumulative_length
    count = k.shape[2]
    if count == 1:
        place = length.view(1).view(torch.int32)[:1]  # its low word
        _append.launch((keys, values, place, k, v, keys, values))
        _advance.launch((place, place))
    else:
        places = torch.arange(count, dtype=torch.int32, device=k.device) + length
        _append.launch((keys, values, places, k, v, keys, values))
        length.add_(count)
    torch.autograd.graph.increment_version((keys, values, length))
    return keys, values


def _can_append(layer: Any, k: Tensor, v: Tensor) -> bool:
    keys, values, length = layer.keys, layer.values, layer.cumulative_length
    return (
        not why_not(k, v, keys, values)
        and is_eager(k, v, keys, values, length)
        and (length.dtype, length.dim(), length.device) == (torch.int64, 0, k.device)
        and k.dim() == 4
        and (*keys.shape[:2], k.shape[2], keys.shape[3]) == k.shape
        and (*k.shape[:3], values.shape[3]) == v.shape
        and keys.shape[:3] == values.shape[:3]
    )
