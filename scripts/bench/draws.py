"""Cases drawn from a seed, so that no figure rests on sizes that a rule was fitted to."""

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

HEAD_SIZES = (64, 72, 80, 96, 128, 128, 192, 256)
LEAST_LENGTH, MOST_LENGTH = 100, 16384
ATTENTION_SHARE = 0.4

# Each drawn set of rows, with its greatest width.
ROW_SETS = {
    "rms_norm_drawn": 16384,
    "rms_norm_bwd_drawn": 16384,
    "layer_norm_drawn": 16384,
    "layer_norm_bwd_drawn": 16384,
    "softmax_drawn": 65536,
    "softmax_bwd_drawn": 65536,
}
ROW_COUNT, LEAST_WIDTH, WIDTH_MULTIPLE = 8192, 768, 64
ROW_SHARE = 0.05


def draw_cases(seed: int, count: int) -> list[tuple[str, str]]:
    """Sets and cases, with `count` of gemm_drawn."""
    attention = draw_attention(random.Random(f"attention {seed}"), math.ceil(count * ATTENTION_SHARE))
    return [
        *draw_gemms(seed, count),
        *(("sdpa_fwd_drawn", case) for case in attention),
        *(("sdpa_bwd_drawn", f"{case} backward") for case in attention),
        *draw_rows(seed, math.ceil(count * ROW_SHARE)),
    ]


def log_uniform(draw: random.Random, least: int, most: int) -> int:
    return round(least * math.pow(most / least, draw.random()))


def draw_rows(seed: int, count: int) -> list[tuple[str, str]]:
    """The width is log-uniform."""
    cases = []
    for name, most in ROW_SETS.items():
        draw = random.Random(f"{name} {seed}")
        for _ in range(count):
            width = log_uniform(draw, LEAST_WIDTH, most) // WIDTH_MULTIPLE * WIDTH_MULTIPLE
            cases.append((name, f"{ROW_COUNT}x{width}"))
    return cases


def draw_attention(draw: random.Random, count: int) -> list[str]:
    """The length is log-uniform, and a batch has 4,096 to 16,384 tokens."""
    cases = []
    for _ in range(count):
        length = log_uniform(draw, LEAST_LENGTH, MOST_LENGTH)
        batch = max(draw.randint(4096, 16384) // length, 1)
        group, size = draw.randint(1, 8), draw.choice(HEAD_SIZES)
        kv_heads = math.ceil(draw.randint(8, 32) / group)
        mask = draw.choice(["causal", "full"])
        cases.append(f"b{batch} h{group * kv_heads}/{kv_heads} s{length} d{size} {mask}")
    return cases


def draw_gemms(seed: int, count: int) -> list[tuple[str, str]]:
    """M is log-uniform, and each weight shape is as likely as another."""
    shapes = [shape for model in WEIGHTS.values() for shape in model]
    cases = []
    for name, (least, share) in DRAWN_SETS.items():
        draw = random.Random(f"{name} {seed}")
        for _ in range(math.ceil(count * share)):
            m = log_uniform(draw, least, MOST_ROWS)
            n, k = draw.choice(shapes)
            cases.append((name, f"{m}x{n}x{k}"))
    return cases
