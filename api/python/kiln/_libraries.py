"""Finds the folders of NVIDIA's pip wheels. The native code chooses among the libraries in them."""

import importlib.util
from pathlib import Path

# Under the namespace package "nvidia". CUDA 13's wheels share a folder, and CUDA 12's have one each.
WHEELS = ("cu13", "cuda_nvrtc", "nvjitlink", "cublas", "cudnn", "cuda_runtime")


def library_folders() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    folders = (Path(root, wheel, "lib") for root in roots for wheel in WHEELS)
    return [folder for folder in folders if folder.is_dir()]
