"""kiln.Plan on the tensors of PyTorch, CuPy and JAX."""

import runpy

import pytest
from checkout import EXAMPLES, run_kiln
from tensors import DEVICE, assert_close, randn, torch

import kiln
import kiln.torch

pytestmark = pytest.mark.gpu


def workspace_for(plan, tensors):
    return torch.empty(plan.workspace_bytes_for(tensors), dtype=torch.uint8, device=DEVICE)


def test_execute_and_a_resized_launch_agree(graph):
    x, w, y, z = randn(16, 128), randn(256, 128).t(), randn(16, 256), randn(16, 256)
    plan = kiln.Session().plan(graph)
    workspace = workspace_for(plan, [x, w, y])
    plan.execute({"y": y, "x": x, "w": w}, workspace=workspace)
    assert_close(y, x.float() @ w.float())

    launch = plan.prepare({"m": 15})
    launch.resize({"m": 16})
    launch.run([tensor.data_ptr() for tensor in (x, w, z)], 0, workspace.data_ptr(), len(workspace))
    assert torch.equal(y, z)
    with pytest.raises(ValueError, match="w: .*stride"):
        plan.execute([x, w.contiguous(), y], workspace=workspace)


def test_cupy_and_jax_arrays(monkeypatch):
    pytest.importorskip("cupy")
    names = runpy.run_path(str(EXAMPLES / "python/cupy_plan.py"))
    plan, x, w, y = (names[name] for name in ("plan", "x", "w", "y"))
    expected = (x.get().astype("float32") @ w.get().astype("float32")).clip(0)
    assert_close(torch.from_numpy(y.get()), torch.from_numpy(expected))

    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("this JAX has no CUDA")
    again = torch.zeros(y.shape, dtype=torch.float16, device=DEVICE)
    tensors = [jax.device_put(x.get()), jax.device_put(w.get()), again]
    plan.execute(tensors, workspace=workspace_for(plan, tensors))
    assert torch.equal(again.cpu(), torch.from_numpy(y.get()))


def test_linear_hits_a_plan_that_the_command_warmed(example, tmp_path):
    run_kiln("warm", example, "--dim=m=128", "--cache", tmp_path)
    x, w, bias = randn(128, 4096), randn(6144, 4096), randn(6144)
    expected = torch.nn.functional.linear(x.float(), w.float(), bias.float()).relu()
    torch.cuda.synchronize()
    kiln.torch.set_session(kiln.Session(tmp_path, compile=False))
    assert_close(kiln.torch.linear(x, w, bias, "relu", constant=True), expected)
    assert kiln.torch.session().counters().hits == 1
