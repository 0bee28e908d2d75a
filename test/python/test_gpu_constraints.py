"""kiln.torch.set_constraints, and tuning what kiln.torch has recorded."""

import json

import pytest
from checkout import run_kiln
from tensors import assert_close, indices, randn, torch

import kiln.torch
from kiln.torch import attention, gated_linear, linear

pytestmark = pytest.mark.gpu


def test_a_token_has_the_same_bits_alone_and_in_any_batch():
    kiln.torch.set_constraints(batch_invariant=True)
    x, w, bias = randn(5000, 4096), randn(1024, 4096) / 64, randn(1024)
    for op in (lambda rows: linear(rows, w, bias, "gelu"), lambda rows: gated_linear(rows, *w.chunk(2))):
        whole = op(x)
        for count in (1, 20, 100, 700):
            assert torch.equal(op(x[count : 2 * count]), whole[count : 2 * count])

    q, k, v = randn(3, 2000, 8, 128), randn(3, 2000, 2, 128), randn(3, 2000, 2, 128)
    prefill = attention(q, k, v, causal="bottom_right")
    decode = attention(q[1:2, 1500:1501], k[1:2], v[1:2], causal="bottom_right", seqlens_kv=indices([1501]))
    assert torch.equal(decode, prefill[1:2, 1500:1501])


def test_a_recording_with_a_cap_is_tuned_and_then_served_without_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_RECORD", str(tmp_path / "run.jsonl"))
    kiln.torch.set_session(kiln.Session(tmp_path))
    kiln.torch.set_constraints(max_sms=20)
    x, w = randn(1000, 512), randn(2048, 512) / 23
    linear(x, w)

    flags = ["--cache", tmp_path, "--json", "--tune", "--candidates=3", "--budget=5"]
    tuned = json.loads(run_kiln("warm", tmp_path / "run.jsonl", *flags))
    assert tuned["timed"] == 3
    kiln.torch.set_session(kiln.Session(tmp_path, compile=False))
    assert_close(linear(x, w), x @ w.T)
    kiln.torch.set_constraints()
    with pytest.raises(kiln.Error, match="KILN_COMPILE"):
        linear(x, w)
