"""The patched forms of a model's modules. Each asks at every call whether Kiln serves it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.loss.loss_utils import ForCausalLMLoss

from .._arguments import autocast
from .._linear import gated_linear, linear
from .._loss import cross_entropy
from .._mlp import gated_mlp
from .._moe import mix_experts
from .._norms import norm
from ._parts import Part, Patched, is_bare, why_not, why_not_gemm
from ._recognition import ACTIVATIONS

OTHER_ARGUMENTS = "it has further arguments, or keywords"


def _sole(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A call's one positional argument, or None. Only a module's own `forward` knows its keywords."""
    return arguments[0] if len(arguments) == 1 and not keywords else None


class Linear(Patched):
    weight: Tensor
    bias: Tensor | None

    def matrix(self) -> Tensor:
        return self.weight.t() if self._kiln.details == "transposed" else self.weight

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        x = _sole(arguments, keywords)
        if reason := OTHER_ARGUMENTS if x is None else why_not_gemm(x, self.weight, self.bias):
            self._kiln.go_back(reason)
            return super().forward(*arguments, **keywords)  # type: ignore[misc]
        return linear(x, self.matrix(), self.bias)


class GatedMlp(Patched):
    """Where it cannot fuse, its linear layers still choose for themselves."""

    _modules: dict[str, Any]

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        x = _sole(arguments, keywords)
        return super().forward(*arguments, **keywords) if x is None else self.add_to(None, x)  # type: ignore[misc]

    def add_to(self, residual: Tensor | None, x: Tensor) -> Tensor:
        """`residual + self(x)`, in the epilogue of the last GEMM."""
        gate, up, activation, down = (self._modules[name] for name in self._kiln.details)
        is_plain = (
            type(activation) in ACTIVATIONS
            and is_bare(activation)
            and is_bare(gate, Linear)
            and is_bare(up, Linear)
        )
        if (
            not is_plain
            or gate.bias is not None
            or up.bias is not None
            or why_not_gemm(x, gate.weight, up.weight)
        ):
            y: Tensor = super().forward(x)  # type: ignore[misc]
        else:
            w_gate, w_up = gate.matrix().chunk(2) if gate is up else (gate.matrix(), up.matrix())
            name = ACTIVATIONS[type(activation)]
            if is_bare(down, Linear) and down.bias is None and not why_not_gemm(x, down.weight):
                return gated_mlp(x, w_gate, w_up, down.matrix(), name, residual)
            y = down(gated_linear(x, w_gate, w_up, name))
        return y if residual is None else residual + y


class Norm(Patched):
    weight: Tensor

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        x = _sole(arguments, keywords)
        if reason := OTHER_ARGUMENTS if x is None else self.why_not(x):
            self._kiln.go_back(reason)
            return super().forward(*arguments, **keywords)  # type: ignore[misc]
        return self.normalize(x, None)[0]

    def why_not(self, x: Tensor) -> str:
        if reason := why_not(x, self.weight, getattr(self, "bias", None)):
            return reason
        # The result's dtype would be up to the module.
        if x.dtype != self.weight.dtype or (x.dtype != torch.float32 and torch.is_autocast_enabled("cuda")):
            return "autocast mixes its dtypes"
        return "" if x.shape[-1:] == self.weight.shape else "its weight broadcasts"

    def normalize(self, x: Tensor, residual: Tensor | None) -> Any:
        """The result, and the sum with any residual."""
        eps, centered, offset = self._kiln.details
        return norm(
            x, self.weight, getattr(self, "bias", None), residual, float(getattr(self, eps)), centered, offset
        )


class DecoderLayer(Patched):
    """Adds the first residual in the norm after it, and the second in the MLP's last GEMM."""

    _modules: dict[str, Any]

    def forward(self, hidden_states: Tensor, *others: Any, **keywords: Any) -> Tensor:
        if others:
            return super().forward(hidden_states, *others, **keywords)  # type: ignore[misc]
        *names, defaults = self._kiln.details
        first_norm, attention, second_norm, mlp = (self._modules[name] for name in names)
        update = attention(hidden_states=first_norm(hidden_states), **defaults | keywords)[0]
        is_alike = (update.dtype, update.shape) == (hidden_states.dtype, hidden_states.shape)
        if (
            is_alike
            and is_bare(second_norm, Norm)
            and not (why_not(update, hidden_states) or second_norm.why_not(update))
        ):
            x, h = second_norm.normalize(update, hidden_states)
        else:
            h = hidden_states + update
            x = second_norm(h)
        return mlp.add_to(h, x) if is_bare(mlp, GatedMlp) and x.dtype == h.dtype else h + mlp(x)


class Experts(Patched):
    gate_up_proj: Tensor
    down_proj: Tensor
    act_fn: nn.Module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        reason = why_not_gemm(hidden_states, self.gate_up_proj, self.down_proj)
        if reason or not is_bare(self.act_fn) or hidden_states.dim() != 2:
            self._kiln.go_back(reason or "its activation has a hook, or its input is no matrix")
            return super().forward(hidden_states, top_k_index, top_k_weights)  # type: ignore[misc]
        operands = autocast(hidden_states, self.gate_up_proj, self.down_proj)
        return mix_experts(
            operands[0], operands[1], operands[2], top_k_index, top_k_weights, self._kiln.details
        ).to(hidden_states.dtype)


class CausalLoss:
    """Takes the place of a model's `loss_function`, and makes no copy of the logits in f32."""

    def __init__(self, part: Part) -> None:
        self.part = part

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        reason = why_not(logits) or (
            "" if logits.shape == (*target.shape, vocab_size) else "the labels have another shape"
        )
        if reason:
            self.part.go_back(reason)
        # A compiled model adds a gradient of zeros to that of the logits, which only Inductor's loss fuses.
        if reason or is_compiling():
            return ForCausalLMLoss(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others
            )
        loss = cross_entropy(
            logits, target.to(logits.device), ignore_index, "mean" if num_items_in_batch is None else "sum"
        )
        return (
            loss if num_items_in_batch is None else loss / torch.as_tensor(num_items_in_batch).to(loss.device)
        )
