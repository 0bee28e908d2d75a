"""Finds NVRTC and cuBLASLt in NVIDIA's pip wheels."""

import importlib.util
from pathlib import Path

# For the variable that names each library, its files under the namespace package "nvidia", newest first.
WHEEL_FILES = {
    "KILN_NVRTC": ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"),
    "KILN_CUBLASLT": ("cu13/lib/libcublasLt.so.13", "cublas/lib/libcublasLt.so.12"),
}


def find_libraries() -> dict[str, Path]:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    found = {}
    for variable, names in WHEEL_FILES.items():
        files = (Path(root, name) for name in names for root in roots)
        if file := next((file for file in files if file.exists()), None):
            found[variable] = file
    return found
