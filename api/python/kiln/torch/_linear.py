"""Linear layers, with a fused epilogue or a gate, and their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._activations import ACTIVATION_NAMES, ACTIVATIONS
from ._arguments import FLOATS, as_rows, autocast, check_choice, check_rows, check_tensor, needs_gradient
from ._gate import gate_gradients
from ._host import host
from ._op import define_op, recorder

_try_eager = host.try_linear


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    *,
    constant: bool = False,
) -> Tensor:
    """Computes `activation(x @ w.T + bias) + residual` in f32, and rounds once.

    `x` is [..., k] and `w` is [n, k], as in `F.linear`. `activation` is "relu", "gelu", "gelu_tanh", "silu",
    "sigmoid" or "tanh". `residual` and `out` are [..., n], and may be one tensor. An f32 `residual` makes
    the result f32. `constant` promises that nothing has written `w` since the stream was last
    synchronised, so that its loads may start early.
    """
    if not is_dynamo_compiling() and activation in ACTIVATION_NAMES:
        y: Tensor | None = _try_eager(x, w, None, bias, activation, residual, out, constant)
        if y is NotImplemented:
            if activation is None and out is None and not torch._C._are_functorch_transforms_active():
                return _record_plain(x, w, bias, None, residual, constant, False)
        elif y is not None:
            return y

    check_choice("constant", constant, (False, True))
    given = w
    x, w, bias = autocast(x, w, bias)
    if torch.is_autocast_enabled("cuda") and isinstance(residual, Tensor) and residual.dtype in FLOATS:
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
    shape = check_linear(x, w, bias, activation, residual)
    if out is not None:
        check_tensor("out", out, [(x if residual is None else residual).dtype], x.device, shape)
    keep = activation is not None and needs_gradient(x, w, bias)
    # The promise does not cover a copy that was made just now.
    result: Tensor = _linear(x, w, bias, activation, residual, constant and w is given, keep)[0]
    return result if out is None else out.copy_(result)


def gated_linear(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None = "silu") -> Tensor:
    """Computes `activation(x @ w_gate.T) * (x @ w_up.T)` in f32, and rounds once.

    `x` is [..., k] and both weights are [n, k]. They may be views of one tensor, stacked or interleaved.
    `activation` is any that `linear` takes.
    """
    if not is_dynamo_compiling() and activation in ACTIVATION_NAMES and w_up is not None:
        y: Tensor | None = _try_eager(x, w_gate, w_up, None, activation, None, None, False)
        if y is not None and y is not NotImplemented:
            return y

    x, w_gate, w_up = autocast(x, w_gate, w_up)
    _check_gated(x, w_gate, w_up, activation)
    result: Tensor = _gated_linear(x, w_gate, w_up, activation, needs_gradient(x, w_gate, w_up))[0]
    return result


def check_linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    w_name: str = "w",
) -> tuple[int, ...]:
    """Returns the shape of the result."""
    check_rows(x, FLOATS)
    check_tensor(w_name, w, [x.dtype], x.device)
    if w.dim() != 2 or w.shape[1] != x.shape[-1]:
        raise ValueError(f"{w_name}: the shape is {list(w.shape)}, but must be [n, {x.shape[-1]}] to match x")
    shape = (*x.shape[:-1], w.shape[0])
    if bias is not None:
        check_tensor("bias", bias, [x.dtype], x.device, shape[-1:])
    if residual is not None:
        check_tensor("residual", residual, dict.fromkeys([x.dtype, torch.float32]), x.device, shape)
    check_choice("activation", activation, ACTIVATION_NAMES)
    return shape


def _check_gated(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None) -> None:
    check_linear(x, w_gate, None, activation, None, "w_gate")
    check_tensor("w_up", w_up, [x.dtype], x.device, w_gate.shape)


def _allocate(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    constant: bool,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], w.shape[0])
    return (x if residual is None else residual).new_empty(shape), x.new_empty(shape if keep else (0,))


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, w, bias, ctx.activation, _, _, ctx.kept = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, w, output[1] if ctx.kept else bias)


def _linear_backward(
    ctx: Any, dy: Tensor | None, dz_outside: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    x, w, saved = ctx.saved_tensors
    needs_x, needs_w, needs_bias, _, needs_residual = ctx.needs_input_grad[:5]
    dx = dw = dbias = None
    dz = dy.to(x.dtype) if dy is not None and (needs_x or needs_w or needs_bias) else None
    if dz is not None and ctx.activation is not None:
        z = saved if ctx.kept else linear(x, w, saved)
        dz = ACTIVATIONS[ctx.activation].backward(dz, z)
    # Only a second derivative comes in through the kept value.
    dz = _add(dz, dz_outside) if ctx.kept else dz
    if dz is not None:
        dz = _dense(dz)
        dx = linear(dz, w.t()) if needs_x else None
        dw = weight_gradient(dz, x) if needs_w else None
        dbias = as_rows(dz).sum(0) if needs_bias else None
    return dx, dw, dbias, None, dy if needs_residual else None, None, None


def _plain_forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    """Takes the arguments of `_linear`. In here autograd is off, so the call is a bare launch."""
    ctx.activation, residual, constant, ctx.kept = others
    ctx.save_for_backward(x, w, None)
    return linear(x, w, bias, None, residual, constant=constant)


_record_plain = recorder("linear", _plain_forward, _linear_backward)


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else b if a is None else a + b


def _dense(gradient: Tensor) -> Tensor:
    """Autograd hands on any view, such as one expanded element, and each layout would need its own plan."""
    return gradient.contiguous()


@define_op("linear", _allocate, _linear_backward, _save_linear)
def _linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    constant: bool,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """The second result is the activation's input with `keep`, and otherwise empty."""
    y, z = _allocate(x, w, bias, activation, residual, constant, keep)
    host.linear(x, w, None, bias, activation, residual, constant, y, z if keep else None, None)
    return y, z


