"""kiln.compat: FlashAttention 3's and 2's functions, and the keywords of vLLM and SGLang."""

import contextlib

import plain
import pytest
from tensors import assert_close, assert_gradients_close, indices, meta, torch

from kiln.compat import flash_attn as flash2
from kiln.compat import flash_attn_interface as flash

HEADS, KV_HEADS, SIZE = 4, 2, 64
TOLERANCE = 0.04
E4M3 = torch.float8_e4m3fn


@contextlib.contextmanager
def no_reads(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def heads(device, *shape, count=KV_HEADS):
    return torch.randn(*shape, count, SIZE, device=device).bfloat16()


def assert_rows(results, expected):
    for got, wanted in zip(results, zip(*expected, strict=True), strict=True):
        assert_close(got, torch.stack(wanted), TOLERANCE)


@pytest.mark.parametrize(
    ("causal", "window", "softcap"), [(True, (-1, -1), 0.0), (True, (20, 9), 3.0), (False, (20, 9), 0.0)]
)
def test_dense(device, causal, window, softcap):
    q, k, v = heads(device, 2, 50, count=HEADS), heads(device, 2, 70), heads(device, 2, 70)
    results = flash.flash_attn_func(
        q, k, v, 0.1, causal, window_size=window, softcap=softcap, return_attn_probs=True
    )
    assert_rows(
        results, [plain.sequence(*row, causal, window, 0.1, softcap) for row in zip(q, k, v, strict=True)]
    )


def test_packed_with_gradients(device):
    operands = heads(device, 50, count=HEADS), heads(device, 70), heads(device, 70)
    q, k, v = (x.requires_grad_() for x in operands)
    offsets = indices([0, 20, 50], device), indices([0, 25, 70], device)
    with no_reads(device):
        o = flash.flash_attn_varlen_func(q, k, v, *offsets, 30, 45, causal=True, deterministic=True)
    parts = plain.sequence(q[:20], k[:25], v[:25], True), plain.sequence(q[20:], k[25:], v[25:], True)
    expected = torch.cat([part[0] for part in parts])
    assert_close(o, expected, TOLERANCE)
    assert_gradients_close(o, expected, operands, torch.randn_like(o), TOLERANCE)


@pytest.mark.parametrize("form", ["dense", "one length", "indexed", "paged", "paged and indexed"])
def test_appending_to_a_cache(device, form):
    q, k, v = heads(device, 2, 3, count=HEADS), heads(device, 2, 3), heads(device, 2, 3)
    table = torch.randperm(12, device=device).int().view(3, 4) if "paged" in form else None
    caches = [heads(device, *((3, 64) if table is None else (12, 16))) for _ in "kv"]
    rows = [2, 0] if "indexed" in form else [0, 1]
    lengths = [31, 31] if form == "one length" else [15, 61]

    def by_row():
        return [cache.clone() if table is None else cache[table].flatten(1, 2) for cache in caches]

    keys, values = by_row()
    expected = []
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        keys[row, length : length + 3], values[row, length : length + 3] = k[index], v[index]
        expected.append(plain.sequence(q[index], keys[row, : length + 3], values[row, : length + 3], True))

    arguments = {
        "cache_seqlens": lengths[0] if form == "one length" else indices(lengths, device),
        "cache_batch_idx": indices(rows, device) if "indexed" in form else None,
        "page_table": table[:2] if form == "paged" else table,
    }
    with no_reads(device):
        results = flash.flash_attn_with_kvcache(
            q, *caches, k, v, **arguments, causal=True, return_softmax_lse=True
        )
    assert_rows(results, expected)
    assert all(map(torch.equal, by_row(), (keys, values)))
    assert form == "one length" or arguments["cache_seqlens"].tolist() == lengths


def rotated(x, cos, sin, positions, interleaved):
    """x is [seq, heads, dim]."""
    width, x = cos.shape[1], x.float().clone()
    first, second = (
        (slice(0, 2 * width, 2), slice(1, 2 * width, 2))
        if interleaved
        else (slice(width), slice(width, 2 * width))
    )
    c, s = cos[positions, None].float(), sin[positions, None].float()
    x[..., first], x[..., second] = (
        x[..., first] * c - x[..., second] * s,
        x[..., second] * c + x[..., first] * s,
    )
    return x


@pytest.mark.parametrize(("interleaved", "causal"), [(True, True), (False, False)])
def test_packed_appending_with_rotary_and_left_padding(device, interleaved, causal):
    # The last packed token belongs to no sequence.
    q, k, v = heads(device, 6, count=HEADS), heads(device, 6), heads(device, 6)
    caches, bounds = [heads(device, 2, 64) for _ in "kv"], [0, 2, 5]
    keys, values = (cache.float() for cache in caches)
    angles = torch.rand(64, 16, device=device) * 6
    tables, lengths, pads = (angles.cos().bfloat16(), angles.sin().bfloat16()), [15, 61], [7, 0]
    expected = []
    for row, (length, pad) in enumerate(zip(lengths, pads, strict=True)):
        own = slice(*bounds[row : row + 2])
        places = torch.arange(length, length + len(q[own]), device=device)
        keys[row, places], values[row, places] = rotated(k[own], *tables, places, interleaved), v[own].float()
        queries = rotated(q[own], *tables, places if causal else places[:1], interleaved)
        expected.append(
            plain.sequence(queries, *(x[row, pad : places[-1] + 1] for x in (keys, values)), causal)[0]
        )

    offsets = indices(bounds, device)
    arguments = {
        "cache_seqlens": indices(lengths, device),
        "cache_leftpad": indices(pads, device),
        "cu_seqlens_q": offsets,
        "cu_seqlens_k_new": offsets,
    }
    with no_reads(device):
        o = flash.flash_attn_with_kvcache(
            q, *caches, k, v, None, *tables, **arguments, causal=causal, rotary_interleaved=interleaved
        )
    assert_close(o[:5], torch.cat(expected), TOLERANCE)
    assert_close(caches[0], keys)
    assert torch.equal(caches[1].float(), values)


@pytest.mark.parametrize("query_dtype", [E4M3, torch.bfloat16])
def test_an_fp8_cache_with_a_descale_for_each_sequence_and_head(device, query_dtype):
    q, k, v = (
        heads(device, 2, 1, count=HEADS).to(query_dtype),
        heads(device, 2, 64).to(E4M3),
        heads(device, 2, 64).to(E4M3),
    )
    scales = torch.rand(3, 2, KV_HEADS, device=device) + 0.5
    real = [
        x.float() * scale.repeat_interleave(x.shape[2] // KV_HEADS, 1)[:, None, :, None]
        for x, scale in zip((q, k, v), scales, strict=True)
    ]
    if query_dtype != E4M3:
        real[0] = q
    new = (x[:, 63:].bfloat16() for x in real[1:])
    k[:, 63:], v[:, 63:] = k[:, :1].clone(), v[:, :1].clone()
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    o = flash.flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=63, **descales)
    assert_close(o, plain.sequence(*real)[0], 0.1)


def test_a_call_as_vllm_makes_it(device):
    q, pages, table = (
        heads(device, 7, count=HEADS),
        heads(device, 2, 6, 16),
        indices([[5, 0, 3], [1, 4, -1]], device),
    )
    sinks, out, lengths = (
        torch.randn(HEADS, device=device).bfloat16(),
        torch.empty_like(q),
        indices([40, 17], device),
    )
    result = flash.flash_attn_varlen_func(
        **{"q": q, "k": pages[0], "v": pages[1], "out": out, "cu_seqlens_q": indices([0, 6, 7], device)},
        **{"max_seqlen_q": 6, "seqused_k": lengths, "max_seqlen_k": 40, "causal": True, "alibi_slopes": None},
        **{"window_size": None, "block_table": table, "fa_version": 3, "s_aux": sinks, "num_splits": 0},
        scheduler_metadata=flash.get_scheduler_metadata(
            2, 6, 40, HEADS, KV_HEADS, SIZE, lengths, page_size=16
        ),
        k_descale=torch.full((2, KV_HEADS), 9.0, device=device),
    )
    keys, values = pages[:, table].flatten(2, 3)
    expected = [
        plain.sequence(q[own], keys[row, :length], values[row, :length], True, sinks=sinks)[0]
        for row, (own, length) in enumerate([(slice(6), 40), (slice(6, 7), 17)])
    ]
    assert result is out
    assert_close(out, torch.cat(expected), TOLERANCE)


def test_latent_decoding_and_chunks_as_sglang_asks_for_them(device):
    q, k = heads(device, 2, 1, count=16), heads(device, 2, 40, count=1)
    qv, v = (torch.randn(*x.shape[:-1], 512, device=device).bfloat16() for x in (q, k))
    o, _ = flash.flash_attn_with_kvcache(
        q, k, v, qv=qv, attention_chunk=32, causal=True, return_softmax_lse=True, sinks=None, ver=3
    )
    assert_close(
        o, plain.sequence(torch.cat([q, qv], -1), torch.cat([k, v], -1)[:, 32:], v[:, 32:])[0], TOLERANCE
    )


def test_packed_operands_of_both_versions(device):
    qkv = torch.randn(2, 20, 3, KV_HEADS, SIZE, device=device).bfloat16()
    (q, k, v), offsets = qkv.unbind(2), indices([0, 20, 40], device)
    results = (
        flash.flash_attn_qkvpacked_func(qkv, causal=True),
        flash.flash_attn_qkvpacked_func(qkv.flatten(2, 3), causal=True, num_heads_q=KV_HEADS),
        flash2.flash_attn_qkvpacked_func(qkv, 0.0, None, True),
        flash2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], causal=True, return_attn_probs=True)[0],
        flash2.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 20, causal=True),
        flash2.flash_attn_varlen_kvpacked_func(
            q.flatten(0, 1), qkv[:, :, 1:].flatten(0, 1), offsets, offsets, 20, 20, causal=True
        ),
    )
    for result in results:
        assert_close(result.view(q.shape), plain.sequence(q, k, v, True)[0], TOLERANCE)


