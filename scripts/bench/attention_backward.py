"""The sets that time attention's backward pass alone."""

from functools import partial
from typing import Any

import torch
import torch.fx.experimental.symbolic_shapes  # or else autograd imports it, within a case's time limit
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import kiln
import kiln.torch
from attention import Attention
from workloads import Round, empty, randn


def leaf(x: Tensor) -> Tensor:
    """As PyTorch takes it, with the heads first."""
    return x.transpose(1, 2).requires_grad_()


class Backward(Attention):
    """The peer is cuDNN, through autograd. Of the gradients, only dV is checked."""

    def __init__(self, case: str) -> None:
        super().__init__(case)
        qk_size, v_size = self.fields["d"]
        self.flops *= (3 * qk_size + 2 * v_size) / (qk_size + v_size)
        self.bytes *= 2
        self.graphs = {"": self.graph(deterministic=False)}

    def graph(self, deterministic: bool) -> kiln.Graph:
        graph = kiln.Graph("attention_backward")
        q = graph.input("q", "bf16", ["b", "queries", *self.q_shape[2:]])
        k, v = self.declare_keys(graph)
        o, d_o = (graph.input(name, "bf16", ["b", "queries", *self.o_shape[2:]]) for name in ("o", "do"))
        lse = graph.input("lse", "f32", ["b", self.q_shape[2], "queries"])
        gradients = graph.sdpa_backward(q, k, v, o, d_o, lse, causal=self.causal, deterministic=deterministic)
        for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=False):
            graph.output(name, gradient, "bf16")
        return graph

    def make_round(self) -> Round:
        shapes = (self.q_shape, self.k_shape, self.v_shape)
        q, k, v, d_o = (randn(*shape) for shape in (*shapes, self.o_shape))
        leaves = (leaf(q), leaf(k), leaf(v))
        with sdpa_kernel(self.backend):
            theirs = F.scaled_dot_product_attention(
                *leaves, is_causal=bool(self.causal), enable_gqa=q.shape[2] != k.shape[2]
            )
        # Both sides start from what the peer's forward pass saved.
        saved: Any = theirs.grad_fn
        o = theirs.detach().transpose(1, 2).contiguous()
        lse = saved._saved_logsumexp.detach().reshape(theirs.shape[:3]).contiguous()

        def peer() -> Tensor:
            dv = torch.autograd.grad(theirs, leaves, d_o.transpose(1, 2), retain_graph=True)[2]
            return dv.transpose(1, 2)

        return Round([q, k, v, o, d_o, lse, *(empty(*shape) for shape in shapes)], {self.peer: peer}, peer)


class DeterministicBackward(Backward):
    """The peer is Kiln's own non-deterministic plan."""

    def __init__(self, case: str) -> None:
        super().__init__(case)
        self.graphs = {"": self.graph(deterministic=True)}

    def make_round(self) -> Round:
        plain = super().make_round()
        plan = kiln.torch.session().plan(self.graph(deterministic=False))
        workspace = torch.empty(plan.workspace_bytes(self.dims), dtype=torch.uint8, device="cuda")
        peer = partial(plan.execute, plain.tensors, workspace=workspace)
        return Round(plain.tensors, {"kiln unordered": peer}, plain.expected)


class MmaBackward(Backward):
    """Kiln's mma.sync engine. The peer is PyTorch's FlashAttention-2, which has the same instructions."""

    engine = "mma_backward"
    peer, backend = "fa2", SDPBackend.FLASH_ATTENTION
