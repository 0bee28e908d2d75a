"""Norms, rotary, the loss and experts in bf16, against float64."""

import pytest
from layer_cases import CASES, NAMES, norm_case, results_and_gradients
from tensors import assert_close, randn, torch

pytestmark = pytest.mark.gpu

WIDE_NORMS = [(norm_case, True, True, 700, width) for width in (1, 4096, 20000)]


@pytest.mark.parametrize("case", CASES + WIDE_NORMS, ids=[*NAMES, "1", "4096", "20000"])
@pytest.mark.parametrize("compiled", [False, True])
def test_results_and_gradients(case, compiled):
    ours, theirs, operands = case[0](lambda *shape: randn(*shape, grad=True), *case[1:])
    torch.compiler.reset()
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    exact = [x.detach().double().requires_grad_() for x in operands]
    for got, expected in zip(
        results_and_gradients(ours, operands), results_and_gradients(theirs, exact), strict=True
    ):
        assert_close(got, expected, 0.08)
