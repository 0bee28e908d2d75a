"""`linear` in f32, and on rows that are not aligned."""

import pytest
from tensors import torch

import kiln.torch


def worst_error(x, w):
    """Of the result and both gradients, as a fraction of each one's largest value."""
    inputs = [each.clone().requires_grad_() for each in (x, w)]
    exact = [each.double().requires_grad_() for each in (x, w)]
    y, expected = kiln.torch.linear(*inputs), torch.nn.functional.linear(*exact)
    dy = torch.randn_like(y)
    pairs = [
        (y, expected),
        *zip(
            torch.autograd.grad(y, inputs, dy), torch.autograd.grad(expected, exact, dy.double()), strict=True
        ),
    ]
    return max(((got - wanted).abs().max() / wanted.abs().max()).item() for got, wanted in pairs)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_follows_pytorchs_setting(device, precision):
    x, w = torch.randn(40, 1024, device=device), torch.randn(24, 1024, device=device)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        error = worst_error(x, w)
    finally:
        torch.set_float32_matmul_precision(before)
    assert error < 1e-5 if precision == "highest" else 1e-5 < error < 3e-3


def test_rows_need_not_be_aligned(device):
    x, w = (torch.randn(rows, 515, device=device, dtype=torch.bfloat16) for rows in (33, 257))
    assert worst_error(x, w) < 1e-2
