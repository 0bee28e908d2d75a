"""A transformers model on Kiln: a training step on a padded batch, and generation."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import kiln.torch

config = LlamaConfig(
    vocab_size=256,
    hidden_size=256,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
)
model = kiln.torch.patch(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda())

tokens = torch.randint(1, 256, (2, 20), device="cuda")
tokens[1, :6] = 0
mask = tokens != 0

loss = model(tokens, attention_mask=mask, labels=tokens.where(mask, -100)).loss
loss.backward()
print(loss.item())
print(model.eval().generate(tokens, attention_mask=mask, min_new_tokens=8, max_new_tokens=8).shape)
