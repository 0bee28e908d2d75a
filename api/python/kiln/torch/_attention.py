"""Attention, and the merge of attention over two sets of keys."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _attention_backward
from ._arguments import FLOATS, check_choice, check_tensor, needs_gradient
from ._host import host, is_eager
from ._op import define_op, refuse_backward

E4M3 = torch.float8_e4m3fn
OPERANDS = (torch.float16, torch.bfloat16, E4M3)
INDICES = (torch.int32,)
SCALES = (torch.float32,)
LONGEST = 2**31 - 1  # of any sequence, so a window this wide hides nothing

# The optional inputs, in the order of the op's `sides`.
SIDES = {
    "cu_seqlens_q": INDICES,
    "cu_seqlens_kv": INDICES,
    "seqlens_kv": INDICES,
    "page_table": INDICES,
    "sinks": FLOATS,
    "q_scale": SCALES,
    "k_scale": SCALES,
    "v_scale": SCALES,
}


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
    seqlens_kv: Tensor | None = None,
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
    "bottom_right"; `window` is the keys kept (left, right) of the diagonal, with -1 for all.

    Returns the result alone, or else a tuple of it, the log-sum-exp if `return_lse`, and the largest
    magnitudes of the result and of the probabilities if `return_amax`. Gradients flow through the result
    alone; with `deterministic`, they have the same bits on every run.
    """
    sides = [cu_seqlens_q, cu_seqlens_kv, seqlens_kv, page_table, sinks, q_scale, k_scale, v_scale]
    _check_operands(q, k, v, sides)
    check_choice("causal", causal, (None, "top_left", "bottom_right"))
    check_choice("lse_base", lse_base, ("e", 2))
    check_choice("deterministic", deterministic, (False, True))
    left, right = _read_window(window)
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
    )
    if is_eager(q, k, v, out, *sides):
        results = _run(q, k, v, sides, options, (out_dtype, return_lse, return_amax), out)
    else:
        saves_lse = needs_gradient(q, k, v, sinks)
        wanted = (out_dtype, return_lse or saves_lse, return_amax)
        results = _attention(q, k, v, sinks, sides, *options, deterministic, *wanted)
        if saves_lse and not return_lse:
            results = [results[0], *results[2:]]
    if out is not None and results[0] is not out:
        results = [out.copy_(results[0]), *results[1:]]
    return tuple(results) if len(results) > 1 else results[0]


def _check_operands(q: Tensor, k: Tensor, v: Tensor, sides: Sequence[Tensor | None]) -> None:
    """What the results' shapes rest on. The graph checks its other rules when it is planned."""
    check_tensor("q", q, OPERANDS)
    dtypes, device = [q.dtype], q.device
    check_tensor("k", k, dtypes, device)
    check_tensor("v", v, dtypes, device)
    for (name, allowed), side in zip(SIDES.items(), sides, strict=True):
        if side is not None:
            check_tensor(name, side, allowed, device)
    for name, tensor, offsets in (("q", q, 0), ("k", k, 1), ("v", v, 1)):
        if tensor.dim() != (4 if sides[offsets] is None else 3):
            raise ValueError(
                f"{name}: the shape is {list(tensor.shape)}, but must be [batch, seq, heads, dim] without "
                f"{list(SIDES)[offsets]}, and [tokens, heads, dim] with it"
            )
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k: the head size is {k.shape[-1]}, but that of q is {q.shape[-1]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v: the shape is {list(v.shape)}, but must start like that of k, {list(k.shape)}")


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
        q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=out_dtype) if out is None else out,
        q.new_empty(_lse_shape(q), dtype=torch.float32) if lse else None,
        q.new_empty((), dtype=torch.float32) if amax else None,
        q.new_empty((), dtype=torch.float32) if amax else None,
    ]


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sides: list[Tensor | None],
    options: tuple[str | None, int, int, float | None, float, bool],
    wanted: tuple[torch.dtype, bool, bool],
    out: Tensor | None = None,
) -> list[Tensor]:
    """The first result is `out` only if the kernels could write it there."""
    results = _allocate(q, v, *wanted, out)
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
    sinks: Tensor | None,  # also in `sides`, but autograd does not look into a list that holds a None
    sides: list[Tensor | None],
    causal: str | None,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
    lse_base2: bool,
    deterministic: bool,
    out_dtype: torch.dtype,
    lse: bool,
    amax: bool,
) -> list[Tensor]:
    return _run(
        q, k, v, list(sides), (causal, left, right, scale, softcap, lse_base2), (out_dtype, lse, amax)
    )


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
