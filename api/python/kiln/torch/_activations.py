"""The activations that a GEMM's epilogue takes, with what their backward passes need of PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # from the gradient of its result, and its input


def _silu_backward(dy: Tensor, z: Tensor) -> Tensor:
    """aten's has no derivative of its own."""
    if not torch.is_grad_enabled():
        return aten.silu_backward(dy, z)
    sigmoid = z.sigmoid()
    return dy * sigmoid * (1 + z * (1 - sigmoid))


# By the names of Kiln's pointwise ops.
ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda z: z, lambda dy, z: dy),
    "relu": Activation(F.relu, partial(aten.threshold_backward, threshold=0)),
    "gelu": Activation(F.gelu, aten.gelu_backward),
    "gelu_tanh": Activation(
        partial(F.gelu, approximate="tanh"), partial(aten.gelu_backward, approximate="tanh")
    ),
    "silu": Activation(F.silu, _silu_backward),
    "sigmoid": Activation(torch.sigmoid, lambda dy, z: aten.sigmoid_backward(dy, z.sigmoid())),
    "tanh": Activation(torch.tanh, lambda dy, z: aten.tanh_backward(dy, z.tanh())),
}
ACTIVATION_NAMES = tuple(ACTIVATIONS)
