"""The backward pass of the op kiln::attention."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import empty_like
from ._attention_inputs import Sides, with_gradients
from ._host import host
from ._op import define_op, refuse_backward

WIDEST_HEAD = 256


def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    q, k, v, sinks, bias, qv, sides, *ctx.options, ctx.deterministic, _, has_lse, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, v, sinks, bias, qv, output[0], output[1] if has_lse else None, *sides)


def backward(ctx: Any, d_o: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, bias, qv, o, lse, *others = ctx.saved_tensors
    sides, wants_dbias = Sides(*others), ctx.needs_input_grad[4]
    for feature, is_used in (
        ("FP8 operands", k.dtype.itemsize == 1),
        ("page_table", sides.page_table is not None),
        ("qv", qv is not None),
        (f"a head size over {WIDEST_HEAD}", max(q.shape[-1], v.shape[-1]) > WIDEST_HEAD),
        ("packed queries and unpacked keys", sides.cu_seqlens_q is not None and sides.cu_seqlens_kv is None),
        ("packed queries and a bias that needs a gradient", sides.cu_seqlens_q is not None and wants_dbias),
    ):
        if is_used:
            refuse_backward(f"attention with {feature}")
    if lse is None:  # the op was traced while nothing needed a gradient
        lse = torch.ops.kiln.attention(
            q, k, v, sinks, bias, None, others, *ctx.options, False, q.dtype, True, False
        )[1]
    o, d_o = o.to(q.dtype), d_o.to(q.dtype)
    dq, dk, dv, *rest = _gradients(
        q, k, v, sinks, bias, wants_dbias, o, d_o, lse, others, *ctx.options, ctx.deterministic
    )
    results = (dq, dk, dv, None if sinks is None else rest[0], rest[-1] if wants_dbias else None)
    return *results, *[None] * (len(ctx.needs_input_grad) - len(results))


def _allocate(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bias: Tensor | None, wants_dbias: bool, *_: object
) -> list[Tensor]:
    return [empty_like(x) for x in (q, k, v, sinks, bias if wants_dbias else None) if x is not None]


@define_op("attention_backward", _allocate, lambda *_: refuse_backward("attention's backward pass"))
def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    wants_dbias: bool,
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
    chunk: int,
    dropout: float,
    deterministic: bool,
) -> list[Tensor]:
    results = _allocate(q, k, v, sinks, bias, wants_dbias)
    inputs = [q, k, v, *with_gradients(sides, sinks, bias, None)]
    options = (causal, left, right, scale, softcap, lse_base2, chunk, dropout)
    # Read here, so that a compiled graph follows the setting too.
    deterministic |= torch.are_deterministic_algorithms_enabled()
    host.attention_backward(inputs, options, o, d_o, lse.contiguous(), deterministic, results)
    return results
