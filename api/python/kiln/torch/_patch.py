"""Patches a model of Hugging Face transformers, which is imported only on use."""

from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Moves a transformers model's linear layers, gated MLPs and attention to Kiln, in place, and returns it.

    The state dict does not change. What Kiln's attention cannot express raises NotImplementedError.
    """
    from transformers import PreTrainedModel

    from .transformers._layers import patch_layers

    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, not {type(model).__name__}")
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for part in parts:
        # transformers would only log this, and keep the model's own attention.
        if not part._can_set_attn_implementation():
            raise NotImplementedError(
                f"model: {type(part).__name__} does not use transformers' AttentionInterface; "
                "patch its layers one by one to move only their products to Kiln"
            )
    for part in parts:
        part.set_attn_implementation("kiln")
    patch_layers(model)
    return model
