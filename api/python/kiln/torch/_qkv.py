"""The projections of queries, keys and values as one GEMM, which reads three weights where they are."""

from typing import Any

from torch import Tensor

from ._arguments import as_rows
from ._formula import cat, formula
from ._linear import linear, weight_gradient
from ._op import define_op

# No tile of the GEMM may span two weights.
JOINED_ROW_MULTIPLE = 64


@formula("mK AK BK CK A B C", "mn")
def _project(x: Any, w_q: Any, w_k: Any, w_v: Any, b_q: Any, b_k: Any, b_v: Any) -> tuple[Any]:
    y = x @ cat([w_q.t(), w_k.t(), w_v.t()], 1)
    return (y if b_q is None else y + cat([b_q, b_k, b_v], 0),)


def _allocate(x: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], w_q.size(0) + w_k.size(0) + w_v.size(0))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, *weights = ctx.saved_tensors
    needs, sizes = ctx.needs_input_grad, [w.shape[0] for w in weights]
    dy, dx = dy.contiguous(), None
    if needs[0]:
        for part, w in zip(dy.split_with_sizes(sizes, -1), weights, strict=True):
            dx = linear(part, w.t(), residual=dx)
    absent = (None,) * 3
    dw = weight_gradient(dy, x).split_with_sizes(sizes) if any(needs[1:4]) else absent
    db = as_rows(dy).sum(0).split_with_sizes(sizes) if any(needs[4:]) else absent
    gradients = (dx, *dw, *db)
    return tuple(each if needed else None for each, needed in zip(gradients, needs, strict=True))


@define_op("project_qkv", _allocate, _backward, _save)
def project_qkv(
    x: Tensor,
    w_q: Tensor,
    w_k: Tensor,
    w_v: Tensor,
    b_q: Tensor | None,
    b_k: Tensor | None,
    b_v: Tensor | None,
) -> Tensor:
    """The three results side by side. It takes all the biases or none."""
    y = _allocate(x, w_q, w_k, w_v)
    _project.launch((x, w_q, w_k, w_v, b_q, b_k, b_v, y))
    return y
