"""Biases, masks, dropout and padding in kiln.torch.attention, and scaled_dot_product_attention."""

import copy

import plain
import pytest
from small_models import batch, make
from tensors import assert_close, assert_gradients_close, indices, meta, torch
from torch.utils.checkpoint import checkpoint

import kiln.torch
from kiln.torch import attention, scaled_dot_product_attention

BATCH, QUERIES, KEYS, HEADS, KV_HEADS, SIZE = 2, 40, 70, 4, 2, 32
TOLERANCE = 0.04


def operands(device):
    shapes = ((QUERIES, HEADS), (KEYS, KV_HEADS), (KEYS, KV_HEADS))
    return [torch.randn(BATCH, *shape, SIZE, device=device).bfloat16().requires_grad_() for shape in shapes]


def assert_same_with_gradients(got, expected, inputs):
    assert_close(got, expected, TOLERANCE)
    assert_gradients_close(got, expected, inputs, torch.randn_like(got), 2 * TOLERANCE)


def test_a_bias_with_its_gradient_beside_a_mask(device):
    q, k, v = operands(device)
    bias = torch.randn(HEADS, QUERIES, KEYS, device=device, requires_grad=True)
    mask = torch.rand(BATCH, 1, QUERIES, KEYS, device=device) < 0.7
    mask[0, 0, 5] = False
    got = attention(q, k, v, bias=bias, mask=mask.expand(-1, HEADS, -1, -1))
    assert_same_with_gradients(got, plain.sequence(q, k, v, bias=bias, seen=mask)[0], (q, k, v, bias))
    assert not got[0, 5].any()


def test_alibi_chunks_documents_and_a_prefix(device):
    q, k, v = operands(device)
    slopes, prefix = torch.rand(HEADS, device=device) / 4, indices([45, 0], device)
    documents = (torch.arange(KEYS, device=device) // indices([[50], [20]], device)).int()
    keys, behind = torch.arange(KEYS, device=device), plain.distances(QUERIES, KEYS, device)
    seen = (documents[:, None, -QUERIES:, None] == documents[:, None, None]) & (
        keys // 48 == (keys + behind) // 48
    )
    seen &= (behind >= 0) | (keys < prefix[:, None, None, None])
    options = {"chunk": 48, "documents": (documents[:, -QUERIES:], documents), "prefix_lengths": prefix}
    got = attention(q, k, v, "bottom_right", alibi_slopes=slopes, **options)
    expected = plain.sequence(q, k, v, bias=-slopes[:, None, None] * behind.abs(), seen=seen)[0]
    assert_same_with_gradients(got, expected, (q, k, v))


def test_padding_is_never_read(device):
    q, k, v = operands(device)
    used, starts, ends = [40, 17], [9, 0], [70, 50]
    expected = torch.zeros_like(q, dtype=torch.float32)
    for row, (count, start, end) in enumerate(zip(used, starts, ends, strict=True)):
        expected[row, :count] = plain.sequence(q[row, :count], k[row, start:end], v[row, start:end], True)[0]
    holes = [torch.zeros_like(x) for x in (q, k)]
    holes[0][1, 17:] = holes[1][0, :9] = holes[1][1, 50:] = torch.nan
    lengths = {"seqlens_q": used, "kv_starts": starts, "seqlens_kv": ends}
    got = attention(
        q + holes[0],
        k + holes[1],
        v + holes[1],
        "bottom_right",
        **{name: indices(x, device) for name, x in lengths.items()},
    )
    assert_same_with_gradients(got, expected, (q, k, v))


def test_dropout_keeps_its_fraction_and_its_gradients_follow_its_mask(device):
    q, k, v = operands(device)
    seed = indices([3, -4], device)
    # With equal scores and a one-hot V, the result is the mask.
    one_hot = torch.eye(KEYS, 72, device=device).bfloat16()[None, :, None].expand(BATCH, -1, KV_HEADS, -1)
    kept = (
        attention(q.detach() * 0, k.detach(), one_hot, dropout=0.25, seed=seed)[..., :KEYS].transpose(1, 2)
        > 0
    )
    deviation = (0.25 * 0.75 / kept.numel()) ** 0.5
    assert abs(kept.float().mean().item() - 0.75) < 4 * deviation
    for axis in range(4):
        agreement = (kept == kept.roll(1, axis)).float().mean().item()
        assert abs(agreement - (0.75**2 + 0.25**2)) < 8 * deviation
    got = attention(q, k, v, dropout=0.25, seed=seed)
    assert_same_with_gradients(got, plain.sequence(q, k, v, kept=kept / 0.75)[0], (q, k, v))


def test_dropout_follows_the_manual_seed_and_checkpointing(device):
    q, k, v = operands(device)

    def run(function):
        torch.manual_seed(1)
        o = function(lambda *x: attention(*x, dropout=0.25, deterministic=True))
        return o, *torch.autograd.grad(o.sum(), (q, k, v))

    first = run(lambda attend: attend(q, k, v))
    assert not torch.equal(first[0], attention(q, k, v, dropout=0.25))
    assert all(map(torch.equal, first, run(lambda attend: checkpoint(attend, q, k, v, use_reentrant=False))))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_drops_anew():
    q, k, v = (x.detach() for x in operands("cuda"))
    attention(q, k, v, dropout=0.25)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = attention(q, k, v, dropout=0.25)
    graph.replay()
    first = o.clone()
    graph.replay()
    assert not torch.equal(first, o)


@torch.no_grad()
def test_latent_values_that_are_the_start_of_their_keys(device):
    q, cache = (torch.randn(2, *shape, 576, device=device).bfloat16() for shape in ((1, 16), (50, 1)))
    assert_close(
        attention(q, cache, cache[..., :512]), plain.sequence(q, cache, cache[..., :512])[0], TOLERANCE
    )


@pytest.mark.parametrize(
    ("query", "key", "mask", "options"),
    [
        ((2, 4, 20, 32), (2, 2, 30, 32), None, {"is_causal": True, "enable_gqa": True}),
        ((2, 3, 2, 20, 20), (3, 2, 30, 20), (3, 1, 20, 30), {"scale": 0.1}),
        ((20, 32), (30, 32), (30,), {}),
    ],
)
def test_scaled_dot_product_attention(device, query, key, mask, options):
    q, k, v = (torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in (query, key, key))
    mask = mask and torch.rand(mask, device=device) < 0.8
    expected = plain.F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, **options)
    assert_same_with_gradients(scaled_dot_product_attention(q, k, v, mask, **options), expected, (q, k, v))


