"""Learns what a model asks of Kiln by running it on meta tensors, and compiles that."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, PreTrainedModel, StaticCache

from ..._native import Graph, WarmResult
from .._host import host
from . import _mask, _parts
from ._patching import patch_modules
from ._recognition import counts_positions

# A tensor's layout, and so its plan, can differ where an axis has length 1.
BATCHES, PROMPT, TURNS = (1, 2), 24, (1, 8)


def warm_model(
    model: nn.Module, gpu: str | None, max_tokens: int, max_batch: int, training: bool
) -> WarmResult:
    session = host.warming_session(gpu or "")
    graphs = _record(_meta_copy(model), training, host.has_wgmma(session))
    config = model.config.get_text_config()
    # A token has a row for each of its experts, and in the norms of queries and keys, for each head.
    rows = {
        "grouped": _experts_for_each_token(config),
        "normalize": getattr(config, "num_attention_heads", 1),
    }
    rows |= {"gate": rows["grouped"]}
    for graph in graphs:
        most = dict.fromkeys(
            ("m", "tokens", "queries", "keys"), max_tokens * rows.get(graph.name.split("_")[0], 1)
        )
        # Where offsets cannot be read, each token may start a sequence.
        most |= {
            "batch": max_batch,
            "bounds": max(max_batch, max_tokens if training else 0) + 1,
            "key_tokens": max_tokens * max_batch,
        }
        for symbol in most.keys() & graph.symbols:
            graph.set_dims(symbol, _one_in_each_bucket(most[symbol]))
    return session.warm(graphs)


def _experts_for_each_token(config: Any) -> int:
    counts = [
        value
        for name, value in config.to_dict().items()
        if "per_tok" in name or "top_k" in name or "topk" in name
    ]
    return max([1, *(count for count in counts if isinstance(count, int))])


def _one_in_each_bucket(most: int) -> list[int]:
    """Buckets end at powers of two, or halfway between two."""
    ends = {factor << shift for factor in (1, 3) for shift in range(most.bit_length())}
    return sorted({end for end in ends if end < most} | {most})


def _meta_copy(model: nn.Module) -> Any:
    if not hasattr(model, "config") or not hasattr(model, "get_input_embeddings"):
        raise TypeError(f"model: expected a language model of transformers, not {type(model).__name__}")
    shapes: dict[int, Any] = {}
    for x in chain(model.parameters(), model.buffers()):
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        shapes[id(x)] = nn.Parameter(meta, x.requires_grad) if isinstance(x, nn.Parameter) else meta
    result = copy.deepcopy(model, shapes)
    patch_modules(result, strict=False)
    return result


class _AssumeFalse(TorchFunctionMode):
    """A meta tensor has no values for a model to branch on."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return False if func is Tensor.__bool__ and args[0].is_meta else func(*args, **kwargs or {})


def _record(model: Any, training: bool, has_wgmma: bool) -> list[Graph]:
    _parts.meta_has_wgmma = has_wgmma
    host.start_recording()
    try:
        with _AssumeFalse(), torch.inference_mode(False):
            for batch in BATCHES:
                with torch.no_grad():
                    _infer(model.eval(), batch)
                if training:
                    with torch.enable_grad():
                        _train(model.train(), batch)
    finally:
        graphs = host.stop_recording()
        _mask.meta_is_left_padded, _parts.meta_has_wgmma = False, True
    if not graphs:
        raise ValueError(
            "model: none of its calls would run on Kiln; it must be in f16 or bf16, or under autocast"
        )
    return graphs


def _inputs(model: Any, batch: int, length: int, seen: int = 0) -> Iterator[dict[str, Tensor]]:
    """Without a mask, packed, with padding on the left, and with padding anywhere."""
    ids = torch.zeros(batch, length, dtype=torch.long, device="meta")
    yield {"input_ids": ids}
    # Other models count as packed already, since their positions cannot be read.
    if any(isinstance(each, PreTrainedModel) and counts_positions(each) for each in model.modules()):
        yield {"input_ids": ids, "position_ids": ids}
    for _mask.meta_is_left_padded in (True, False):
        yield {"input_ids": ids, "attention_mask": ids.new_ones(batch, seen + length)}


def _infer(model: Any, batch: int) -> None:
    for arguments in _inputs(model, batch, PROMPT):
        model(**arguments)
    if not model.can_generate():
        return
    for cache in (DynamicCache(config=model.config), StaticCache(config=model.config, max_cache_len=128)):
        seen = 0
        for length in (PROMPT, *TURNS):
            for arguments in _inputs(model, batch, length, seen):
                after = copy.deepcopy(cache)
                model(**arguments, past_key_values=after, use_cache=True)
            cache, seen = after, seen + length


def _train(model: Any, batch: int) -> None:
    for arguments in _inputs(model, batch, PROMPT):
        for use_cache in (False, True) if model.can_generate() else (None,):
            options = {} if use_cache is None else {"use_cache": use_cache, "labels": arguments["input_ids"]}
            model(**arguments, **options)[0].sum().backward()
