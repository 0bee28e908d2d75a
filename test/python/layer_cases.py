"""The ops of a layer beside plain PyTorch. Each case gives (Kiln's function, the reference, the operands)."""

from tensors import torch

import kiln.torch
from kiln.torch._mlp import gated_mlp
from kiln.torch._qkv import project_qkv

F = torch.nn.functional


def norm_case(make, centered, has_residual, rows=37, width=200):
    def ours(x, w, b, residual):
        residual = residual if has_residual else None
        return (
            kiln.torch.layer_norm(x, w, b, 1e-5, residual)
            if centered
            else kiln.torch.rms_norm(x, w, 1e-5, residual)
        )

    def theirs(x, w, b, residual):
        x = x + residual if has_residual else x
        y = F.layer_norm(x, [width], w, b, 1e-5) if centered else F.rms_norm(x, [width], w, 1e-5)
        return (y, x) if has_residual else y

    return ours, theirs, [make(2, rows, width), make(width), make(width), make(2, rows, width)]


def rotary_case(make, interleaved, width, batched):
    cos, sin = (make(*[2][:batched], 9, width).detach() for _ in range(2))
    pairs = 32 if width == 64 else width
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)

    def turn(x):
        c, s = (table[..., None, :].to(x.dtype) for table in (cos, sin))
        i, j = (first, second) if width == 64 else (slice(None), slice(None))
        y = x.clone()
        y[..., first] = x[..., first] * c[..., i] - x[..., second] * s[..., i]
        y[..., second] = x[..., second] * c[..., j] + x[..., first] * s[..., j]
        return y

    operands = [make(2, 9, 4, 64), make(2, 2, 9, 64).transpose(1, 2)]
    return (
        lambda q, k: kiln.torch.rotary(q, k, cos, sin, interleaved),
        lambda q, k: (turn(q), turn(k)),
        operands,
    )


def loss_case(make, reduction, softcap):
    x, w = make(3, 50, 64), make(1000, 64)
    target = torch.randint(1000, (3, 50), device=x.device)
    target[0, ::3] = -100

    def theirs(x, w):
        z = (x / 8) @ w.t()
        return F.cross_entropy(
            (softcap * (z / softcap).tanh() if softcap else z).mT, target, reduction=reduction
        )

    return (
        lambda x, w: kiln.torch.linear_cross_entropy(x / 8, w, target, -100, reduction, softcap),
        theirs,
        [x, w],
    )


def heads_case(make):
    def of_heads(function):
        return lambda x, w: function(x[..., 32:160].unflatten(-1, (4, 32)), w)

    theirs = of_heads(lambda x, w: F.rms_norm(x, [32], w, 1e-6))
    return of_heads(kiln.torch.rms_norm), theirs, [make(2, 9, 192), make(32)]


def qkv_case(make, has_bias):
    def ours(x, *others):
        return project_qkv(x / 8, *others, *[None] * (6 - len(others)))

    def theirs(x, *others):
        return F.linear(x / 8, torch.cat(others[:3]), torch.cat(others[3:]) if has_bias else None)

    sizes = (256, 64, 64)
    return (
        ours,
        theirs,
        [make(2, 35, 64), *(make(n, 64) for n in sizes), *(make(n) for n in sizes if has_bias)],
    )


def mlp_case(make, activation):
    def theirs(x, gate, up, down, residual):
        z = F.linear(x / 8, gate)
        h = F.silu(z) if activation == "silu" else F.gelu(z, approximate="tanh")
        return F.linear(h * F.linear(x / 8, up), down / 8) + residual

    return (
        lambda x, gate, up, down, residual: gated_mlp(x / 8, gate, up, down / 8, activation, residual),
        theirs,
        [make(2, 35, 64), make(96, 64), make(96, 64), make(64, 96), make(2, 35, 64)],
    )


def moe_case(make, activation, tokens=30):
    operands = [make(2, tokens, 64), make(5, 96, 64), make(5, 64, 48), make(2, tokens, 2)]
    ids = torch.rand(2, tokens, 4, device=operands[0].device).topk(2).indices  # the last expert gets nothing

    def theirs(x, gate_up, down, weights):
        gate, up = torch.einsum("btk,btenk->bten", x / 8, gate_up[ids]).chunk(2, -1)
        h = (
            F.gelu(gate, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)(gate)
        ) * up
        return torch.einsum("bten,btekn,bte->btk", h, down[ids], weights)

    return lambda x, a, b, weights: kiln.torch.moe(x / 8, a, b, ids, weights, activation), theirs, operands


CASES = [
    *((norm_case, centered, residual) for centered in (False, True) for residual in (False, True)),
    *(
        (rotary_case, *options)
        for options in [(False, 64, True), (True, 64, False), (False, 16, False), (True, 32, True)]
    ),
    *((loss_case, *options) for options in [("mean", None), ("sum", 2.0), ("none", None)]),
    (heads_case,),
    *((qkv_case, has_bias) for has_bias in (False, True)),
    *((mlp_case, activation) for activation in ("silu", "gelu_tanh")),
    (moe_case, "silu", 260),  # too many to rank
    *((moe_case, activation) for activation in ("silu", "gelu_tanh", "relu")),
]
NAMES = ["-".join([case.__name__, *map(str, options)]) for case, *options in CASES]


def results_and_gradients(function, operands, create_graph=False):
    results = function(*operands)
    results = results if isinstance(results, tuple) else (results,)
    weights = [
        torch.arange(y.numel(), device=y.device).cos().view(y.shape).bfloat16().to(y.dtype) for y in results
    ]
    gradients = torch.autograd.grad(
        results, operands, weights, create_graph=create_graph, materialize_grads=True
    )
    return [*results, *gradients]
