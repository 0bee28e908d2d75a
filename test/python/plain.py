"""kiln.torch's ops in plain PyTorch, from their documentation: a reference, and a stand-in without a GPU."""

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
    """As in Kiln, the gradient of a row past the last offset holds anything."""
    if offsets is None:
        return list(x)
    assert offsets.dtype == torch.int32
    x, end = x.clone(), int(offsets[-1])
    if x.requires_grad:
        x.register_hook(lambda dx: torch.cat([dx[:end], dx[end:] * torch.nan]))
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
        o, lse = torch.cat([*o, torch.full_like(q[offsets[-1] :], torch.nan)]), torch.cat(lse, 1)
    return (o.to(q.dtype), lse) if return_lse else o.to(q.dtype)
