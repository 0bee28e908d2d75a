"""Runs a function that is written with a tensor's operators as one of Kiln's graphs."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._native import Form, Graph, Value
from ._host import host


def _pointwise(op: str, reflected: bool = False) -> Callable[..., "Term"]:
    def method(self: "Term", *others: "Term | float") -> "Term":
        return self.apply(op, *others, self) if reflected else self.apply(op, self, *others)

    return method


def _reduction(kind: str) -> Callable[..., "Term"]:
    def method(self: "Term", dim: int | tuple[int, ...], keepdim: bool = False) -> "Term":
        axes = [dim] if isinstance(dim, int) else dim
        return Term(self.graph, self.graph.reduce(self.value, kind, axes, keepdims=keepdim))  # type: ignore[arg-type]

    return method


class Term:
    """A value of a graph. Its methods are named as a tensor's, so that a formula also runs on PyTorch."""

    def __init__(self, graph: Graph, value: Value, shape: Sequence[int | str] = ()) -> None:
        """Only an input knows its shape."""
        self.graph, self.value, self.shape = graph, value, shape

    def apply(self, op: str, *operands: "Term | float") -> "Term":
        values = [x.value if isinstance(x, Term) else self.graph.constant(x) for x in operands]
        return Term(self.graph, self.graph.pointwise(op, values))

    def to(self, dtype: object) -> "Term":
        return Term(self.graph, self.graph.cast(self.value, dtype))

    def where(self, condition: "Term", other: "Term | float") -> "Term":
        return self.apply("select", condition, self, other)

    def t(self) -> "Term":
        return Term(self.graph, self.graph.transpose(self.value, [1, 0]))

    def __matmul__(self, other: "Term") -> "Term":
        return Term(self.graph, self.graph.matmul(self.value, other.value))

    def __getitem__(self, index: "Term | tuple[Any, slice]") -> "Term":
        """`x[indices]` or `x[..., start:stop:step]`."""
        if isinstance(index, Term):
            return Term(self.graph, self.graph.gather(self.value, index.value, 0))
        return Term(self.graph, self.graph.slice(self.value, -1, *index[1].indices(sys.maxsize)))

    def narrow(self, dim: int, start: int, length: int) -> "Term":
        return Term(self.graph, self.graph.slice(self.value, dim, start, start + length))

    def index_copy(self, dim: int, index: "Term", source: "Term") -> "Term":
        return Term(self.graph, self.graph.scatter(self.value, index.value, source.value, dim))

    def index_put(self, indices: tuple["Term"], values: "Term") -> "Term":
        return self.index_copy(0, indices[0], values)

    __add__, __radd__ = _pointwise("add"), _pointwise("add", True)
    __sub__, __rsub__ = _pointwise("sub"), _pointwise("sub", True)
    __mul__, __rmul__ = _pointwise("mul"), _pointwise("mul", True)
    __truediv__, __rtruediv__ = _pointwise("div"), _pointwise("div", True)
    __lt__, __ge__, __and__, eq = map(_pointwise, ("lt", "ge", "and", "eq"))
    exp, log, rsqrt, sigmoid, tanh = map(_pointwise, ("exp", "log", "rsqrt", "sigmoid", "tanh"))
    sin, cos, floor = map(_pointwise, ("sin", "cos", "floor"))
    sum, mean, amax = map(_reduction, ("sum", "mean", "max"))


# These give a term or a tensor, whichever they are given.


def columns(like: Any, count: Any) -> Any:
    """The integers from 0 to `count`."""
    if isinstance(like, Term):
        return Term(like.graph, like.graph.iota([count], 0))
    return torch.arange(count, device=like.device)


def rows(like: Any, count: Any) -> Any:
    """The same as a column."""
    if isinstance(like, Term):
        return Term(like.graph, like.graph.iota([count, 1], 0))
    return columns(like, count)[:, None]


