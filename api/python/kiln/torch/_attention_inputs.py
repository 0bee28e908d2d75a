"""The optional inputs of attention, and how they are checked and shaped for its graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import FLOATS, check_tensor

E4M3 = torch.float8_e4m3fn
HALVES = (torch.float16, torch.bfloat16)
INDICES = (torch.int32,)
SCALES = (torch.float32,)

# causal, the window's two sides, scale, softcap, lse_base2, chunk and dropout.
Options = tuple[str | None, int, int, float | None, float, bool, int, float]


class Sides(NamedTuple):
    """In the order in which the graph binds them."""

    cu_seqlens_q: Any
    cu_seqlens_kv: Any
    seqlens_kv: Any
    page_table: Any
    sinks: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    seqlens_q: Any
    kv_starts: Any
    qv: Any
    seed: Any
    bias: Any
    mask: Any
    alibi_slopes: Any
    query_documents: Any
    key_documents: Any
    prefix_lengths: Any


DTYPES = Sides._make(INDICES for _ in Sides._fields)._replace(
    sinks=FLOATS,
    q_scale=SCALES,
    k_scale=SCALES,
    v_scale=SCALES,
    qv=HALVES,
    bias=FLOATS,
    mask=(torch.bool,),
    alibi_slopes=FLOATS,
)
NAMES = Sides(*Sides._fields)._replace(query_documents="documents", key_documents="documents")
SINKS, QV, FIRST_OVER_SCORES = map(Sides._fields.index, ("sinks", "qv", "bias"))


def with_gradients(sides: Sequence[Any], sinks: Any, bias: Any, qv: Any) -> Sides:
    """Replaces the three that can have gradients."""
    all_sides = list(sides)
    all_sides[SINKS], all_sides[FIRST_OVER_SCORES], all_sides[QV] = sinks, bias, qv
    return Sides(*all_sides)


def check_inputs(q: Tensor, k: Tensor, v: Tensor, sides: Sides) -> None:
    """What the results' shapes rest on. The graph checks its other rules when it is planned."""
    check_tensor("q", q, (*HALVES, E4M3))
    device = q.device
    check_tensor("k", k, (q.dtype, E4M3) if q.dtype != E4M3 else (E4M3,), device)
    check_tensor("v", v, (k.dtype,), device)
    for index, side in enumerate(sides):
        if side is not None:
            check_tensor(NAMES[index], side, DTYPES[index], device)
    for name, tensor, offsets in (("q", q, 0), ("k", k, 1), ("v", v, 1)):
        if tensor.dim() != (4 if sides[offsets] is None else 3):
            raise ValueError(
                f"{name}: the shape is {list(tensor.shape)}, but must be [batch, seq, heads, dim] without "
                f"{NAMES[offsets]}, and [tokens, heads, dim] with it"
            )
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k: the head size is {k.shape[-1]}, but that of q is {q.shape[-1]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v: the shape is {list(v.shape)}, but must start like that of k, {list(k.shape)}")
    if sides.qv is not None:
        check_tensor("qv", sides.qv, (q.dtype,), device, (*q.shape[:-1], v.shape[-1]))


def shape_inputs(q: Tensor, k: Tensor, sides: Sides) -> Sides:
    """Gives all scales one form, and the tensors of the functions four axes."""
    batch = q.shape[0] if sides.cu_seqlens_q is None else sides.cu_seqlens_q.numel() - 1
    if sides.q_scale is not None or sides.k_scale is not None or sides.v_scale is not None:
        sides = _shape_scales(sides, (batch, k.shape[-2]))
    for side in sides[FIRST_OVER_SCORES:]:
        if side is not None:
            return _shape_over_scores(q, k, sides, batch)
    return sides


def _shape_scales(sides: Sides, shape: tuple[int, int]) -> Sides:
    given = {name: x for name in ("q_scale", "k_scale", "v_scale") if (x := getattr(sides, name)) is not None}
    if all(x.numel() == 1 for x in given.values()):
        return sides._replace(**{name: x if x.dim() < 2 else x.reshape(1) for name, x in given.items()})
    return sides._replace(
        **{name: _fitted(name, x, shape, "batch, kv_heads").expand(shape) for name, x in given.items()}
    )


def _shape_over_scores(q: Tensor, k: Tensor, sides: Sides, batch: int) -> Sides:
    # Packed and paged tokens have no axis that is the same for every sequence.
    heads = q.shape[-2]
    queries = q.shape[1] if sides.cu_seqlens_q is None else 1
    keys = k.shape[1] if sides.cu_seqlens_kv is None and sides.page_table is None else 1
    shaped = {}
    for name in ("bias", "mask"):
        if (x := getattr(sides, name)) is not None:
            shaped[name] = _fitted(name, x, (batch, heads, queries, keys), "batch, heads, queries, keys")
    if sides.mask is not None:
        # A mask that heads share is searched once for the blocks that it hides.
        shaped["mask"] = shaped["mask"][:, :1] if shaped["mask"].stride(1) == 0 else shaped["mask"]
    if sides.alibi_slopes is not None:
        shaped["alibi_slopes"] = _fitted("alibi_slopes", sides.alibi_slopes, (batch, heads), "batch, heads")[
            :, :, None, None
        ]
    if sides.query_documents is not None:
        shaped["query_documents"] = _fitted(
            "documents", sides.query_documents, (batch, queries), "batch, queries"
        )[:, None, :, None]
        shaped["key_documents"] = _fitted("documents", sides.key_documents, (batch, keys), "batch, keys")[
            :, None, None, :
        ]
    if sides.prefix_lengths is not None:
        shaped["prefix_lengths"] = _fitted("prefix_lengths", sides.prefix_lengths, (batch,), "batch")[
            :, None, None, None
        ]
    return sides._replace(**shaped)


def _fitted(name: str, x: Tensor, shape: Sequence[int], axes: str) -> Tensor:
    """With as many axes as `shape`, to which it must broadcast."""
    if x.dim() > len(shape) or any(
        size != 1 and size != full for size, full in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{name}: the shape is {list(x.shape)}, but must broadcast to [{axes}], which is {list(shape)}"
        )
    return x[(None,) * (len(shape) - x.dim())]
