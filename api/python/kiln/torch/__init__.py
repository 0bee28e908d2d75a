"""Kiln's kernels as PyTorch ops. They allocate their results and run on the current stream."""

from ._attention import attention, merge_attention
from ._grouped import grouped_linear
from ._host import session, set_constraints, set_session
from ._linear import gated_linear, linear
from ._patch import patch
from ._scaled import quantize, scaled_linear

__all__ = [
    "attention",
    "gated_linear",
    "grouped_linear",
    "linear",
    "merge_attention",
    "patch",
    "quantize",
    "scaled_linear",
    "session",
    "set_constraints",
    "set_session",
]
