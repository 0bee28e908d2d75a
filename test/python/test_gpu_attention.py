"""kiln.torch.attention against a plain form in f32. The kernels' own sweeps are in test/gpu."""

import pytest
from plain import sequence as reference
from tensors import DEVICE, assert_close, assert_gradients_close, indices, misaligned, randn, torch

from kiln.torch import attention, merge_attention

pytestmark = pytest.mark.gpu

NO_SIDES = (None, None, None, [None] * 18)  # of the op: sinks, bias, qv and the other optional tensors

HEADS, KV_HEADS, SIZE = 4, 2, 64
TOLERANCE, GRADIENT_TOLERANCE = 0.04, 0.08


@pytest.fixture
def qkv():
    return randn(2, 150, HEADS, SIZE), randn(2, 200, KV_HEADS, SIZE), randn(2, 200, KV_HEADS, SIZE)


VIEWS = pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x, id="compact"),
        pytest.param(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), id="heads first"),
        pytest.param(lambda x: x.transpose(1, 3).contiguous().transpose(1, 3), id="transposed"),
        pytest.param(lambda x: x[:1].expand_as(x), id="expanded"),
        pytest.param(misaligned, id="misaligned"),
    ],
)


@VIEWS
def test_any_view(view, qkv):
    q, k, v = map(view, qkv)
    assert_close(attention(q, k, v), reference(q, k, v)[0], TOLERANCE)


def test_any_out(qkv):
    expected = attention(*qkv)
    for out in (torch.empty_like(expected), misaligned(expected).zero_(), qkv[0]):
        version = out._version
        assert attention(*qkv, out=out) is out
        assert torch.equal(out, expected)
        assert out._version > version


def test_options(qkv):
    sinks = randn(HEADS, dtype=torch.float32)
    o, lse = attention(*qkv, "bottom_right", (70, 0), 0.2, True, softcap=3, sinks=sinks, lse_base=2)
    expected = reference(*qkv, True, (70, 0), 0.2, 3, sinks)
    assert_close(o, expected[0], TOLERANCE)
    assert_close(lse * 0.693147, expected[1], 0.002)


def test_packed_sequences(qkv):
    q, k, v = (x[0] for x in qkv)
    o = attention(q, k, v, cu_seqlens_q=indices([0, 40, 150]), cu_seqlens_kv=indices([0, 130, 200]))
    parts = [reference(q[:40], k[:130], v[:130])[0], reference(q[40:], k[130:], v[130:])[0]]
    assert_close(o, torch.cat(parts), TOLERANCE)


def test_paged_decoding_in_a_cuda_graph():
    q, k, v = randn(2, 1, HEADS, SIZE), randn(6, 16, KV_HEADS, SIZE), randn(6, 16, KV_HEADS, SIZE)
    table, lengths = indices([[4, 0, 2], [5, 1, 3]]), indices([1, 1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = attention(q, k, v, page_table=table, seqlens_kv=lengths)
    lengths.copy_(indices([48, 17]))
    graph.replay()
    for row, length in enumerate((48, 17)):
        keys, values = (x[table[row]].flatten(0, 1)[:length] for x in (k, v))
        assert_close(o[row], reference(q[row], keys, values)[0], TOLERANCE)


def test_fp8_with_scales_and_amax(qkv):
    narrow = [x.to(torch.float8_e4m3fn) for x in qkv]
    scales = dict(
        zip(("q_scale", "k_scale", "v_scale"), torch.tensor([0.5, 1.5, 3], device=DEVICE), strict=True)
    )
    o, o_amax, probability_amax = attention(*narrow, out_dtype=torch.float16, return_amax=True, **scales)
    real = [x.float() * scale for x, scale in zip(narrow, scales.values(), strict=True)]
    assert o.dtype == torch.float16
    assert_close(o, reference(*real)[0], 0.25)
    assert_close(o_amax, o.abs().max())
    assert 0 < probability_amax.item() <= 1


def test_merging_halves_gives_the_whole(qkv):
    q, k, v = qkv
    first, second = (
        attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(100), slice(100, 200))
    )
    for got, expected in zip(merge_attention(*first, *second), reference(q, k, v), strict=True):
        assert_close(got, expected, TOLERANCE)
    torch.library.opcheck(torch.ops.kiln.merge_attention, (*first, *second, False))


def test_opcheck_and_compile(qkv):
    options = (None, -1, -1, None, 0.0, False, 0, 0.0, False, torch.bfloat16, False, False)
    torch.library.opcheck(torch.ops.kiln.attention, (*qkv, *NO_SIDES, *options))
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(*qkv), attention(*qkv))


