"""kiln.compat.flash_attn_interface, on the GPU and with plain PyTorch standing in for the kernels."""

import contextlib
import inspect

import plain
import pytest
from tensors import assert_close, assert_gradients_close, indices, meta, torch

from kiln.compat import flash_attn_interface as flash

HEADS, KV_HEADS, SIZE = 4, 2, 64
TOLERANCE = 0.04


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(flash, "attention", plain.attention)
    torch.manual_seed(0)
    return request.param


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


@pytest.mark.gpu
def test_an_fp8_cache_with_descales():
    operands = heads("cuda", 2, 1, count=HEADS), heads("cuda", 2, 64), heads("cuda", 2, 64)
    q, k, v = (x.to(torch.float8_e4m3fn) for x in operands)
    scales = {"q_descale": 0.5, "k_descale": 1.5, "v_descale": 3.0}
    descales = {name: torch.tensor(x, device="cuda").expand(2, KV_HEADS) for name, x in scales.items()}
    real = [x.float() * scale for x, scale in zip((q, k, v), scales.values(), strict=True)]
    new = k[:, 63:].clone(), v[:, 63:].clone()
    k[:, 63:], v[:, 63:] = k[:, :1].clone(), v[:, :1].clone()
    o = flash.flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=63, **descales)
    assert_close(o, plain.sequence(*real)[0], 0.15)


X, OFFSETS = meta(2, 8, HEADS, SIZE), meta(3, dtype=torch.int32)
CALLS = {
    flash.flash_attn_func: (X, X, X),
    flash.flash_attn_varlen_func: (X[0], X[0], X[0], OFFSETS, OFFSETS, 8, 8),
    flash.flash_attn_with_kvcache: (X, X, X),
}
TENSORS = (
    "qv seqused_q rotary_cos rotary_sin rotary_seqlens cache_leftpad cu_seqlens_k_new scheduler_metadata"
)
UNSUPPORTED = dict.fromkeys([*TENSORS.split(), "q_descale", "k_descale", "v_descale"], torch.ones(2, HEADS))
UNSUPPORTED |= {"attention_chunk": 4, "sm_margin": 8}


@pytest.mark.parametrize("function", CALLS)
def test_what_is_not_supported_raises_by_name(function):
    assert function(*CALLS[function]).shape == CALLS[function][0].shape
    for name in UNSUPPORTED.keys() & inspect.signature(function).parameters:
        with pytest.raises(NotImplementedError, match=f"^{name}:"):
            function(*CALLS[function], **{name: UNSUPPORTED[name]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": X, "cache_seqlens": 0}, "both"),
        ({"k": X, "v": X}, "cache_seqlens"),
        ({"k": X, "v": X, "cache_seqlens": 1}, "do not fit in 8"),
        ({"k": X, "v": X[:, :1], "cache_seqlens": 0}, "v: the shape"),
        ({"cache_seqlens": OFFSETS}, "cache_seqlens: the shape"),
    ],
)
def test_a_bad_append(arguments, message):
    with pytest.raises(ValueError, match=message):
        flash.flash_attn_with_kvcache(X, X, X, **arguments)
