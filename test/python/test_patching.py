"""What `patch` recognises, what it leaves alone, and `unpatch` and `report`."""

import copy
import pickle
import subprocess
import sys

import all_models
import pytest
from small_models import batch, make, train, transformers
from tensors import torch

import kiln.torch


def moved(model):
    return [entry.part for entry in kiln.torch.report(model) if entry.on_kiln]


def test_what_is_patched():
    model = make("llama")
    before, classes = model.state_dict(keep_vars=True), [type(module) for module in model.modules()]
    assert kiln.torch.patch(kiln.torch.patch(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert model.config._attn_implementation == "kiln"
    counts = {"linear": 15, "gated MLP": 2, "norm": 5, "attention": 2, "residuals": 2, "loss": 1}
    counts["rotary tables"] = 1
    assert {part: moved(model).count(part) for part in set(moved(model))} == counts
    assert moved(pickle.loads(pickle.dumps(model))) == moved(model)
    assert "model.layers.*.mlp" in str(kiln.torch.report(model))

    assert [type(module) for module in kiln.torch.unpatch(model).modules()] == classes
    assert (model.config._attn_implementation, moved(model)) == ("eager", [])


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_on_the_cpu_it_gives_the_stock_bits(name, implementation):
    stock = make(name)
    stock.set_attn_implementation(implementation)
    patched = kiln.torch.patch(copy.deepcopy(stock))
    torch.testing.assert_close(train(patched, "left"), train(stock, "left"), rtol=0, atol=0)
    assert "a tensor is on cpu" in str(kiln.torch.report(patched))
    with pytest.raises(NotImplementedError, match="on cpu"):
        train(kiln.torch.patch(stock, strict=True), "left")


def test_rotary_tables_that_fall_back_are_reported(host):
    model = kiln.torch.patch(make("llama"))
    arguments = torch.ones(1, 3, 8), torch.arange(3.0)[None]
    model.model.rotary_emb(*arguments)
    assert "its positions are not a plain matrix of int64" in str(kiln.torch.report(model))
    with pytest.raises(NotImplementedError, match="rotary tables"):
        kiln.torch.patch(model, strict=True).model.rotary_emb(*arguments)


def test_a_model_that_shares_its_config_is_unchanged():
    first = make("llama")
    second = type(first)(first.config)
    kiln.torch.patch(first)
    assert second.config._attn_implementation == "eager"
    assert first.model.layers[0].self_attn.config is first.config
    assert "kiln" not in first.config.to_json_string()


def test_an_mlp_is_fused_unless_something_would_be_skipped(host):
    mlp, x, calls = kiln.torch.patch(make("llama")).model.layers[0].mlp, torch.ones(256), host.launches
    mlp(x)
    with mlp.up_proj.register_forward_hook(lambda *_: calls.append("hook")):
        mlp(x)
    mlp.gate_proj = torch.nn.Sequential(mlp.gate_proj)
    mlp(x)
    assert calls == ["gated_linear", "linear", "linear", "linear", "hook", "linear", *["linear"] * 3]


def hidden(mlp, x):
    return mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x).clamp(max=7)),
        lambda m, x: m.down_proj(x) if x.sum() > 0 else x,
        lambda m, x: m.down_proj(torch.nn.functional.dropout(hidden(m, x)) if m.training else hidden(m, x)),
    ],
)
def test_another_mlp_is_left_alone(forward):
    mlp = make("llama").model.layers[0].mlp.eval()
    mlp.__class__ = type("Other", (torch.nn.Module,), {"forward": forward})
    assert moved(kiln.torch.patch(mlp)) == ["linear"] * 3


