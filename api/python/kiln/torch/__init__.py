"""Kiln's kernels as PyTorch ops. They allocate their results and run on the current stream."""

from ._attention import attention, merge_attention
from ._host import session, set_constraints, set_session
from ._linear import gated_linear, linear

__all__ = [
    "attention",
    "gated_linear",
    "linear",
    "merge_attention",
    "session",
    "set_constraints",
    "set_session",
]
