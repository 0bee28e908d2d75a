"""What FlashAttention's interfaces share: their options, and attention over a cache that it appends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..torch import rotary
from ..torch._arguments import check_tensor
from ..torch._attention_inputs import E4M3, HALVES, INDICES
from ..torch._sdpa import attention_at_any_size


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int | None] | None,
    softcap: float,
    descales: Sequence[Tensor | None] = (None, None, None),
    attention_chunk: int | None = 0,
    **options: Any,
) -> Any:
    """`options` are those of kiln.torch.attention."""
    left, right = _window(window_size)
    # As in FlashAttention, only FP8 has descales. vLLM passes them with any dtype.
    for name, x, descale in zip("qkv", (q, k, v), descales, strict=True):
        if descale is not None and x.dtype == E4M3:
            options[f"{name}_scale"] = descale
    return attention_at_any_size(
        q,
        k,
        v,
        softmax_scale,
        causal="bottom_right" if causal else None,
        window=(left, -1 if causal else right),
        softcap=max(softcap, 0.0),
        chunk=attention_chunk or None,
        **options,
    )


def is_local(window_size: Sequence[int | None] | None) -> bool:
    return _window(window_size) != (-1, -1)


def _window(window_size: Sequence[int | None] | None) -> tuple[int, int]:
    left, right = (-1 if side is None else max(side, -1) for side in window_size or (-1, -1))
    return left, right


@dataclass
class Rotation:
    cos: Tensor
    sin: Tensor
    interleaved: bool
    starts: Tensor | None  # the position of each sequence's first new token, if that is not its length
    queries_advance: bool  # or else all lie at that position

    @staticmethod
    def of(cos: Tensor | None, sin: Tensor | None, *others: Any) -> "Rotation | None":
        if (cos is None) != (sin is None):
            raise ValueError("rotary_cos, rotary_sin: give both, or neither")
        return None if cos is None or sin is None else Rotation(cos, sin, *others)

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` broadcasts to the tokens of `x`."""
        tokens = x.flatten(0, -3)[None]
        rows = positions.expand(x.shape[:-2]).flatten()
        # One head stands in for the second operand.
        return rotary(tokens, tokens[:, :, :1], self.cos[rows], self.sin[rows], self.interleaved)[0].view(
            x.shape
        )


class Cache:
    """The keys and values of a batch, dense or paged."""

    def __init__(
        self,
        k: Tensor,
        v: Tensor,
        batch: int,
        lengths: int | Tensor | None,
        rows: Tensor | None,
        page_table: Tensor | None,
    ) -> None:
        if rows is not None:
            check_tensor("cache_batch_idx", rows, INDICES, k.device, [batch])
            # A row of a dense cache is one long page.
            page_table = rows[:, None] if page_table is None else page_table[rows]
        elif page_table is None:
            k, v = k[:batch], v[:batch]
        self.k, self.v, self.page_table, self.given_lengths = k, v, page_table, lengths
        self.capacity = k.shape[1] * (1 if page_table is None else page_table.shape[1])
        if not isinstance(lengths, Tensor):
            self._check_room(0)
            lengths = k.new_full((batch,), self.capacity if lengths is None else lengths, dtype=torch.int32)
        check_tensor("cache_seqlens", lengths, INDICES, k.device, [batch])
        self.lengths: Tensor = lengths

    def append(
        self,
        q: Tensor,
        cu_seqlens_q: Tensor | None,
        new: tuple[Tensor | None, Tensor | None],
        cu_seqlens_new: Tensor | None,
        rotation: Rotation | None,
        descales: Sequence[Tensor | None] = (None, None),
    ) -> Tensor:
        """Writes the new keys and values, if any. Returns the queries, which are rotated with them."""
        k, v = new
        if k is None and v is None and rotation is None and cu_seqlens_new is None:
            return q
        if k is None or v is None or self.given_lengths is None:
            raise ValueError("k, v: appending and rotary need both of them, and cache_seqlens")
        batch = len(self.lengths)
        tokens = (batch, k.shape[1]) if cu_seqlens_new is None else k.shape[:1]
        for name, x, cache in (("k", k, self.k), ("v", v, self.v)):
            dtypes = (cache.dtype, *HALVES) if cache.dtype == E4M3 else (cache.dtype,)
            check_tensor(name, x, dtypes, cache.device, (*tokens, *cache.shape[2:]))
        k, v = k.detach(), v.detach()
        sequences, steps = _places(k, cu_seqlens_new)
        if cu_seqlens_new is None:
            self._check_room(k.shape[1])
        else:
            check_tensor("cu_seqlens_k_new", cu_seqlens_new, INDICES, k.device, [batch + 1])
            k, v = (x[cu_seqlens_new[sequences] + steps] for x in (k, v))
        if rotation is not None:
            starts = self.lengths if rotation.starts is None else rotation.starts
            k = rotation.apply(k, starts[sequences] + steps)
            query_sequences, query_steps = _places(q, cu_seqlens_q)
            q = rotation.apply(q, starts[query_sequences] + query_steps * rotation.queries_advance)

        rows, places = sequences, self.lengths[sequences] + steps
        if self.page_table is not None:
            page_size = self.k.shape[1]
            rows, places = self.page_table[sequences, places // page_size], places % page_size
        for cache, x, descale in zip((self.k, self.v), (k, v), descales, strict=True):
            cache[rows, places] = x if x.dtype == cache.dtype else self._quantized(x, descale, sequences)
        self.lengths = self.lengths + (tokens[1] if cu_seqlens_new is None else cu_seqlens_new.diff())
        return q

    def _check_room(self, added: int) -> None:
        """Lengths that are on the device are not read."""
        length = self.given_lengths
        if isinstance(length, int) and not 0 <= length <= self.capacity - added:
            raise ValueError(
                f"cache_seqlens: {length} keys and {added} new ones do not fit in {self.capacity}"
            )

    def _quantized(self, x: Tensor, descale: Tensor | None, sequences: Tensor) -> Tensor:
        x = x.float()
        if descale is not None:
            x = x / descale.expand(len(self.lengths), x.shape[-2])[sequences][..., None]
        return x.clamp(torch.finfo(E4M3).min, torch.finfo(E4M3).max).to(E4M3)


def _places(x: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its place in that. Packed tokens past the last offset repeat the last."""
    if offsets is None:
        return torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[1], device=x.device)
    tokens = torch.arange(x.shape[0], dtype=torch.int32, device=x.device).clamp(
        max=(offsets[-1] - 1).clamp(min=0)
    )
    sequences = (torch.searchsorted(offsets, tokens, right=True) - 1).clamp(0, len(offsets) - 2)
    return sequences, tokens - offsets[sequences]
