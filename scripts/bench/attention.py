"""The sets that time attention's forward pass."""

import math
import re
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import kiln
import kiln.torch
from workloads import Round, Workload, empty, randn


class Attention(Workload):
    """Reads "b2 h32/8 s1024 d192/128 causal", or "b2 h32/8 kv1024 d128" for one query a sequence."""

    dtype = "bf16"
    peer, backend = "cudnn", SDPBackend.CUDNN_ATTENTION

    def __init__(self, case: str) -> None:
        self.fields = {
            name: (int(first), int(second or first))
            for name, first, second in re.findall(r"([a-z]+)(\d+)(?:/(\d+))?\b", case)
        }
        self.few_rows = "kv" in self.fields
        self.causal = "top_left" if "causal" in case else None
        batch = self.fields["b"][0]
        keys = self.fields["kv" if self.few_rows else "s"][0]
        queries = 1 if self.few_rows else keys
        (heads, kv_heads), (qk_size, v_size) = self.fields["h"], self.fields["d"]

        self.q_shape = (batch, queries, heads, qk_size)
        self.k_shape = (batch, keys, kv_heads, qk_size)
        self.v_shape = (batch, keys, kv_heads, v_size)
        self.o_shape = (batch, queries, heads, v_size)
        self.flops = 2 * batch * heads * queries * keys * (qk_size + v_size) / (2 if self.causal else 1)
        self.bytes = 2 * sum(map(math.prod, (self.q_shape, self.k_shape, self.v_shape, self.o_shape)))
        self.dims = {"b": batch, "queries": queries}

        graph = kiln.Graph("attention")
        q = graph.input("q", self.dtype, ["b", "queries", heads, qk_size])
        graph.output("o", self.attend(graph, q), "bf16")
        self.graphs = {"": graph}

    def declare_keys(self, graph: kiln.Graph) -> tuple[kiln.Value, kiln.Value]:
        self.dims["keys"] = self.k_shape[1]
        k = graph.input("k", self.dtype, ["b", "keys", *self.k_shape[2:]])
        return k, graph.input("v", self.dtype, ["b", "keys", *self.v_shape[2:]])

    def attend(self, graph: kiln.Graph, q: kiln.Value) -> kiln.Value:
        k, v = self.declare_keys(graph)
        return graph.sdpa(q, k, v, causal=self.causal)[0]

    def with_peer(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(self.backend):
            o = F.scaled_dot_product_attention(
                q, k, v, is_causal=bool(self.causal), enable_gqa=q.shape[1] != k.shape[1]
            )
        return o.transpose(1, 2)

    def make_round(self) -> Round:
        q, k, v = randn(*self.q_shape), randn(*self.k_shape), randn(*self.v_shape)
        peer = partial(self.with_peer, q, k, v)
        return Round([q, k, v, empty(*self.o_shape)], {self.peer: peer}, peer)


class MmaAttention(Attention):
    """Kiln's mma.sync engine. The peer is PyTorch's FlashAttention-2, which has the same instructions."""

    engine = "mma_attention"
    peer, backend = "fa2", SDPBackend.FLASH_ATTENTION


class PagedAttention(Attention):
    """Reads "... page16". Kiln gets shuffled pages, and the peer dense tensors."""

    def attend(self, graph: kiln.Graph, q: kiln.Value) -> kiln.Value:
        page = self.fields["page"][0]
        batch, keys = self.k_shape[:2]
        self.dims |= {"pages": batch * keys // page, "max_pages": keys // page}
        k = graph.input("k", "bf16", ["pages", page, *self.k_shape[2:]])
        v = graph.input("v", "bf16", ["pages", page, *self.v_shape[2:]])
        table = graph.input("page_table", "i32", ["b", "max_pages"], align=4)
        lengths = graph.input("seqlens_kv", "i32", ["b"], align=4)
        return graph.sdpa(q, k, v, page_table=table, seqlens_kv=lengths)[0]

    def make_round(self) -> Round:
        dense = super().make_round()
        q, k, v, o = dense.tensors
        pages, (batch, keys) = self.dims["pages"], self.k_shape[:2]
        order = torch.randperm(pages, device="cuda")
        k, v = (x.view(pages, -1, *x.shape[2:])[order] for x in (k, v))
        table = order.argsort().int().view(batch, -1)
        return Round([q, k, v, table, table.new_full((batch,), keys), o], dense.peers, dense.expected)


class Fp8Attention(Attention):
    """The peer is Kiln's own bf16 kernel."""

    dtype = "e4m3"
    tolerance = 0.05

    def attend(self, graph: kiln.Graph, q: kiln.Value) -> kiln.Value:
        k, v = self.declare_keys(graph)
        q_scale, k_scale, v_scale = (graph.input(f"{name}_scale", "f32", [1]) for name in "qkv")
        return graph.sdpa(q, k, v, causal=self.causal, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)[0]

    def make_round(self) -> Round:
        # The peer's values keep all their bits, since the power that a GEMM draws depends on them.
        q, k, v, o = super().make_round().tensors
        narrow = [x.to(torch.float8_e4m3fn) for x in (q, k, v)]
        one = torch.ones(1, device="cuda")
        return Round(
            [*narrow, one, one, one, o],
            {"kiln bf16": lambda: kiln.torch.attention(q, k, v, self.causal, out=o)},
            lambda: self.with_peer(*(x.bfloat16() for x in narrow)),
        )


class PaddedAttention(Attention):
    """Reads "... pad256". The peer is Kiln's own kernel on heads that were padded with zeros beforehand."""

    def make_round(self) -> Round:
        plain = super().make_round()
        q, k, v, o = (F.pad(x, (0, self.fields["pad"][0] - x.shape[-1])) for x in plain.tensors)
        scale = self.q_shape[-1] ** -0.5
        plain.peers = {"kiln padded": lambda: kiln.torch.attention(q, k, v, self.causal, scale=scale, out=o)}
        return plain
