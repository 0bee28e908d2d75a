"""The set that times layers of Llama-3.1-8B in transformers, patched against stock."""

import copy
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kiln.torch
from results import RULE
from workloads import Workload, randn

CONFIG = Path(__file__).parents[2] / "examples" / "models" / "Llama-3.1-8B.json"
LAYERS = 8
STOCK = "stock"


class Llama(Workload):
    """Reads "bBATCH qTOKENS sCONTEXT". With fewer tokens than context, the others are in a static cache."""

    tolerance = 0.25  # both sides round to bf16 throughout

    def __init__(self, case: str) -> None:
        import transformers  # no other set needs it

        self.batch, self.tokens, self.context = (int(size) for size in re.findall(r"\d+", case))
        # The embedding and the head are left out.
        changes = {"num_hidden_layers": LAYERS, "vocab_size": 8, "bos_token_id": None, "eos_token_id": None}
        self.config = config = transformers.LlamaConfig(**json.loads(CONFIG.read_bytes()) | changes)
        self.make_model = partial(transformers.LlamaModel._from_config, config, dtype=torch.bfloat16)
        self.make_cache = partial(transformers.StaticCache, config, max_cache_len=self.context)
        # While it is captured, the stock model builds a mask and repeats its keys for it. These cases need
        # neither, and an implementation that has no mask function does neither.
        transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])

        width, kv_width = config.hidden_size, config.num_key_value_heads * config.head_dim
        weights = width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
        keys_seen = self.context - (self.tokens - 1) / 2
        self.flops = LAYERS * self.batch * self.tokens * (2 * weights + 4 * width * keys_seen)
        self.bytes = 2 * LAYERS * (weights + 2 * self.batch * self.context * kv_width)
        self.graphs = {}

    def make_sides(self) -> dict[str, Callable[[], Tensor]]:
        """The weights alone are many times L2, so there is no need to rotate them."""
        with torch.device("cuda"):
            stock = self.make_model().eval().requires_grad_(False)
        unmasked = copy.deepcopy(stock)
        unmasked.set_attn_implementation("unmasked")
        models = {STOCK: stock, "stock, no mask": unmasked, RULE: kiln.torch.patch(copy.deepcopy(stock))}

        x = randn(self.batch, self.tokens, self.config.hidden_size)
        past = self.context - self.tokens
        cache = self.make_cache() if past else None
        for layer in cache.layers if cache is not None else []:
            shape = (self.batch, self.config.num_key_value_heads, past, self.config.head_dim)
            layer.update(randn(*shape), randn(*shape))

        def step(model: Any) -> Tensor:
            if cache is not None:
                torch._foreach_clamp_max_([layer.cumulative_length for layer in cache.layers], past)
            return model(inputs_embeds=x, past_key_values=cache, use_cache=True).last_hidden_state

        return {side: partial(step, model) for side, model in models.items()}
