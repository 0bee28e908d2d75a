"""kiln.torch's ops in plain PyTorch, from their documentation: a reference, and a stand-in without a GPU."""

import math

import narrow
from tensors import torch

F = torch.nn.functional


def activate(name, z):
    if name == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    return getattr(F, name)(z) if name else z


def linear(x, w, bias=None, activation=None, residual=0):
    """In f32."""
    z = F.linear(x.float(), w.float(), None if bias is None else bias.float())
    return activate(activation, z) + residual


def gated_linear(x, w_gate, w_up, activation="silu"):
    return linear(x, w_gate, None, activation) * linear(x, w_up)


def dequantize(data, scale, recipe):
    real = narrow.values(data)
    if scale is None:
        return real
    rows, k = real.shape[-2:]
    if scale.dim() < data.dim():
        block = (1, 16 if scale.dtype == narrow.E4M3 else 32)
        i, j = torch.arange(rows)[:, None], torch.arange(math.ceil(k / block[1]))
        tile = i // 128 * math.ceil(len(j) / 4) + j // 4
        scale = scale.float()[..., tile * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4]
    else:
        fitting = (b for b in narrow.BLOCKS.values() if narrow.block_maxima(real, b).shape == scale.shape)
        block = narrow.BLOCKS[recipe] if recipe else next(fitting)
    return real * narrow.spread(scale, block, real.shape)


class Rounded:
    """The GEMM ops and quantize, with the dtypes of their results."""

    def linear(x, w, bias=None, activation=None, residual=None, out=None):
        y = linear(x, w, bias, activation, 0 if residual is None else residual)
        y = y.to((x if residual is None else residual).dtype)
        return y if out is None else out.copy_(y)

    def gated_linear(x, *others):
        return gated_linear(x, *others).to(x.dtype)

    def scaled_linear(x, w, bias, **keywords):
        return layer(x, w, lambda x, w: linear(x, w, bias), **keywords)

    def grouped_linear(x, w, offsets, bias, **keywords):
        def multiply(x, w):
            z = x.new_zeros(*x.shape[:-1], w.shape[1])
            for g in range(len(w)):
                rows = (g, slice(offsets[g])) if x.dim() == 3 else slice(offsets[g], offsets[g + 1])
                z[rows] = linear(x[rows], w[g], None if bias is None else bias[g])
            return z

        return layer(x, w, multiply, **keywords)

    def quantize(x, block, dtype, scale_dtype):
        scale = narrow.block_maxima(x.float(), block) / torch.finfo(dtype).max
        if scale_dtype == narrow.E8M0:
            scale = (scale.double().log2().ceil().clamp(min=-127) + 127).byte().view(scale_dtype)
        else:
            scale = scale.clamp(min=2.0**-126)
        return (x / narrow.spread(scale, block, x.shape)).to(dtype), scale


def layer(x, w, multiply, activation, gated, out_dtype, **scales):
    x, w = (
        dequantize(each, scales.get(f"{n}_scale"), scales.get(f"{n}_recipe"))
        for n, each in (("x", x), ("w", w))
    )
    gate, up = multiply(x, w).chunk(2, -1) if gated else (multiply(x, w), 1)
    return (activate(activation, gate) * up).to(out_dtype)


def sequence(q, k, v, causal=False, window=(-1, -1), scale=None, softcap=None, sinks=None):
    """Takes [..., seq, heads, dim], with the diagonal at the bottom right, and returns (o, lse) in f32."""
    (queries, heads), (keys, kv_heads) = q.shape[-3:-1], k.shape[-3:-1]
    k, v = (x.float().repeat_interleave(heads // kv_heads, -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    left, right = (torch.inf if side < 0 else side for side in window)
    hidden = (behind > left) | (-behind > (0 if causal else right))
    scores = scores.masked_fill(hidden.to(q.device), -torch.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else lse.logaddexp(sinks.float()[:, None])
    return torch.einsum("...hqk,...khd->...qhd", (scores - lse[..., None]).exp().nan_to_num(0), v), lse


def split(x, offsets):
    if offsets is None:
        return list(x)
    assert offsets.dtype == torch.int32
    return x.tensor_split(offsets.tolist())[1:-1]


def attention(q, k, v, causal, window, scale, softcap, sinks=None, return_lse=False, **sides):
    assert causal in (None, "bottom_right")
    table, lengths, offsets = (sides.get(name) for name in ("page_table", "seqlens_kv", "cu_seqlens_q"))
    if table is not None:
        k, v = k[table].flatten(1, 2), v[table].flatten(1, 2)
    queries, keys, values = split(q, offsets), *(split(x, sides.get("cu_seqlens_kv")) for x in (k, v))
    lengths = [None] * len(keys) if lengths is None else lengths.tolist()
    results = [
        sequence(each, key[:length], value[:length], causal, window, scale, softcap, sinks)
        for each, key, value, length in zip(queries, keys, values, lengths, strict=True)
    ]
    o, lse = zip(*results, strict=True)
    if offsets is None:
        o, lse = torch.stack(o), torch.stack(lse)
    else:
        o, lse = (
            torch.cat([*o, v.new_zeros(len(q) - offsets[-1], q.shape[1], v.shape[-1])]),
            torch.cat(lse, 1),
        )
    return (o.to(q.dtype), lse) if return_lse else o.to(q.dtype)
