"""The sets that time grouped GEMMs, as in a mixture of experts."""

import itertools
import random
import re

import torch

import kiln
from workloads import Round, Workload, empty, randn


class Grouped(Workload):
    """Reads "GROUPSxROWSxNxK even", where ROWS is the mean. "skewed" gives shares of 1, 1/2, 1/3, ..."""

    tolerance = 0.01

    def __init__(self, case: str) -> None:
        groups, rows, n, k = self.sizes = [int(size) for size in re.findall(r"\d+", case)]
        m = groups * rows
        shares = [1 / (1 + group) if "skewed" in case else 1 for group in range(groups)]
        random.Random(0).shuffle(shares)
        self.offsets = [round(m * part / sum(shares)) for part in itertools.accumulate(shares, initial=0.0)]
        self.dims = {"m": m}
        self.flops = 2 * m * n * k
        self.bytes = 2 * (m * k + groups * n * k + m * n)

        graph = kiln.Graph("experts")
        x = graph.input("x", "bf16", ["m", k])
        w = graph.input("w", "bf16", [groups, k, n], [n * k, 1, k])
        graph.output("y", graph.grouped_matmul(x, w, graph.input("offsets", "i32", [groups + 1])), "bf16")
        self.graphs = {"": graph}

    def make_round(self) -> Round:
        groups, rows, n, k = self.sizes
        x, w = randn(groups * rows, k), randn(groups, n, k, deviation=k**-0.5).mT
        offsets = x.new_tensor(self.offsets, dtype=torch.int32)
        ends = offsets[1:].clone()

        def expected() -> torch.Tensor:
            parts = x.tensor_split(self.offsets[1:-1])
            return torch.cat([part.float() @ weights.float() for part, weights in zip(parts, w, strict=True)])

        peers = {"torch._grouped_mm": lambda: torch._grouped_mm(x, w, ends)}
        return Round([x, w, offsets, empty(groups * rows, n)], peers, expected)
