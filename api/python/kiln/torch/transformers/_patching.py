"""Goes through a model's modules to patch them, to undo that, and to say what came of it."""

import copy
import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.pytorch_utils import Conv1D

from .._report import Entry
from . import _layers, _mask, _recognition, _self_attention
from ._attention import StockAttention
from ._parts import Part, apply_patch, has_accelerate_hook, remove_patch

# The fast kernels need rows that are multiples of 16 bytes. A thinner layer's time is all launch.
ROW_MULTIPLE, LEAST_SIZE = 8, 32


def patch_modules(model: nn.Module, strict: bool) -> None:
    unpatch_modules(model)
    refusals = _attention_refusals(model)
    for owner, reason in refusals.values():
        if strict and reason:
            raise NotImplementedError(f"model: the attention of {owner} would run on PyTorch: {reason}")

    for module in model.modules():
        if found := _recognize(module):
            patch, part = found
            if "forward" in vars(module) and not has_accelerate_hook(module) and part.name != "attention":
                part.refusal = "its forward has been replaced"
            if part.name == "attention":
                part.refusal = refusals.get(id(module.config), ("", "it belongs to no whole model here"))[1]
            if patch is not None and not part.refusal:
                apply_patch(module, patch)
            part.strict = strict
            vars(module)["_kiln"] = part
        elif _has_causal_loss(module):
            vars(module)["_kiln"] = Part("loss", strict)
            vars(module)["_loss_function"] = _layers.CausalLoss(module._kiln)
        if isinstance(module, PreTrainedModel) and _recognition.counts_positions(module):
            module.register_forward_pre_hook(_mask.declare_unpadded, with_kwargs=True)
    _switch_attention(model, {key for key, (_, reason) in refusals.items() if not reason})


def unpatch_modules(model: nn.Module) -> None:
    for module in model.modules():
        remove_patch(module)
        vars(module).pop("_kiln", None)
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _mask.declare_unpadded]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
        if isinstance(vars(module).get("_loss_function"), _layers.CausalLoss):
            del vars(module)["_loss_function"]
        stock = vars(module).pop("_kiln_stock_attention", None)
        if stock is not None and module.config._attn_implementation == "kiln":
            module.config._attn_implementation_internal = stock


def describe_modules(model: nn.Module) -> Iterator[Entry]:
    for name, module in model.named_modules():
        part = vars(module).get("_kiln")
        if part is None:
            if any(True for _ in module.parameters(recurse=False)):
                yield Entry(name, type(module).__name__, False, "Kiln has nothing that computes the same")
            continue
        refusal = part.refusal
        if part.name == "attention" and not refusal and module.config._attn_implementation != "kiln":
            refusal = f"its implementation is now {module.config._attn_implementation}"
        yield Entry(name, part.name, not refusal, refusal or "; ".join(part.fallbacks))
    for owner, reason in _attention_refusals(model).values():
        if "AttentionInterface" in reason:
            yield Entry(owner, "attention", False, reason)


def _recognize(module: Any) -> tuple[type | None, Part] | None:
    forward = type(module).forward
    if forward is nn.Linear.forward or forward is Conv1D.forward:
        sizes = (
            (module.in_features, module.out_features)
            if forward is nn.Linear.forward
            else (module.nx, module.nf)
        )
        is_fast = all(size % ROW_MULTIPLE == 0 and size >= LEAST_SIZE for size in sizes)
        refusal = (
            ""
            if is_fast
            else f"PyTorch is faster unless both sizes are multiples of {ROW_MULTIPLE}, from {LEAST_SIZE} up"
        )
        return _layers.Linear, Part(
            "linear", refusal=refusal, details="transposed" if forward is Conv1D.forward else None
        )
    if stock := StockAttention.of(module):
        rotary = forward.__globals__.get(_self_attention.ROTARY)
        if _self_attention.ROTARY in forward.__code__.co_names and _is_half_rotation(rotary):
            stock = stock._replace(
                rotary=rotary, stock_class=type(module), joins_projections=_projects(module)
            )
            return _self_attention.RotaryAttention, Part("attention", details=stock)
        return None, Part("attention", details=stock)
    for name, patch, recognize in (
        ("norm", _layers.Norm, _recognition.norm),
        ("gated MLP", _layers.GatedMlp, _recognition.gated_mlp),
        ("residuals", _layers.DecoderLayer, _recognition.decoder_layer),
        ("rotary tables", _self_attention.RotaryEmbedding, _recognition.is_rotary_embedding),
        ("experts", _layers.Experts, _recognition.experts_activation),
    ):
        if details := recognize(module):
            return patch, Part(name, details=details)
    return None


_is_half_rotation = cache(_recognition.is_half_rotation)


def _projects(attention: nn.Module) -> bool:
    """Whether it makes q, k and v by calling three linear layers."""
    classes = [type(attention._modules.get(name)) for name in _self_attention.PROJECTIONS]
    is_linear = all(getattr(each, "forward", None) is nn.Linear.forward for each in classes)
    return is_linear and _recognition.only_calls(type(attention).forward, _self_attention.PROJECTIONS)


def _has_causal_loss(module: nn.Module) -> bool:
    is_stock = isinstance(module, PreTrainedModel) and "_loss_function" not in vars(module)
    return is_stock and LOSS_MAPPING.get(getattr(module, "loss_type", None)) is ForCausalLMLoss


def _attention_refusals(model: nn.Module) -> dict[int, tuple[str, str]]:
    """For the id of each config: its model's class, and why its attention must stay, or ""."""
    refusals: dict[int, tuple[str, str]] = {}
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not refusals.get(id(module.config), ("", ""))[1]:
            refusals[id(module.config)] = (type(module).__name__, _why_attention_stays(module.__class__))
    return refusals


@cache
def _why_attention_stays(model: Any) -> str:
    if not model._can_set_attn_implementation():
        return "it does not use transformers' AttentionInterface"
    if not (model._supports_sdpa or model._supports_flash_attn):
        return "the model supports only its own attention"
    source = inspect.getsource(sys.modules[model.__module__])
    if re.search(r'\._attn_implementation (==|!=|in|not in) .*"sdpa"', source):
        return "the model's code depends on the name of its attention"
    # Under "sdpa" such a model may be given no mask to start from, which Kiln's attention cannot mimic.
    if re.search(
        r"attention_interface\([^)]*attention_mask=(?!None|attention_mask|mask\b|causal_mask)", source
    ):
        return "the model makes its own mask"
    return ""


def _switch_attention(model: nn.Module, moved: set[int]) -> None:
    """Another model may share the configs, so this one gets copies."""
    held = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]
    copies = copy.deepcopy([config for _, _, config in held]) if moved else []
    for (module, name, config), own in zip(held, copies, strict=False):
        vars(module)[name] = own
        if name == "config" and id(config) in moved:
            vars(module)["_kiln_stock_attention"] = config._attn_implementation
            own._attn_implementation_internal = "kiln"
