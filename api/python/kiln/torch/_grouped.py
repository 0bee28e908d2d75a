"""The linear layers of a mixture of experts, and their gradients."""

from typing import Any

import torch
from torch import Tensor

from ._activations import ACTIVATIONS
from ._arguments import FLOATS, as_rows, autocast, check_tensor, needs_gradient
from ._gate import gate_halves
from ._host import host
from ._op import define_op
from ._scaled import FP4, FP8, Scale, as_scales, check_layer, result_dtype, scaled_layer


def grouped_linear(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Scale = None,
    w_scale: Scale = None,
    activation: str | None = None,
    gated: bool = False,
    out_dtype: torch.dtype | None = None,
    x_recipe: str | None = None,
    w_recipe: str | None = None,
) -> Tensor:
    """Multiplies each group's rows of `x` by that group's weights. `w` is [g, n, k], and `bias` is [g, n].

    With `x` of [m, k], `offsets` is int32 [g + 1], and group i has rows offsets[i] to offsets[i + 1].
    With `x` of [g, m, k], it is [g], and counts the rows in use. Any other row gives 0. The
    remaining arguments are those of `scaled_linear`. Without FP8 or FP4, the op has a backward pass.
    """
    x_scales, w_scales = as_scales(x_scale), as_scales(w_scale)
    x, w, bias = autocast(x, w, bias)
    check_tensor("x", x, FLOATS + FP8 + FP4)
    check_tensor("w", w, (x.dtype, *FP8, *FP4), x.device)
    if x.dim() not in (2, 3):
        raise ValueError(f"x: the shape is {list(x.shape)}, but must be [m, k] or [g, m, k]")
    check_layer(x, w, x_scales, w_scales, x_recipe, w_recipe, bias, activation, gated, ("g", "n"))
    groups = w.shape[0]
    if groups == 0:
        raise ValueError("w: it has no groups")
    if x.dim() == 3 and x.shape[0] != groups:
        raise ValueError(f"x: the shape is {list(x.shape)}, but must be [{groups}, m, k] to match w")
    check_tensor("offsets", offsets, [torch.int32], x.device, [groups + 1 if x.dim() == 2 else groups])
    dtype = result_dtype(x, bias, out_dtype)

    if w.dtype in FLOATS and needs_gradient(x, w, bias):
        # The backward pass needs the GEMM's own result, so the activation comes after it.
        z = grouped_gemm(x, w, offsets, bias, dtype)
        return gate_halves(z, activation) if gated else ACTIVATIONS[activation].forward(z)
    return scaled_layer(x, w, x_scales, w_scales, x_recipe, w_recipe, bias, offsets, activation, gated, dtype)


def _allocate(x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[1]), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w, offsets = ctx.saved_tensors
    needs_x, needs_w, _, needs_bias = ctx.needs_input_grad[:4]
    dy = dy.to(x.dtype).contiguous()
    ctx.maybe_clear_saved_tensors()
    dw, dbias = _parameter_gradients(dy, x, offsets, needs_w, needs_bias)
    del x  # before its gradient takes as much memory
    dx = grouped_gemm(dy, w.mT, offsets, None, dy.dtype) if needs_x else None
    return dx, dw, None, dbias, None


def _parameter_gradients(
    dy: Tensor, x: Tensor, offsets: Tensor, needs_w: bool, needs_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    if x.dim() == 3 and (needs_w or needs_bias):
        # Each group becomes all its rows, with zeros in those that are not in use.
        groups, rows = x.shape[:2]
        used = (torch.arange(rows, device=x.device) < offsets[:, None])[..., None]
        x, dy = (as_rows(torch.where(used, each, 0)) for each in (x, dy))
        offsets = torch.arange(groups + 1, dtype=torch.int32, device=x.device) * rows
    dw = grouped_gradient(dy, x, offsets) if needs_w else None
    # A GEMM with ones sums each group's rows. Eight columns keep it aligned for the fast kernels.
    dbias = grouped_gradient(dy, x.new_ones(x.shape[0], 8), offsets)[..., 0] if needs_bias else None
    return dw, dbias


@define_op("grouped_linear", _allocate, _backward, _save)
def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = _allocate(x, w, offsets, bias, dtype)
    host.scaled_linear(x, w, [], [], (None, None), bias, offsets.contiguous(), None, False, y)
    return y


def _allocate_gradient(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty((offsets.shape[0] - 1, dy.shape[1], x.shape[1]))


def _gradient_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    dy, x, offsets = ctx.saved_tensors
    return grouped_linear(x, gradient, offsets), grouped_linear(dy, gradient.mT, offsets), None


@define_op("grouped_gradient", _allocate_gradient, _gradient_backward, _save)
def grouped_gradient(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """`dy.T @ x` over each group's rows."""
    dw = _allocate_gradient(dy, x, offsets)
    host.grouped_gradient(dy.t(), x, offsets.contiguous(), dw)
    return dw
