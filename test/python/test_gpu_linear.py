"""kiln.torch.linear against F.linear in f32. The cases share their sizes, and so most of their kernels."""

import plain
import pytest
from tensors import (
    DEVICE,
    assert_close,
    assert_gradients_close,
    assert_inductor_compiles_once,
    misaligned,
    randn,
    torch,
)

import kiln.torch
from kiln.torch import linear

pytestmark = pytest.mark.gpu

M, N, K = 200, 256, 128


@pytest.fixture
def w():
    return randn(N, K) / K**0.5


@pytest.mark.parametrize(
    "make_x",
    [
        pytest.param(lambda: randn(M, K), id="matrix"),
        pytest.param(lambda: randn(K), id="vector"),
        pytest.param(lambda: randn(0, K), id="empty"),
        pytest.param(lambda: randn(4, 50, 3 * K)[..., K : 2 * K], id="sliced"),
        pytest.param(lambda: randn(50, 4, K).transpose(0, 1), id="permuted"),
        pytest.param(lambda: randn(K, M).t(), id="transposed"),
        pytest.param(lambda: randn(K).expand(M, K), id="expanded"),
        pytest.param(lambda: randn(M, 2 * K)[:, ::2], id="stepped"),
        pytest.param(lambda: misaligned(randn(M, K)), id="misaligned"),
        pytest.param(lambda: torch._neg_view(randn(M, K)), id="negated"),
    ],
)
def test_any_view(make_x, w):
    x = make_x()
    assert_close(linear(x, w), plain.linear(x, w))


def test_gradients_match(w):
    inputs = [randn(4, 50, K, grad=True), w.requires_grad_(), randn(N, grad=True), randn(4, 50, N, grad=True)]
    x, w, bias, residual = inputs
    got, expected = linear(x, w, bias, "gelu", residual), plain.linear(x, w, bias, "gelu", residual)
    assert_close(got, expected)
    assert_gradients_close(got, expected, inputs, randn(N, 50, 4).permute(2, 1, 0), 0.03)


def test_out_is_filled_in_place_and_autograd_notices(w):
    x, wide = randn(M, K), randn(M, 2 * N)
    before, out = wide.clone(), wide[:, :N]
    saved = randn(M, N, grad=True) * out
    assert linear(x, w, out=out) is out
    assert_close(out, plain.linear(x, w))
    assert torch.equal(wide[:, N:], before[:, N:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_out_may_be_the_residual_or_overlap_an_input(w):
    x, total = randn(M, K), randn(M, N)
    expected = plain.linear(x, w, residual=total)
    assert_close(linear(x, w, residual=total, out=total), expected)
    expected = plain.linear(total[:, :K], w)
    assert_close(linear(total[:, :K], w, out=total), expected)


def test_a_new_token_count_in_a_bucket_makes_no_plan(w):
    def step(tokens):
        linear(randn(tokens, K, grad=True), w.requires_grad_()).sum().backward()
        return kiln.torch.session().counters().misses

    assert step(M) == step(M - 1)


def test_opcheck(w):
    arguments = (randn(M, K, grad=True), w.requires_grad_(), randn(N, grad=True), "gelu", randn(M, N))
    torch.library.opcheck(torch.ops.kiln.linear, (*arguments, False, True))
    torch.library.opcheck(torch.ops.kiln.weight_gradient, (randn(M, N), randn(M, K)))


def test_inductor_with_a_symbolic_token_count(w):
    assert_inductor_compiles_once(lambda x: linear(x, w), [randn(M, K), randn(M - 8, K)])


def test_autocast(w):
    x = randn(M, K)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(linear(x.float(), w.float()), linear(x, w))


def test_autocast_keeps_an_f32_residual(w):
    x, stream = randn(M, K, grad=True), (1000 + randn(M, N, dtype=torch.float32)).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        y = linear(x, w.float(), residual=stream)
    expected = plain.linear(x, w, residual=stream)
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-3)
    assert_gradients_close(y, expected, [x, stream], randn(M, N))


def test_torch_func_gives_the_gradient_of_autograd(w):
    def loss(w, x):
        heads = kiln.torch.gated_linear(linear(x, w)[..., :K], w, w).unflatten(-1, (-1, 64))
        return kiln.torch.attention(heads, heads, heads, deterministic=True).float().square().sum()

    x = randn(1, M, K)
    got = torch.func.grad(loss)(w, x)
    assert_close(got, torch.autograd.grad(loss(w.requires_grad_(), x), w)[0], tolerance=0.04)


def test_a_cuda_graph_replays_with_new_contents(w):
    x = randn(M, K)
    kiln.torch.set_session(kiln.Session())  # so that the plan is first loaded during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = linear(linear(x, w)[:, :K], w)
    x.normal_()
    graph.replay()
    assert torch.equal(y, linear(linear(x, w)[:, :K], w))
