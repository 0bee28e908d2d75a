#!/usr/bin/env python3
"""Times layers of whole models in transformers: patched, against the stock model under torch.compile.

Each case compiles in a process of its own, side by side with the others. They are then timed one at a time.
"""

import argparse
import copy
import json
import multiprocessing
import re
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import kiln.torch
import measure
from results import Pace
from workloads import randn

EXAMPLES = Path(__file__).parents[2] / "examples" / "models"
NO_HEAD = {"vocab_size": 8, "bos_token_id": None, "eos_token_id": None}
NARROW = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 64}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "8B": ("Llama-3.1-8B", NO_HEAD | {"num_hidden_layers": 3}),
    "width 1,024": ("Llama-3.1-8B", NARROW | {"num_hidden_layers": 3}),
    "experts": ("Qwen3-30B-A3B", NO_HEAD | {"num_hidden_layers": 2}),
}
# Sequences, new tokens in each, and the keys that those see.
STEPS = {
    "prefill": (1, 4096, 4096),
    "decode b16": (16, 1, 2048),
    "decode b1": (1, 1, 2048),
    "train": (1, 4096, 4096),
}
BACKENDS = {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
KILN, BOTH = "patched", "patched, compiled"
LARGEST_ERROR = 0.1  # of the result's norm; a near tie can send a token to other experts


def make_models(name: str, both: bool) -> dict[str, Any]:
    """They share their weights."""
    file, changes = MODELS[name]
    config = transformers.AutoConfig.for_model(
        **json.loads((EXAMPLES / f"{file}.json").read_bytes()) | changes
    )
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def clone() -> Any:
        return copy.deepcopy(stock, {id(x): x for x in chain(stock.parameters(), stock.buffers())})

    models = {side: kiln.torch.patch(clone()) for side in (KILN, BOTH)[: 1 + both]}
    # While it is captured, the stock model builds a mask and repeats its keys for it. These cases need
    # neither, and an implementation that has no mask function does neither.
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    stock.set_attn_implementation("unmasked")
    models |= {backend: clone() for backend in BACKENDS}
    return {
        side: model if side == KILN else torch.compile(model, dynamic=False) for side, model in models.items()
    }


def make_step(config: Any, step: str) -> Callable[[Any], Tensor]:
    batch, tokens, keys = STEPS[step]
    x = randn(batch, tokens, config.hidden_size)
    labels = torch.randint(config.vocab_size, (batch, tokens), device="cuda")

    def train(model: Any) -> Tensor:
        output = model(inputs_embeds=x, labels=labels, attention_mask=None, use_cache=False)
        output.loss.backward()
        model.zero_grad()
        return output.loss.detach()

    past = keys - tokens
    cache = transformers.StaticCache(config, max_cache_len=keys) if past else None
    for layer in cache.layers if cache is not None else []:
        shape = (batch, config.num_key_value_heads, past, config.head_dim)
        layer.update(randn(*shape), randn(*shape))

    @torch.no_grad()
    def infer(model: Any) -> Tensor:
        if cache is not None:
            torch._foreach_clamp_max_([layer.cumulative_length for layer in cache.layers], past)
        return model(inputs_embeds=x, past_key_values=cache, use_cache=True, logits_to_keep=1).logits

    return train if step == "train" else infer


def time_first_pass(name: str, step: str) -> None:
    model = make_models(name, False)[KILN].train(step == "train")
    call, times = make_step(model.config, step), []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(model)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    compiles = kiln.torch.session().counters().compiles
    print(f"{name:<12} {step:<11} {times[0] - times[1]:.2f} s longer, with {compiles} compiles", flush=True)


def run_case(name: str, step: str, arguments: argparse.Namespace, all_compiled: Any, gpu: Any) -> None:
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    runs: dict[str, Any] = {}
    try:
        models = make_models(name, arguments.both)
        for model in models.values():
            model.train(step == "train")
        call = make_step(models[KILN].config, step)

        def run_side(side: str) -> Tensor:
            with sdpa_kernel(BACKENDS.get(side, SDPBackend.FLASH_ATTENTION)):
                return call(models[side])

        results, peaks = {}, {}
        for side in models:
            run_side(side)
            torch.cuda.reset_peak_memory_stats()
            results[side], peaks[side] = run_side(side).float(), torch.cuda.max_memory_allocated()
            again = partial(run_side, side)
            runs[side] = SimpleNamespace(replay=again) if step == "train" else measure.capture([again])
        expected = results["FlashAttention"]
        for side, result in results.items():
            assert (result - expected).norm() <= LARGEST_ERROR * expected.norm(), (
                f"{name} {step}: {side} is wrong"
            )
    finally:
        torch.cuda.synchronize()
        all_compiled.wait()
    with gpu:
        times = measure.time_graphs(runs, Pace(arguments.seconds, arguments.seconds, alternate=False))
        peer = min(BACKENDS, key=times.__getitem__)
        line = (
            f"{name:<12} {step:<11} {times[KILN]:>9.1f} {times[peer]:>9.1f} {times[peer] / times[KILN]:>6.3f}"
        )
        line += f" {peaks[KILN] / peaks[peer]:>6.2f}  {peer:<14}"
        print(line + (f" {times[peer] / times[BOTH]:.3f}" if arguments.both else ""), flush=True)
        if arguments.profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                runs[KILN].replay()
                torch.cuda.synchronize()
            for kernel in sorted(profile.key_averages(), key=lambda each: -each.device_time_total)[:20]:
                print(
                    f"  {kernel.device_time_total:>9.1f} us {kernel.count:>3} x {kernel.key[:100]}",
                    flush=True,
                )


def run_all(processes: list[Any]) -> int:
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return int(any(process.exitcode for process in processes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help='a regular expression, searched for in "MODEL STEP"'
    )
    parser.add_argument("--seconds", type=float, default=0.25, help="to settle, and of timing, in each run")
    parser.add_argument("--both", action="store_true", help="also time the patched model under torch.compile")
    parser.add_argument("--profile", action="store_true", help="list the patched model's longest kernels")
    parser.add_argument(
        "--first-pass", action="store_true", help="only compare a new process's first pass with its second"
    )
    arguments = parser.parse_args()
    cases = [
        (name, step) for name in MODELS for step in STEPS if re.search(arguments.filter, f"{name} {step}")
    ]
    if not cases:
        parser.error(f"no case matches {arguments.filter!r}")

    context = multiprocessing.get_context("fork")
    if arguments.first_pass:
        return run_all([context.Process(target=time_first_pass, args=case) for case in cases])
    print(
        f"{'MODEL':<12} {'STEP':<11} {'KILN US':>9} {'PEER US':>9} {'RATIO':>6} MEMORY  {'PEER':<14}",
        "BOTH" * arguments.both,
        flush=True,
    )
    shared = (arguments, context.Barrier(len(cases)), context.Lock())
    return run_all([context.Process(target=run_case, args=(*case, *shared)) for case in cases])


if __name__ == "__main__":
    raise SystemExit(main())
