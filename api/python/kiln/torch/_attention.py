"""Attention, and the merge of attention over two sets of keys."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _attention_backward
from ._arguments import FLOATS, check_choice, check_tensor, needs_gradient
from ._attention_inputs import E4M3, Options, Sides, check_inputs, shape_inputs, with_gradients
from ._host import host, is_eager
from ._op import define_op, refuse_backward

LONGEST = 2**31 - 1  # of any sequence, so a window this wide hides nothing
LONGEST_CHUNK = 2**24  # that f32 holds exactly
LATENT_SIZE = 512


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: str | None = None,
    window: Sequence[int] | Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    chunk: int | None = None,
    documents: Tensor | tuple[Tensor, Tensor] | None = None,
    prefix_lengths: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    qv: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_kv: Tensor | None = None,
    kv_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    page_table: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    lse_base: str | int = "e",
    out_dtype: torch.dtype | None = None,
    return_amax: bool = False,
    deterministic: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Computes `softmax(scale * q @ k.T) @ v` for each head.

    `q`, `k` and `v` are [batch, seq, heads, dim]. With their `cu_seqlens` they are [tokens, heads, dim], and
    with `page_table`, `k` and `v` are [pages, page_size, heads, dim]. `causal` is "top_left" or
    "bottom_right"; `window` is the keys kept (left, right) of the diagonal, with -1 for all. `bias`, which
    is added to the scores, and `mask`, which is true where a key is seen, broadcast to [batch, heads,
    queries, keys].

    Returns the result alone, or else a tuple of it, the log-sum-exp if `return_lse`, and the largest
    magnitudes of the result and of the probabilities if `return_amax`. Gradients flow through the result
    alone; with `deterministic`, they have the same bits on every run.
    """
    dropout = _number("dropout", dropout) or 0.0
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout: it is {dropout}, but must be at least 0 and under 1")
    if dropout and seed is None and isinstance(q, Tensor):
        seed = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=q.device)
    query_documents, key_documents = (
        documents if isinstance(documents, tuple | list) else (documents, documents)
    )
    sides = Sides(
        *(cu_seqlens_q, cu_seqlens_kv, seqlens_kv, page_table, sinks, q_scale, k_scale, v_scale),
        *(seqlens_q, kv_starts, qv, seed if dropout else None),
        *(bias, mask, alibi_slopes, query_documents, key_documents, prefix_lengths),
    )
    check_inputs(q, k, v, sides)
    sides = shape_inputs(q, k, sides)
    check_choice("causal", causal, (None, "top_left", "bottom_right"))
    check_choice("lse_base", lse_base, ("e", 2))
    check_choice("deterministic", deterministic, (False, True))
    left, right = _read_window(window)
    if prefix_lengths is not None and (causal is None or window is not None):
        raise ValueError("prefix_lengths: it widens a causal mask, so it needs `causal` and no `window`")
    if chunk is not None and not (isinstance(chunk, int) and 0 < chunk <= LONGEST_CHUNK):
        raise ValueError(f"chunk: it is {chunk!r}, but must be an integer from 1 to {LONGEST_CHUNK}")
    if out_dtype is None and q.dtype == E4M3:
        out_dtype = out.dtype if isinstance(out, Tensor) else torch.bfloat16
    elif out_dtype is None:
        out_dtype = q.dtype
    check_choice("out_dtype", out_dtype, FLOATS)
    if out is not None:
        check_tensor("out", out, [out_dtype], q.device, (*q.shape[:-1], v.shape[-1]))

    options = (
        causal,
        left,
        right,
        _number("scale", scale),
        _number("softcap", softcap) or 0.0,
        lse_base == 2,
        chunk or 0,
        dropout,
    )
    if is_eager(q, k, v, out, *sides):
        results = _run(q, k, v, sides, options, (out_dtype, return_lse, return_amax), out)
    else:
        if needs_gradient(alibi_slopes):
            raise NotImplementedError(
                "alibi_slopes: attention has no gradient for them; detach them, or use `bias`"
            )
        saves_lse = needs_gradient(q, k, v, sinks, bias)
        wanted = (out_dtype, return_lse or saves_lse, return_amax)
        results = _attention(
            q, k, v, sinks, sides.bias, sides.qv, _without_gradients(sides), *options, deterministic, *wanted
        )
        if saves_lse and not return_lse:
            results = [results[0], *results[2:]]
    if out is not None and results[0] is not out:
        results = [out.copy_(results[0]), *results[1:]]
    return tuple(results) if len(results) > 1 else results[0]


