"""kiln.torch.gated_linear against PyTorch in f32. The cases share their sizes, and so most kernels."""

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

from kiln.torch import gated_linear

pytestmark = pytest.mark.gpu

M, N, K = 200, 256, 128


@pytest.fixture
def w():
    return randn(2 * N, K) / K**0.5


@pytest.mark.parametrize(
    "split",
    [
        pytest.param(lambda w: (w[:N].clone(), w[N:].clone()), id="apart"),
        pytest.param(lambda w: (w[:N], w[N:]), id="stacked"),
        pytest.param(lambda w: (w[N:], w[:N]), id="up first"),
        pytest.param(lambda w: (w[0::2], w[1::2]), id="interleaved"),
        pytest.param(lambda w: (w[:N], w[1::2]), id="unlike strides"),
        pytest.param(lambda w: (w[:N], w[:N]), id="the same"),
        pytest.param(lambda w: (w[:N], w[N:].t().contiguous().t()), id="one transposed"),
        pytest.param(lambda w: (w[:N], misaligned(w[N:])), id="one misaligned"),
    ],
)
def test_any_view_of_the_weights(split, w):
    for x in (randn(M, K), randn(3, K)):
        assert_close(gated_linear(x, *split(w)), plain.gated_linear(x, *split(w)))


def test_any_leading_axes(w):
    for x in (randn(K), randn(0, K), randn(4, 50, K), randn(50, 4, K).transpose(0, 1)):
        assert_close(gated_linear(x, *w.chunk(2)), plain.gated_linear(x, *w.chunk(2)))


@pytest.mark.parametrize("activation", ["silu", "gelu", None])
def test_gradients_match(activation, w):
    x, w = inputs = [randn(4, 50, K, grad=True), w.requires_grad_()]
    got, expected = (op(x, w[0::2], w[1::2], activation) for op in (gated_linear, plain.gated_linear))
    assert_close(got, expected)
    assert_gradients_close(got, expected, inputs, randn(N, 50, 4).permute(2, 1, 0), 0.04)


def test_weights_that_do_not_match_are_refused(w):
    with pytest.raises(ValueError, match="w_up: the shape"):
        gated_linear(randn(M, K), w[:N], w)
    with pytest.raises(TypeError, match="w_up: expected a tensor"):
        gated_linear(randn(M, K), w, None)


def test_opcheck(w):
    weights = [half.clone().requires_grad_() for half in w.chunk(2)]
    torch.library.opcheck(torch.ops.kiln.gated_linear, (randn(M, K, grad=True), *weights, "silu", True))


def test_inductor_with_a_symbolic_token_count(w):
    assert_inductor_compiles_once(lambda x: gated_linear(x, w[:N], w[N:]), [randn(M, K), randn(M - 8, K)])


def test_autocast(w):
    x = randn(M, K)
    expected = gated_linear(x, *w.chunk(2))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(gated_linear(x.float(), *w.float().chunk(2)), expected)
