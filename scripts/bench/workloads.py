"""What the sets of cases share. A new set is a Workload, a line in sets.py and rows in cases.csv."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

import kiln


@dataclass
class Round:
    """One of the sets of tensors that a measurement rotates through."""

    tensors: list[Tensor]  # in binding order; the last is the result
    peers: Mapping[str, Callable[[], object]]
    expected: Callable[[], Tensor]
    decode: Callable[[], Tensor] | None = None  # the values of quantised results


class Workload:
    graphs: dict[str, kiln.Graph]  # "" is the plain one, and others name what they add
    dims: dict[str, int]
    flops: float
    bytes: float
    flops_rate = 800e12  # roughly, for the length of a replay
    engine = ""  # takes the place of the rule's first choice, with the best plan that the rule gives it
    few_rows = False  # whether the gain from PDL is timed too
    tolerance = 0.03  # of measure.largest_error

    def make_round(self) -> Round:
        raise NotImplementedError


def randn(*shape: int, deviation: float = 1) -> Tensor:
    return empty(*shape).normal_(std=deviation)


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=dtype)