@pytest.mark.parametrize(
    ("forward", "is_known"),
    [
        (lambda m, x: x * (x * x).mean(-1, keepdim=True).add(m.eps).rsqrt() * (1 + m.weight), True),
        (lambda m, x: x / ((x * x).mean(-1, keepdim=True).sqrt() + m.eps) * m.weight, False),
        (lambda m, x: torch.rms_norm(x.clamp(max=6e4), (8,), m.weight, m.eps), False),
        (lambda m, x: torch.rms_norm(x, (8,), m.weight.detach(), m.eps), False),
        (lambda m, x: torch.rms_norm(x, (8,), m.weight, m.eps).float(), False),
    ],
)
def test_a_norm_is_known_by_what_it_computes(forward, is_known):
    norm = torch.nn.RMSNorm(8, eps=1e-5)
    norm.__class__ = type("Other", (torch.nn.Module,), {"forward": forward})
    assert moved(kiln.torch.patch(norm)) == ["norm"] * is_known


def test_a_model_with_attention_of_its_own_keeps_it():
    model = transformers.BloomModel(transformers.BloomConfig(vocab_size=8, n_layer=1))
    with pytest.raises(NotImplementedError, match="BloomModel"):
        kiln.torch.patch(model, strict=True)
    assert not moved(model)
    assert "linear" in moved(kiln.torch.patch(model))
    assert "AttentionInterface" in str(kiln.torch.report(model))


def test_a_tensor_subclass_stays_with_pytorch(host):
    class Doubled(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return 2 * result if func is torch.nn.functional.linear else result

    layer, x = torch.nn.Linear(32, 32), torch.ones(32)
    expected = 2 * layer(x)
    layer.weight = Doubled(layer.weight.data)
    assert torch.equal(kiln.torch.patch(layer)(x), expected)
    assert not host.launches


def test_after_the_hooks_of_accelerate(host):
    hooks = pytest.importorskip("accelerate.hooks")
    layer = hooks.add_hook_to_module(torch.nn.Linear(32, 32), hooks.AlignDevicesHook("cpu"))
    kiln.torch.patch(layer)(torch.ones(32))
    kiln.torch.unpatch(layer)(torch.ones(32))
    assert host.launches == ["linear"]


def test_after_peft(host):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    stock, arguments = peft.get_peft_model(make("llama"), config), batch("plain", "cpu")[0]
    patched = kiln.torch.patch(copy.deepcopy(stock))
    torch.testing.assert_close(patched(**arguments).logits, stock(**arguments).logits, rtol=1e-3, atol=1e-4)
    assert {entry.on_kiln for entry in kiln.torch.report(patched) if "lora_" in entry.module} == {False}


@pytest.mark.parametrize("patch_first", [False, True])
def test_with_fully_shard(host, tmp_path, patch_first):
    from torch.distributed import fsdp

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, arguments = make("llama"), batch("plain", "cpu")[0]
        expected, mlp = model(**arguments).logits, model.model.layers[0].mlp
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        steps = [
            lambda: [fsdp.fully_shard(each, mesh=mesh) for each in (mlp, model)],
            lambda: kiln.torch.patch(model),
        ]
        for step in [*(reversed(steps) if patch_first else steps), lambda: kiln.torch.unpatch(model)]:
            step()
            torch.testing.assert_close(model(**arguments).logits, expected, rtol=1e-3, atol=1e-4)
        assert isinstance(mlp, fsdp.FSDPModule)
        assert host.launches.count("gated_linear") >= 2
    finally:
        torch.distributed.destroy_process_group()


def test_an_old_transformers_is_named():
    code = (
        "import torch, transformers as t, kiln.torch as k; t.__version__ = '4.57.1'; k.patch(torch.nn.ELU())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "needs transformers 5.17 or later, but this is 4.57.1" in result.stderr


@pytest.mark.parametrize(
    "model_type",
    [
        "bert",
        "doge",
        "deepseek_v4",
        "exaone4",
        "falcon",
        "gemma3_text",
        "llama4_text",
        "mixtral",
        "moshi",
        "olmo2",
    ],
)
def test_a_sample_of_all_model_types_gives_the_stock_result(model_type, host):
    assert all_models.compare("masked" if model_type == "bert" else "causal", model_type) == "same"
