"""Cross-entropy, of logits or of the linear layer that makes them, and its gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from ._arguments import FLOATS, as_rows, autocast, check_choice, check_tensor
from ._formula import columns, formula
from ._host import host
from ._linear import check_linear, linear
from ._op import define_op, refuse_backward

# linear_cross_entropy holds about this part of the logits at a time, in pieces that suit a GEMM's tiles.
CHUNKS, CHUNK_MULTIPLE = 8, 128


def linear_cross_entropy(
    x: Tensor,
    w: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """Computes `F.cross_entropy(x @ w.T, target)` in f32, and never holds all the logits.

    `x` is [..., k], `w` is [classes, k], and `target` is [...]. With `softcap`, each logit z becomes
    `softcap * tanh(z / softcap)`. A target that is neither a class nor `ignore_index` gives NaN.
    """
    x, w = autocast(x, w)
    check_linear(x, w, None, None, None)
    check_tensor("target", target, (torch.int64, torch.int32), x.device, x.shape[:-1])
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if w.shape[0] == 0:
        raise ValueError("w: it has no classes")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap: expected a positive number, not {softcap!r}")
    classes, counts = _read_target(target, w.shape[0], ignore_index)
    losses = _linear_losses(as_rows(x), w, classes, float(softcap or 0))[0]
    return _reduce(losses.view(target.shape), counts, reduction)


def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """As `F.cross_entropy(logits.float(), target)`, with the classes on the last axis."""
    check_tensor("logits", logits, FLOATS)
    classes, counts = _read_target(target, logits.shape[-1], ignore_index)
    return _reduce(_losses(as_rows(logits), classes)[0].view(target.shape), counts, reduction)


def _read_target(target: Tensor, count: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """A column of int32 that has class 0 where the target is ignored, and where it is not."""
    counts = target != ignore_index
    return (target.clamp(-1, count) * counts).int().reshape(-1, 1), counts


def _reduce(losses: Tensor, counts: Tensor, reduction: str) -> Tensor:
    losses = losses.where(counts, 0)
    return (
        losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counts.sum()
    )


def _capped(logits: Any, softcap: float) -> Any:
    return (logits * (1 / softcap)).tanh() * softcap if softcap else logits


@formula("mN m1", "m1 m1")
def _cross_entropy(logits: Any, target: Any, count: int, softcap: float) -> tuple[Any, Any]:
    """The loss and the log-sum-exp. Both are 0 / 0 where the target is no class."""
    z, is_target = _capped(logits, softcap), target.eq(columns(logits, count))
    top, is_class = z.amax(-1, keepdim=True), (target >= 0) & (target < count)
    lse = (z - top).exp().sum(-1, keepdim=True).log() + top + 0 / is_class
    return lse - z.where(is_target, 0).sum(-1, keepdim=True), lse


@formula("mN m1 m1 m1", "mN")
def _cross_entropy_backward(
    logits: Any, target: Any, lse: Any, d_loss: Any, count: int, softcap: float
) -> tuple[Any]:
    z = _capped(logits, softcap)
    p = (z - lse).exp()
    dz = (p - 1).where(target.eq(columns(logits, count)), p) * d_loss
    return (dz * (1 - z * z * softcap**-2) if softcap else dz,)


def _allocate(rows: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    loss = rows.new_empty((rows.shape[0], 1), dtype=torch.float32)
    return loss, torch.empty_like(loss)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.softcap = inputs[-1]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)), output[1])


def _no_second_derivative(*_: object) -> None:
    refuse_backward("the backward pass of cross-entropy")


def _backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor, None]:
    logits, target, lse = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return _logit_gradient(logits, target, lse, d_loss), None
    # A second derivative may follow.
    z = logits.float()
    return _cross_entropy_backward.function(
        z, target, z.logsumexp(-1, keepdim=True), d_loss, z.shape[1], 0.0
    )[0], None


@define_op("cross_entropy", _allocate, _backward, _save)
def _losses(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    loss, lse = _allocate(logits)
    _cross_entropy.launch((logits, target, loss, lse), logits.shape[1], 0.0)
    return loss, lse


@define_op("cross_entropy_backward", lambda logits, *_: logits.new_empty(logits.shape), _no_second_derivative)
def _logit_gradient(logits: Tensor, target: Tensor, lse: Tensor, d_loss: Tensor) -> Tensor:
    gradient = logits.new_empty(logits.shape)
    _cross_entropy_backward.launch((logits, target, lse, d_loss, gradient), logits.shape[1], 0.0)
    return gradient


def _chunks(length: int) -> list[slice]:
    size = max(math.ceil(length / CHUNKS / CHUNK_MULTIPLE), 1) * CHUNK_MULTIPLE
    return [slice(start, start + size) for start in range(0, length, size)]


def _linear_backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:2]
    gradients = _linear_gradients(*ctx.saved_tensors, d_loss, ctx.softcap, *needs)
    return *(each if needed else None for each, needed in zip(gradients, needs, strict=True)), None, None


@define_op("linear_cross_entropy", _allocate, _linear_backward, _save)
def _linear_losses(x: Tensor, w: Tensor, target: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    loss, lse = _allocate(x)
    for rows in _chunks(x.shape[0]):
        _cross_entropy.launch(
            (linear(x[rows].detach(), w.detach()), target[rows], loss[rows], lse[rows]), w.shape[0], softcap
        )
    return loss, lse


def _allocate_gradients(x: Tensor, w: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    needs_x, needs_w = others[-2:]
    return x.new_empty(x.shape if needs_x else 0, dtype=torch.float32), w.new_empty(w.shape if needs_w else 0)


@define_op("linear_cross_entropy_backward", _allocate_gradients, _no_second_derivative)
def _linear_gradients(
    x: Tensor,
    w: Tensor,
    target: Tensor,
    lse: Tensor,
    d_loss: Tensor,
    softcap: float,
    needs_x: bool,
    needs_w: bool,
) -> tuple[Tensor, Tensor]:
    """It goes through the classes and not the rows, so that each part of `dw` is written once."""
    x, w = x.detach(), w.detach()
    dx, dw = _allocate_gradients(x, w, needs_x, needs_w)
    dx.zero_()
    for part in _chunks(w.shape[0]):
        logits = linear(x, w[part])
        dz = torch.empty_like(logits)
        _cross_entropy_backward.launch(
            (logits, target - part.start, lse, d_loss, dz), logits.shape[1], softcap
        )
        if needs_x:
            host.linear(dz, w[part].t(), None, None, None, dx, False, dx, None, None)
        if needs_w:
            host.weight_gradient(dz, x, dw[part])
    return dx, dw
