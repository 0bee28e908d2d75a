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


def sequence(
    q, k, v, causal=False, window=(-1, -1), scale=None, softcap=None, sinks=None, bias=0, seen=True, kept=1
):
    """Takes [..., seq, heads, dim], with the diagonal at the bottom right, and returns (o, lse) in f32.

    `bias`, `seen`, and `kept`, which multiplies the probabilities, broadcast to [..., heads, queries, keys].
    """
    (queries, heads), (keys, kv_heads) = q.shape[-3:-1], k.shape[-3:-1]
    k, v = (x.float().repeat_interleave(heads // kv_heads, -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    left, right = (torch.inf if side < 0 else side for side in window)
    behind = distances(queries, keys, q.device)
    seen = seen & (behind <= left) & (-behind <= (0 if causal else right))
    # A row that sees nothing stays finite, so that its gradients are 0 and not NaN.
    is_empty = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, -torch.inf).masked_fill(is_empty, 0)
    lse = scores.logsumexp(-1)
    p = scores.softmax(-1).masked_fill(is_empty, 0)
    if sinks is not None:
        p = p * (lse - sinks.float()[:, None]).sigmoid()[..., None]
    lse = lse.masked_fill(is_empty[..., 0], -torch.inf)
    lse = lse if sinks is None else lse.logaddexp(sinks.float()[:, None])
    return torch.einsum("...hqk,...khd->...qhd", p * kept, v), lse


def distances(queries, keys, device):
    """How far each key lies behind each query's diagonal."""
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)


def split(x, offsets):
    if offsets is None:
        return list(x)
    assert offsets.dtype == torch.int32
    return x.tensor_split(offsets.tolist())[1:-1]


def attention(q, k, v, causal, window, scale, softcap, sinks=None, return_lse=False, dropout=0, **sides):
    """What a patched model asks of it. Its dropout is F.dropout's."""
    assert causal in (None, "bottom_right")
    offsets = sides.get("cu_seqlens_q")
    queries, keys, values = split(q, offsets), *(split(x, sides.get("cu_seqlens_kv")) for x in (k, v))
    kept = F.dropout(q.new_ones(len(q), q.shape[-2], q.shape[1], k.shape[1]), dropout) if dropout else None

    def row(index):
        used = slice(
            *(
                None if sides.get(name) is None else int(sides[name][index])
                for name in ("kv_starts", "seqlens_kv")
            )
        )
        over_scores = {"bias": sides.get("bias"), "seen": sides.get("mask"), "kept": kept}
        given = {
            name: x.expand(len(q), -1, -1, k.shape[1])[index, ..., used]
            for name, x in over_scores.items()
            if x is not None
        }
        return sequence(
            queries[index],
            keys[index][used],
            values[index][used],
            causal,
            window,
            scale,
            softcap,
            sinks,
            **given,
        )

    results = [row(index) for index in range(len(queries))]
    o, lse = zip(*results, strict=True)
    if offsets is None:
        o, lse = torch.stack(o), torch.stack(lse)
    else:
        o, lse = (
            torch.cat([*o, v.new_zeros(len(q) - offsets[-1], q.shape[1], v.shape[-1])]),
            torch.cat(lse, 1),
        )
    return (o.to(q.dtype), lse) if return_lse else o.to(q.dtype)
