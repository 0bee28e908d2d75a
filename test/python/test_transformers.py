"""kiln.torch.patch without a GPU: plain PyTorch stands in for the ops, so results must match in f32."""

import copy
import subprocess
import sys

import plain
import pytest
from small_models import CONFIGS, LENGTH, SIZES, batch, generate, make, train, transformers
from tensors import torch

import kiln.torch
from kiln.torch.transformers import _attention, _mask

pytestmark = pytest.mark.usefixtures("host")

BEFORE_ATTENTION = ["normalize", "project", "rotate_pairs"]
FROM_ATTENTION = ["attention", "linear", "normalize", "gated_linear", "linear", "normalize", "linear"]


@pytest.fixture(params=["read", "unread"])
def reading(request, monkeypatch):
    """A mask cannot be read while a CUDA graph is captured."""
    if request.param == "unread":
        monkeypatch.setattr(_mask, "can_read", lambda tensor: False)


def assert_same(run, stock, strict=False):
    patched = kiln.torch.patch(copy.deepcopy(stock), strict)
    torch.testing.assert_close(run(patched), run(stock), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, "right") for name in CONFIGS] + [("gemma2", form) for form in ("plain", "left", "packed")],
)
def test_training(name, form):
    assert_same(lambda model: train(model, form), make(name), strict=name != "gpt_oss")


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


