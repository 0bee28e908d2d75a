"""The oldest and the newest NVRTC that Kiln supports, from NVIDIA's wheels."""

import json
import sysconfig
from pathlib import Path

import pytest
from project import BUILD, ROOT, attempt, run

WHEELS = Path(sysconfig.get_path("purelib"), "nvidia")
LIBRARIES = {
    "12.4": ("cuda_nvrtc/lib/libnvrtc.so.12", "nvjitlink/lib/libnvJitLink.so.12"),
    "13.5": ("cu13/lib/libnvrtc.so.13", "cu13/lib/libnvJitLink.so.13"),
}


@pytest.fixture(params=LIBRARIES)
def environment(request, tmp_path):
    nvrtc, linker = (str(WHEELS / name) for name in LIBRARIES[request.param])
    variables = {"KILN_NVRTC": nvrtc, "KILN_NVJITLINK": linker, "KILN_CACHE_DIR": str(tmp_path)}
    assert request.param in run(BUILD / "kiln", "doctor", **variables)
    return variables


def test_the_examples_compile_with_no_warning(environment):
    """ptxas warns where it has to serialise wgmma, which can halve a kernel's speed."""
    graphs = sorted((ROOT / "examples/graphs").glob("*.json"))
    result = attempt(BUILD / "kiln", "warm", *graphs, "--gpu", "h100", "--json", **environment)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if "warning" in line] == []
    assert json.loads(result.stdout)["compiled"] > len(graphs)


def test_a_function_in_lto_ir_links(environment):
    output = run(BUILD / "test/test_jit_compile", "--test-case=both forms are inlined*", **environment)
    assert "1 passed" in output
