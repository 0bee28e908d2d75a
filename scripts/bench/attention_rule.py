#!/usr/bin/env python3
"""Measures how close attention's rules come to the best of their own candidates, with build/sweep.

attention_rule.py jobs --seed 2 > jobs.json
build/sweep jobs.json > times.tsv                        # Hopper's rule
KILN_MODE=fallback build/sweep jobs.json > times.tsv     # the mma.sync rule
attention_rule.py summary times.tsv
"""

import argparse
import csv
import json
import random
import statistics
from collections import defaultdict
from pathlib import Path

HEAD_SIZES = [(64, 64), (64, 64), (96, 96), (128, 128), (128, 128), (128, 128), (192, 128), (256, 256)]
HEADS = [(4, 4), (8, 8), (12, 12), (16, 16), (32, 32), (8, 2), (16, 4), (32, 8), (64, 16)]
# Longer cases would only repeat their tiles' steady rates.
MOST_FLOPS = 3e11
MOST_BYTES = 4e8


def draw_graph(draw: random.Random) -> dict[str, object]:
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


def print_jobs(arguments: argparse.Namespace) -> None:
    draw = random.Random(arguments.seed)
    print(
        json.dumps([{"graph": draw_graph(draw), "top": 12, "check": False} for _ in range(arguments.count)])
    )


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
