"""Runs kiln.torch on the CPU in f32, with plain PyTorch in the place of each launch."""

import plain
from tensors import torch, use_host

import kiln.torch.transformers._warming  # noqa: F401  (and with it every other module)
from kiln.torch import _formula, _linear
from kiln.torch._arguments import as_rows
from kiln.torch.transformers import _attention, _parts


class Host:
    """The native side. It lists the launches."""

    def __init__(self):
        self.launches = []

    def route(self, arguments):
        return 2 if self.is_eager([x for x in arguments if isinstance(x, torch.Tensor)]) else 1

    def is_eager(self, tensors):
        return not torch.is_grad_enabled() or not any(x is not None and x.requires_grad for x in tensors)

    def linear(self, x, w, w_up, bias, activation, residual, constant, y, preactivation, up):
        self.launches.append("linear" if w_up is None else "gated_linear")
        z, u = plain.linear(x, w, bias), 1 if w_up is None else plain.linear(x, w_up)
        result = plain.activate(activation, z) * u + (0 if residual is None else residual)
        fill((y, preactivation, up), (result, z, u))

    def weight_gradient(self, dy, x, dw):
        self.launches.append("weight_gradient")
        fill([dw], [as_rows(dy).t() @ as_rows(x)])

    def scaled_linear(self, x, w, x_scales, w_scales, recipes, bias, offsets, activation, gated, y):
        self.launches.append("grouped_linear")
        options = {"activation": activation, "gated": gated, "out_dtype": y.dtype}
        fill([y], [plain.Rounded.grouped_linear(x, w, offsets, bias, **options)])

    def grouped_gradient(self, dy, x, offsets, dw):
        self.launches.append("grouped_gradient")
        bounds = offsets.tolist()
        fill([dw], [torch.stack([dy[:, a:b] @ x[a:b] for a, b in zip(bounds, bounds[1:], strict=False)])])

    def formula(self, formula, tensors, *constants):
        self.launches.append(formula.name)
        count = len(formula.inputs)
        tensors = [
            x if x is None else x[None].flatten(0, -rank)
            for x, rank in zip(tensors, formula.ranks, strict=True)
        ]
        inputs = [x.long() if x is not None and x.dtype == torch.int32 else x for x in tensors[:count]]
        fill(tensors[count:], formula.function(*inputs, *constants))

    def attention(self, *arguments, **keywords):
        self.launches.append("attention")
        return plain.attention(*arguments, **keywords)


def fill(outputs, results):
    for output, result in zip(outputs, results, strict=True):
        if output is not None:
            output.detach().copy_(result.detach())


def install(monkeypatch):
    host = Host()
    use_host(monkeypatch, host)
    monkeypatch.setattr(_linear, "_try_eager", lambda *_: None)
    monkeypatch.setattr(_formula.Formula, "launch", lambda *arguments: host.formula(*arguments))
    monkeypatch.setattr(_attention, "attention", host.attention)
    monkeypatch.setattr(_parts, "HALVES", (torch.float32,))
    return host
