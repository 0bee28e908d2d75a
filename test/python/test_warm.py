"""kiln.torch.warm, on models with no weights."""

import pytest
from small_models import make
from tensors import torch

import kiln
import kiln.torch
from kiln.torch.transformers import _warming


def test_a_model_is_warmed_once_and_left_as_it_was():
    model = make("qwen3_moe", num_hidden_layers=1).to("meta", torch.bfloat16)
    first = kiln.torch.warm(model, "h100", max_tokens=8, max_batch=1, training=True)
    names = {
        "linear",
        "attention",
        "attention_backward",
        "normalize",
        "rotate_pairs",
        "grouped_linear",
        "cross_entropy",
    }
    assert {plan.name for plan in first.plans} > names
    assert kiln.torch.warm(model, "h100", max_tokens=8, max_batch=1).compiled == 0
    assert not any(entry.on_kiln for entry in kiln.torch.report(model))


def test_packed_training_is_warmed():
    model = kiln.torch.patch(make("llama", num_hidden_layers=1).to("meta", torch.bfloat16))
    graphs = _warming._record(model, training=True, has_wgmma=True)
    assert {graph.name for graph in graphs if "bounds" in graph.symbols} == {
        "attention",
        "attention_backward",
    }


def test_a_model_that_would_not_run_on_kiln_is_refused():
    with pytest.raises(ValueError, match="f16 or bf16"):
        kiln.torch.warm(make("llama"), "h100")
