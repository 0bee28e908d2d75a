"""A whole gated MLP in training: nine GEMMs, with the activation's gradient in the epilogue of one."""

from typing import Any

import torch
from torch import Tensor

from ._activations import ACTIVATIONS
from ._arguments import autocast, empty_like, needs_gradient
from ._formula import formula
from ._gate import FUSED, gate_backward, gate_gradients
from ._host import host
from ._linear import check_linear, gated_linear, linear, weight_gradient
from ._op import define_op, refuse_backward


def gated_mlp(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: str, residual: Tensor | None
) -> Tensor:
    """`linear(gated_linear(x, w_gate, w_up), w_down) + residual`, for weights that fit each other."""
    if activation not in FUSED or not needs_gradient(x, w_gate, w_up):
        return linear(gated_linear(x, w_gate, w_up, activation), w_down, residual=residual)
    x, w_gate, w_up, w_down = autocast(x, w_gate, w_up, w_down)
    check_linear(x, w_gate, None, None, None)
    if residual is not None:
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
    y: Tensor = _gated_mlp(x, w_gate, w_up, w_down, residual, activation)[0]
    return y


def _allocate(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, residual: Tensor | None, activation: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *rows, _ = x.shape
    y, gate = (
        (x if residual is None else residual).new_empty(*rows, w_down.size(0)),
        x.new_empty(*rows, w_gate.size(0)),
    )
    return y, gate, empty_like(gate), empty_like(gate)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.activation = inputs[-1]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:4], *output[1:])


def _backward(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 6
    x, w_gate, w_up, w_down, gate, up, h = ctx.saved_tensors
    # Each is as large as all the layer's other activations, and goes as soon as it has been read.
    ctx.maybe_clear_saved_tensors()
    needs_x, needs_gate, needs_up, needs_down, needs_residual = ctx.needs_input_grad[:5]
    dy = d_out.to(x.dtype).contiguous()
    is_differentiable = torch.is_grad_enabled()  # a second derivative may follow
    if is_differentiable:
        gate, up = linear(x, w_gate), linear(x, w_up)
        h = ACTIVATIONS[ctx.activation].forward(gate) * up
    dw_down = weight_gradient(dy, h) if needs_down else None
    del h
    if is_differentiable:
        dgate, dup = gate_gradients(gate, up, linear(dy, w_down.t()), ctx.activation)
    else:
        dgate, dup = _hidden_gradients(dy, w_down, gate, up, ctx.activation)
    del gate, up
    dx = linear(dgate, w_gate.t(), residual=linear(dup, w_up.t())) if needs_x else None
    dw_gate = weight_gradient(dgate, x) if needs_gate else None
    del dgate
    dw_up = weight_gradient(dup, x) if needs_up else None
    return dx, dw_gate, dw_up, dw_down, d_out if needs_residual else None, None


@define_op("gated_mlp", _allocate, _backward, _save)
def _gated_mlp(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, residual: Tensor | None, activation: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The other results are the gate, `up` and their product."""
    y, gate, up, h = _allocate(x, w_gate, w_up, w_down, residual, activation)
    host.linear(x, w_gate, w_up, None, activation, None, False, h, gate, up)
    host.linear(h, w_down, None, None, None, residual, False, y, None, None)
    return y, gate, up, h


@formula("mK KN mN mN", "mN mN")
def _mlp_backward(dy: Any, w_down: Any, gate: Any, up: Any, activation: str) -> tuple[Any, ...]:
    return gate_backward.function(gate, up, dy @ w_down, activation)


def _allocate_gradients(dy: Tensor, w_down: Tensor, gate: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return empty_like(gate), empty_like(gate)


@define_op("gated_mlp_backward", _allocate_gradients, lambda *_: refuse_backward("an MLP's backward pass"))
def _hidden_gradients(
    dy: Tensor, w_down: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    results = _allocate_gradients(dy, w_down, gate)
    _mlp_backward.launch((dy, w_down, gate, up, *results), activation)
    return results
