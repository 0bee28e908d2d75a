"""A mixture of experts: sorting, both grouped GEMMs and the weighted sum, with no read on the host."""

from typing import Any

import torch
from torch import Tensor

from ._activations import ACTIVATION_NAMES
from ._arguments import (
    FLOATS,
    as_rows,
    autocast,
    check_choice,
    check_rows,
    check_tensor,
    empty_like,
    needs_gradient,
)
from ._formula import as_words, columns, formula, rows
from ._gate import FUSED, gate_gradients, gate_halves, with_derivative
from ._grouped import grouped_gemm, grouped_gradient, grouped_linear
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
    check_choice("activation", activation, ACTIVATION_NAMES)
    weights = expert_weights.where((expert_ids >= 0) & (expert_ids < experts), torch.nan)
    return mix_experts(as_rows(x), w_gate_up, w_down, as_rows(expert_ids), as_rows(weights), activation).view(
        x.shape
    )


def mix_experts(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor, activation: str | None
) -> Tensor:
    """Takes matrices. An id that is no expert adds nothing."""
    places, offsets = _sort(ids, w_gate_up.shape[0])
    if needs_gradient(x, w_gate_up, w_down, weights):
        y: Tensor = _mix(x, w_gate_up, w_down, weights, places, offsets, activation)[0]
        return y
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


def _allocate_tokens(sorted_rows: Tensor, places: Tensor, *_: object) -> Tensor:
    return sorted_rows.new_empty((places.shape[0], sorted_rows.shape[1]))


def _combine_backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
    """Only a call without weights is ever differentiated."""
    return _dispatch(dy, ctx.saved_tensors[0]), None, None


@define_op("moe_combine", _allocate_tokens, _combine_backward, _save_places)
def _combine(sorted_rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    y = _allocate_tokens(sorted_rows, places)
    _weigh.launch((sorted_rows, places, None if weights is None else weights.unsqueeze(2), y.unsqueeze(1)))
    return y


def _allocate_mix(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((weights.numel(), w_gate_up.shape[1]))


def _save_mix(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, output[1])


def _mix_backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    """A weight's gradient is also dh . h, so the experts' outputs need not be kept."""
    if dy is None:
        return (None,) * 7
    x, w_gate_up, w_down, weights, places, offsets, z = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    needs_x, needs_gate_up, needs_down, needs_weights = ctx.needs_input_grad[:4]
    dy_rows = _dispatch(dy.contiguous(), places)
    dh = grouped_gemm(dy_rows, w_down.mT, offsets, None, x.dtype)
    if torch.is_grad_enabled():  # a second derivative may follow
        z = grouped_gemm(_dispatch(x, places), w_gate_up, offsets, None, x.dtype)
    is_fused = ctx.activation in FUSED and not torch.is_grad_enabled()
    dz, weighted_h, d_weights = (_gradients if is_fused else _plain_gradients)(
        z, dh, places, weights, ctx.activation
    )
    del z, dh
    # The larger gradient comes first, so that the least is alive beside both.
    dw_gate_up = grouped_gradient(dz, _dispatch(x, places), offsets) if needs_gate_up else None
    dx = _combine(grouped_gemm(dz, w_gate_up.mT, offsets, None, x.dtype), places, None) if needs_x else None
    del dz
    dw_down = grouped_gradient(dy_rows, weighted_h, offsets) if needs_down else None
    return dx, dw_gate_up, dw_down, d_weights if needs_weights else None, None, None, None


@define_op("moe", _allocate_mix, _mix_backward, _save_mix)
def _mix(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    places: Tensor,
    offsets: Tensor,
    activation: str | None,
) -> tuple[Tensor, Tensor]:
    """The second result is the first GEMM's. No other tensor of sorted rows outlives the call."""
    z = grouped_gemm(_dispatch(x, places), w_gate_up, offsets, None, x.dtype)
    y_rows = grouped_gemm(gate_halves(z, activation), w_down, offsets, None, x.dtype)
    return _combine(y_rows, places, weights), z


def _plain_gradients(
    z: Tensor, dh: Tensor, places: Tensor, weights: Tensor, activation: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    by_row = weights.new_zeros(weights.numel()).index_put((places,), weights)[:, None]
    (gate, up), h = z.chunk(2, -1), gate_halves(z, activation)
    dz = torch.cat(gate_gradients(gate, up, (dh * by_row).to(z.dtype), activation), -1)
    return dz, (h * by_row).to(z.dtype), (dh.float() * h).sum(-1)[places].to(weights.dtype)


@formula("pN pN pN mK mK1 pN pN pN", "=dgate =dup =weighted_h mk1")
def _weigh_backward(
    gate: Any,
    up: Any,
    dh: Any,
    places: Any,
    weights: Any,
    dgate: Any,
    dup: Any,
    weighted_h: Any,
    activation: str,
) -> tuple[Any, ...]:
    up, dh = up[places], dh[places]
    value, derivative = with_derivative(gate[places], activation)
    h, weighted_dh = value * up, dh * weights
    results = ((dgate, weighted_dh * up * derivative), (dup, weighted_dh * value), (weighted_h, h * weights))
    return *(rows.index_put((places,), each) for rows, each in results), (dh * h).sum(-1, keepdim=True)


def _allocate_gradients(
    z: Tensor, dh: Tensor, places: Tensor, weights: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_like(z), empty_like(dh), empty_like(weights)


@define_op("moe_backward", _allocate_gradients, lambda *_: refuse_backward("the backward pass of moe"))
def _gradients(
    z: Tensor, dh: Tensor, places: Tensor, weights: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """`dh` is not yet weighted. The results are dz, h times its weight, and the weights' gradient."""
    dz, weighted_h, d_weights = _allocate_gradients(z, dh, places, weights)
    sorted_rows = (*dz.chunk(2, -1), weighted_h)
    inputs = (*z.chunk(2, -1), dh, places, weights.unsqueeze(2), *sorted_rows)
    _weigh_backward.launch((*inputs, *sorted_rows, d_weights.unsqueeze(2)), activation)
    return dz, weighted_h, d_weights
