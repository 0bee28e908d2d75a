"""Random tensors on the GPU, and the comparison that the GPU tests share."""

import pytest

torch = pytest.importorskip("torch")

DEVICE = "cuda"


def randn(*shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def misaligned(tensor):
    """The same values, one element off alignment."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def assert_close(got, expected, tolerance=0.02):
    """Each element, to within a part of its own size and of the typical size."""
    expected = expected.detach().float()
    typical = expected.square().mean().sqrt().item() if expected.numel() else 0
    torch.testing.assert_close(got.detach().float(), expected, rtol=tolerance, atol=tolerance * typical)
