"""GEMM cases drawn from a seed, so that no figure rests on sizes that a rule was fitted to."""

import math
import random

MOST_ROWS = 16384

# N x K of the dense linear layers in examples/models, with q, k and v as one.
WEIGHTS = {
    "Llama-3.1-8B": [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)],
    "Gemma-2-9B": [(8192, 3584), (3584, 4096), (14336, 3584), (3584, 14336)],
    "Qwen3-30B-A3B": [(5120, 2048), (2048, 4096)],
    "gpt-oss-20b": [(5120, 2880), (2880, 4096)],
    "DeepSeek-V3": [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (18432, 7168), (7168, 18432)],
    "GPT-2": [(2304, 768), (768, 768), (3072, 768), (768, 3072)],
}

# Each drawn set, with its least M and its share of the draws.
DRAWN_SETS = {"gemm_drawn": (1, 1.0), "gemm_dgrad": (512, 0.1), "gemm_wgrad": (512, 0.1)}


def draw_cases(seed: int, count: int) -> list[tuple[str, str]]:
    """Sets and cases. M is log-uniform, and each weight shape is as likely as another."""
    shapes = [shape for model in WEIGHTS.values() for shape in model]
    cases = []
    for name, (least, share) in DRAWN_SETS.items():
        draw = random.Random(f"{name} {seed}")
        for _ in range(math.ceil(count * share)):
            m = round(least * (MOST_ROWS / least) ** draw.random())
            n, k = draw.choice(shapes)
            cases.append((name, f"{m}x{n}x{k}"))
    return cases
