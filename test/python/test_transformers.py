"""kiln.torch.patch without a GPU: plain PyTorch stands in for the ops, so results must match in f32."""

import copy
import pickle
import subprocess
import sys

import plain
import pytest
from small_models import CONFIGS, LENGTH, SIZES, batch, generate, make, train, transformers
from tensors import torch

import kiln.torch
from kiln.torch.transformers import _attention, _layers, _mask


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(_attention, "attention", plain.attention)
    monkeypatch.setattr(_layers, "linear", plain.linear)
    monkeypatch.setattr(_layers, "gated_linear", plain.gated_linear)


@pytest.fixture(params=["read", "unread"])
def reading(request, monkeypatch):
    """A mask cannot be read while a CUDA graph is captured."""
    if request.param == "unread":
        monkeypatch.setattr(_mask, "_can_read", lambda tensor: False)


def assert_same(run, stock):
    patched = kiln.torch.patch(copy.deepcopy(stock))
    torch.testing.assert_close(run(patched), run(stock), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, "right") for name in CONFIGS] + [("gemma2", form) for form in ("plain", "left", "packed")],
)
def test_training(name, form):
    assert_same(lambda model: train(model, form), make(name))


@pytest.mark.parametrize("form", ["gaps", "packed"])
def test_training_with_masks_that_may_not_be_read(form, reading):
    assert_same(lambda model: train(model, form), make("llama"))


@pytest.mark.parametrize(
    ("name", "form", "prompt"),
    [
        ("llama", "plain", 36),
        ("llama", "gaps", 40),
        ("gpt2", "left", 36),
        ("gemma2", "left", 36),
        ("gemma2", "left", 12),  # the window fills on the way
    ],
)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(name, form, prompt, cache, reading):
    assert_same(lambda model: generate(model, form, cache, prompt), make(name))


@pytest.mark.parametrize("form", ["plain", "left"])
@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
@torch.no_grad()
def test_a_prompt_in_parts(form, cache):
    def run(model):
        arguments, real = batch(form, "cpu")
        past = cache(
            config=model.config, **{"max_cache_len": 64} if cache is transformers.StaticCache else {}
        )
        parts = [
            model(arguments["input_ids"][:, start:end], real[:, :end], past_key_values=past).logits
            for start, end in [(0, 5), (5, 12), (12, 31), (31, LENGTH)]
        ]
        return torch.cat(parts, 1)[real]

    assert_same(run, make("gemma2"))


def test_the_steps_of_decoding_differ_only_in_the_contents_of_tensors(monkeypatch):
    """So one CUDA graph serves them all, although a static cache counts a window's keys on the host."""
    shapes = set()

    def attend(q, k, v, **options):
        shapes.add((q.shape[1], k.shape[1], options["seqlens_kv"] is None))
        return plain.attention(q, k, v, **options)

    monkeypatch.setattr(_attention, "attention", attend)
    generate(kiln.torch.patch(make("gemma2", num_hidden_layers=1)), "plain", "static", prompt=4)
    assert len(shapes) == 2  # the prompt, and a step


