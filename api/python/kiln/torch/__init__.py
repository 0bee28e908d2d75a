"""Kiln's kernels as PyTorch ops. They allocate their results and run on the current stream."""

from ._attention import attention, merge_attention
from ._grouped import grouped_linear
from ._host import session, set_constraints, set_session
from ._linear import gated_linear, linear
from ._loss import linear_cross_entropy
from ._moe import moe
from ._norms import layer_norm, rms_norm
from ._patch import patch, report, unpatch, warm
from ._rotary import rotary
from ._scaled import quantize, scaled_linear
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "gated_linear",
    "grouped_linear",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "merge_attention",
    "moe",
    "patch",
    "quantize",
    "report",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "scaled_linear",
    "session",
    "set_constraints",
    "set_session",
    "unpatch",
    "warm",
]
