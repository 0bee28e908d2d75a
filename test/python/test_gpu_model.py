"""After `kiln warm --model`, a model's layers run through kiln.torch with compiling forbidden."""

import random

import pytest
from checkout import EXAMPLES, run_kiln
from narrow import E2M1, E8M0, operand
from tensors import assert_close, indices, randn, torch

import kiln.torch
from kiln.torch import attention, gated_linear, grouped_linear, linear, quantize, scaled_linear

pytestmark = pytest.mark.gpu

MOST = 8192


@pytest.fixture
def warm(tmp_path):
    def warm_and_forbid_compiling(name, *flags):
        run_kiln("warm", "--model", EXAMPLES / "models" / name, "--cache", tmp_path, *flags)
        kiln.torch.set_session(kiln.Session(tmp_path, compile=False))

    return warm_and_forbid_compiling


def token_counts(count):
    generator = random.Random(0)
    return [1, 2, MOST] + [round(MOST ** generator.random()) for _ in range(count - 3)]


def test_llama_runs_at_any_token_count(warm):
    warm("Llama-3.1-8B.json")
    shapes = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336), (128256, 4096)]
    square, narrow, up, down, head = (randn(n, k) / k**0.5 for n, k in shapes)
    gate = up.flip(0)
    for tokens in token_counts(200):
        x = randn(1, tokens, 4096)
        q = linear(x, square).view(1, tokens, 32, 128)
        k = linear(x, narrow).view(1, tokens, 8, 128)
        v = linear(randn(1, tokens, 4096), narrow).view(1, tokens, 8, 128)
        prefill = attention(q, k, v, causal="bottom_right")
        decode = attention(q[:, -1:], k, v, causal="bottom_right", seqlens_kv=indices([tokens]))
        assert_close(decode, prefill[:, -1:], tolerance=0.04)

        hidden = linear(gated_linear(linear(prefill.flatten(2), square), gate, up), down)
        assert_close(linear(hidden, head)[0, -1], head @ hidden[0, -1], tolerance=0.04)

    with pytest.raises(kiln.Error, match="KILN_COMPILE"):
        linear(randn(MOST + 1, 4096), square)


def test_biases_an_activation_and_an_odd_vocabulary(warm):
    warm("GPT-2.json")
    fused, up, head = (randn(n, 768) / 768**0.5 for n in (2304, 3072, 50257))
    for tokens in token_counts(20):
        x = randn(1, tokens, 768)
        q, k, v = linear(x, fused, randn(2304)).view(1, tokens, 3, 12, 64).unbind(2)
        assert_close(attention(q, k, v, causal="bottom_right")[:, 0], v[:, 0])
        assert torch.isfinite(linear(x, up, randn(3072), "gelu_tanh")).all()
        assert_close(linear(x, head)[0, -1], head @ x[0, -1], tolerance=0.04)


def even_offsets(groups, rows):
    return indices([rows * group // groups for group in range(groups + 1)])


def test_fp8_layers_and_experts(warm):
    warm("DeepSeek-V3.json", "--tp", "8", "--max-tokens", "16")
    dense, down = operand((576, 7168), (128, 128)), operand((256, 7168, 256), (128, 128))
    for tokens in (1, 2, 11):
        x, hidden = randn(1, tokens, 7168), randn(8 * tokens, 256)
        data, scale = quantize(x)
        assert_close(scaled_linear(data, dense.data, scale, dense.scale), x.float() @ dense.real.t(), 0.2)
        data, scale = quantize(hidden)
        y = grouped_linear(data, down.data, even_offsets(256, len(data)), x_scale=scale, w_scale=down.scale)
        assert_close(y[-1], down.real[-1] @ hidden[-1].float(), 0.2)


def test_mxfp4_experts(warm):
    warm("gpt-oss-20b.json", "--max-tokens", "16")
    w, bias = operand((32, 5760, 2880), (1, 32), E2M1, E8M0), randn(32, 5760)
    for tokens in (1, 11):
        x = randn(4 * tokens, 2880)
        y = grouped_linear(x, w.data, even_offsets(32, len(x)), bias, w_scale=w.scale)
        assert_close(y[-1], w.real[-1] @ x[-1].float() + bias[-1])