@pytest.mark.parametrize(("name", "form"), [("llama", "left"), ("llama", "plain"), ("gemma2", "packed")])
def test_a_model_traces_whole_onto_kilns_ops(monkeypatch, name, form):
    monkeypatch.undo()
    model = kiln.torch.patch(make(name).to("meta", torch.bfloat16))
    arguments, targets = batch(form, "meta")[0], []
    torch.compiler.reset()

    def record(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compile(model, backend=record, fullgraph=True)(**arguments, use_cache=False)
    counts = {"attention": 2, "project_qkv": 2, "gated_mlp": 2, "linear": 3, "rotary_tables": 1}
    assert {op: targets.count(f"kiln.{op}.default") for op in counts} == counts


@pytest.mark.parametrize("form", ["plain", "left", "packed"])
def test_a_traced_mask_means_what_it_does_untraced(monkeypatch, form):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(_mask, "_read_rules", lambda rule: (_mask.Layout(rule is _mask.CAUSAL), None))
    assert_same(lambda model: train(model, form), make("gemma2"), strict=True)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_mask_that_is_passed_into_a_compiled_model_stays_on_kiln(monkeypatch, dynamic):
    """As in the steps of `generate` with a static cache."""
    monkeypatch.undo()
    model = kiln.torch.patch(make("gemma2").to("meta", torch.bfloat16))
    arguments, targets = batch("left", "meta")[0], []
    embeddings = model.get_input_embeddings()(arguments["input_ids"])
    arguments["attention_mask"] = transformers.masking_utils.create_masks_for_generate(
        model.config, embeddings, arguments["attention_mask"], None
    )

    def record(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.compile(model, backend=record, fullgraph=True, dynamic=dynamic)(**arguments, use_cache=False)
    assert targets.count("kiln.attention.default") == 2


def test_generate_compiles_whole(monkeypatch):
    monkeypatch.undo()
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    stock = make("llama", num_hidden_layers=1)
    patched = kiln.torch.patch(copy.deepcopy(stock))
    got = generate(patched, "left", "static", disable_compile=False, compile_config=config)
    torch.testing.assert_close(got, generate(stock, "left", "static"), rtol=1e-3, atol=1e-4)


def test_a_collators_documents_are_separate_with_a_cache_too():
    stock, ids = make("llama").train(), batch("plain", "cpu")[0]["input_ids"][:1]
    expected = torch.cat([stock(part).logits for part in ids.split([15, 25], 1)], 1)
    positions = torch.cat([torch.arange(15), torch.arange(25)])[None]
    for model in (stock, copy.deepcopy(stock).double()):  # on Kiln, and on PyTorch
        got = kiln.torch.patch(model)(ids, position_ids=positions, use_cache=True).logits
        torch.testing.assert_close(got.float(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("reason", "changes", "arguments"),
    [
        ("drops everything", {"attention_dropout": 1.0}, {}),
        ("cu_seq_lens_k", {}, {"cu_seq_lens_q": torch.tensor([0, LENGTH])}),
        ("head size", {"head_dim": 36}, {}),
    ],
)
def test_attention_goes_back_to_pytorch(reason, changes, arguments, implementation):
    stock = make("gemma2", **changes, attn_logit_softcapping=None).train()
    stock.set_attn_implementation(implementation)
    arguments = batch("plain", "cpu")[0] | arguments

    def run(model):
        torch.manual_seed(0)
        return model(**arguments).logits

    patched = kiln.torch.patch(copy.deepcopy(stock))
    torch.testing.assert_close(run(patched), run(stock), rtol=1e-3, atol=1e-4)
    assert reason in str(kiln.torch.report(patched))
    with pytest.raises(NotImplementedError, match=reason):
        run(kiln.torch.patch(stock, strict=True))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("changes", "arguments", "is_eagers_own"),
    [
        ({"attention_dropout": 0.1}, {}, False),
        ({}, {"position_bias": torch.ones(3, 4, LENGTH, LENGTH).tril(-9)}, True),
        ({}, {"attention_mask": torch.ones(3, 1, LENGTH, LENGTH).triu()}, False),
        ({}, {"attention_mask": torch.ones(1, 1, LENGTH, LENGTH).triu().bool()}, True),
        ({}, batch("gaps", "cpu")[0], False),
    ],
    ids=["dropout", "position_bias", "additive mask", "boolean mask", "a window over gaps"],
)
def test_dropout_biases_and_any_mask_stay_on_kiln(changes, arguments, is_eagers_own, implementation):
    stock = make("gemma2", **changes, attn_logit_softcapping=None).train()
    stock.set_attn_implementation(implementation)
    arguments = batch("plain", "cpu")[0] | arguments
    mask = arguments.get("attention_mask")
    real = mask.bool() if mask is not None and mask.dim() == 2 else ...

    def run(model):
        torch.manual_seed(0)
        return model(**arguments).logits[real]

    assert_same(run, stock, strict=not (is_eagers_own and implementation == "eager"))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "llama4_text",
            {
                "attention_chunk_size": 16,
                "num_local_experts": 2,
                "num_key_value_heads": 2,
                "intermediate_size_mlp": 64,
            },
        ),
        ("t5", {"d_kv": 16, "d_ff": 64}),
    ],
)
@torch.no_grad()
def test_chunks_and_relative_biases_stay_on_kiln(name, changes, host):
    config = transformers.AutoConfig.for_model(
        name, **SIZES | {"num_attention_heads": 4, "vocab_size": 256} | changes
    )
    stock = transformers.AutoModel.from_config(config).eval()
    arguments, real = batch("left", "cpu")
    if config.is_encoder_decoder:
        arguments |= {"decoder_input_ids": arguments["input_ids"]}
    patched = kiln.torch.patch(copy.deepcopy(stock))
    got, expected = (model(**arguments).last_hidden_state[real] for model in (patched, stock))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
    assert {entry.reason for entry in kiln.torch.report(patched) if entry.part == "attention"} == {""}
    assert "attention" in host.launches


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_padded_cache_is_read_where_it_lies(monkeypatch, cache):
    calls = []

    def attend(q, k, v, **options):
        calls.append((k.dim(), options["kv_starts"] is not None, k._base is not None))
        return plain.attention(q, k, v, **options)

    monkeypatch.setattr(_attention, "attention", attend)
    generate(kiln.torch.patch(make("llama", num_hidden_layers=1)), "left", cache, prompt=36)
    assert set(calls) == {(4, True, True)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["on Kiln", "on PyTorch"])
