"""Defines an op once for eager calls, autograd, torch.func and the tracers."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from ._host import host


def refuse_backward(what: str) -> NoReturn:
    raise NotImplementedError(
        f"kiln.torch: {what} has no backward pass; call it under torch.no_grad(), or detach its inputs"
    )


def define_op(
    name: str,
    allocate: Callable[..., Any],
    backward: Callable[..., Any],
    save: Callable[[Any, tuple[Any, ...], Any], None] = lambda ctx, inputs, output: None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a launch, whose annotations are the schema of the custom op kiln::`name`.

    `allocate` takes the launch's arguments and returns its results, unfilled. `save` and `backward` are a
    `torch.autograd.Function`'s `setup_context` and `backward`. Plain tensors skip the dispatcher, which costs
    the host more than a launch does.
    """

    def define(launch: Callable[..., Any]) -> Callable[..., Any]:
        op = torch.library.custom_op(f"kiln::{name}", launch, mutates_args=())
        op.register_fake(allocate)
        op.register_autograd(
            lambda ctx, first, *rest: backward(ctx, *(first if isinstance(first, list) else (first, *rest))),
            setup_context=lambda ctx, inputs, output: save(ctx, inputs, output),
        )

        def forward(ctx: Any, *arguments: Any) -> Any:
            results = _as_tuple(launch(*arguments))
            save(ctx, arguments, results)
            return results

        # torch.func needs the form with `setup_context`, each call of which inspects a signature.
        routes = (op, recorder(name, forward, backward), launch)
        transformed = _function(
            name, forward=lambda *arguments: _as_tuple(op(*arguments)), setup_context=save, backward=backward
        )

        def call(*arguments: Any) -> Any:
            if is_dynamo_compiling():
                return op(*arguments)
            if torch._C._are_functorch_transforms_active():
                return transformed.apply(*arguments)
            return routes[host.route(arguments)](*arguments)

        return call

    return define


def recorder(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """An autograd.Function's `apply` for plain tensors, without its checks for torch.func."""
    function = _function(name, forward=forward, backward=backward)
    return super(torch.autograd.Function, function).apply


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(f"kiln_{name}", (torch.autograd.Function,), {**members, "generate_vmap_rule": True})


def _as_tuple(results: Any) -> Any:
    return tuple(results) if isinstance(results, list) else results
