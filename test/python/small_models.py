"""Small, randomly initialised transformers models, and the ways in which the tests run them."""

import pytest
from tensors import torch

transformers = pytest.importorskip("transformers")

BATCH, LENGTH, WINDOW, VOCABULARY = 3, 40, 16, 256
PROMPT = 36

# The weights are large enough for attention to be far from uniform.
COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.08, "pad_token_id": 0}
COMMON |= {"bos_token_id": None, "eos_token_id": None}
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
GROUPED = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
CONFIGS = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 48},
    "gpt2": {"n_embd": 256, "n_inner": 256, "n_layer": 2, "n_head": 4}
    | {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "phi3": GROUPED,
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": GROUPED | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def make(name, **changes):
    """In f32, with weights that bf16 holds exactly, and with the only stock attention that has softcap."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **COMMON | CONFIGS[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        parameter.data = (parameter.data + 0.02 * torch.randn_like(parameter)).bfloat16().float()
    return model


def batch(form, device):
    """The arguments of a model, and where its real tokens are."""
    ids = torch.randint(1, VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(1))
    places, padding = torch.arange(LENGTH), torch.tensor([[0], [7], [29]])
    real = {
        "left": places >= padding,
        "right": places < LENGTH - padding,
        "gaps": (places < 5) | (places >= 5 + padding),
    }.get(form)
    arguments = {"input_ids": ids}
    if real is not None:
        arguments["attention_mask"] = real.long()
    if form == "packed":
        arguments["position_ids"] = places % torch.tensor([[LENGTH], [23], [9]])
    real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
    return {name: tensor.to(device) for name, tensor in arguments.items()}, real.to(device)


def train(model, form):
    """The real tokens' logits, and the gradient of each parameter."""
    arguments, real = batch(form, model.device)
    model.train().zero_grad()
    logits = model(**arguments, use_cache=False).logits[real].float()
    torch.nn.functional.cross_entropy(logits, arguments["input_ids"][real].roll(1)).backward()
    return {"logits": logits.detach()} | {name: each.grad for name, each in model.named_parameters()}


def generate(model, form, cache, prompt=PROMPT, **options):
    """The logits of each step. The tokens are forced, so that a near tie cannot make two models diverge."""
    arguments, _ = batch(form, model.device)
    output = model.eval().generate(
        **{name: tensor[:, -prompt:] for name, tensor in arguments.items()},
        max_new_tokens=8,
        prefix_allowed_tokens_fn=lambda row, ids: [row + len(ids)],
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | options,
    )
    return {"logits": torch.stack(output.logits)}
