"""Norms, rotary, the loss and experts in bf16, against float64."""

import copy

import pytest
from layer_cases import CASES, NAMES, norm_case, results_and_gradients
from tensors import assert_close, randn, torch

import kiln.torch

WIDE_NORMS = [(norm_case, True, True, 700, width) for width in (1, 4096, 20000)]


def assert_close_to_float64(ours, theirs, operands):
    exact = [x.detach().double().requires_grad_() for x in operands]
    for got, expected in zip(
        results_and_gradients(ours, operands), results_and_gradients(theirs, exact), strict=True
    ):
        assert_close(got, expected, 0.08)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES + WIDE_NORMS, ids=[*NAMES, "1", "4096", "20000"])
@pytest.mark.parametrize("compiled", [False, True])
def test_results_and_gradients(case, compiled):
    ours, theirs, operands = case[0](lambda *shape: randn(*shape, grad=True), *case[1:])
    torch.compiler.reset()
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    assert_close_to_float64(ours, theirs, operands)


@pytest.mark.simulated
@pytest.mark.parametrize("case", [CASES[6], *CASES[11:16], CASES[-3]], ids=lambda case: case[0].__name__)
def test_results_and_gradients_in_the_simulator(case, monkeypatch):
    import simulated

    simulated.install(monkeypatch)
    torch.manual_seed(0)
    assert_close_to_float64(
        *case[0](lambda *shape: torch.randn(shape).bfloat16().requires_grad_(), *case[1:])
    )


@torch.no_grad()
def test_decoding_steps(device):
    from small_models import batch, make, transformers

    exact = make("qwen3_moe", num_hidden_layers=1, num_experts_per_tok=4).to(device).eval()
    patched = kiln.torch.patch(copy.deepcopy(exact).bfloat16(), strict=True)
    ids = batch("plain", device)[0]["input_ids"][:2]

    def run(model):
        cache = transformers.StaticCache(model.config, max_cache_len=8)
        return torch.cat(
            [model(part, past_key_values=cache).logits for part in ids[:, :8].split([3, 1, 3, 1], 1)], 1
        )

    expected = run(exact)
    assert (run(patched) - expected).norm() < 0.05 * expected.norm()
