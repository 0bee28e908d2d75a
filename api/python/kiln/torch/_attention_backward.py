"""The backward pass of the op kiln::attention."""

from typing import Any

import torch
from torch import Tensor

from ._host import host
from ._op import define_op, refuse_backward


def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    q, k, v, _, sides, *ctx.options, ctx.deterministic, _, has_lse, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, v, output[0], output[1] if has_lse else None, *sides)


def backward(ctx: Any, d_o: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, o, lse, *sides = ctx.saved_tensors
    cu_seqlens_q, cu_seqlens_kv, seqlens_kv, page_table, sinks = sides[:5]
    for feature, is_used in (
        ("FP8 operands", q.dtype.itemsize == 1),
        ("page_table", page_table is not None),
        ("seqlens_kv", seqlens_kv is not None),
        ("packed queries and unpacked keys", cu_seqlens_q is not None and cu_seqlens_kv is None),
    ):
        if is_used:
            refuse_backward(f"attention with {feature}")
    if lse is None:  # the op was traced while nothing needed a gradient
        lse = torch.ops.kiln.attention(q, k, v, sinks, sides, *ctx.options, False, q.dtype, True, False)[1]
    o, d_o = o.to(q.dtype), d_o.to(q.dtype)
    results = _gradients(q, k, v, sinks, o, d_o, lse, sides, *ctx.options, ctx.deterministic)
    return *results, *[None] * (len(ctx.needs_input_grad) - len(results))


def _allocate(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v, sinks) if x is not None]


@define_op("attention_backward", _allocate, lambda *_: refuse_backward("attention's backward pass"))
def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    o: Tensor,
    d_o: Tensor,
    lse: Tensor,
    sides: list[Tensor | None],
    causal: str | None,
    left: int,
    right: int,
    scale: float | None,
    softcap: float,
    lse_base2: bool,
    deterministic: bool,
) -> list[Tensor]:
    results = _allocate(q, k, v, sinks)
    options = (causal, left, right, scale, softcap, lse_base2)
    # Read here, so that a compiled graph follows the setting too.
    deterministic |= torch.are_deterministic_algorithms_enabled()
    host.attention_backward([q, k, v, *sides], options, o, d_o, lse.contiguous(), deterministic, results)
    return results
