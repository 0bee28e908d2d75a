"""kiln.torch.grouped_linear against PyTorch in f32."""

from itertools import pairwise

import plain
import pytest
from narrow import E2M1, E8M0, operand
from tensors import assert_close, assert_gradients_close, indices, randn, torch

from kiln.torch import grouped_linear

F = torch.nn.functional
pytestmark = pytest.mark.gpu

G, M, N, K = 4, 200, 256, 256
OFFSETS, COUNTS = [0, 16, 16, 157, 190], [200, 0, 5, 130]


def reference(x, w, offsets, bias=None):
    def part(rows, group):
        return plain.linear(rows, w[group], None if bias is None else bias[group])

    if x.dim() == 3:
        return torch.stack(
            [F.pad(part(x[g, :used], g), (0, 0, 0, M - used)) for g, used in enumerate(offsets)]
        )
    parts = [part(x[start:end], group) for group, (start, end) in enumerate(pairwise(offsets))]
    return F.pad(torch.cat(parts), (0, 0, 0, len(x) - offsets[-1]))


def rows_for(offsets):
    """With NaN in those of no group."""
    if len(offsets) == G:
        x = randn(G, M, K)
        x[torch.arange(M, device=x.device) >= indices(offsets)[:, None]] = torch.nan
    else:
        x = randn(M, K)
        x[offsets[-1] :] = torch.nan
    return x


@pytest.mark.parametrize("offsets", [OFFSETS, COUNTS, [0] * (G + 1)])
def test_results_and_gradients(offsets):
    x, w, bias = inputs = [rows_for(offsets), randn(G, N, K) / K**0.5, randn(G, N)]
    assert_close(grouped_linear(x, w, indices(offsets), bias), reference(x, w, offsets, bias))

    inputs = [each.requires_grad_() for each in inputs]
    got, expected = grouped_linear(x, w, indices(offsets), bias), reference(x, w, offsets, bias)
    assert_gradients_close(got, expected, inputs, randn(*got.shape))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_gate(needs_grad):
    x, w = rows_for(OFFSETS), (randn(G, N, K) / K**0.5).requires_grad_(needs_grad)
    gate, up = reference(x, w, OFFSETS).chunk(2, -1)
    assert_close(
        grouped_linear(x, w, indices(OFFSETS), activation="silu", gated=True), F.silu(gate) * up, 0.03
    )


@pytest.mark.parametrize(("offsets", "lead"), [(OFFSETS, ()), (COUNTS, (G,))])
def test_block_scaled_fp8(offsets, lead):
    x, w = operand((*lead, M, K), (1, 128)), operand((G, N, K), (128, 128))
    y = grouped_linear(x.data, w.data, indices(offsets), x_scale=x.scale, w_scale=w.scale)
    assert_close(y, reference(x.real, w.real, offsets))


def test_mxfp4_weights_with_a_bias():
    x, w, bias = rows_for(OFFSETS), operand((G, N, K), (1, 32), E2M1, E8M0), randn(G, N) * 20
    y = grouped_linear(x, w.data, indices(OFFSETS), bias, w_scale=w.scale)
    assert_close(y, reference(x, w.real, OFFSETS, bias))


def test_a_captured_graph_reads_new_offsets():
    x, w, offsets = randn(M, K), randn(G, N, K), indices(OFFSETS)
    grouped_linear(x, w, offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = grouped_linear(x, w, offsets)
    offsets.copy_(indices([0, 0, 199, 199, 200]))
    graph.replay()
    assert_close(y, reference(x, w, offsets.tolist()))


def test_opcheck():
    x, w, bias = randn(M, K, grad=True), randn(G, N, K, grad=True), randn(G, N, grad=True)
    torch.library.opcheck(torch.ops.kiln.grouped_linear, (x, w, indices(OFFSETS), bias, torch.bfloat16))
