"""The sets that time the row engine against Inductor, and against a copy of as many bytes."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import kiln
from kiln.torch._formula import Term
from kiln.torch._norms import normalize, normalize_backward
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
    compute: Callable[..., tuple[Term, ...]]

    def __init__(self, case: str) -> None:
        self.m, self.n = map(int, case.split("x"))
        self.dims, self.flops, self.bytes = {"m": self.m}, 0, 2 * self.m * self.n * (len(self.matrices) + 1)
        graph = kiln.Graph(type(self).__name__)
        shapes: dict[str, list[int | str]] = {name: ["m", self.n] for name in self.matrices}
        shapes |= {name: [self.n] for name in self.rows}
        inputs = [Term(graph, graph.input(name, "bf16", shape), shape) for name, shape in shapes.items()]
        for name, term in zip([*self.sums, "y"], self.compute(*inputs), strict=True):
            graph.output(name, term.value, "bf16")
        self.graphs = {"": graph}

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


class RmsNorm(Rows):
    rows = ("w",)

    @staticmethod
    def reference(x: Tensor, w: Tensor) -> tuple[Tensor]:
        return (F.rms_norm(x, w.shape, w, EPS),)

    @staticmethod
    def compute(x: Term, w: Term) -> tuple[Term, ...]:
        return normalize.function(x, w, None, None, EPS, False, 0.0, torch.bfloat16)[:1]


class RmsNormBackward(Rows):
    matrices, rows, sums = ("x", "dy"), ("w",), ("dw",)

    @staticmethod
    def reference(x: Tensor, dy: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        scale = (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()
        unit, d_unit = x * scale, dy.float() * w
        dx = (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * scale
        return (dy * unit).sum(0).to(x.dtype), dx.to(x.dtype)

    @staticmethod
    def compute(x: Term, dy: Term, w: Term) -> tuple[Term, ...]:
        dx, dw, _ = normalize_backward.function(x, w, dy, None, EPS, False, 0.0)
        return dw, dx


class LayerNorm(Rows):
    rows = ("w", "b")

    @staticmethod
    def reference(x: Tensor, w: Tensor, b: Tensor) -> tuple[Tensor]:
        return (F.layer_norm(x, w.shape, w, b, EPS),)

    @staticmethod
    def compute(x: Term, w: Term, b: Term) -> tuple[Term, ...]:
        return normalize.function(x, w, b, None, EPS, True, 0.0, torch.bfloat16)[:1]


class LayerNormBackward(Rows):
    matrices, rows, sums = ("x", "dy"), ("w",), ("dw", "db")

    @staticmethod
    def reference(x: Tensor, dy: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dw, dx = RmsNormBackward.reference(x - x.float().mean(-1, keepdim=True), dy, w)
        return dw.to(x.dtype), dy.sum(0), (dx - dx.mean(-1, keepdim=True)).to(x.dtype)

    @staticmethod
    def compute(x: Term, dy: Term, w: Term) -> tuple[Term, ...]:
        dx, dw, db = normalize_backward.function(x, w, dy, None, EPS, True, 0.0)
        return dw, db, dx


class Softmax(Rows):
    @staticmethod
    def reference(x: Tensor) -> tuple[Tensor]:
        return (x.softmax(-1),)

    @staticmethod
    def compute(x: Term) -> tuple[Term, ...]:
        e = (x - x.amax(-1, keepdim=True)).exp()
        return (e / e.sum(-1, keepdim=True),)


class SoftmaxBackward(Rows):
    matrices = ("p", "dp")

    @staticmethod
    def reference(p: Tensor, dp: Tensor) -> tuple[Tensor]:
        return ((p * (dp - (p.float() * dp).sum(-1, keepdim=True))).to(p.dtype),)

    @staticmethod
    def compute(p: Term, dp: Term) -> tuple[Term, ...]:
        return (p * (dp - (p * dp).sum(-1, keepdim=True)),)
