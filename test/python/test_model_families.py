"""Each model type that `kiln warm --model` knows, against the modules that transformers builds."""

import json
import re

import pytest
from checkout import ROOT, run_kiln
from small_models import transformers
from tensors import torch

FAMILIES = re.findall(r'^    \{"(\w+)",', (ROOT / "api/model/families.cpp").read_text(), re.MULTILINE)
# No default of transformers can be guessed for these, so a config must give them.
REQUIRED = (
    "model_type hidden_size n_embd num_attention_heads n_head intermediate_size vocab_size "
    "num_experts_per_tok qk_nope_head_dim qk_rope_head_dim v_head_dim num_hidden_layers n_layer"
)
# What the defaults leave out or do not divide.
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "ministral": {"head_dim": 128},
    "glm4_moe": {"head_dim": 128},
}


def warmed(path, settings):
    """The weights as (groups, n, k, has a bias), and attention as (heads, head size, scale)."""
    path.write_text(json.dumps(settings))
    listed = run_kiln("warm", "--model", path, "--max-tokens", "2", "--dry-run", "--json")
    weights, attention, windows = set(), set(), set()
    for graph in json.loads(listed)["graphs"]:
        inputs = graph["inputs"]
        if "w" in inputs:
            *groups, k, n = inputs["w"]["shape"]
            weights.add((*groups, n * (2 if "w_up" in inputs else 1), k, "bias" in inputs))
        elif "q" in inputs:
            heads, size = inputs["q"]["shape"][2:]
            attention.add((heads, size, round(graph["ops"][0].get("scale", size**-0.5), 4)))
            windows.add(graph["ops"][0].get("window", [-1])[0] + 1)
    return weights, attention, windows


def built(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    weights, scales, windows = set(), set(), set()
    for name, module in model.named_modules():
        has_bias = any(
            "bias" in each and "correction" not in each for each, _ in module.named_parameters(recurse=False)
        )
        for key, weight in module.named_parameters(recurse=False):
            if weight.dim() < 2 or "bias" in key or isinstance(module, torch.nn.Embedding):
                continue
            *groups, n, k = weight.shape
            is_transposed = type(module).__name__ in ("Conv1D", "Llama4TextExperts", "GptOssExperts")
            n, k = (k, n) if is_transposed else (n, k)
            # A stacked gate is warmed as its halves.
            weights.add((*groups, n // 2 if name.endswith("gate_up_proj") else n, k, has_bias))
        if hasattr(module, "scaling"):
            scales.add(round(module.scaling, 4))
            types = getattr(config, "layer_types", None)
            slides = types is None or types[module.layer_idx] == "sliding_attention"
            windows.add(slides and getattr(config, "sliding_window", 0) or 0)
    return weights, scales, windows


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_config_and_a_brief_one(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, **CHANGES.get(family, {}))
    weights, scales, windows = built(config)
    whole = json.loads(config.to_json_string(use_diff=False))
    brief = {key: whole[key] for key in [*REQUIRED.split(), *CHANGES.get(family, ())] if key in whole}
    for settings in (whole, brief):
        found_weights, attention, found_windows = warmed(tmp_path / "config.json", settings)
        assert found_weights == weights
        assert {(heads, scale) for heads, _, scale in attention} == {
            (config.num_attention_heads, s) for s in scales
        }
        assert found_windows >= windows
