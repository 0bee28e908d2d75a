"""The native side that the ops share, and their argument checks."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._native import Session, TorchHost

host = TorchHost()

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def session() -> Session:
    """The session that the ops use. The first call or op opens it, with the environment's settings."""
    return host.session()


def set_session(session: Session) -> None:
    """Makes the ops use this session from now on."""
    host.set_session(session)


def set_constraints(*, max_sms: int = 0, batch_invariant: bool = False) -> None:
    """Makes every op keep to these from now on, in all threads. With no arguments, it lifts them."""
    host.set_constraints(max_sms, batch_invariant)


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
    shape: Sequence[int] | None = None,
) -> None:
    """Without `device`, any CUDA device will do, and so will "meta" for tracing."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name}: sparse and nested tensors are not supported")
    # The dispatcher would drop the tangent without a word.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name}: forward-mode differentiation is not supported")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name}: the dtype is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if not (tensor.is_cuda or tensor.is_meta) if device is None else tensor.device != device:
        raise ValueError(f"{name}: it is on {tensor.device}, but must be on {device or 'a CUDA device'}")
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name}: the shape is {list(tensor.shape)}, but must be {list(shape)}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: {value!r} is not one of {', '.join(map(repr, choices))}")