def test_flash_attention_2s_cache_with_alibi_and_an_odd_head_size(device):
    q, k, v = (heads(device, 2, length)[..., :59] for length in (3, 30, 30))
    slopes = torch.rand(2, KV_HEADS, device=device) / 4
    o = flash2.flash_attn_with_kvcache(q, k, v, cache_seqlens=20, alibi_slopes=slopes)
    bias = -slopes[..., None, None] * plain.distances(3, 20, device).abs()
    assert_close(o, plain.sequence(q, k[:, :20], v[:, :20], bias=bias)[0], TOLERANCE)


def test_combining_splits():
    q, k, v = (heads("cpu", 2, length) for length in (3, 30, 30))
    parts = [plain.sequence(q, k[:, own], v[:, own]) for own in (slice(9), slice(9, 30))]
    parts.append((parts[0][0] * torch.nan, parts[0][1] - torch.inf))
    o, lse = (torch.stack(each) for each in zip(*parts, strict=True))
    got, expected = flash.flash_attn_combine(o, lse.transpose(2, 3)), plain.sequence(q, k, v)
    torch.testing.assert_close(got, (expected[0], expected[1].transpose(1, 2)))


X, OFFSETS = meta(2, 8, HEADS, SIZE), meta(3, dtype=torch.int32)


def test_what_is_not_supported_raises_by_name():
    with pytest.raises(NotImplementedError, match="^cp_world_size:"):
        flash.flash_attn_varlen_func(X[0], X[0], X[0], OFFSETS, OFFSETS, cp_world_size=2)
    with pytest.raises(NotImplementedError, match="^return_attn_probs:"):
        flash2.flash_attn_func(X, X, X, 0.1, return_attn_probs=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": X, "cache_seqlens": 0}, "both"),
        ({"k": X, "v": X}, "cache_seqlens"),
        ({"k": X, "v": X, "cache_seqlens": 1}, "do not fit in 8"),
        ({"k": X, "v": X[:, :1], "cache_seqlens": 0}, "v: the shape"),
        ({"rotary_cos": X}, "give both"),
        ({"sinks": X, "s_aux": X}, "the same argument"),
        ({"cache_seqlens": OFFSETS}, "cache_seqlens: the shape"),
    ],
)
def test_a_bad_append(arguments, message):
    with pytest.raises(ValueError, match=message):
        flash.flash_attn_with_kvcache(X, X, X, **arguments)
