"""Fixtures for the tests of the installed package."""

import os
from pathlib import Path

import pytest

import kiln

ROOT = Path(__file__).parents[2]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The tests and their children never touch the user's cache."""
    os.environ["KILN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    for name in ["KILN_REMOTE", "KILN_CACHE_PATH", "KILN_CACHE_SHARED", "KILN_CACHE_MAX_SIZE"]:
        os.environ.pop(name, None)


@pytest.fixture
def example():
    return ROOT / "examples" / "graphs" / "linear.json"


@pytest.fixture
def graph():
    graph = kiln.Graph("small")
    x = graph.input("x", "bf16", ["m", 128])
    w = graph.input("w", "bf16", [128, 256], [1, 128])
    graph.output("y", graph.matmul(x, w), "bf16")
    graph.set_dims("m", [16])
    return graph