def _allocate_gated(
    x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*x.shape[:-1], w_gate.shape[0])
    kept = shape if keep else (0,)
    return x.new_empty(shape), x.new_empty(kept), x.new_empty(kept)


def _save_gated(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.activation, ctx.kept = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output[1:])


def _gated_backward(ctx: Any, dy: Tensor | None, *outside: Tensor | None) -> tuple[Tensor | None, ...]:
    x, w_gate, w_up, gate, up = ctx.saved_tensors
    needs_x, needs_gate, needs_up = ctx.needs_input_grad[:3]
    if not ctx.kept:  # the op was traced while nothing needed a gradient
        gate, up, outside = linear(x, w_gate), linear(x, w_up), (None, None)
    dy = torch.zeros_like(up) if dy is None else _dense(dy)
    dgate, dup = gate_gradients(gate, up, dy, ctx.activation)
    # Only a second derivative comes in through the kept values.
    dgate, dup = (d if more is None else d + more for d, more in zip((dgate, dup), outside, strict=True))
    return (
        linear(dgate, w_gate.t(), residual=linear(dup, w_up.t())) if needs_x else None,
        weight_gradient(dgate, x) if needs_gate else None,
        weight_gradient(dup, x) if needs_up else None,
        None,
        None,
    )


@define_op("gated_linear", _allocate_gated, _gated_backward, _save_gated)
def _gated_linear(
    x: Tensor, w_gate: Tensor, w_up: Tensor, activation: str | None, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The other results are those of the two GEMMs with `keep`, and otherwise empty."""
    y, gate, up = _allocate_gated(x, w_gate, w_up, activation, keep)
    kept = (gate, up) if keep else (None, None)
    host.linear(x, w_gate, w_up, None, activation, None, False, y, *kept)
    return y, gate, up


def _allocate_weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    return x.new_empty(dy.size(-1), x.size(-1))


def _save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _weight_gradient_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    dy, x = ctx.saved_tensors
    return linear(x, gradient), linear(dy, gradient.t())


@define_op("weight_gradient", _allocate_weight_gradient, _weight_gradient_backward, _save_weight_gradient)
def weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    """`dy.T @ x` over all leading axes. Unlike in `linear`, K has any length with no new plan."""
    dw = _allocate_weight_gradient(dy, x)
    host.weight_gradient(dy, x, dw)
    return dw
