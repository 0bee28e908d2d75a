"""Finds NVRTC in NVIDIA's pip wheels."""

import importlib.util
from pathlib import Path

# Under the namespace package "nvidia", newest first.
WHEEL_FILES = ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12")


def find_nvrtc() -> Path | None:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    files = (Path(root, file) for file in WHEEL_FILES for root in roots)
    return next((file for file in files if file.exists()), None)
