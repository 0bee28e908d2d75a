"""Random operands in FP8 and FP4, with their scales and their real values."""

import math
from typing import NamedTuple

from tensors import DEVICE, randn, torch

E4M3, E5M2, E8M0, E2M1 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
BLOCKS = {"tensor": (0, 0), "row": (1, 0), "1x128": (1, 128), "128x128": (128, 128)}
BLOCKS |= {"1x32": (1, 32), "1x16": (1, 16)}


class Operand(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor
    real: torch.Tensor


def spread(scale, block, shape):
    """A scale for each element."""
    for axis in (-2, -1):
        scale = scale.float().repeat_interleave(block[axis] or shape[axis], axis)
    return scale[..., : shape[-2], : shape[-1]]


def block_maxima(x, block):
    window = [extent or size for extent, size in zip(block, x.shape[-2:], strict=True)]
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % window[1], 0, -x.shape[-2] % window[0]))
    return padded.unflatten(-1, (-1, window[1])).unflatten(-3, (-1, window[0])).amax((-3, -1))


def values(data):
    """In f32, with no scale."""
    if data.dtype not in (E2M1, torch.uint8):
        return data.float()
    pairs = data.view(torch.uint8).int()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=data.device)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)]


def operand(shape, block, dtype=E4M3, scale_dtype=torch.float32):
    if dtype == E2M1:
        codes = torch.randint(16, shape, device=DEVICE, dtype=torch.uint8)
        data = (codes[..., 0::2] | codes[..., 1::2] << 4).view(E2M1)
    else:
        data = randn(*shape, dtype=dtype)
    counts = [math.ceil(shape[axis] / block[axis]) if block[axis] else 1 for axis in (-2, -1)]
    scale = (randn(*shape[:-2], *counts, dtype=torch.float32) / 2).exp().to(scale_dtype)
    return Operand(data, scale, values(data) * spread(scale, block, shape))


def swizzled(scale):
    """In tiles of 128 rows by 4 blocks, and flat, as PyTorch has them."""
    rows, blocks = scale.shape[-2:]
    padded = torch.nn.functional.pad(scale.view(torch.uint8), (0, -blocks % 4, 0, -rows % 128))
    tiles = padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32)).transpose(-4, -2)
    return tiles.flatten(-5).view(scale.dtype)
