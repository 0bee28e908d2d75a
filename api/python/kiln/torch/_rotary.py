"""Rotary position embeddings, and their gradients."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import FLOATS, check_choice, check_tensor, needs_gradient
from ._formula import as_words, cat, formula
from ._host import is_eager
from ._op import define_op, refuse_backward


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotates pairs of elements in each head of `q` and `k`, which are [batch, seq, heads, dim].

    `cos` and `sin` are [seq, width] or [batch, seq, width]. If `width` is `dim`, they have a number for each
    element, as in transformers. Otherwise they have one per pair, as in FlashAttention, and elements past
    `2 * width` stay as they are. A pair is two neighbours if `interleaved`, and else one from each half.
    """
    check_tensor("q", q, FLOATS)
    check_tensor("k", k, [q.dtype], q.device)
    check_tensor("cos", cos, FLOATS, q.device)
    check_tensor("sin", sin, [cos.dtype], q.device, cos.shape)
    check_choice("interleaved", interleaved, (False, True))
    if q.dim() != 4 or k.dim() != 4 or (*k.shape[:2], k.shape[3]) != (*q.shape[:2], q.shape[3]):
        raise ValueError(
            f"q, k: the shapes are {list(q.shape)} and {list(k.shape)}, but must be [batch, seq, heads, dim] "
            "and differ only in heads"
        )
    batch, seq, _, dim = q.shape
    has_rows = tuple(cos.shape[:-1]) in ((seq,), (1, seq), (batch, seq))
    if not has_rows or not (0 < 2 * cos.shape[-1] <= dim or (cos.shape[-1] == dim and dim % 2 == 0)):
        raise ValueError(
            f"cos: the shape is {list(cos.shape)}, but must be [{seq}, width] or [{batch}, {seq}, width], "
            f"with a width that is {dim} and even, or at most half of that"
        )
    if needs_gradient(cos, sin):
        raise NotImplementedError("cos, sin: rotary has no gradient for them; detach them")
    q, k = _rotary(q.transpose(1, 2), k.transpose(1, 2), cos, sin, interleaved, cos.shape[-1] == dim, False)
    return q.transpose(1, 2), k.transpose(1, 2)


def rotate_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """As transformers has it: on [batch, heads, seq, dim], with a number for each element."""
    if not is_eager(q, k, cos, sin):
        return _rotary(q, k, cos, sin, False, True, False)
    # Results that are parts of one tensor take one launch.
    both = _by_token(q, q.shape[1] + k.shape[1])
    tensors = (q, k, _as_table(cos, q), _as_table(sin, q), *both.chunk(2, -1), None, None)
    _rotate_pairs.launch(tensors, False, True, False, True)
    q, k = both.split_with_sizes((q.shape[1], k.shape[1]), 1)
    return q, k


def _pairs(interleaved: bool, count: int) -> tuple[tuple[Any, slice], tuple[Any, slice]]:
    """Indexes the first elements of so many pairs, and the second."""
    if interleaved:
        return (..., slice(0, 2 * count, 2)), (..., slice(1, 2 * count, 2))
    return (..., slice(0, count)), (..., slice(count, 2 * count))


# The kernel's tiles run along the sequence, which is longer than the heads are many.
@formula("bhsD bgsD b1sW b1sW", 2 * "new_q:bhsn " + 2 * "new_k:bgsn ")
def _rotate_pairs(
    q: Any, k: Any, cos: Any, sin: Any, interleaved: bool, by_element: bool, transposed: bool, joins: bool
) -> tuple[Any, ...]:
    first, second = _pairs(interleaved, cos.shape[-1] // 2 if by_element else cos.shape[-1])
    cos1, cos2, sin1, sin2 = (
        (cos[first], cos[second], sin[first], sin[second]) if by_element else (cos, cos, sin, sin)
    )

    def turn(x1: Any, x2: Any) -> tuple[Any, Any]:
        if transposed:
            return x1 * cos1 + x2 * sin2, x2 * cos2 - x1 * sin1
        return x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2

    if joins:
        return *turn(cat([q[first], k[first]], 1), cat([q[second], k[second]], 1)), None, None
    return *turn(q[first], q[second]), *turn(k[first], k[second])


def _by_token(like: Tensor, heads: int) -> Tensor:
    """An empty [batch, heads, seq, dim], in which each token's heads lie together."""
    batch, _, seq, dim = like.shape
    return like.new_empty_strided((batch, heads, seq, dim), (seq * heads * dim, dim, heads * dim, 1))


def _as_table(x: Tensor, q: Tensor) -> Tensor:
    batch = x.stride(0) if x.dim() == 3 and x.shape[0] > 1 else 0
    return x.as_strided((q.shape[0], 1, *x.shape[-2:]), (batch, 0, *x.stride()[-2:]))


def _allocate(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _by_token(q, q.shape[1]), _by_token(k, k.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[4:]
    ctx.save_for_backward(*inputs[2:4])


def _backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
    *options, transposed = ctx.options
    return *_rotary(dq, dk, *ctx.saved_tensors, *options, not transposed), None, None, None, None, None


@define_op("rotary", _allocate, _backward, _save)
def _rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, by_element: bool, transposed: bool
) -> tuple[Tensor, Tensor]:
    """Takes [batch, heads, seq, dim]. With `by_element`, the tables have a number for each element."""
    count = cos.shape[-1] // 2 if by_element else cos.shape[-1]
    new_q, new_k = _allocate(q, k)
    is_partial = 2 * count < q.shape[3]
    if is_partial:
        new_q.copy_(q.detach())
        new_k.copy_(k.detach())
    if interleaved or is_partial:
        results = [x[pair] for x in (new_q, new_k) for pair in _pairs(interleaved, count)]
    else:
        results = [*new_q.chunk(2, -1), *new_k.chunk(2, -1)]  # in half the time
    tensors = (q, k, _as_table(cos, q), _as_table(sin, q), *results)
    _rotate_pairs.launch(tensors, interleaved, by_element, transposed, False)
    return new_q, new_k


@formula("bs1 bs1 N", 4 * "table:bsn ")
def _rotary_tables(low: Any, high: Any, frequencies: Any, scale: float) -> tuple[Any, ...]:
    angle = (low + (high + (low < 0)) * 2.0**32) * frequencies
    cos, sin = angle.cos() * scale, angle.sin() * scale
    return cos, cos, sin, sin


def _allocate_tables(
    positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    cos = positions.new_empty((*positions.shape, 2 * frequencies.shape[0]), dtype=dtype)
    return cos, torch.empty_like(cos)


# As an op it is opaque to Inductor, which would otherwise take each sine again for every head.
@define_op("rotary_tables", _allocate_tables, lambda *_: refuse_backward("rotary_tables"))
def rotary_tables(
    positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`cos` and `sin` for `rotate_halves`, of positions [batch, seq]."""
    cos, sin = _allocate_tables(positions, frequencies, scale, dtype)
    _rotary_tables.launch((*as_words(positions), frequencies, *cos.chunk(2, -1), *sin.chunk(2, -1)), scale)
    return cos, sin
