"""The sets that time the row engine against Inductor, and against a copy of as many bytes."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import kiln
from workloads import Round, Workload, empty, randn

EPS = 1e-6
torch._dynamo.config.recompile_limit = 64  # all cases share one function


@cache
def compiled(function: Callable[..., tuple[Tensor, ...]]) -> Callable[..., object]:
    """It fills tensors that rotate as Kiln's do. A fresh result would have one address, and stay in L2."""

    def fill(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for output, result in zip(outputs, function(*inputs), strict=True):
            output.copy_(result)

    return torch.compile(fill, dynamic=False)


class Rows(Workload):
    """Reads "MxN". The inputs are matrices and then rows, and the last output is a matrix."""

    matrices: tuple[str, ...] = ("x",)
    rows: tuple[str, ...] = ()
    sums: tuple[str, ...] = ()  # outputs that are rows
    reference: Callable[..., tuple[Tensor, ...]]

    def __init__(self, case: str) -> None:
        self.m, self.n = map(int, case.split("x"))
        self.dims, self.flops, self.bytes = {"m": self.m}, 0, 2 * self.m * self.n * (len(self.matrices) + 1)
        graph = kiln.Graph(type(self).__name__)
        inputs = [graph.input(name, "bf16", ["m", self.n]) for name in self.matrices]
        inputs += [graph.input(name, "bf16", [self.n]) for name in self.rows]
        for name, value in zip([*self.sums, "y"], self.compute(graph, *inputs), strict=True):
            graph.output(name, value, "bf16")
        self.graphs = {"": graph}

    def compute(self, graph: kiln.Graph, *inputs: kiln.Value) -> tuple[kiln.Value, ...]:
        raise NotImplementedError

    def make_round(self) -> Round:
        inputs = [randn(self.m, self.n) for _ in self.matrices] + [randn(self.n) for _ in self.rows]
        source, target = (empty(int(self.bytes) // 4) for _ in range(2))
        reference = type(self).reference
        outputs = [*(empty(self.n) for _ in self.sums), empty(self.m, self.n)]
        peers = {
            "inductor": partial(compiled(reference), inputs, outputs),
            "copy": partial(torch.neg, source, out=target),
        }
        return Round([*inputs, *outputs], peers, lambda: reference(*(x.float() for x in inputs))[-1])


def row_mean(graph: kiln.Graph, x: kiln.Value) -> kiln.Value:
    return graph.reduce(x, "mean", [-1], keepdims=True)


def centered(graph: kiln.Graph, x: kiln.Value) -> kiln.Value:
    return graph.sub(x, row_mean(graph, x))


def inverse_rms(graph: kiln.Graph, x: kiln.Value) -> kiln.Value:
    return graph.pointwise("rsqrt", [graph.add(row_mean(graph, graph.mul(x, x)), graph.constant(EPS))])


def rms_norm_gradients(
    graph: kiln.Graph, x: kiln.Value, dy: kiln.Value, w: kiln.Value
) -> tuple[kiln.Value, kiln.Value]:
    """Those of w and of x."""
    scale, d_unit = inverse_rms(graph, x), graph.mul(dy, w)
    unit = graph.mul(x, scale)
    along = graph.mul(unit, row_mean(graph, graph.mul(d_unit, unit)))
    return graph.reduce(graph.mul(dy, unit), "sum", [0]), graph.mul(graph.sub(d_unit, along), scale)


class RmsNorm(Rows):
    rows = ("w",)

    @staticmethod
    def reference(x: Tensor, w: Tensor) -> tuple[Tensor]:
        return (F.rms_norm(x, w.shape, w, EPS),)

    def compute(self, graph: kiln.Graph, *inputs: kiln.Value) -> tuple[kiln.Value, ...]:
        x, w = inputs
        return (graph.mul(graph.mul(x, inverse_rms(graph, x)), w),)


class RmsNormBackward(Rows):
    matrices, rows, sums = ("x", "dy"), ("w",), ("dw",)

    @staticmethod
    def reference(x: Tensor, dy: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        scale = (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()
        unit, d_unit = x * scale, dy.float() * w
        dx = (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * scale
        return (dy * unit).sum(0).to(x.dtype), dx.to(x.dtype)

    def compute(self, graph: kiln.Graph, *inputs: kiln.Value) -> tuple[kiln.Value, ...]:
        return rms_norm_gradients(graph, *inputs)


class LayerNorm(Rows):
    rows = ("w", "b")

    @staticmethod
    def reference(x: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor]:
        return (F.layer_norm(x, w.shape, w, b, EPS),)

    def compute(self, graph: kiln.Graph, *inputs: kiln.Value) -> tuple[kiln.Value, ...]:
        x, w, b = inputs
        x = centered(graph, x)
        return (graph.add(graph.mul(graph.mul(x, inverse_rms(graph, x)), w), b),)


class LayerNormBackward(Rows):
    matrices, rows, sums = ("x", "dy"), ("w",), ("dw", "db")

    @staticmethod
    def reference(x: Tensor, dy: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dw, dx = RmsNormBackward.reference(x - x.float().mean(-1, keepdim=True), dy, w)
        return dw.to(x.dtype), dy.sum(0), (dx - dx.mean(-1, keepdim=True)).to(x.dtype)

    def compute(self, graph: kiln.Graph, *inputs: kiln.Value) -> tuple[kiln.Value, ...]:
        x, dy, w = inputs
        dw, dx = rms_norm_gradients(graph, centered(graph, x), dy, w)
        return dw, graph.reduce(dy, "sum", [0]), centered(graph, dx)


class Softmax(Rows):
    @staticmethod
    def reference(x: Tensor) -> tuple[Tensor]:
        return (x.softmax(-1),)

    def compute(self, graph: kiln.Graph, *inputs: kiln.Value) -> tuple[kiln.Value, ...]:
        (x,) = inputs
        e = graph.pointwise("exp", [graph.sub(x, graph.reduce(x, "max", [-1], keepdims=True))])
        return (graph.div(e, graph.reduce(e, "sum", [-1], keepdims=True)),)


class SoftmaxBackward(Rows):
    matrices = ("p", "dp")

    @staticmethod
    def reference(p: Tensor, dp: Tensor) -> tuple[Tensor]:
        return ((p * (dp - (p.float() * dp).sum(-1, keepdim=True))).to(p.dtype),)

    def compute(self, graph: kiln.Graph, *inputs: kiln.Value) -> tuple[kiln.Value, ...]:
        p, dp = inputs
        return (graph.mul(p, graph.sub(dp, graph.reduce(graph.mul(p, dp), "sum", [-1], keepdims=True))),)
