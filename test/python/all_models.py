"""Compares every type of causal and masked language model with its patched self, in two small layers.

Run this file to go through them all, or with some model types. Plain PyTorch stands in for the kernels.
"""

import copy
import sys
from collections import Counter

import pytest
import stand_in
from small_models import transformers
from tensors import torch
from transformers.models.auto import modeling_auto

import kiln.torch

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
MOST_PARAMETERS = 80_000_000

SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_experts_per_tok "
    "depth moe_topk moe_k",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace",
    8: "sliding_window attention_chunk_size local_attention",
    64: "intermediate_size moe_intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_ff "
    "head_dim shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size kv_lora_rank q_lora_rank",
    256: "hidden_size n_embd d_model embed_dim dim emb_dim embedding_size vocab_size "
    "vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
# Some default configs leave these empty, and then do not build.
NEEDED = ("head_dim", "num_experts_per_tok", "n_routed_experts", "moe_intermediate_size", "vocab_size")
CHANGES = {
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 64, "attn_layer_indices": [1]},
    "falcon_h1": {
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_ssm": 256,
        "mamba_d_state": 16,
        "mamba_chunk_size": 8,
    },
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "rwkv": {"attention_hidden_size": 256},
    "xmod": {"default_language": "en_XX"},
    "luke": {"entity_vocab_size": 8},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}


def shrink(settings):
    """Takes a config's dictionary."""
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = shrink(value)
        elif name in SMALL and (type(value) is int or value is None and name in NEEDED):
            value = SMALL[name]
        elif type(value) is int and name.endswith("token_id") and value >= 256:
            value = 255 - len(small) % 50
        elif isinstance(value, list) and len(value) == layers:
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        small[name] = value
    small.pop("per_layer_config", None)
    if "num_key_value_heads" in settings:
        is_grouped = settings["num_key_value_heads"] != settings.get("num_attention_heads")
        small["num_key_value_heads"] = 2 if is_grouped else 4
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        small["head_dim"] = settings["head_dim"]
    return small


def build(kind, model_type):
    config = transformers.AutoConfig.for_model(model_type)
    config = type(config).from_dict(shrink(config.to_dict()) | CHANGES.get(model_type, {}))
    auto = KINDS[kind][0]
    with torch.device("meta"):
        assert auto.from_config(copy.deepcopy(config)).num_parameters() <= MOST_PARAMETERS, "it is too large"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    # So that attention is far from uniform, and no bias or norm is trivial.
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def run(model):
    """Real tokens' logits, with no mask and with padding on either side, in evaluation and in training."""
    ids = torch.randint(5, 200, (2, 24), generator=torch.Generator().manual_seed(1))
    padded = torch.stack([torch.arange(24) >= 5, torch.arange(24) < 17])
    results = {}
    with torch.no_grad():
        results["plain"] = model.eval()(input_ids=ids).logits
        results["padded"] = model(input_ids=ids, attention_mask=padded.long()).logits[padded]
        torch.manual_seed(2)
        results["training"] = model.train()(input_ids=ids).logits
    return results


def compare(kind, model_type):
    """Returns "same", or "no stock run" with the reason. Raises where the patched model differs."""
    try:
        stock = build(kind, model_type)
        patched = copy.deepcopy(stock)
        expected = run(stock)
        assert all(logits.isfinite().all() for logits in expected.values()), "its logits are not finite"
    except Exception as error:  # any way in which these sizes do not suit a model
        return f"no stock run: {error!r:.90}"
    for name, logits in run(kiln.torch.patch(patched)).items():
        error = float((logits - expected[name]).norm() / expected[name].norm())
        assert error < 1e-3, f"the {name} logits are {error:.2g} off"
    return "same"


def main(wanted):
    transformers.logging.set_verbosity_error()
    stand_in.install(pytest.MonkeyPatch())
    outcomes = Counter()
    for kind, (_, types) in KINDS.items():
        for model_type in (each for each in types if not wanted or each in wanted):
            try:
                outcome = compare(kind, model_type)
            except Exception as error:
                outcome = f"DIFFERENT: {error!r:.160}"
            print(f"{kind} {model_type}: {outcome}", flush=True)
            outcomes[outcome.partition(":")[0]] += 1
    print(dict(outcomes))
    return outcomes["DIFFERENT"] > 0 or outcomes["same"] == 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