def _without_gradients(sides: Sides) -> list[Tensor | None]:
    """Autograd does not look into a list that holds a None, so the op takes these three apart."""
    return list(with_gradients(sides, None, None, None))


def _read_window(window: Any) -> tuple[int, int]:
    if window is None:
        return -1, -1
    try:
        left, right = (side if isinstance(side, int) else operator.index(side) for side in window)
    except (TypeError, ValueError):
        raise TypeError(f"window: expected two integers (left, right), not {window!r}") from None
    return -1 if left >= LONGEST else left, -1 if right >= LONGEST else right


def _number(name: str, value: object) -> float | None:
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"{name}: expected a number, not {type(value).__name__}")


def _lse_shape(o: Tensor) -> tuple[int, ...]:
    return (*o.shape[:-3], o.shape[-2], o.shape[-3])


def _allocate(
    q: Tensor, v: Tensor, out_dtype: torch.dtype, lse: bool, amax: bool, out: Tensor | None = None
) -> list[Tensor | None]:
    return [
        q.new_empty(*q.shape[:-1], v.shape[-1], dtype=out_dtype) if out is None else out,
        q.new_empty(_lse_shape(q), dtype=torch.float32) if lse else None,
        q.new_empty((), dtype=torch.float32) if amax else None,
        q.new_empty((), dtype=torch.float32) if amax else None,
    ]


def _is_start_of(v: Tensor, k: Tensor) -> bool:
    places = [(x.untyped_storage()._cdata, x.storage_offset(), x.stride()) for x in (v, k)]
    return v.shape[-1] == LATENT_SIZE and places[0] == places[1]


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sides: Sides,
    options: Options,
    wanted: tuple[torch.dtype, bool, bool],
    out: Tensor | None = None,
) -> list[Tensor]:
    """The first result is `out` only if the kernels could write it there."""
    results = _allocate(q, v, *wanted, out)
    if q.shape[-1] > LATENT_SIZE and sides.qv is None and q.dtype != E4M3 and _is_start_of(v, k):
        # In this form, a kernel loads the latent vectors once.
        sides = sides._replace(qv=q[..., :LATENT_SIZE])
        q, k = q[..., LATENT_SIZE:], k[..., LATENT_SIZE:]
    if not host.attention([q, k, v, *sides], options, results, out is not None):
        return _run(q, k, v, sides, options, wanted)
    return [result for result in results if result is not None]


def _allocate_wanted(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    return [result for result in _allocate(q, v, *others[-3:]) if result is not None]


@define_op("attention", _allocate_wanted, _attention_backward.backward, _attention_backward.save)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    qv: Tensor | None,
    sides: list[Tensor | None],
    causal: str | None,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
    lse_base2: bool,
    chunk: int,
    dropout: float,
    deterministic: bool,
    out_dtype: torch.dtype,
    lse: bool,
    amax: bool,
) -> list[Tensor]:
    options = (causal, left, right, scale, softcap, lse_base2, chunk, dropout)
    return _run(q, k, v, with_gradients(sides, sinks, bias, qv), options, (out_dtype, lse, amax))


def merge_attention(
    o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, *, lse_base: str | int = "e"
) -> tuple[Tensor, Tensor]:
    """Joins the results and log-sum-exps of the same queries over two disjoint sets of keys."""
    check_tensor("o_a", o_a, FLOATS)
    if o_a.dim() not in (3, 4):
        raise ValueError(
            f"o_a: the shape is {list(o_a.shape)}, but must be [batch, seq, heads, dim] "
            "or [tokens, heads, dim]"
        )
    check_tensor("o_b", o_b, [o_a.dtype], o_a.device, o_a.shape)
    check_tensor("lse_a", lse_a, [torch.float32], o_a.device, _lse_shape(o_a))
    check_tensor("lse_b", lse_b, [torch.float32], o_a.device, _lse_shape(o_a))
    check_choice("lse_base", lse_base, ("e", 2))
    return _merge(o_a, lse_a, o_b, lse_b, lse_base == 2)


def _allocate_merge(o_a: Tensor, lse_a: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return o_a.new_empty(o_a.shape), lse_a.new_empty(lse_a.shape)


@define_op("merge_attention", _allocate_merge, lambda *_: refuse_backward("merge_attention"))
def _merge(o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, lse_base2: bool) -> tuple[Tensor, Tensor]:
    o, lse = _allocate_merge(o_a, lse_a)
    host.merge_attention(o_a, lse_a.contiguous(), o_b, lse_b.contiguous(), lse_base2, o, lse)
    return o, lse
