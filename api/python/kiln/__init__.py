"""A runtime compiler and kernel cache for NVIDIA GPUs. `kiln.torch` has the PyTorch ops."""

from . import _native, _nvrtc
from ._errors import Error, ErrorCode, InputError
from ._native import (
    Candidate,
    Counters,
    Declined,
    Explanation,
    Graph,
    KernelInfo,
    Launch,
    Plan,
    PlanInfo,
    Session,
    Value,
    WarmResult,
)

__all__ = [
    "Candidate",
    "Counters",
    "Declined",
    "Error",
    "ErrorCode",
    "Explanation",
    "Graph",
    "InputError",
    "KernelInfo",
    "Launch",
    "Plan",
    "PlanInfo",
    "Session",
    "Value",
    "WarmResult",
]
__version__ = _native.version

if _library := _nvrtc.find_nvrtc():
    _native.add_nvrtc_folder(_library.parent)
