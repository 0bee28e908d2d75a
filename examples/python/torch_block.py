"""A transformer block from Kiln's PyTorch ops, compiled once for all lengths."""

import torch
from torch import Tensor

from kiln.torch import attention, linear

HEADS, HEAD_SIZE = 8, 128
WIDTH = HEADS * HEAD_SIZE


def weights(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, device="cuda", dtype=torch.bfloat16).normal_(std=columns**-0.5)


w_qkv, w_out = weights(3 * WIDTH, WIDTH), weights(WIDTH, WIDTH)
w_up, w_down = weights(4 * WIDTH, WIDTH), weights(WIDTH, 4 * WIDTH)


@torch.compile(fullgraph=True, dynamic=True)
def block(x: Tensor) -> Tensor:
    q, k, v = linear(x, w_qkv).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(2)
    x = linear(attention(q, k, v, causal="top_left").flatten(2), w_out, residual=x)
    return linear(linear(x, w_up, activation="gelu"), w_down, residual=x)


for length in (500, 1024):
    print(block(torch.randn(2, length, WIDTH, device="cuda", dtype=torch.bfloat16)).shape)
