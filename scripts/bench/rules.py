#!/usr/bin/env python3
"""Measures how close a ranking rule comes to the best of its own candidates, with build/sweep.

rules.py jobs gemm --seed 2 > jobs.json
build/sweep jobs.json > times.tsv                        # Hopper's rule
KILN_MODE=fallback build/sweep jobs.json > times.tsv     # the mma.sync rule
rules.py summary times.tsv
"""

import argparse
import csv
import json
import random
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

Graph = dict[str, Any]

ROWS = [1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096]
HEAD_SIZES = [(64, 64), (64, 64), (96, 96), (128, 128), (128, 128), (128, 128), (192, 128), (256, 256)]
HEADS = [(4, 4), (8, 8), (12, 12), (16, 16), (32, 32), (8, 2), (16, 4), (32, 8), (64, 16)]
# Longer cases would only repeat their tiles' steady rates.
MOST_FLOPS = 3e11
MOST_BYTES = 4e8
CANDIDATES = 12  # from the top of the ranking


def draw_gemm(draw: random.Random) -> Graph:
    """A linear layer, in bf16 or in FP8 with block scales."""
    while True:
        m = draw.choice([*ROWS, draw.randint(2, 600), draw.randint(2, 3000)])
        n, k = (128 * round(2 ** draw.uniform(2, most)) for most in (7.8, 7))
        if 2 * m * n * k <= MOST_FLOPS:
            break
    dtype = "e4m3" if draw.random() < 0.2 else "bf16"
    inputs = {
        "x": {"dtype": dtype, "shape": [m, k]},
        "w": {"dtype": dtype, "shape": [k, n], "stride": [1, k]},
    }
    ops: list[dict[str, object]] = [{"op": "matmul", "in": ["x", "w"], "out": ["y"]}]
    if dtype == "e4m3":
        inputs["x_scale"] = {"dtype": "f32", "shape": [m, k // 128]}
        inputs["w_scale"] = {"dtype": "f32", "shape": [k // 128, n // 128]}
        ops = [
            {"op": "dequantize", "in": ["x", "x_scale"], "out": ["a"], "block": [1, 128]},
            {"op": "dequantize", "in": ["w", "w_scale"], "out": ["b"], "block": [128, 128]},
            {"op": "matmul", "in": ["a", "b"], "out": ["y"]},
        ]
    return {"name": f"{m}x{n}x{k} {dtype}", "inputs": inputs, "ops": ops, "outputs": {"y": {"dtype": "bf16"}}}


def draw_attention(draw: random.Random) -> Graph:
    """Prefill, a chunk of it against a longer context, or decoding."""
    while True:
        batch = draw.choice([1, 1, 1, 2, 3, 4, 8, 16, 48])
        (heads, kv_heads), (qk_size, v_size) = draw.choice(HEADS), draw.choice(HEAD_SIZES)
        step = draw.choice([8, 128])
        keys = step * round(2 ** draw.uniform(7, 14) / step)
        queries = draw.choice([keys] * 6 + [min(keys, 16 * draw.randint(1, 32)), draw.choice([1, 1, 4])])
        causal = draw.random() < 0.5
        dtype = "e4m3" if qk_size == 128 and draw.random() < 0.3 else "bf16"
        flops = 2 * batch * heads * queries * keys * (qk_size + v_size)
        moved = 2 * batch * (queries * heads + keys * kv_heads) * (qk_size + v_size)
        if flops <= MOST_FLOPS and 2e6 <= moved <= MOST_BYTES:
            break
    shapes = {
        "q": [batch, queries, heads, qk_size],
        "k": [batch, keys, kv_heads, qk_size],
        "v": [batch, keys, kv_heads, v_size],
    }
    mask = {"causal": "bottom_right"} if causal else {}
    return {
        "name": f"b{batch} h{heads}/{kv_heads} s{queries}/{keys} d{qk_size}/{v_size} "
        f"{'causal' if causal else 'full'} {dtype}",
        "inputs": {name: {"dtype": dtype, "shape": shape} for name, shape in shapes.items()},
        "ops": [{"op": "sdpa", "in": list(shapes), "out": ["o"], **mask}],
        "outputs": {"o": {"dtype": "bf16"}},
    }


def draw_backward(draw: random.Random) -> Graph:
    """The gradients of a prefill in bf16."""
    while True:
        graph = draw_attention(draw)
        q, k, v = graph["inputs"].values()
        if q["dtype"] == "bf16" and q["shape"][1] == k["shape"][1]:
            break
    batch, length, heads, _ = q["shape"]
    result = {"dtype": "bf16", "shape": [batch, length, heads, v["shape"][-1]]}
    graph["inputs"] |= {"o": result, "do": result, "lse": {"dtype": "f32", "shape": [batch, heads, length]}}
    graph["outputs"] = {name: {"dtype": "bf16"} for name in ("dq", "dk", "dv")}
    graph["ops"][0] |= {"op": "sdpa_backward", "in": list(graph["inputs"]), "out": list(graph["outputs"])}
    return graph


FAMILIES = {"gemm": draw_gemm, "attention": draw_attention, "backward": draw_backward}


def print_jobs(arguments: argparse.Namespace) -> None:
    draw = random.Random(arguments.seed)
    graphs = [FAMILIES[arguments.family](draw) for _ in range(arguments.count)]
    print(json.dumps([{"graph": graph, "top": CANDIDATES, "check": False} for graph in graphs]))


def print_summary(arguments: argparse.Namespace) -> None:
    times: dict[str, dict[int, float]] = defaultdict(dict)
    with arguments.times.open(newline="") as file:
        for case, place, _, us in csv.reader(file, delimiter="\t"):
            times[case][int(place)] = float(us)
    ratios = {case: by_place[0] / min(by_place.values()) for case, by_place in times.items()}
    for case in sorted(ratios, key=ratios.__getitem__)[-5:]:
        print(f"{ratios[case]:.3f}  {case}")
    mean, worst = statistics.mean(ratios.values()), max(ratios.values())
    print(f"the first choice against the best, on {len(ratios)} shapes: mean {mean:.3f}, worst {worst:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    jobs = commands.add_parser("jobs", help="print seeded shapes as jobs for build/sweep")
    jobs.add_argument("family", choices=FAMILIES)
    jobs.add_argument("--seed", type=int, required=True)
    jobs.add_argument("--count", type=int, default=100)
    jobs.set_defaults(run=print_jobs)
    summary = commands.add_parser("summary", help="summarise what build/sweep printed")
    summary.add_argument("times", type=Path)
    summary.set_defaults(run=print_summary)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