def test_the_graphs_rules_are_value_errors(qkv):
    q, k, v = qkv
    with pytest.raises(ValueError, match="no multiple of the 2 heads"):
        attention(q[:, :, :3], k, v)
    with pytest.raises(ValueError, match="multiples of 8 up to 256"):
        attention(q[..., :20], k[..., :20], v[..., :20])
    with pytest.raises(ValueError, match="seqlens_kv"):
        attention(q, k, v, seqlens_kv=indices([1, 2, 3]))
    attention(q, k, v, scale=SIZE**-0.5)  # leaves a plan that a scale of NaN must not find
    with pytest.raises(ValueError, match="scale is nan"):
        attention(q, k, v, scale=float("nan"))


def test_gradients_with_every_option(qkv):
    q, k, v, sinks = (x.requires_grad_() for x in (*qkv, randn(HEADS, dtype=torch.float32)))
    o = attention(q, k, v, "bottom_right", (70, 0), 0.2, softcap=3, sinks=sinks, lse_base=2)
    expected = reference(q, k, v, True, (70, 0), 0.2, 3, sinks)[0]
    assert_gradients_close(o, expected, (q, k, v, sinks), randn(*o.shape), GRADIENT_TOLERANCE)


def test_gradients_of_packed_slices_of_one_projection():
    projection = randn(200, HEADS + 2 * KV_HEADS, SIZE, grad=True)
    q, k, v = projection.split([HEADS, KV_HEADS, KV_HEADS], 1)
    bounds = indices([0, 40, 40, 200])
    o = attention(q, k, v, cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
    expected = torch.cat([reference(q[part], k[part], v[part])[0] for part in (slice(40), slice(40, 200))])
    d_o = randn(HEADS, 200, SIZE).transpose(0, 1)
    assert_gradients_close(o, expected, [projection], d_o, GRADIENT_TOLERANCE)


@VIEWS
def test_gradients_do_not_depend_on_the_layout_of_the_incoming_one(view, qkv):
    o = attention(*(x.requires_grad_() for x in qkv), deterministic=True)
    sliced, scalar = randn(2, 150, 2 * HEADS, SIZE + 8)[:, :, ::2, :SIZE], randn().expand_as(o)
    for d_o in (view(randn(*o.shape)), sliced, scalar):
        got, wanted = (
            torch.autograd.grad(o, qkv, each, retain_graph=True) for each in (d_o, d_o.contiguous())
        )
        assert all(map(torch.equal, got, wanted))


def test_gradients_follow_pytorchs_demand_for_determinism():
    inputs = [randn(1, 2048, heads, SIZE, grad=True) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    d_o = randn(1, 2048, HEADS, SIZE)
    wanted = torch.autograd.grad(attention(*inputs, deterministic=True), inputs, d_o)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(5):
            assert all(map(torch.equal, torch.autograd.grad(attention(*inputs), inputs, d_o), wanted))
    finally:
        torch.use_deterministic_algorithms(False)


def test_gradients_under_opcheck_and_compile(qkv):
    qkv = [x.requires_grad_() for x in qkv]
    options = ("top_left", -1, -1, None, 0.0, False, 0, 0.0, True, torch.bfloat16, False, False)
    torch.library.opcheck(torch.ops.kiln.attention, (*qkv, *NO_SIDES, *options))
    o = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)(*qkv)
    assert_gradients_close(o, reference(*qkv)[0], qkv, randn(*o.shape), GRADIENT_TOLERANCE)
