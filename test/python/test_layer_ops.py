"""Norms, rotary, the loss and experts without a GPU: their formulas, their refusals and their graphs."""

import pytest
from layer_cases import CASES, NAMES, heads_case, loss_case, mlp_case, qkv_case, results_and_gradients
from tensors import meta, torch

import kiln
import kiln.torch
from kiln.torch import _host


def make(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("case", CASES, ids=NAMES)
def test_results_and_gradients(case, host):
    torch.manual_seed(0)
    ours, theirs, operands = case[0](make, *case[1:])
    got, expected = (results_and_gradients(function, operands) for function in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "case", [CASES[3], CASES[4], (heads_case,), (qkv_case, True), (mlp_case, "silu"), CASES[-2]]
)
def test_second_derivatives(case, host):
    torch.manual_seed(0)
    ours, theirs, operands = case[0](make, *case[1:])

    def second(function):
        total = sum(x.square().mean() for x in results_and_gradients(function, operands, create_graph=True))
        return torch.autograd.grad(total, operands, materialize_grads=True)

    torch.testing.assert_close(second(ours), second(theirs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("case", CASES, ids=NAMES)
def test_each_graph_has_a_plan(case):
    ours, _, operands = case[0](lambda *shape: meta(*shape, grad=True), *case[1:])
    _host.host.start_recording()
    try:
        results_and_gradients(ours, operands)
    finally:
        graphs = _host.host.stop_recording()
    assert len(graphs) >= 2
    for graph in graphs:
        assert kiln.Session(gpu="h100").explain(graph, dict.fromkeys(graph.symbols, 64)).plans


def test_an_index_out_of_range_gives_nan(host):
    x, ids = torch.ones(4, 8), torch.tensor([[0], [2], [-1], [2**32]])
    losses = kiln.torch.linear_cross_entropy(x, torch.ones(2, 8), ids[:, 0], reduction="none")
    mixed = kiln.torch.moe(x, torch.ones(2, 16, 8), torch.ones(2, 8, 8), ids, torch.ones(4, 1))
    assert losses.isnan().tolist() == mixed.isnan().all(1).tolist() == [False, True, True, True]


def test_the_logits_are_never_whole(host, monkeypatch):
    sizes, linear = [], host.linear
    monkeypatch.setattr(host, "linear", lambda *a: sizes.append(a[7].numel()) or linear(*a))
    ours, _, operands = loss_case(make, "mean", None)
    results_and_gradients(ours, operands)
    assert max(sizes) < 150 * 1000


@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("weight: the shape", lambda: kiln.torch.rms_norm(meta(4, 8), meta(4))),
        ("eps", lambda: kiln.torch.layer_norm(meta(4, 8), meta(8), None, -1)),
        ("cos: the shape", lambda: kiln.torch.rotary(*[meta(1, 3, 2, 8)] * 2, *[meta(3, 6)] * 2)),
        (
            "target: the shape",
            lambda: kiln.torch.linear_cross_entropy(meta(4, 8), meta(9, 8), meta(5).long()),
        ),
        (
            "w_down: the shape",
            lambda: kiln.torch.moe(meta(4, 8), *[meta(2, 16, 8)] * 2, meta(4, 1).int(), meta(4, 1)),
        ),
    ],
)
def test_refusals(named, call):
    with pytest.raises(ValueError, match=named):
        call()
