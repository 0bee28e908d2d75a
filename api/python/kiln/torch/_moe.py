"""A mixture of experts: sorting, both grouped GEMMs and the weighted sum, with no read on the host."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import FLOATS, as_rows, autocast, check_rows, check_tensor
from ._formula import formula
from ._grouped import grouped_linear
from ._op import define_op, refuse_backward


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | None = "silu",
) -> Tensor:
    """Adds up, for each token, its experts' gated MLPs times their weights.

    `x` is [..., k], `w_gate_up` is [experts, 2 * n, k] with the gate first, and `w_down` is [experts, k, n].
    `expert_ids` and `expert_weights` are [..., top_k]. A token with an id that is no expert gives NaN.
    """
    x, w_gate_up, w_down = autocast(x, w_gate_up, w_down)
    check_rows(x, FLOATS)
    check_tensor("w_gate_up", w_gate_up, [x.dtype], x.device)
    if w_gate_up.dim() != 3 or w_gate_up.shape[1] % 2 != 0 or w_gate_up.shape[2] != x.shape[-1]:
        raise ValueError(
            f"w_gate_up: the shape is {list(w_gate_up.shape)}, but must be [experts, 2 * n, {x.shape[-1]}]"
        )
    experts, both, width = w_gate_up.shape
    check_tensor("w_down", w_down, [x.dtype], x.device, (experts, width, both // 2))
    check_tensor("expert_ids", expert_ids, (torch.int64, torch.int32), x.device)
    if expert_ids.dim() != x.dim() or expert_ids.shape[:-1] != x.shape[:-1] or expert_ids.shape[-1] == 0:
        raise ValueError(
            f"expert_ids: the shape is {list(expert_ids.shape)}, but must be that of x with top_k last"
        )
    check_tensor("expert_weights", expert_weights, FLOATS, x.device, expert_ids.shape)
    weights = expert_weights.where((expert_ids >= 0) & (expert_ids < experts), torch.nan)
    return mix_experts(as_rows(x), w_gate_up, w_down, as_rows(expert_ids), as_rows(weights), activation).view(
        x.shape
    )


def mix_experts(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor, activation: str | None
) -> Tensor:
    """Takes matrices. An id that is no expert adds nothing."""
    experts = w_gate_up.shape[0]
    # A radix sort takes time for each bit of its keys.
    keys = ids.flatten().clamp(-1, experts).to(torch.int16 if experts < 2**15 else torch.int32)
    keys, order = keys.sort(stable=True)
    offsets = torch.searchsorted(
        keys, torch.arange(experts + 1, dtype=keys.dtype, device=x.device), out_int32=True
    )
    # Each token's rows among the sorted ones.
    places = (
        torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device)).view(ids.shape)
    )
    h = grouped_linear(_dispatch(x, order, places), w_gate_up, offsets, activation=activation, gated=True)
    y = grouped_linear(h, w_down, offsets)
    return _combine(y, weights.to(y.dtype), order, places)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _dispatch_backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None, None]:
    """Autograd's own would add with atomics, in 16 bits."""
    order, places = ctx.saved_tensors
    return _combine(d_rows, d_rows.new_ones(places.shape), order, places), None, None


@define_op(
    "moe_dispatch",
    lambda x, order, _: x.new_empty((order.shape[0], x.shape[1])),
    _dispatch_backward,
    _save_indices,
)
def _dispatch(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return x.index_select(0, order // places.shape[1])


@formula("mn mn m1", "mn m1")
def _weigh_backward(rows: Any, dy: Any, weight: Any) -> tuple[Any, Any]:
    return dy * weight, (dy * rows).sum(-1, keepdim=True)


def _combine_backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
    rows, weights, order, places = ctx.saved_tensors
    arguments = (rows, _dispatch(dy, order, places), weights.flatten()[order, None])
    # With gradients on, a second derivative may follow.
    d_rows, d_weights = (_weigh_backward.function if torch.is_grad_enabled() else _gradients)(*arguments)
    return d_rows, d_weights.flatten()[places], None, None


@define_op(
    "moe_combine",
    lambda rows, weights, *_: rows.new_empty((weights.shape[0], rows.shape[1])),
    _combine_backward,
    _save,
)
def _combine(rows: Tensor, weights: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return F.embedding_bag(
        places, rows.detach(), per_sample_weights=weights.detach().contiguous(), mode="sum"
    )


def _allocate_gradients(rows: Tensor, dy: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


@define_op(
    "moe_combine_backward", _allocate_gradients, lambda *_: refuse_backward("the backward pass of moe")
)
def _gradients(rows: Tensor, dy: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    results = _allocate_gradients(rows, dy, weights)
    _weigh_backward.launch((rows, dy, weights, *results))
    return results
