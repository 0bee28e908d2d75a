"""The sets that time GEMMs without scales."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import kiln
import kiln.torch
from workloads import Round, Workload, empty, randn

LIBRARIES = ("cublas", "cublaslt")


class Gemm(Workload):
    """Reads "MxNxK". The weights are [n, k]."""

    tolerance = 0.01
    most_few_rows = 128

    def __init__(self, case: str) -> None:
        m, n, k = self.sizes = [int(size) for size in case.split()[0].split("x")]
        self.dims = {"m": m}
        self.flops = 2 * m * n * k
        self.bytes = 2 * (m * k + n * k + m * n)
        self.few_rows = m <= self.most_few_rows
        self.graphs = {"": self.graph(constant=False)}
        if self.few_rows:
            self.graphs["constant weights"] = self.graph(constant=True)

    def graph(self, constant: bool) -> kiln.Graph:
        _, n, k = self.sizes
        graph = kiln.Graph("linear")
        x = graph.input("x", "bf16", ["m", k])

        def gemm(weights: str) -> kiln.Value:
            return graph.matmul(x, graph.input(weights, "bf16", [k, n], [1, k], constant=constant))

        graph.output("y", self.result(graph, gemm), "bf16")
        return graph

    def result(self, graph: kiln.Graph, gemm: Callable[[str], kiln.Value]) -> kiln.Value:
        return gemm("w")

    def operands(self) -> tuple[Tensor, Tensor]:
        m, n, k = self.sizes
        return randn(m, k), randn(n, k, deviation=k**-0.5).t()

    def make_round(self) -> Round:
        x, w = self.operands()
        y = empty(len(x), w.shape[1], dtype=x.dtype)
        peers = {library: partial(self.multiply, library, x, w, y) for library in LIBRARIES}
        return Round([x, w, y], peers, lambda: x.float() @ w.float())

    def multiply(self, library: str, x: Tensor, w: Tensor, y: Tensor) -> None:
        torch.backends.cuda.preferred_blas_library(library)
        torch.mm(x, w, out=y)


class DrawnGemm(Gemm):
    """Only the default plan is timed."""

    most_few_rows = 0


class InputGradient(DrawnGemm):
    """dx = dy w, for the layer "MxNxK"."""

    def graph(self, constant: bool) -> kiln.Graph:
        _, n, k = self.sizes
        graph = kiln.Graph("input_gradient")
        dy, w = graph.input("dy", "bf16", ["m", n]), graph.input("w", "bf16", [n, k])
        graph.output("dx", graph.matmul(dy, w), "bf16")
        return graph

    def operands(self) -> tuple[Tensor, Tensor]:
        m, n, k = self.sizes
        return randn(m, n), randn(n, k, deviation=n**-0.5)


class WeightGradient(DrawnGemm):
    """dw = transpose(dy) x, for the layer "MxNxK"."""

    def graph(self, constant: bool) -> kiln.Graph:
        _, n, k = self.sizes
        graph = kiln.Graph("weight_gradient")
        dy, x = graph.input("dy", "bf16", [n, "m"], [1, n]), graph.input("x", "bf16", ["m", k])
        graph.output("dw", graph.matmul(dy, x), "bf16")
        return graph

    def operands(self) -> tuple[Tensor, Tensor]:
        m, n, k = self.sizes
        return randn(m, n).t(), randn(m, k, deviation=m**-0.5)


class F32Gemm(DrawnGemm):
    """Reads "MxNxK f32", or "MxNxK tf32" to allow that on both sides."""

    def __init__(self, case: str) -> None:
        self.is_tf32 = "tf32" in case
        super().__init__(case)
        self.bytes *= 2
        self.flops_rate = 400e12 if self.is_tf32 else 50e12

    def graph(self, constant: bool) -> kiln.Graph:
        _, n, k = self.sizes
        graph = kiln.Graph("linear")
        x, w = graph.input("x", "f32", ["m", k]), graph.input("w", "f32", [k, n], [1, k])
        graph.output("y", graph.matmul(x, w, precision="tf32" if self.is_tf32 else "f32"), "f32")
        return graph

    def operands(self) -> tuple[Tensor, Tensor]:
        x, w = (each.float() for each in super().operands())
        # All their bits are in use, since the power that a GEMM draws depends on them.
        return x.normal_(), w.normal_(std=len(w) ** -0.5)

    def multiply(self, library: str, x: Tensor, w: Tensor, y: Tensor) -> None:
        torch.backends.cuda.matmul.allow_tf32 = self.is_tf32
        super().multiply(library, x, w, y)
        torch.backends.cuda.matmul.allow_tf32 = False


class MmaGemm(Gemm):
    """Kiln's mma.sync engine, against peers that have wgmma."""

    engine = "mma_gemm[m=128,n=128]"  # the fallback has one smaller tile for all sizes


class SwiGlu(Gemm):
    """Each weight has N rows. The peers are eager PyTorch, on the weights apart and stacked."""

    def __init__(self, case: str) -> None:
        super().__init__(case)
        _, n, k = self.sizes
        self.flops *= 2
        self.bytes += 2 * n * k

    def result(self, graph: kiln.Graph, gemm: Callable[[str], kiln.Value]) -> kiln.Value:
        return graph.mul(graph.silu(gemm("w_gate")), gemm("w_up"))

    def make_round(self) -> Round:
        m, n, k = self.sizes
        x, stacked, y = randn(m, k), randn(2 * n, k, deviation=k**-0.5).t(), empty(m, n)
        w_gate, w_up = stacked.chunk(2, dim=1)

        def eager(library: str, is_stacked: bool) -> None:
            torch.backends.cuda.preferred_blas_library(library)
            gate, up = (x @ stacked).chunk(2, dim=1) if is_stacked else (x @ w_gate, x @ w_up)
            torch.mul(F.silu(gate), up, out=y)

        def expected() -> Tensor:
            return F.silu(x.float() @ w_gate.float()) * (x.float() @ w_up.float())

        peers = {
            f"{library} {layout}": partial(eager, library, layout == "stacked")
            for library in LIBRARIES
            for layout in ("apart", "stacked")
        }
        return Round([x, w_gate, w_up, y], peers, expected)


class Gelu(Gemm):
    """A bias and the exact GELU. The peer is Kiln's own GEMM without them."""

    def result(self, graph: kiln.Graph, gemm: Callable[[str], kiln.Value]) -> kiln.Value:
        return graph.gelu(graph.add(gemm("w"), graph.input("bias", "bf16", [self.sizes[1]])))

    def make_round(self) -> Round:
        plain = super().make_round()
        x, w, y = plain.tensors
        bias = randn(self.sizes[1])
        return Round(
            [x, w, bias, y],
            {"kiln plain": lambda: kiln.torch.linear(x, w.t(), out=y)},
            lambda: F.gelu(plain.expected() + bias),
        )


class EagerLinear(Gemm):
    """Host time: the worker times eager calls, not replays."""