@pytest.mark.parametrize(("name", "changes"), [("bert", {}), ("modernbert", {"local_attention": 8})])
@pytest.mark.parametrize("form", ["plain", "right"])
def test_encoders(name, changes, form):
    sizes = SIZES | {"num_attention_heads": 4, "vocab_size": 256, "pad_token_id": 0, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(name, **sizes, **changes)
    arguments, real = batch(form, "cpu")
    stock = transformers.AutoModel.from_config(config).eval()
    assert_same(lambda model: model(**arguments).last_hidden_state[real], stock)


def test_offsets_from_a_collator_split_a_row():
    stock, ids = make("llama"), batch("plain", "cpu")[0]["input_ids"][:1]
    expected = torch.cat([stock(part).logits for part in ids.split([15, 25], 1)], 1)
    offsets = torch.tensor([0, 15, 40])
    got = kiln.torch.patch(stock)(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


def test_a_model_traces_whole_onto_kilns_ops(monkeypatch):
    monkeypatch.undo()
    model = kiln.torch.patch(make("llama").to("meta", torch.bfloat16))
    arguments, targets = batch("left", "meta")[0], []

    def record(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compile(model, backend=record, fullgraph=True)(**arguments, use_cache=False)
    counts = {"attention": 2, "gated_linear": 2, "linear": 11}
    assert {op: targets.count(f"kiln.{op}.default") for op in counts} == counts


def kinds(model):
    return [
        type(module).__name__ for module in model.modules() if type(module).__module__ == _layers.__name__
    ]


def test_what_is_patched():
    model = make("llama")
    before = model.state_dict(keep_vars=True)
    assert kiln.torch.patch(kiln.torch.patch(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert model.config._attn_implementation == "kiln"
    assert (kinds(model).count("KilnLinear"), kinds(model).count("KilnGatedMlp")) == (15, 2)
    assert kinds(pickle.loads(pickle.dumps(model.model.layers))) == kinds(model.model.layers)
    assert kinds(kiln.torch.patch(make("gpt2", vocab_size=257))) == ["KilnConv1D"] * 8


def test_an_mlp_is_fused_unless_something_would_be_skipped(monkeypatch):
    calls = []
    monkeypatch.setattr(_layers, "gated_linear", lambda *a: calls.append("fused") or plain.gated_linear(*a))
    mlp, x = kiln.torch.patch(make("llama")).model.layers[0].mlp, torch.ones(256)
    mlp(x)
    with mlp.up_proj.register_forward_hook(lambda *_: calls.append("hook")):
        mlp(x)
    mlp.gate_proj = torch.nn.Sequential(mlp.gate_proj)
    mlp(x)
    assert calls == ["fused", "hook"]
    assert_same(lambda model: train(model, "plain"), make("llama", mlp_bias=True))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x).clamp(max=7)),
        lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x)),
        lambda m, x: m.down_proj(x) if x.sum() > 0 else x,
    ],
)
def test_another_formula_is_left_alone(forward):
    mlp = make("llama").model.layers[0].mlp
    mlp.__class__ = type("Other", (torch.nn.Module,), {"forward": forward})
    assert kinds(kiln.torch.patch(mlp)) == ["KilnLinear"] * 3


@pytest.mark.parametrize(
    ("named", "changes", "arguments"),
    [
        ("dropout", {"attention_dropout": 0.1}, {}),
        ("output_attentions", {}, {"output_attentions": True}),
        ("position_bias", {}, {"position_bias": torch.zeros(1)}),
        ("matrix", {}, {"attention_mask": torch.ones(3, 1, LENGTH, LENGTH, dtype=torch.bool)}),
        ("ends of a row", {}, batch("gaps", "cpu")[0]),
        ("cu_seq_lens_k", {}, {"cu_seq_lens_q": torch.tensor([0, LENGTH])}),
    ],
)
def test_refusals(named, changes, arguments):
    model = kiln.torch.patch(make("gemma2", **changes)).train()
    with pytest.raises(NotImplementedError, match=named):
        model(**batch("plain", "cpu")[0] | arguments)


def test_an_unknown_rule_is_refused():
    chunks = transformers.masking_utils.chunked_causal_mask_function(4, torch.zeros(1))
    with pytest.raises(NotImplementedError, match="chunked_overlay"):
        _mask.make_mask(chunks, batch_size=1, q_length=8, kv_length=8)


def test_a_model_with_attention_of_its_own_is_refused():
    model = transformers.BloomModel(transformers.BloomConfig(vocab_size=8, n_layer=1))
    with pytest.raises(NotImplementedError, match="BloomModel"):
        kiln.torch.patch(model)
    assert not kinds(model)


def test_importing_kiln_does_not_import_transformers():
    code = "import sys, kiln.compat.flash_attn_interface, kiln.torch; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
