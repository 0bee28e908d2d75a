"""Runs a graph through the C interface of another build of Kiln, as a peer of this one."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import torch
from torch import Tensor

import kiln

CURRENT_DEVICE = -1


class SessionOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("cache_dir", c_char_p),
        ("gpu", c_char_p),
        ("mode", c_char_p),
        ("never_compile", c_int),
        ("log", c_void_p),
        ("log_context", c_void_p),
    )


class Dim(ctypes.Structure):
    _fields_ = (("symbol", c_char_p), ("value", c_int64))


class Baseline:
    def __init__(self, library: str, cache_dir: str) -> None:
        self.library = ctypes.CDLL(library)
        self.library.kiln_last_error.restype = c_char_p
        options = SessionOptions(ctypes.sizeof(SessionOptions), cache_dir.encode())
        self.session = self.create("session", byref(options))

    def call(self, function: str, *arguments: object) -> None:
        if getattr(self.library, f"kiln_{function}")(*arguments) != 0:
            raise RuntimeError(self.library.kiln_last_error().decode())

    def create(self, kind: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self.call(f"{kind}_create", *arguments, byref(handle))
        return handle


class BaselineLaunch:
    """The other build's default plan, compiled for these sizes."""

    def __init__(self, baseline: Baseline, graph: kiln.Graph, dims: Mapping[str, int]) -> None:
        plan = baseline.create("plan", baseline.session, graph.to_json().encode(), None)
        values = (Dim * len(dims))(*(Dim(symbol.encode(), value) for symbol, value in dims.items()))
        self.baseline = baseline
        self.launch = baseline.create("launch", plan, values, c_size_t(len(dims)), CURRENT_DEVICE)
        self.workspace_bytes = c_size_t()
        baseline.call("launch_workspace_bytes", self.launch, byref(self.workspace_bytes))

    def run(self, tensors: Sequence[Tensor]) -> None:
        addresses = (c_void_p * len(tensors))(*(x.data_ptr() for x in tensors))
        workspace = torch.empty(self.workspace_bytes.value, dtype=torch.uint8, device="cuda")
        self.baseline.call(
            "launch_run",
            self.launch,
            addresses,
            c_size_t(len(tensors)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
            c_void_p(workspace.data_ptr()),
            self.workspace_bytes,
        )
