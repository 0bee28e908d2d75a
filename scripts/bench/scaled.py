"""The sets that time GEMMs with scaled operands or quantised results."""

import math
from functools import partial

import torch
from torch import Tensor

import kiln
import kiln.torch
from gemm import Gemm
from workloads import Round, empty, randn

FP8 = torch.float8_e4m3fn
E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def widen(data: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """A matrix times its block scales, in f32."""
    for axis, extent in enumerate(block):
        scales = scales.float().repeat_interleave(extent, axis)
    return data.float() * scales[: data.shape[0], : data.shape[1]]


def column_major_scales(rows: int, columns: int, mean: float = 1) -> Tensor:
    return empty(columns, rows, dtype=torch.float32).uniform_(mean / 2, 3 * mean / 2).t()


class Fp8Gemm(Gemm):
    """One scale for each operand. Both sides add in f32 every so often: neither uses fast accumulation."""

    def __init__(self, case: str) -> None:
        super().__init__(case)
        m, n, k = self.sizes
        self.bytes = m * k + n * k + 2 * m * n

    def graph(self, constant: bool) -> kiln.Graph:
        _, n, k = self.sizes
        graph = kiln.Graph("scaled_linear")
        x = graph.input("x", "e4m3", ["m", k])
        w = graph.input("w", "e4m3", [k, n], [1, k], constant=constant)
        graph.output("y", graph.matmul(*self.dequantize(graph, x, w, constant)), "bf16")
        return graph

    def dequantize(
        self, graph: kiln.Graph, x: kiln.Value, w: kiln.Value, constant: bool
    ) -> tuple[kiln.Value, kiln.Value]:
        x_scale = graph.input("x_scale", "f32", [1, 1])
        w_scale = graph.input("w_scale", "f32", [1, 1], constant=constant)
        return graph.dequantize(x, x_scale), graph.dequantize(w, w_scale)

    def blocks(self) -> tuple[tuple[int, int], tuple[int, int]]:
        m, n, k = self.sizes
        return (m, k), (k, n)

    def make_round(self) -> Round:
        m, n, k = self.sizes
        x, w, y = randn(m, k).to(FP8), randn(n, k).to(FP8).t(), empty(m, n)
        x_block, w_block = self.blocks()
        x_scale = column_major_scales(math.ceil(m / x_block[0]), math.ceil(k / x_block[1]))
        w_scale = column_major_scales(math.ceil(k / w_block[0]), math.ceil(n / w_block[1]), k**-0.5)
        # cuBLASLt needs column-major scales, and is not charged for making them.
        return Round(
            [x, w, x_scale.contiguous(), w_scale, y],
            {"cublaslt": partial(torch._scaled_mm, x, w, x_scale, w_scale, out_dtype=y.dtype, out=y)},
            lambda: widen(x, x_scale, x_block) @ widen(w, w_scale, w_block),
        )


class BlockFp8Gemm(Fp8Gemm):
    """Blocks of 1x128 by 128x128, with row-major scales as `quantize` returns them."""

    def dequantize(
        self, graph: kiln.Graph, x: kiln.Value, w: kiln.Value, constant: bool
    ) -> tuple[kiln.Value, kiln.Value]:
        columns, blocks = (math.ceil(size / 128) for size in self.sizes[1:])
        x_scale = graph.input("x_scale", "f32", ["m", blocks])
        w_scale = graph.input("w_scale", "f32", [blocks, columns], [1, blocks], constant=constant)
        x_block, w_block = self.blocks()
        return graph.dequantize(x, x_scale, x_block), graph.dequantize(w, w_scale, w_block)

    def blocks(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (1, 128), (128, 128)


class Mxfp4Gemm(Gemm):
    """bf16 rows against MXFP4 weights. The peer is cuBLAS on the same weights in bf16."""

    def __init__(self, case: str) -> None:
        super().__init__(case)
        m, n, k = self.sizes
        self.bytes = 2 * m * k + n * k / 2 + n * k / 32 + 2 * m * n

    def graph(self, constant: bool) -> kiln.Graph:
        _, n, k = self.sizes
        graph = kiln.Graph("scaled_linear")
        x = graph.input("x", "bf16", ["m", k])
        w = graph.input("w", "e2m1", [k, n], [1, k], constant=constant)
        scales = graph.input("w_scale", "e8m0", [k // 32, n], [1, k // 32], constant=constant)
        graph.output("y", graph.matmul(x, graph.dequantize(w, scales, [32, 1])), "bf16")
        return graph

    def make_round(self) -> Round:
        _, n, k = self.sizes
        plain = super().make_round()
        x, wide, y = plain.tensors
        codes = empty(n, k, dtype=torch.uint8).random_(16)
        exponents = empty(n, k // 32, dtype=torch.uint8).random_(118, 122)
        values = wide.new_tensor([sign * value for sign in (1, -1) for value in E2M1_VALUES])
        wide.copy_(widen(values[codes.int()], torch.exp2(exponents - 127.0), (1, 32)).t())
        packed = codes[:, 0::2] | codes[:, 1::2] << 4
        return Round([x, packed.t(), exponents.t(), y], plain.peers, plain.expected)


class Fp8WeightsGemm(Gemm):
    """bf16 rows against FP8 weights in blocks of 128x128. The peer is cuBLAS on the same weights in bf16."""

    block = (128, 128)

    def __init__(self, case: str) -> None:
        super().__init__(case)
        m, n, k = self.sizes
        self.bytes = 2 * m * k + n * k + 2 * m * n

    def graph(self, constant: bool) -> kiln.Graph:
        _, n, k = self.sizes
        graph = kiln.Graph("scaled_linear")
        x = graph.input("x", "bf16", ["m", k])
        w = graph.input("w", "e4m3", [k, n], [1, k], constant=constant)
        scales = graph.input("w_scale", "f32", [k // 128, n // 128], [1, k // 128], constant=constant)
        graph.output("y", graph.matmul(x, graph.dequantize(w, scales, self.block)), "bf16")
        return graph

    def make_round(self) -> Round:
        _, n, k = self.sizes
        plain = super().make_round()
        x, wide, y = plain.tensors
        w, scales = randn(n, k).to(FP8).t(), column_major_scales(k // 128, n // 128, k**-0.5)
        wide.copy_(widen(w, scales, self.block))
        return Round([x, w, scales, y], plain.peers, lambda: x.float() @ widen(w, scales, self.block))


class DualQuantize(Gemm):
    """MXFP8 results by row and by column. The peer is Kiln's bf16 GEMM, and then a plan for each."""

    tolerance = 0.07  # half a step of e4m3 is 1/16
    blocks = (("by_row", (1, 32)), ("by_column", (32, 1)))

    def graph(self, constant: bool) -> kiln.Graph:
        _, n, k = self.sizes
        graph = kiln.Graph("dual_quantize")
        x = graph.input("x", "bf16", ["m", k])
        gemm = graph.matmul(x, graph.input("w", "bf16", [k, n], [1, k], constant=constant))
        for name, block in self.blocks:
            self.quantize(graph, gemm, name, block)
        return graph

    @staticmethod
    def quantize(graph: kiln.Graph, value: kiln.Value, name: str, block: tuple[int, int]) -> None:
        data, scales = graph.quantize(value, block, "e4m3", "e8m0")
        graph.output(f"{name}_scale", scales, "e8m0")
        graph.output(name, data, "e4m3")

    def make_round(self) -> Round:
        m, n, _ = self.sizes
        plain = super().make_round()
        x, w, y = plain.tensors
        session = kiln.torch.session()
        steps = [partial(session.plan(Gemm.graph(self, False)).execute, [x, w, y])]
        results = []
        for name, block in self.blocks:
            graph = kiln.Graph("quantize")
            self.quantize(graph, graph.input("y", "bf16", ["m", n]), name, block)
            results += [
                empty(m // block[0], n // block[1], dtype=torch.float8_e8m0fnu),
                empty(m, n, dtype=FP8),
            ]
            steps.append(partial(session.plan(graph).execute, [y, *results[-2:]]))

        def decode() -> Tensor:
            parts = zip(results[1::2], results[0::2], self.blocks, strict=True)
            return torch.stack([widen(data, scales, block) for data, scales, (_, block) in parts])

        peers = {"kiln separate": lambda: [step() for step in steps]}
        return Round([x, w, *results], peers, plain.expected, decode)
