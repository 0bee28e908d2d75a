"""Checks and conversions of the ops' arguments."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def is_on_gpu(tensor: Tensor) -> bool:
    """A meta tensor stands for one that is, in tracing and warming."""
    return tensor.is_cuda or tensor.is_meta


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
    shape: Sequence[int] | None = None,
) -> None:
    """Without `device`, any GPU will do."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name}: sparse and nested tensors are not supported")
    # The dispatcher would drop the tangent without a word.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name}: forward-mode differentiation is not supported")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name}: the dtype is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if not is_on_gpu(tensor) if device is None else tensor.device != device:
        raise ValueError(f"{name}: it is on {tensor.device}, but must be on {device or 'a CUDA device'}")
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name}: the shape is {list(tensor.shape)}, but must be {list(shape)}")


def check_rows(x: Tensor, dtypes: Collection[torch.dtype]) -> None:
    check_tensor("x", x, dtypes)
    if x.dim() == 0:
        raise ValueError("x: the shape is [], but must be [..., k]")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: {value!r} is not one of {', '.join(map(repr, choices))}")


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix: a view if one stride can step through the leading axes, else a copy."""
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def empty_like(x: Tensor) -> Tensor:
    """It is contiguous. PyTorch takes twice as long to read a shape."""
    return torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)


def autocast(*arguments: Any) -> Sequence[Any]:
    """Casts those that autocast would, if it is on. They need not have been checked."""
    if not torch.is_autocast_enabled("cuda"):
        return arguments
    dtype = torch.get_autocast_dtype("cuda")
    return [
        x.to(dtype) if isinstance(x, Tensor) and is_on_gpu(x) and x.dtype in FLOATS else x for x in arguments
    ]


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
