"""The sets that time attention with score or mask functions or dropout, and its forms for serving."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kiln
import kiln.torch
from attention import Attention
from attention_backward import leaf
from workloads import Round, Workload, empty, randn

# Takes q, k and v with the heads first.
Peer = Callable[[Tensor, Tensor, Tensor], Tensor]

CHUNK, DOCUMENTS, DROPOUT = 1024, 6, 0.1

# A compiled backward pass could otherwise run only once.
torch._functorch.config.donated_buffer = False


class Feature:
    """One feature of attention: as the tensors and ops of a graph, and as PyTorch has it."""

    def __init__(self, batch: int, length: int, heads: int) -> None:
        self.batch, self.length, self.heads = batch, length, heads

    def declare(self, graph: kiln.Graph) -> dict[str, Any]:
        raise NotImplementedError

    def make(self) -> tuple[list[Tensor], dict[str, Peer]]:
        raise NotImplementedError

    def flex(
        self, mask: Callable[..., Tensor], score: Callable[..., Tensor] | None = None
    ) -> dict[str, Peer]:
        """FlexAttention is not charged for finding the blocks that a mask hides, and Kiln is."""
        blocks = create_block_mask(
            lambda b, h, i, j: (j <= i) & mask(b, i, j), self.batch, None, self.length, self.length
        )
        compiled = torch.compile(flex_attention, dynamic=False)
        return {"flex": partial(compiled, score_mod=score, block_mask=blocks, enable_gqa=True)}


def on_backends(*backends: SDPBackend, **options: Any) -> dict[str, Peer]:
    def attend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, **options)

    return {backend.name.lower(): partial(attend, backend) for backend in backends}


class Alibi(Feature):
    def declare(self, graph: kiln.Graph) -> dict[str, Any]:
        ahead = graph.sub(graph.score_index("key"), graph.score_index("query"))
        penalty = graph.mul(ahead, graph.input("slopes", "f32", [self.heads, 1, 1]))
        return {"score_function": graph.add(graph.score(), penalty)}

    def make(self) -> tuple[list[Tensor], dict[str, Peer]]:
        slopes = torch.exp2(-8 / self.heads * torch.arange(1, self.heads + 1, device="cuda"))
        peers = self.flex(lambda b, i, j: j >= 0, lambda score, b, h, i, j: score + slopes[h] * (j - i))
        return [slopes[:, None, None]], peers


class Documents(Feature):
    def declare(self, graph: kiln.Graph) -> dict[str, Any]:
        of_queries = graph.input("query_documents", "i32", ["b", 1, "queries", 1], align=4)
        of_keys = graph.input("key_documents", "i32", ["b", 1, 1, "keys"], align=4)
        return {"mask_function": graph.pointwise("eq", [of_queries, of_keys])}

    def make(self) -> tuple[list[Tensor], dict[str, Peer]]:
        starts = torch.rand(self.batch, self.length, device="cuda") < DOCUMENTS / self.length
        ids = starts.cumsum(1).int()
        return [ids[:, None, :, None], ids[:, None, None]], self.flex(lambda b, i, j: ids[b, i] == ids[b, j])


class Chunks(Feature):
    def declare(self, graph: kiln.Graph) -> dict[str, Any]:
        indices = (graph.score_index("query"), graph.score_index("key"))
        chunks = [graph.pointwise("floor_div", [index, graph.constant(CHUNK)]) for index in indices]
        return {"mask_function": graph.pointwise("eq", chunks)}

    def make(self) -> tuple[list[Tensor], dict[str, Peer]]:
        return [], self.flex(lambda b, i, j: i // CHUNK == j // CHUNK)


class Bias(Feature):
    """The batch shares it, as in T5. It gets no gradient."""

    def declare(self, graph: kiln.Graph) -> dict[str, Any]:
        return {"bias": graph.input("bias", "bf16", [1, self.heads, "queries", "keys"], align=16)}

    def make(self) -> tuple[list[Tensor], dict[str, Peer]]:
        bias = randn(1, self.heads, self.length, self.length)
        return [bias], on_backends(SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, attn_mask=bias)


class Dropout(Feature):
    def declare(self, graph: kiln.Graph) -> dict[str, Any]:
        return {"dropout": DROPOUT, "seed": graph.input("seed", "i32", [2], align=4)}

    def make(self) -> tuple[list[Tensor], dict[str, Peer]]:
        backends = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
        seed = torch.tensor([1, 2], dtype=torch.int32, device="cuda")
        return [seed], on_backends(*backends, dropout_p=DROPOUT, is_causal=True)


FEATURES = {"alibi": Alibi, "documents": Documents, "chunks": Chunks, "bias": Bias, "dropout": Dropout}


class Featured(Attention):
    """Reads a case of Attention with a feature's name, and then "backward" for that pass alone.

    Its FLOPs include the blocks that a mask function hides.
    """

    def __init__(self, case: str) -> None:
        super().__init__(case)
        batch, length, heads, _ = self.q_shape
        (self.feature,) = (FEATURES[word](batch, length, heads) for word in case.split() if word in FEATURES)
        self.is_backward = "backward" in case
        self.flops *= 2.5 if self.is_backward else 1
        self.graphs = {"": self.graph(self.is_backward)}

    def graph(self, is_backward: bool) -> kiln.Graph:
        graph = kiln.Graph("attention")
        q = graph.input("q", "bf16", ["b", "queries", *self.q_shape[2:]])
        k, v = self.declare_keys(graph)
        options = self.feature.declare(graph) | {"causal": self.causal}
        if is_backward:
            lse = graph.input("lse", "f32", ["b", self.q_shape[2], "queries"])
            o, d_o = (graph.input(name, "bf16", ["b", "queries", *self.o_shape[2:]]) for name in ("o", "do"))
            gradients = graph.sdpa_backward(q, k, v, o, d_o, lse, **options)
            for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=False):
                graph.output(name, gradient, "bf16")
        else:
            o, lse, _ = graph.sdpa(q, k, v, **options)
            graph.output("lse", lse, "f32")
            graph.output("o", o, "bf16")
        return graph

    def make_round(self) -> Round:
        operands = [randn(*shape) for shape in (self.q_shape, self.k_shape, self.v_shape)]
        sides, attends = self.feature.make()
        batch, length, heads, _ = self.q_shape
        tensors = [*operands, *sides, empty(batch, heads, length, dtype=torch.float32), empty(*self.o_shape)]
        peers: dict[str, Callable[[], Tensor]]
        if not self.is_backward:
            peers = {side: partial(self.forward, attend, operands) for side, attend in attends.items()}
        else:
            run_once(self.graph(is_backward=False), tensors)
            d_o = randn(*self.o_shape)
            peers = {side: self.backward(attend, operands, d_o) for side, attend in attends.items()}
            tensors += [d_o, *map(torch.empty_like, operands)]
        if not isinstance(self.feature, Dropout):
            return Round(tensors, peers, next(iter(peers.values())))
        # Only Kiln drops the same probabilities, so its other engine checks this one.
        return Round(tensors, peers, lambda: run_once(self.graphs[""], tensors, "fallback").clone())

    @staticmethod
    def forward(attend: Peer, operands: list[Tensor]) -> Tensor:
        return attend(*(x.transpose(1, 2) for x in operands)).transpose(1, 2)

    @staticmethod
    def backward(attend: Peer, operands: list[Tensor], d_o: Tensor) -> Callable[[], Tensor]:
        leaves = [leaf(x) for x in operands]
        o = attend(*leaves).transpose(1, 2)
        return lambda: torch.autograd.grad(o, leaves, d_o, retain_graph=True)[2].transpose(1, 2)


def run_once(graph: kiln.Graph, tensors: list[Tensor], mode: Any = None) -> Tensor:
    plan = kiln.Session(mode=mode).plan(graph)
    plan.execute(tensors, workspace=empty(plan.workspace_bytes_for(tensors), dtype=torch.uint8))
    return tensors[-1]


class LatentDecode(Workload):
    """Reads "b64 h16 kv4096": MLA over shuffled pages. It has no peer, and is judged by its rates."""

    page, latent, rotary = 64, 512, 64

    def __init__(self, case: str) -> None:
        self.batch, self.heads, self.keys = (int(word.lstrip("bhkv")) for word in case.split()[:3])
        width = self.latent + self.rotary
        self.flops = 2 * self.batch * self.heads * self.keys * (width + self.latent)
        self.bytes = 2 * self.batch * (self.keys * width + self.heads * (width + self.latent))
        max_pages = self.keys // self.page
        self.dims = {"b": self.batch, "pages": self.batch * max_pages, "max_pages": max_pages}

        graph = kiln.Graph("latent_attention")
        q, qv = (
            graph.input(name, "bf16", ["b", 1, self.heads, size])
            for name, size in (("q", self.rotary), ("qv", self.latent))
        )
        k, v = (
            graph.input(name, "bf16", ["pages", self.page, 1, size], [self.page * width, width, width, 1])
            for name, size in (("k", self.rotary), ("v", self.latent))
        )
        table = graph.input("page_table", "i32", ["b", "max_pages"], align=4)
        lengths = graph.input("seqlens_kv", "i32", ["b"], align=4)
        graph.output("o", graph.sdpa(q, k, v, qv=qv, page_table=table, seqlens_kv=lengths)[0], "bf16")
        self.graphs = {"": graph}

    def make_round(self) -> Round:
        width = self.latent + self.rotary
        q, qv = (randn(self.batch, 1, self.heads, size) for size in (self.rotary, self.latent))
        pool = randn(self.dims["pages"], self.page, 1, width)
        table = torch.randperm(len(pool), device="cuda").int().view(self.batch, -1)

        def expected() -> Tensor:
            keys = pool[table].view(self.batch, 1, self.keys, width).float()
            scores = torch.cat([qv, q], -1).float() @ keys.mT / math.sqrt(width)
            return scores.softmax(-1) @ keys[..., : self.latent]

        v, k = pool.split([self.latent, self.rotary], -1)
        lengths = table.new_full((self.batch,), self.keys)
        return Round([q, qv, k, v, table, lengths, torch.empty_like(qv)], {}, expected)


class LeftPaddedDecode(Attention):
    """Each sequence's keys follow up to `padding` unused ones. The peer is Kiln on as many, unpadded."""

    padding = 500

    def attend(self, graph: kiln.Graph, q: kiln.Value) -> kiln.Value:
        k, v = self.declare_keys(graph)
        self.dims["keys"] += self.padding
        starts, ends = (graph.input(name, "i32", ["b"], align=4) for name in ("kv_starts", "seqlens_kv"))
        return graph.sdpa(q, k, v, kv_starts=starts, seqlens_kv=ends)[0]

    def make_round(self) -> Round:
        plain = super().make_round()
        q, k, v, o = plain.tensors
        starts = torch.randint(self.padding, (len(q),), dtype=torch.int32, device="cuda")
        padded = [F.pad(x, (0, 0, 0, 0, 0, self.padding), value=math.nan) for x in (k, v)]
        for x in padded:
            for sequence, start in zip(x, starts.tolist(), strict=True):
                sequence.copy_(sequence.roll(start, 0))
        peers = {"kiln unpadded": lambda: kiln.torch.attention(q, k, v, out=o)}
        return Round([q, *padded, starts, starts + k.shape[1], o], peers, plain.expected)
