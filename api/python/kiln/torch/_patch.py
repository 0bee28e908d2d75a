"""Patching and warming a model of Hugging Face transformers, which is imported only on use."""

from typing import TypeVar

from torch import nn

from .._native import WarmResult
from ._report import Report

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, strict: bool = False) -> Model:
    """Moves a model's layers to Kiln, in place, and returns it. The state dict does not change.

    A call that Kiln cannot serve, or would serve slower, goes to the code that it went to before. With
    `strict` it raises NotImplementedError instead.
    """
    _check(model)
    from .transformers._patching import patch_modules

    patch_modules(model, strict)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place, and returns the model."""
    _check(model)
    from .transformers._patching import unpatch_modules

    unpatch_modules(model)
    return model


def report(model: nn.Module) -> Report:
    """Says which parts of a model run on Kiln, which do not, and why. It prints as a table."""
    _check(model)
    from .transformers._patching import describe_modules

    return Report(describe_modules(model))


def warm(
    model: nn.Module,
    gpu: str | None = None,
    max_tokens: int = 8192,
    max_batch: int = 64,
    training: bool = False,
) -> WarmResult:
    """Compiles what the patched model will ask for into the session's cache. It needs no GPU and no weights.

    That covers up to `max_batch` sequences, padded or not, and `max_tokens` in a step and in a sequence.
    The model may be on any device, "meta" included, and is not changed. Call it under any autocast in use.
    """
    _check(model)
    for name, value in (("max_tokens", max_tokens), ("max_batch", max_batch)):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name}: expected a positive integer, not {value!r}")
    from .transformers._warming import warm_model

    return warm_model(model, gpu, max_tokens, max_batch, training)


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, not {type(model).__name__}")
