"""Includes point only down the list of layers."""

import pytest
from project import ROOT, included_files, sources

# From the top down.
LAYERS = [
    "api/cli",
    "api/python",
    "api/c",
    "api/libexec",
    "api/model",
    "api/ops",
    "api/tuning",
    "api/session",
    "heuristics",
    "cache",
    "jit/engines/engine.cpp",  # the registry
    "jit/vendor",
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
    "kernel_src/tile",
    "kernel_src/ptx",
]
# Public headers lie apart from their layers.
PUBLIC_HEADERS = {
    "api/include/kiln/kiln.h": "api/c",
    "api/include": "api/session",
    "jit/include/kiln/graph.h": "jit/graph",
    "jit/include/kiln/dtype.h": "jit/graph",
    "jit/include": "jit/support",
}
# The session hands timings to the heuristics, and the reference shares no logic with the kernels.
FORBIDDEN = {
    ("heuristics", "cache"),
    *((user, "jit/reference") for user in ["jit/engines", "jit/vendor", "jit/codegen", "jit/fusion"]),
    *(("jit/reference", used) for used in LAYERS if used.startswith("kernel_src")),
}


def layer_of(path):
    layers = PUBLIC_HEADERS | {layer: layer for layer in LAYERS}
    places = [place for place in layers if path.is_relative_to(ROOT / place)]
    return layers[max(places, key=len)] if places else None


def violations(path, text):
    user = layer_of(path)
    if user is None:
        return [f"{path} is in no layer"]
    allowed = [used for used in LAYERS[LAYERS.index(user) :] if (user, used) not in FORBIDDEN]
    return [
        f"{path.relative_to(ROOT)} includes {header.relative_to(ROOT)}"
        for header in included_files(path, text)
        if layer_of(header) not in allowed
    ]


def test_includes_point_down():
    paths = sources(*{layer.split("/")[0] for layer in LAYERS})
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
        ("api/session/new.cpp", '"test/support/main.cpp"'),
        ("api/session/new.cpp", "<kiln/kiln.h>"),
        ("kernel_src/ptx/new.cuh", '"tile/epilogue.cuh"'),
        ("jit/engines/new.cpp", '"jit/vendor/cublaslt/engine.h"'),
        ("jit/engines/new.cpp", '"jit/reference/device/format.cuh"'),
        ("kernel_src/tile/new.cuh", '"jit/reference/device/format.cuh"'),
        ("jit/reference/new.cpp", '"tile/epilogue.cuh"'),
        ("jit/reference/device/new.cuh", '"tile/epilogue.cuh"'),
        ("jit/elsewhere/new.cpp", "<vector>"),
    ],
)
def test_a_wrong_include_is_found(path, header):
    assert len(violations(ROOT / path, f"#include {header}\n")) == 1
