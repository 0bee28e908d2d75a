"""A runtime compiler and kernel cache for NVIDIA GPUs. `kiln.torch` has the PyTorch ops."""

from . import _libraries, _native
from ._errors import Error, ErrorCode, InputError
from ._native import (
    Candidate,
    Counters,
    Declined,
    Explanation,
    Graph,
    KernelInfo,
    Launch,
    PinInfo,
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
    "PinInfo",
    "Plan",
    "PlanInfo",
    "Session",
    "Value",
    "WarmResult",
]
__version__ = _native.version

for _folder in _libraries.library_folders():
    _native.add_library_folder(_folder)
