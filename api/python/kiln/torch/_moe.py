"""A mixture of experts: sorting, both grouped GEMMs and the weighted sum, with no read on the host."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import FLOATS, as_rows, autocast, check_rows, check_tensor, empty_like
from ._formula import as_words, columns, formula, rows
from ._grouped import grouped_linear
from ._op import define_op, refuse_backward

# Up to so many rows are sorted by comparing each with all others, in two launches.
MOST_RANKED = 1024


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
    places, offsets = _sort(ids, w_gate_up.shape[0])
    h = grouped_linear(_dispatch(x, places), w_gate_up, offsets, activation=activation, gated=True)
    return _combine(grouped_linear(h, w_down, offsets), places, weights)


@formula("m1 m1", "m1 e1")
def _rank(low: Any, high: Any, experts: int) -> tuple[Any, Any]:
    def key(low: Any, high: Any) -> Any:
        return low.where(high.eq(0) & (low >= 0) & (low < experts), experts)

    count, own, others = low.shape[0], key(low, high), key(low.t(), high.t())
    comes_first = others < own + (columns(low, count) < rows(low, count))
    starts = (others < rows(low, experts + 1)).sum(-1, keepdim=True)
    return comes_first.sum(-1, keepdim=True).floor(), starts.floor()


def _allocate_order(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.shape, dtype=torch.int32), ids.new_empty(experts + 1, dtype=torch.int32)


@define_op("moe_sort", _allocate_order, lambda *_: (None, None))
def _sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each token's rows among the sorted ones, and where each expert's start. The sort is stable."""
    places, offsets = _allocate_order(ids, experts)
    keys = ids.flatten()
    if 0 < len(keys) <= MOST_RANKED:
        _rank.launch((*as_words(keys), places.view(-1, 1), offsets.view(-1, 1)), experts)
        return places, offsets
    # A radix sort takes time for each bit of its keys.
    keys, order = (
        keys.clamp(-1, experts).to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)
    )
    bounds = torch.arange(experts + 1, dtype=keys.dtype, device=ids.device)
    torch.searchsorted(keys, bounds, out_int32=True, out=offsets)
    places.view(-1).scatter_(0, order, torch.arange(len(order), dtype=torch.int32, device=ids.device))
    return places, offsets


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _save_places(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


@formula("m1N mK mK1 pN", "=sorted_rows")
def _spread(x: Any, places: Any, each: Any, sorted_rows: Any) -> tuple[Any]:
    """`each` is the places again, and only broadcasts a token to them."""
    return (sorted_rows.index_put((places,), x.where(each >= 0, 0)),)


def _allocate_rows(x: Tensor, places: Tensor) -> Tensor:
    return x.new_empty((places.numel(), x.shape[1]))


def _dispatch_backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None]:
    """Autograd's own would add with atomics, in 16 bits."""
    return _combine(d_rows.contiguous(), ctx.saved_tensors[0], None), None


@define_op("moe_dispatch", _allocate_rows, _dispatch_backward, _save_places)
def _dispatch(x: Tensor, places: Tensor) -> Tensor:
    result = _allocate_rows(x, places)
    _spread.launch((x.unsqueeze(1), places, places.unsqueeze(2), result, result))
    return result


@formula("pN mK mK1", "m1n")
def _weigh(sorted_rows: Any, places: Any, weights: Any) -> tuple[Any]:
    terms = [sorted_rows[places.narrow(1, j, 1)] for j in range(places.shape[1])]
    if weights is not None:
        terms = [term * weights.narrow(1, j, 1) for j, term in enumerate(terms)]
    return (sum(terms[1:], terms[0]),)


@formula("pN mK mK1 m1N pN", "=d_rows mk1")
def _weigh_backward(sorted_rows: Any, places: Any, weights: Any, dy: Any, d_rows: Any) -> tuple[Any, Any]:
    return d_rows.index_put((places,), dy * weights), (dy * sorted_rows[places]).sum(-1, keepdim=True)


def _combine_backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, Tensor | None]:
    sorted_rows, places, weights = ctx.saved_tensors
    if weights is None:
        return _dispatch(dy, places), None, None
    if torch.is_grad_enabled():  # a second derivative may follow
        operands = (sorted_rows, places, weights.to(dy.dtype).unsqueeze(2), dy.unsqueeze(1))
        d_rows, d_weights = _weigh_backward.function(*operands, torch.zeros_like(sorted_rows))
        return d_rows, None, d_weights.squeeze(2)
    d_rows, d_weights = _gradients(sorted_rows, places, weights, dy.contiguous())
    return d_rows, None, d_weights


def _allocate_tokens(sorted_rows: Tensor, places: Tensor, *_: object) -> Tensor:
    return sorted_rows.new_empty((places.shape[0], sorted_rows.shape[1]))


@define_op("moe_combine", _allocate_tokens, _combine_backward, _save)
def _combine(sorted_rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    y = _allocate_tokens(sorted_rows, places)
    _weigh.launch((sorted_rows, places, None if weights is None else weights.unsqueeze(2), y.unsqueeze(1)))
    return y


def _allocate_gradients(
    sorted_rows: Tensor, places: Tensor, weights: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor]:
    return empty_like(sorted_rows), empty_like(weights)


@define_op(
    "moe_combine_backward", _allocate_gradients, lambda *_: refuse_backward("the backward pass of moe")
)
def _gradients(sorted_rows: Tensor, places: Tensor, weights: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = _allocate_gradients(sorted_rows, places, weights, dy)
    inputs = (sorted_rows, places, weights.unsqueeze(2), dy.unsqueeze(1), d_rows)
    _weigh_backward.launch((*inputs, d_rows, d_weights.unsqueeze(2)))
    return d_rows, d_weights
