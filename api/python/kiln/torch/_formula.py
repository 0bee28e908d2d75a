"""Runs a function that is written with a tensor's operators as one of Kiln's graphs."""

import inspect
from collections.abc import Callable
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
    def method(self: "Term", dim: int, keepdim: bool = False) -> "Term":
        return Term(self.graph, self.graph.reduce(self.value, kind, [dim], keepdims=keepdim))  # type: ignore[arg-type]

    return method


class Term:
    """A value of a graph. Its methods are named as a tensor's, so that a formula also runs on PyTorch."""

    def __init__(self, graph: Graph, value: Value) -> None:
        self.graph, self.value = graph, value

    def apply(self, op: str, *operands: "Term | float") -> "Term":
        values = [x.value if isinstance(x, Term) else self.graph.constant(x) for x in operands]
        return Term(self.graph, self.graph.pointwise(op, values))

    def to(self, dtype: object) -> "Term":
        return Term(self.graph, self.graph.cast(self.value, dtype))

    def where(self, condition: "Term", other: "Term | float") -> "Term":
        return self.apply("select", condition, self, other)

    __add__, __radd__ = _pointwise("add"), _pointwise("add", True)
    __sub__, __rsub__ = _pointwise("sub"), _pointwise("sub", True)
    __mul__, __rmul__ = _pointwise("mul"), _pointwise("mul", True)
    __truediv__, __rtruediv__ = _pointwise("div"), _pointwise("div", True)
    eq, exp, log, rsqrt, sigmoid, tanh = map(_pointwise, ("eq", "exp", "log", "rsqrt", "sigmoid", "tanh"))
    sum, mean, amax = map(_reduction, ("sum", "mean", "max"))


def columns(like: Any, count: int) -> Any:
    """The integers from 0 to `count`, as a term or a tensor, whichever `like` is."""
    if isinstance(like, Term):
        return Term(like.graph, like.graph.iota([count], 0))
    return torch.arange(count, device=like.device)


class Formula:
    """A function of tensors, and then of constants, which returns a tuple.

    `inputs` and `outputs` give each tensor's axes: "mn n" is a matrix and a row. The axis n has the length of
    the first tensor's last, and is part of the plan. An axis 1 has that length, and any other is a symbol.
    Tensors with the same prefix, as in "q:mn", have the same strides.
    """

    def __init__(self, function: Callable[..., tuple[Any, ...]], inputs: str, outputs: str) -> None:
        self.function, self.name = function, function.__name__.lstrip("_")
        self.inputs = dict(zip(inspect.signature(function).parameters, inputs.split(), strict=False))
        self.outputs = {f"out{i}": axes for i, axes in enumerate(outputs.split())}

    def launch(self, tensors: tuple[Tensor | None, ...], *constants: object) -> None:
        """`tensors` has the inputs and then fresh outputs, with None for those that are left out."""
        assert tensors[0] is not None
        width = tensors[0].shape[-1]
        key = f"{self.name}{width}{constants}"
        host.run_formula(key, tensors, lambda forms: self._graph(forms, width, constants))

    def _graph(self, forms: list[Form | None], width: int, constants: tuple[object, ...]) -> Graph:
        graph = Graph(self.name)

        def declare(name: str, spec: str, form: Form, result: Term | None = None) -> Term:
            owner, _, axes = spec.rpartition(":")
            strides: list[int | str] = [f"{owner or name}_stride{axis}" for axis in range(len(axes))]
            if form.unit_axis >= 0:
                strides[form.unit_axis] = 1
            if result is not None:
                graph.output(name, result.value, form.dtype, strides, align=form.align)
                return result
            shape: list[int | str] = [width if axis == "n" else 1 if axis == "1" else axis for axis in axes]
            return Term(graph, graph.input(name, form.dtype, shape, strides, align=form.align))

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
