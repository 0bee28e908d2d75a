"""Includes point only down the list of layers."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# From the top down.
LAYERS = [
    "api",
    "heuristics",
    "cache",
    "jit/engines",
    "jit/codegen",
    "jit/fusion",
    "jit/reference",  # its GPU form is compiled and launched
    "jit/compile",
    "jit/launch",
    "jit/graph",
    "jit/target",
    "jit/support",
    "kernel_src",
]
# Public headers lie apart from their layers.
PUBLIC_HEADERS = {
    "jit/include/kiln/graph.h": "jit/graph",
    "jit/include/kiln/dtype.h": "jit/graph",
    "jit/include": "jit/support",
}
# The session hands timings to the heuristics, and the reference shares no logic with the kernels.
FORBIDDEN = {
    ("heuristics", "cache"),
    ("jit/engines", "jit/reference"),
    ("jit/codegen", "jit/reference"),
    ("jit/fusion", "jit/reference"),
    ("jit/reference", "kernel_src"),
}


def layer_of(path):
    places = PUBLIC_HEADERS | {layer: layer for layer in LAYERS}
    return next((layer for place, layer in places.items() if path.is_relative_to(ROOT / place)), None)


def violations(path, text):
    user = layer_of(path)
    if user is None:
        return [f"{path} is in no layer"]
    found = []
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
        for folder in [path.parent, ROOT, ROOT / "jit/include", ROOT / "api/include", ROOT / "kernel_src"]:
            if (folder / name).is_file():
                used = layer_of((folder / name).resolve())
                if used not in LAYERS[LAYERS.index(user) :] or (user, used) in FORBIDDEN:
                    found.append(f"{path.relative_to(ROOT)} includes {name}")
                break
    return found


def test_includes_point_down():
    folders = {layer.split("/")[0] for layer in LAYERS}
    paths = [
        path
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.suffix in {".h", ".cpp", ".cuh"}
    ]
    assert len(paths) > 50
    assert [found for path in paths for found in violations(path, path.read_text())] == []


@pytest.mark.parametrize(
    ("path", "header"),
    [
        ("jit/graph/new.cpp", '"jit/launch/variant.h"'),
        ("jit/support/new.cpp", '"kiln/graph.h"'),
        ("cache/new.cpp", "<kiln/session.h>"),
        ("heuristics/new.cpp", '"cache/store.h"'),
        ("heuristics/new.cpp", '"../cache/store.h"'),
        ("api/session/new.cpp", '"test/cache/fixtures.h"'),
        ("jit/engines/new.cpp", '"jit/reference/device/format.cuh"'),
        ("kernel_src/tile/new.cuh", '"jit/reference/device/format.cuh"'),
        ("jit/reference/new.cpp", '"tile/epilogue.cuh"'),
        ("jit/reference/device/new.cuh", '"tile/epilogue.cuh"'),
        ("jit/elsewhere/new.cpp", "<vector>"),
    ],
)
def test_a_wrong_include_is_found(path, header):
    assert len(violations(ROOT / path, f"#include {header}\n")) == 1
