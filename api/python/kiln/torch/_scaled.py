"""Linear layers on FP8 or 4-bit operands, and quantising for them."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ._activations import ACTIVATION_NAMES
from ._arguments import FLOATS, as_rows, check_choice, check_rows, check_tensor
from ._host import host
from ._op import define_op, refuse_backward

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP4 = (torch.float4_e2m1fn_x2, torch.uint8)
SCALES = (*FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8)
RECIPES = (None, "tensor", "row", "1x128", "128x128", "1x32", "1x16", "1x32_swizzled", "1x16_swizzled")

Scale: TypeAlias = Tensor | Sequence[Tensor] | None


def scaled_linear(
    x: Tensor,
    w: Tensor,
    x_scale: Scale,
    w_scale: Scale,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    out_dtype: torch.dtype | None = None,
    x_recipe: str | None = None,
    w_recipe: str | None = None,
) -> Tensor:
    """Computes `activation((x * x_scale) @ (w * w_scale).T + bias)`. It has no backward pass.

    `x` is [..., k] and `w` is [n, k], in FP8 or in FP4 packed along k. `x` may also be a wider float, with no
    scale. The shape of a scale picks its recipe: one element, one for each row, or one for each block of
    1x128, 128x128, 1x32 or 1x16. `x_recipe` and `w_recipe` name it instead, as one of `RECIPES`. NVFP4 takes
    a pair: the blocks' scales and the tensor's. With `gated`, the first half of `w` is a gate, whose
    activation multiplies the other half's result.
    """
    x_scales, w_scales = as_scales(x_scale), as_scales(w_scale)
    check_rows(x, FLOATS + FP8 + FP4)
    check_tensor("w", w, FP8 + FP4, x.device)
    check_layer(x, w, x_scales, w_scales, x_recipe, w_recipe, bias, activation, gated, ("n",))
    dtype = result_dtype(x, bias, out_dtype)
    if x.dim() != 2:
        x_scales = [as_rows(s) if s.dim() > 0 and s.shape[:-1] == x.shape[:-1] else s for s in x_scales]
    y: Tensor = scaled_layer(
        as_rows(x), w, x_scales, w_scales, x_recipe, w_recipe, bias, None, activation, gated, dtype
    )
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def quantize(
    x: Tensor,
    block: tuple[int, int] = (1, 128),
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Returns FP8 data and a scale for each block of the last two axes. Neither is differentiable.

    An extent of 0 is the whole axis, so (1, 0) gives each row a scale. `scale_dtype` is f32 or e8m0.
    """
    check_rows(x, FLOATS)
    is_pair = isinstance(block, Sequence) and len(block) == 2
    if not is_pair or not all(isinstance(extent, int) and extent >= 0 for extent in block):
        raise ValueError(f"block: expected two integers from 0, not {block!r}")
    check_choice("dtype", dtype, FP8)
    check_choice("scale_dtype", scale_dtype, (torch.float32, torch.float8_e8m0fnu))
    return _quantize(x.detach(), block[0], block[1], dtype, scale_dtype)


def as_scales(scale: Scale) -> list[Tensor]:
    if scale is None:
        return []
    return list(scale) if isinstance(scale, Sequence) else [scale]


def check_layer(
    x: Tensor,
    w: Tensor,
    x_scales: list[Tensor],
    w_scales: list[Tensor],
    x_recipe: str | None,
    w_recipe: str | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    w_axes: tuple[str, ...],
) -> None:
    """All but the shapes of the scales, which the launch reads the recipe from."""
    k = x.shape[-1] * (2 if x.dtype in FP4 else 1)
    packing = 2 if w.dtype in FP4 else 1
    if w.dim() != len(w_axes) + 1 or w.shape[-1] * packing != k:
        columns = f"{k} / 2" if packing == 2 else k
        raise ValueError(
            f"w: the shape is {list(w.shape)}, but must be [{', '.join(w_axes)}, {columns}] to match x"
        )
    for name, data, scales, recipe in (("x", x, x_scales, x_recipe), ("w", w, w_scales, w_recipe)):
        check_choice(f"{name}_recipe", recipe, RECIPES)
        if recipe and not scales:
            raise TypeError(f"{name}_recipe: it is {recipe!r}, but there is no {name}_scale")
        if scales and data.dtype in FLOATS:
            raise TypeError(f"{name}_scale: only FP8 and FP4 take a scale, but {name} is {data.dtype}")
        if not scales and (data.dtype in FP4 or (data.dtype in FP8 and x.dtype in FLOATS)):
            raise TypeError(f"{name}_scale: {name} is {data.dtype}, which needs a scale here")
        for scale in scales:
            check_tensor(f"{name}_scale", scale, SCALES, x.device)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device, w.shape[:-1])
    check_choice("activation", activation, ACTIVATION_NAMES)
    check_choice("gated", gated, (False, True))
    if gated and w.shape[-2] % 2 != 0:
        raise ValueError(f"w: gated weights have two halves, but n is {w.shape[-2]}")


