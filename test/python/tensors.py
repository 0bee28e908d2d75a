"""Random tensors on the GPU, meta tensors, and the comparisons that the tests share."""

import sys

import pytest

torch = pytest.importorskip("torch")

DEVICE = "cuda"


def randn(*shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def described(tensors):
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def indices(values, device=None):
    return torch.tensor(values, dtype=torch.int32, device=device or DEVICE)


def misaligned(tensor):
    """The same values, one element off alignment."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def assert_close(got, expected, tolerance=0.02):
    """Each element, to within a part of its own size and of the typical finite size."""
    expected = expected.detach().float()
    typical = expected.nan_to_num(0, 0, 0).square().mean().sqrt().item() if expected.numel() else 0
    torch.testing.assert_close(got.detach().float(), expected, rtol=tolerance, atol=tolerance * typical)


def assert_gradients_close(got, expected, inputs, incoming, tolerance=0.02):
    ours, theirs = (torch.autograd.grad(y, inputs, incoming.to(y.dtype)) for y in (got, expected))
    for gradient, right in zip(ours, theirs, strict=True):
        assert_close(gradient, right, tolerance)


def assert_inductor_compiles_once(layer, inputs):
    """For all their token counts, and gives the bits of an eager call."""
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for x in inputs:
        assert torch.equal(compiled(x), layer(x))
        compiled = torch.compiler.set_stance("fail_on_recompile")(compiled)


def use_host(monkeypatch, host):
    """kiln.torch launches through `host`, and takes tensors of the CPU."""
    for name, module in list(sys.modules.items()):
        for attribute, value in (("host", host), ("is_on_gpu", lambda tensor: True)):
            if name.startswith("kiln.torch.") and hasattr(module, attribute):
                monkeypatch.setattr(module, attribute, value)