def test_continuous_batching(dtype, host):
    stock = make("gemma2", attn_logit_softcapping=None).to(dtype)
    prompts = [list(range(3, 3 + length)) for length in (30, 4, 19)]
    options = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    sizes = {"num_blocks": 32, "block_size": 16, "max_batch_tokens": 64}

    def run(model):
        results = model.generate_batch(
            prompts, options, transformers.ContinuousBatchingConfig(**sizes), progress_bar=False
        )
        return [result.generated_tokens for result in results.values()]

    expected = run(stock)
    assert run(kiln.torch.patch(stock)) == expected and [len(tokens) for tokens in expected] == [6] * 3
    assert ("attention" in host.launches) == (dtype == torch.float32)


def test_a_model_may_compute_with_its_mask():
    def hide_first_key(module, arguments, keywords):
        assert isinstance(keywords["attention_mask"], torch.Tensor)
        keywords["attention_mask"][:, :, 1:, 0] = -torch.inf

    stock = make("llama")
    stock.model.layers[0].register_forward_pre_hook(hide_first_key, with_kwargs=True)
    assert_same(lambda model: train(model, "right"), stock)


def test_the_loss_and_its_gradients(host):
    ids = batch("plain", "cpu")[0]["input_ids"]

    def run(model):
        loss = model(ids, labels=ids.where(ids % 3 > 0, -100), num_items_in_batch=torch.tensor(77)).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    assert_same(run, make("llama"), strict=True)
    assert "cross_entropy_backward" in host.launches


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    stock = make("qwen3")
    stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(lambda model: train(model, "right"), stock, strict=True)


@torch.no_grad()
def test_the_launches_of_a_layer(host):
    kiln.torch.patch(make("llama", num_hidden_layers=1))(**batch("plain", "cpu")[0])
    assert host.launches == ["rotary_tables", *BEFORE_ATTENTION, *FROM_ATTENTION]


@torch.no_grad()
def test_the_launches_of_a_step_with_a_static_cache(host):
    model = kiln.torch.patch(make("llama", num_hidden_layers=1))
    cache, ids = (
        transformers.StaticCache(model.config, max_cache_len=9),
        batch("plain", "cpu")[0]["input_ids"],
    )
    model(ids[:, :8], past_key_values=cache)
    host.launches.clear()
    model(ids[:, 8:9], past_key_values=cache)
    assert host.launches == ["rotary_tables", *BEFORE_ATTENTION, "append", "advance", *FROM_ATTENTION]
    with pytest.raises(IndexError):
        model(ids[:, 9:10], past_key_values=cache)


def test_an_mlp_trains_with_nine_gemms(host):
    mlp = kiln.torch.patch(make("llama")).model.layers[0].mlp
    mlp(torch.ones(4, 256, requires_grad=True)).sum().backward()
    forward, gradients = ["gated_linear", "linear"], ["linear"] * 2 + ["weight_gradient"] * 2
    assert host.launches == [*forward, "weight_gradient", "mlp_backward", *gradients]


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_a_hook_on_one_projection_is_called(host, name):
    def run(model):
        model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda module, x, y: 2 * y)
        return train(model, "plain")

    assert_same(run, make(name))
    assert host.launches.count("project") == 1


def test_importing_kiln_does_not_import_transformers():
    code = "import sys, kiln.compat.flash_attn_interface, kiln.torch; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_positions_that_jump_also_start_a_document():
    ids, positions = batch("plain", "cpu")[0]["input_ids"][:1, :8], torch.tensor([[0, 1, 2, 0, 1, 5, 6, 7]])
    assert_same(lambda model: model(ids, position_ids=positions, use_cache=False).logits, make("llama"))


def test_a_model_may_clip_its_projections_in_place(monkeypatch, host):
    monkeypatch.setitem(CONFIGS, "olmo", CONFIGS["llama"])
    assert_same(lambda model: train(model, "plain"), make("olmo", clip_qkv=0.5))
    assert "project" in host.launches


def test_a_patched_module_takes_its_own_keywords():
    x = torch.randn(2, 256)
    assert_same(lambda model: model.model.norm(hidden_states=x), make("phi3"))
    assert_same(lambda model: model.model.layers[0].mlp(hidden_states=x), make("phi3"))
    assert_same(lambda model: model.transformer.h[0].mlp.c_fc(x=x), make("gpt2"))
