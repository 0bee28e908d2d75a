"""The programs in examples/python run. test_gpu_plan.py checks the results of the one for CuPy."""

import runpy

import pytest
from checkout import EXAMPLES

pytestmark = pytest.mark.gpu


def test_a_compiled_block(capsys):
    runpy.run_path(str(EXAMPLES / "python/torch_block.py"))
    assert "torch.Size([2, 1024, 1024])" in capsys.readouterr().out


def test_a_patched_model(capsys):
    pytest.importorskip("transformers")
    runpy.run_path(str(EXAMPLES / "python/patch_model.py"))
    assert "torch.Size([2, 28])" in capsys.readouterr().out