def result_dtype(x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    check_choice("out_dtype", out_dtype, (None, *FLOATS))
    if out_dtype is not None:
        return out_dtype
    if x.dtype in FLOATS:
        return x.dtype
    return torch.float16 if bias is not None and bias.dtype == torch.float16 else torch.bfloat16


def _allocate_layer(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    gated, dtype = others[-2:]
    return x.new_empty((*x.shape[:-1], w.shape[-2] // (2 if gated else 1)), dtype=dtype)


@define_op("scaled_linear", _allocate_layer, lambda *_: refuse_backward("a layer with FP8 or FP4 weights"))
def scaled_layer(
    x: Tensor,
    w: Tensor,
    x_scales: list[Tensor],
    w_scales: list[Tensor],
    x_recipe: str | None,
    w_recipe: str | None,
    bias: Tensor | None,
    offsets: Tensor | None,
    activation: str | None,
    gated: bool,
    dtype: torch.dtype,
) -> Tensor:
    y = _allocate_layer(x, w, gated, dtype)
    x_scales, w_scales = _flatten_tiles(x, x_scales, x_recipe), _flatten_tiles(w, w_scales, w_recipe)
    rest = (bias, None if offsets is None else offsets.contiguous(), activation, bool(gated), y)
    if straddling := host.scaled_linear(x, w, x_scales, w_scales, (x_recipe, w_recipe), *rest):
        w_scales[0], w_recipe = _by_row(w, w_scales[0], straddling)
        host.scaled_linear(x, w, x_scales, w_scales, (x_recipe, w_recipe), *rest)
    return y


def _flatten_tiles(data: Tensor, scales: list[Tensor], recipe: str | None) -> list[Tensor]:
    """Libraries view swizzled scales in many shapes, so only their order counts."""
    if recipe and recipe.endswith("swizzled") and scales[0].dim() > data.dim() - 2:
        return [scales[0].flatten(data.dim() - 2), *scales[1:]]
    return list(scales)


def _by_row(w: Tensor, scale: Tensor, recipe: str) -> tuple[Tensor, str]:
    """The same scales with a row for each row of `w`, which can be cut anywhere, and their recipe."""
    *groups, rows, columns = w.shape
    if recipe == "128x128":
        repeated = scale.unsqueeze(-2).expand(*scale.shape[:-1], 128, -1)
        return repeated.flatten(-3, -2)[..., :rows, :], "1x128"
    recipe = recipe.removesuffix("_swizzled")
    blocks = math.ceil(columns * (2 if w.dtype in FP4 else 1) / int(recipe.removeprefix("1x")))
    tiles = scale.reshape(*groups, math.ceil(rows / 128), math.ceil(blocks / 4), 32, 4, 4)
    return tiles.transpose(-4, -2).flatten(-2).flatten(-4, -2)[..., :rows, :blocks], recipe


def _allocate_quantized(
    x: Tensor, rows: int, columns: int, dtype: torch.dtype, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    block = (*[1] * x.dim(), rows, columns)[-x.dim() :]
    counts = [
        (size + extent - 1) // extent if extent else 1 for size, extent in zip(x.shape, block, strict=True)
    ]
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(counts, dtype=scale_dtype)


@define_op("quantize", _allocate_quantized, lambda *_: refuse_backward("quantize"))
def _quantize(
    x: Tensor, rows: int, columns: int, dtype: torch.dtype, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    data, scales = _allocate_quantized(x, rows, columns, dtype, scale_dtype)
    if rows == 1 or x.dim() <= 2:
        host.quantize(as_rows(x), (rows, columns), as_rows(data), as_rows(scales))
    else:
        stacks = [each.reshape(math.prod(x.shape[:-2]), *each.shape[-2:]) for each in (x, data, scales)]
        host.quantize(stacks[0], (1, rows, columns), *stacks[1:])
    return data, scales
