"""Fixtures for the tests of the installed package."""

import os

import pytest
from checkout import EXAMPLES

import kiln

LIBRARY_VARIABLES = {"KILN_NVRTC", "KILN_NVJITLINK", "KILN_CUBLASLT", "KILN_CUDNN", "KILN_CUDART"}
SIMULATOR_VARIABLES = {"KILN_SIMULATED_GPU", "KILN_SIMULATOR_SEED", "KILN_PTX_DIR"}
SIMULATOR_VARIABLES |= {"KILN_CACHE_DIR", "KILN_MODE"}  # as scripts/simulate sets them
IS_SIMULATED = "KILN_SIMULATED_GPU" in os.environ
REQUIRES_GPU = os.environ.get("KILN_REQUIRE_GPU") == "1"


def pytest_collection_modifyitems(config, items):
    """The simulated tests run under scripts/simulate, and nothing else does."""

    def belongs(item):
        return bool(item.get_closest_marker("simulated")) == IS_SIMULATED

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.get_closest_marker("gpu") and not hasattr(report, "wasxfail"):
        fail_if_skipped(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A whole file is skipped where PyTorch or transformers is missing."""
    report = yield
    if collector.path.name.startswith("test_gpu_"):
        fail_if_skipped(report)
    return report


def fail_if_skipped(report):
    if REQUIRES_GPU and report.skipped:
        report.outcome, report.longrepr = "failed", f"KILN_REQUIRE_GPU=1, but: {report.longrepr[-1]}"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The tests and their children never touch the user's cache, or follow the user's settings."""
    for name in os.environ.keys() - LIBRARY_VARIABLES - (SIMULATOR_VARIABLES if IS_SIMULATED else set()):
        if name.startswith("KILN_"):
            del os.environ[name]
    if IS_SIMULATED:
        return
    # The workers of pytest-xdist share one, so that each kernel is compiled once.
    folder = tmp_path_factory.getbasetemp()
    os.environ["KILN_CACHE_DIR"] = str(
        (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache"
    )


@pytest.fixture(autouse=True)
def gpu(request):
    """A GPU test has its own random numbers, and may change the session and constraints of kiln.torch."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    import kiln.torch as ops

    torch.manual_seed(0)
    session = ops.session()
    yield
    ops.set_constraints()
    ops.set_session(session)


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.simulated, id="simulated"),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """Where kernels run: on the GPU, or in the simulator on tensors of the CPU."""
    torch = pytest.importorskip("torch")
    if request.param == "cpu":
        import simulated

        simulated.install(monkeypatch)
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def host(monkeypatch):
    """Plain PyTorch stands in for the kernels."""
    import stand_in

    return stand_in.install(monkeypatch)


@pytest.fixture
def example():
    return EXAMPLES / "graphs/linear.json"


@pytest.fixture
def graph():
    graph = kiln.Graph("small")
    x = graph.input("x", "bf16", ["m", 128])
    w = graph.input("w", "bf16", [128, 256], [1, 128])
    graph.output("y", graph.matmul(x, w), "bf16")
    graph.set_dims("m", [16])
    return graph