@torch.no_grad()
def test_a_row_of_the_lowest_finite_bias_has_equal_probabilities(device):
    q, k, v = (x.transpose(1, 2)[:, :KV_HEADS] for x in operands(device))
    bias = torch.zeros(QUERIES, KEYS, device=device).bfloat16()
    bias[3], bias[4], bias[5:, :9] = torch.finfo(bias.dtype).min, -torch.inf, torch.finfo(bias.dtype).min
    got = scaled_dot_product_attention(q, k, v, bias)
    assert_close(got[:, :, 3], v.float().mean(2), TOLERANCE)
    assert not got[:, :, 4].any()
    assert_close(
        got[:, :, 5:], scaled_dot_product_attention(q[:, :, 5:], k[:, :, 9:], v[:, :, 9:]), TOLERANCE
    )


def test_a_row_that_a_bias_hides_whole_has_no_gradient(device):
    q, k, v = operands(device)
    bias = torch.zeros(QUERIES, KEYS, device=device)
    bias[3], bias[4] = torch.finfo(bias.dtype).min, -1e9
    gradients = torch.autograd.grad(attention(q, k, v, bias=bias)[:, 3:5].sum(), (q, k, v))
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("by_bias", [False, True])
def test_one_key_takes_all_at_any_finite_score(device, by_bias):
    x, v, d_o = (torch.randn(1, KEYS, 1, SIZE, device=device).bfloat16() for _ in range(3))
    x, v = x.sign(), v.requires_grad_()  # so each token's largest score is with itself
    for score in (1.7e7, 1.3e9, 7.7e20, 1.1e30, 3.3e38):
        options = {"bias": torch.eye(KEYS, device=device) * score} if by_bias else {"scale": score / SIZE}
        o, lse = attention(x, x, v, return_lse=True, **options)
        assert torch.equal(o, v)
        torch.testing.assert_close(lse, torch.full_like(lse, score))
        assert torch.equal(torch.autograd.grad(o, v, d_o)[0], d_o)


@torch.no_grad()
def test_the_scale_of_fp8_keys_may_have_any_sign(device):
    q, k, v = operands(device)
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
    k_scale = torch.tensor([[-1.5, 0], [1, -0.5]], device=device)
    got = attention(q, k, v, "bottom_right", k_scale=k_scale)
    assert_close(got, plain.sequence(q, k.float() * k_scale[:, None, :, None], v, True)[0], TOLERANCE)


@pytest.mark.parametrize("form", ["left", "gaps"])
@torch.no_grad()
def test_a_patched_model_on_a_padded_batch(device, form):
    stock = make("gemma2", num_hidden_layers=1).to(device, torch.bfloat16)
    arguments, real = batch(form, device)
    got = kiln.torch.patch(copy.deepcopy(stock), strict=True)(**arguments).logits
    assert_close(got[real], stock.float()(**arguments).logits[real], 0.15)


X = meta(2, 8, 4, 32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bias": meta(3, 8, 8)}, ValueError, r"bias: .* \[2, 4, 8, 8\]"),
        ({"mask": meta(8, 8)}, TypeError, "mask: the dtype"),
        ({"alibi_slopes": meta(3)}, ValueError, "alibi_slopes: the shape"),
        ({"alibi_slopes": meta(4, grad=True)}, NotImplementedError, "alibi_slopes: .* no gradient"),
        ({"documents": meta(2, 9, dtype=torch.int32)}, ValueError, "documents: the shape"),
        ({"prefix_lengths": meta(2, dtype=torch.int32)}, ValueError, "needs `causal`"),
        ({"chunk": 0}, ValueError, "chunk: it is 0"),
        ({"dropout": 1}, ValueError, "dropout: it is 1"),
        ({"qv": meta(2, 8, 4, 16)}, ValueError, "qv: the shape"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        attention(X, X, X, **options)


def test_a_bias_masks_and_dropout_trace_whole_with_their_gradients():
    q, bias = meta(2, 8, 4, 32, grad=True), meta(4, 8, 8, grad=True)
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    o = compiled(q, X, X, bias=bias, mask=meta(8, dtype=torch.bool), dropout=0.1, chunk=4)
    assert [x.shape for x in torch.autograd.grad(o.sum(), (q, bias))] == [q.shape, bias.shape]
