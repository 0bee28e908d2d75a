"""Rotary position embeddings, and their gradients."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import FLOATS, check_choice, check_tensor, needs_gradient
from ._formula import formula
from ._op import define_op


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
    return rotate(q, k, cos, sin, interleaved, cos.shape[-1] == dim)


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, by_element: bool
) -> tuple[Tensor, Tensor]:
    """With `by_element`, the tables have a number for each element that is rotated."""
    results: tuple[Tensor, Tensor] = _rotary(q, k, cos, sin, interleaved, by_element, False)
    return results


@formula(
    2 * "q:bhsn " + 2 * "k:bgsn " + 2 * "cos:b1sn " + 2 * "sin:b1sn ", 2 * "new_q:bhsn " + 2 * "new_k:bgsn "
)
def _rotate_pairs(
    q1: Any, q2: Any, k1: Any, k2: Any, cos1: Any, cos2: Any, sin1: Any, sin2: Any, transposed: bool
) -> tuple[Any, ...]:
    def turn(x1: Any, x2: Any) -> tuple[Any, Any]:
        if transposed:
            return x1 * cos1 + x2 * sin2, x2 * cos2 - x1 * sin1
        return x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2

    return *turn(q1, q2), *turn(k1, k2)


def _allocate(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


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
    pairs = cos.shape[-1] // 2 if by_element else cos.shape[-1]

    # The kernel's tiles run along the sequence, which is longer than the heads are many.
    def halves(
        x: Tensor, strides: tuple[int, ...], heads: int, is_split: bool = True
    ) -> tuple[Tensor, Tensor]:
        batch, seq, head, column = strides
        step, gap = (1, 0) if not is_split else (2, 1) if interleaved else (1, pairs)
        shape, strides = (q.shape[0], heads, q.shape[1], pairs), (batch, head, seq, step * column)
        return x.as_strided(shape, strides), x.as_strided(shape, strides, x.storage_offset() + gap * column)

    def of_heads(x: Tensor) -> tuple[Tensor, Tensor]:
        return halves(x, x.stride(), x.shape[2])

    def of_table(x: Tensor) -> tuple[Tensor, Tensor]:
        batch = x.stride(0) if x.dim() == 3 and x.shape[0] > 1 else 0
        return halves(x, (batch, x.stride(-2), 0, x.stride(-1)), 1, by_element)

    is_whole = 2 * pairs == q.shape[3]
    rotated = _allocate(q, k) if is_whole else (_copy(q), _copy(k))
    tensors = (
        *of_heads(q),
        *of_heads(k),
        *of_table(cos),
        *of_table(sin),
        *of_heads(rotated[0]),
        *of_heads(rotated[1]),
    )
    _rotate_pairs.launch(tensors, transposed)
    return rotated


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
