"""Linear layers and gated MLPs on Kiln.

A module is patched by changing its class, which keeps its parameters, their names and its hooks, and lets it
be copied and pickled.
"""

import operator

from torch import Tensor, fx, nn
from transformers import activations, pytorch_utils

from .._linear import gated_linear, linear

ACTIVATIONS: dict[type, str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}

# The fast kernels need rows that are multiples of 16 bytes.
ROW_MULTIPLE = 8


class KilnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class KilnConv1D(pytorch_utils.Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.t(), self.bias)


class KilnGatedMlp(nn.Module):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Module
    act_fn: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if _can_fuse(self):
            activation = ACTIVATIONS[type(self.act_fn)]
            return self.down_proj(gated_linear(x, self.gate_proj.weight, self.up_proj.weight, activation))
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def patch_layers(model: nn.Module) -> None:
    # Subclasses, such as quantised layers, compute something else.
    classes: dict[type, type] = {nn.Linear: KilnLinear, pytorch_utils.Conv1D: KilnConv1D}
    for module in model.modules():
        if type(module) in classes and all(size % ROW_MULTIPLE == 0 for size in module.weight.shape):
            module.__class__ = classes[type(module)]
        elif _is_gated_mlp(module):
            module.__class__ = KilnGatedMlp


def _can_fuse(mlp: KilnGatedMlp) -> bool:
    """Asked at each call, since an adapter or a hook may come after the patch, and must not be skipped."""
    projections = (mlp.gate_proj, mlp.up_proj)
    return (
        type(mlp.act_fn) in ACTIVATIONS
        and all(type(each) is KilnLinear and each.bias is None for each in projections)
        and not any(_is_hooked(each) for each in (*projections, mlp.act_fn))
    )


def _is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(hooks or module._backward_hooks or module._backward_pre_hooks or "forward" in module.__dict__)


class _ShallowTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _is_gated_mlp(module: nn.Module) -> bool:
    """The names of its parts are not enough: some models clamp, scale or sparsify between them."""
    if {name for name, _ in module.named_children()} != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return False
    try:
        graph = _ShallowTracer().trace(module)
    except Exception:  # whatever cannot be traced is not the plain formula
        return False
    if len(graph.nodes) != 7:  # the input, the four parts, the product and the output
        return False
    gate, up = ("act_fn", ("gate_proj", "x")), ("up_proj", "x")
    return _formula(graph.output_node().args[0]) == ("down_proj", (operator.mul, gate, up))


def _formula(node: object) -> object:
    if not isinstance(node, fx.Node):
        return node
    return "x" if node.op == "placeholder" else (node.target, *map(_formula, node.all_input_nodes))
