"""RMSNorm and LayerNorm, with a residual, and their gradients."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import FLOATS, as_rows, check_rows, check_tensor, empty_like
from ._formula import Formula, formula
from ._op import define_op, refuse_backward


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, residual: Tensor | None = None) -> Any:
    """Computes `x / sqrt(mean(x * x) + eps) * weight` over the last axis in f32, and rounds once.

    With `residual`, it normalises `x + residual`, and returns a tuple of the result and that sum.
    """
    return _checked_norm(x, weight, None, eps, residual, centered=False)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5, residual: Tensor | None = None
) -> Any:
    """As `F.layer_norm` over the last axis. `residual` is as in `rms_norm`."""
    return _checked_norm(x, weight, bias, eps, residual, centered=True)


def _checked_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    centered: bool,
) -> Any:
    check_rows(x, FLOATS)
    check_tensor("weight", weight, FLOATS, x.device, x.shape[-1:])
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device, x.shape[-1:])
    if residual is not None:
        check_tensor("residual", residual, dict.fromkeys([x.dtype, torch.float32]), x.device, x.shape)
    if not isinstance(eps, int | float) or not eps >= 0:
        raise ValueError(f"eps: expected a number that is not negative, not {eps!r}")
    y, total = norm(x, weight, bias, residual, float(eps), centered, 0.0)
    return y if residual is None else (y, total)


def _center_and_scale(x: Any, eps: float, centered: bool) -> tuple[Any, Any]:
    """Their product is the standardised x."""
    x = x - x.mean(-1, keepdim=True) if centered else x
    return x, ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


@formula("mN N N mN", "mN mN")
def normalize(
    x: Any,
    weight: Any,
    bias: Any,
    residual: Any,
    eps: float,
    centered: bool,
    offset: float,
    dtype: torch.dtype,
) -> tuple[Any, Any]:
    # The backward pass has only the rounded sum.
    total = x if residual is None else (x + residual).to(dtype)
    x, scale = _center_and_scale(total, eps, centered)
    y = x * scale * (weight + offset if offset else weight)
    return y if bias is None else y + bias, total


@formula("mN N mN mN", "mN N N")
def normalize_backward(
    x: Any, weight: Any, dy: Any, d_total: Any, eps: float, centered: bool, offset: float
) -> tuple[Any, Any, Any]:
    """No mean waits for the scale, so that a row kernel takes them all in one pass after the centring."""
    leading = tuple(range(len(x.shape) - 1))
    x, scale = _center_and_scale(x, eps, centered)
    d_unit = dy * (weight + offset)
    dx = d_unit - x * ((d_unit * x).mean(-1, keepdim=True) * scale * scale)
    dx = (dx - d_unit.mean(-1, keepdim=True) if centered else dx) * scale
    return dx if d_total is None else dx + d_total, (dy * (x * scale)).sum(leading), dy.sum(leading)


# The heads of queries or keys may be a slice of a wider row, and then stay an axis.
_normalize_heads = Formula(normalize.function, "mHN N N mHN", "mHN mHN")
_normalize_heads_backward = Formula(normalize_backward.function, "mHN N mHN mHN", "mHN N N")


def _has_heads(x: Tensor) -> bool:
    return not x.is_contiguous() and x.dim() == 4 and x.stride(2) == x.shape[3]


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *_: object
) -> tuple[Tensor, Tensor]:
    return empty_like(x), x.new_empty(0) if residual is None else empty_like(residual)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, residual, *ctx.options = inputs
    ctx.has_residual = residual is not None
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1] if ctx.has_residual else x, weight)


def _backward(ctx: Any, dy: Tensor | None, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs = ctx.needs_input_grad
    dy = torch.zeros_like(x) if dy is None else dy.contiguous()
    d_total = d_total.contiguous() if ctx.has_residual and d_total is not None else None
    if torch.is_grad_enabled():  # a second derivative may follow
        rows, d_rows = as_rows(x).float(), as_rows(dy).float()
        dx, dw, db = normalize_backward.function(rows, weight.float(), d_rows, None, *ctx.options)
        dx = dx.view(x.shape) if d_total is None else dx.view(x.shape) + d_total
    else:
        dx, dw, db = _gradients(x, weight, dy, d_total, *ctx.options, needs[1], needs[2])
    gradients = [d if needed else None for d, needed in zip((dx, dw, db, dx), needs, strict=False)]
    return *gradients, None, None, None


@define_op("norm", _allocate, _backward, _save)
def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    centered: bool,
    offset: float,
) -> tuple[Tensor, Tensor]:
    """The second result is the sum with a residual, or empty. Gemma adds an `offset` to the weight."""
    y, total = _allocate(x, weight, bias, residual)
    tensors = (x, weight, bias, residual, y, None if residual is None else total)
    (_normalize_heads if _has_heads(x) else normalize).launch(tensors, eps, centered, offset, total.dtype)
    return y, total


def _allocate_gradients(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    dw, db = [empty_like(weight) if needed else weight.new_empty(0) for needed in others[-2:]]
    return empty_like(x), dw, db


@define_op("norm_backward", _allocate_gradients, lambda *_: refuse_backward("a norm's backward pass"))
def _gradients(
    x: Tensor,
    weight: Tensor,
    dy: Tensor,
    d_total: Tensor | None,
    eps: float,
    centered: bool,
    offset: float,
    needs_weight: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dw, db = _allocate_gradients(x, weight, needs_weight, needs_bias)
    results = (dx, dw if needs_weight else None, db if needs_bias else None)
    backward = _normalize_heads_backward if _has_heads(x) else normalize_backward
    backward.launch((x, weight, dy, d_total, *results), eps, centered, offset)
    return dx, dw, db