def cat(parts: Sequence[Any], dim: int) -> Any:
    if isinstance(parts[0], Term):
        return Term(parts[0].graph, parts[0].graph.concat([part.value for part in parts], dim))
    return torch.cat(list(parts), dim)


def as_words(integers: Tensor) -> tuple[Tensor, Tensor]:
    """Graphs have no int64, so they take its low and high words, each with a last axis of 1."""
    low, high = integers.long().unsqueeze(-1).view(torch.int32).chunk(2, -1)
    return low, high


class Formula:
    """A function of tensors, and then of constants, which returns a tuple.

    `inputs` and `outputs` give each tensor's axes: "mN N" is a matrix and a row. A capital's length is part
    of the plan, an axis 1 has that length, and any other is a symbol. Tensors with the same prefix, as in
    "q:mN", have the same strides. The output "=x" overwrites the input x, which is then passed twice. Where a
    tensor has more axes than it should, the leading ones are joined.
    """

    def __init__(self, function: Callable[..., tuple[Any, ...]], inputs: str, outputs: str) -> None:
        self.function, self.name = function, function.__name__.lstrip("_")
        self.key = f"{self.name} {inputs}"
        self.inputs = dict(zip(inspect.signature(function).parameters, inputs.split(), strict=False))
        self.outputs = {f"out{i}": axes for i, axes in enumerate(outputs.split())}
        specs = [self.inputs[spec[1:]] if spec[0] == "=" else spec for spec in f"{inputs} {outputs}".split()]
        all_axes = [spec.rpartition(":")[2] for spec in specs]
        self.ranks = bytes(map(len, all_axes))
        self.variants: dict[tuple[object, ...], tuple[str, Callable[..., Graph]]] = {}
        # The first input and axis that has each capital.
        self.fixed: dict[str, tuple[int, int]] = {}
        for index, axes in enumerate(all_axes[: len(self.inputs)]):
            for axis, letter in enumerate(axes):
                if letter.isupper():
                    self.fixed.setdefault(letter, (index, axis - len(axes)))

    def launch(self, tensors: tuple[Any, ...], *constants: object) -> None:
        """`tensors` has the inputs and then fresh outputs, with None for those that are left out."""
        lengths = [tensors[index].size(axis) for index, axis in self.fixed.values()]
        variant = (*lengths, *constants)
        if variant not in self.variants:
            self.variants[variant] = f"{self.key}{variant}", partial(self._graph, lengths, constants)
        key, build = self.variants[variant]
        host.run_formula(key, tensors, self.ranks, build)

    def _graph(self, lengths: list[int], constants: tuple[object, ...], forms: list[Form | None]) -> Graph:
        graph = Graph(self.name)
        sizes = dict(zip(self.fixed, lengths, strict=True)) | {"1": 1}

        def declare(name: str, spec: str, form: Form, result: Term | None = None) -> Term:
            owner, _, axes = spec.rpartition(":")
            if result is not None and spec.startswith("="):
                graph.output(name, result.value, form.dtype, alias=spec[1:])
                return result
            strides: list[int | str] = [f"{owner or name}_stride{axis}" for axis in range(len(axes))]
            if form.unit_axis >= 0:
                strides[form.unit_axis] = 1
            if result is not None:
                graph.output(name, result.value, form.dtype, strides, align=form.align)
                return result
            shape = [sizes.get(axis, axis) for axis in axes]
            return Term(graph, graph.input(name, form.dtype, shape, strides, align=form.align), shape)

        terms = [
            form and declare(*each, form) for each, form in zip(self.inputs.items(), forms, strict=False)
        ]
        results = self.function(*terms, *constants)
        for (name, spec), form, result in zip(
            self.outputs.items(), forms[len(terms) :], results, strict=True
        ):
            if form:
                declare(name, spec, form, result)
        return graph


def formula(inputs: str, outputs: str) -> Callable[[Callable[..., tuple[Any, ...]]], Formula]:
    return lambda function: Formula(function, inputs, outputs)
