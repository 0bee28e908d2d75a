"""Patched models in bf16 are as close to an f32 run as the stock models in bf16 are."""

import copy
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from small_models import batch, generate, make, train, transformers
from tensors import DEVICE, torch

import kiln.torch

pytestmark = pytest.mark.gpu

MODELS = pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma2", "gpt2", "phi3"])
SLACK = 1.25  # two bf16 runs round differently, so their errors are only about equal


@cache
def models(name):
    exact = make(name).to(DEVICE)
    stock = copy.deepcopy(exact).bfloat16()
    return exact, stock, kiln.torch.patch(copy.deepcopy(stock))


def assert_as_close(run, exact, stock, patched):
    expected, theirs, ours = run(exact), run(stock), run(patched)
    for name, value in expected.items():
        their_error, our_error = (
            float((each[name] - value).norm() / value.norm()) for each in (theirs, ours)
        )
        # The error of a short vector is a noisier figure.
        assert our_error <= their_error * SLACK ** (1 if value.dim() > 1 else 2), name
        assert their_error < 0.2, name


@MODELS
@pytest.mark.parametrize("form", ["plain", "left", "right", "packed"])
def test_logits_and_gradients(name, form):
    assert_as_close(lambda model: train(model, form), *models(name))


@MODELS
@pytest.mark.parametrize("form", ["plain", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(name, form, cache):
    assert_as_close(lambda model: generate(model, form, cache), *models(name))


def test_sinks():
    assert_as_close(lambda model: train(model, "right"), *models("gpt_oss"))


def test_autocast():
    exact = models("llama")[0]

    def run(model):
        with torch.autocast("cuda", torch.bfloat16, enabled=model is not exact):
            return train(model, "right")

    assert_as_close(run, exact, copy.deepcopy(exact), kiln.torch.patch(copy.deepcopy(exact)))


@pytest.mark.parametrize("form", ["plain", "left", "packed"])
@torch.no_grad()
def test_a_cuda_graph_follows_its_inputs(form):
    exact, stock, patched = models("gemma2")
    arguments, real = batch(form, DEVICE)

    def run(model):
        if model is not patched:
            return {"logits": model(**arguments, use_cache=False).logits[real]}
        inputs = {name: tensor.flip(0) for name, tensor in arguments.items()}
        model(**inputs, use_cache=False)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = model(**inputs, use_cache=False).logits
        for name, tensor in arguments.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return {"logits": logits[real]}

    assert_as_close(run, exact, stock, patched)


def test_generate_compiles_whole():
    exact, stock, patched = models("llama")
    config = transformers.CompileConfig(fullgraph=True)  # with Inductor, into CUDA graphs
    options = {patched: {"disable_compile": False, "compile_config": config}}
    assert_as_close(lambda m: generate(m, "left", "static", **options.get(m, {})), exact, stock, patched)


@pytest.mark.parametrize("form", ["plain", "left", "packed"])
def test_a_compiled_model_with_a_window_trains(form):
    torch.compiler.reset()
    exact, stock, patched = models("gemma2")
    compiled = copy.deepcopy(patched)
    compiled.compile(backend="aot_eager", fullgraph=True)
    assert_as_close(lambda model: train(model, form), exact, stock, compiled)


def use(*names):
    for name in names:
        patched = models(name)[2]
        train(patched, "right")
        generate(patched, "plain", "dynamic")


def test_a_second_process_compiles_nothing():
    names = MODELS.args[1]
    use(*names)
    command = [sys.executable, "-c", f"import test_gpu_transformers as tests; tests.use(*{names})"]
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run(command, check=True, env=os.environ | {"KILN_COMPILE": "never", "PYTHONPATH": path})


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_warmed_model_generates_takes_a_second_turn_and_trains(name, tmp_path):
    model = kiln.torch.patch(make(name).to(DEVICE, torch.bfloat16), strict=True)
    kiln.torch.set_session(kiln.Session(tmp_path, compile=False))
    kiln.torch.warm(model, max_tokens=256, max_batch=4, training=True)

    arguments, _ = batch("left", DEVICE)
    first = model.eval().generate(**arguments, max_new_tokens=5, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, arguments["input_ids"][:, -7:]], 1)
    mask = torch.nn.functional.pad(arguments["attention_mask"], (0, 12), value=1)
    model.generate(ids, attention_mask=mask, past_key_values=first.past_key_values, max_new_tokens=5)
    for form in ("plain", "right", "packed"):
        train(model, form)
    for cache_kind in ("dynamic", "static"):
        generate(model, "plain", cache_kind)
    model(**arguments, labels=arguments["input_ids"]).loss.backward()
    assert kiln.torch.session().counters().compiles == 0


def test_experts():
    """Each token takes every expert, so that a near tie cannot send two runs different ways."""
    exact = make("qwen3_moe", num_experts_per_tok=4).to(DEVICE)
    stock = copy.deepcopy(exact).bfloat16()
    assert_as_close(
        lambda m: train(m, "right"), exact, stock, kiln.torch.patch(copy.deepcopy(stock), strict=True)
    )
