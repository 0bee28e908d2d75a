"""`activation(gate) * up` apart from its GEMMs, as training needs it, and its gradients in one pass."""

import math
from typing import Any

import torch
from torch import Tensor

from ._activations import ACTIVATIONS
from ._formula import formula
from ._op import define_op, refuse_backward

# Those whose derivative is written out below.
FUSED = ("silu", "gelu_tanh")


def with_derivative(z: Any, activation: str) -> tuple[Any, Any]:
    """Both are z * sigmoid(u), for some u of z."""
    u, du = z, 1.0
    if activation == "gelu_tanh":
        linear, cubic = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
        square = z * z
        u, du = z * (linear + cubic * square), linear + 3 * cubic * square
    sigmoid = u.sigmoid()
    value = z * sigmoid
    return value, sigmoid + value * (1 - sigmoid) * du


@formula("mN mN", "mN")
def _gate(gate: Any, up: Any, activation: str) -> tuple[Any]:
    return (with_derivative(gate, activation)[0] * up,)


@formula("mN mN mN", "mN mN")
def gate_backward(gate: Any, up: Any, dy: Any, activation: str) -> tuple[Any, Any]:
    value, derivative = with_derivative(gate, activation)
    return dy * up * derivative, dy * value


def gate_halves(z: Tensor, activation: str | None) -> Tensor:
    """The gate is the first half of the last axis."""
    if activation in FUSED:
        return _gate_halves(z, activation)
    gate, up = z.chunk(2, -1)
    return ACTIVATIONS[activation].forward(gate) * up


def gate_gradients(gate: Tensor, up: Tensor, dy: Tensor, activation: str | None) -> tuple[Tensor, ...]:
    # With gradients on, a second derivative may follow.
    if activation in FUSED and not torch.is_grad_enabled():
        return _gradients(gate, up, dy, activation).chunk(2, -1)
    return ACTIVATIONS[activation].backward(up * dy, gate), ACTIVATIONS[activation].forward(gate) * dy


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    z, ctx.activation = inputs
    ctx.save_for_backward(z)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
    arguments = (*ctx.saved_tensors[0].chunk(2, -1), dy.contiguous(), ctx.activation)
    if torch.is_grad_enabled():
        return torch.cat(gate_gradients(*arguments), -1), None
    return _gradients(*arguments), None


def _allocate(z: Tensor, *_: object) -> Tensor:
    return z.new_empty((*z.shape[:-1], z.shape[-1] // 2))


@define_op("gate", _allocate, _backward, _save)
def _gate_halves(z: Tensor, activation: str) -> Tensor:
    y = _allocate(z)
    _gate.launch((*z.chunk(2, -1), y), activation)
    return y


def _allocate_gradients(gate: Tensor, *_: object) -> Tensor:
    return gate.new_empty((*gate.shape[:-1], 2 * gate.shape[-1]))


@define_op("gate_backward", _allocate_gradients, lambda *_: refuse_backward("a gate's backward pass"))
def _gradients(gate: Tensor, up: Tensor, dy: Tensor, activation: str) -> Tensor:
    """Those of the gate and of `up`, side by side."""
    dz = _allocate_gradients(gate)
    gate_backward.launch((gate, up, dy, *dz.chunk(2, -1)), activation)
    return dz
