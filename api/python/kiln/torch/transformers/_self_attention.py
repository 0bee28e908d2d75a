"""What a decoder does around attention: the three projections, rotary positions and the cache write."""

from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arguments import FLOATS, autocast, needs_gradient
from .._qkv import JOINED_ROW_MULTIPLE, project_qkv
from .._rotary import rotary_tables, rotate_halves
from ._cache import on_kiln
from ._layers import Linear
from ._parts import PLAIN_TYPES, Patched, is_bare, reads_joined_weights, why_not, why_not_gemm

ROTARY = "apply_rotary_pos_emb"
PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class RotaryEmbedding(Patched):
    inv_freq: Tensor
    attention_scaling: float

    def forward(self, x: Tensor, position_ids: Tensor) -> Any:
        if reason := why_not(x) or self.why_not(x.device, position_ids):
            self._kiln.go_back(reason)
            return super().forward(x, position_ids)  # type: ignore[misc]
        return rotary_tables(position_ids, self.inv_freq, float(self.attention_scaling), x.dtype)

    def why_not(self, device: torch.device, position_ids: Tensor) -> str:
        if (type(position_ids), position_ids.dim(), position_ids.dtype) != (Tensor, 2, torch.int64):
            return "its positions are not a plain matrix of int64"
        own = self.inv_freq
        if type(own) not in PLAIN_TYPES or own.dtype not in FLOATS or own.requires_grad:
            return "its frequencies are not a plain tensor of up to 32 bits, or need a gradient"
        return "" if device == position_ids.device == own.device else "its tensors are on several devices"


class RotaryAttention(Patched):
    """Runs the module's own `forward`, on stand-ins for its projections, rotary function and cache."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        details = self._kiln.details
        forward = details.stock_class.forward
        if not is_compiling():
            forward = _with_rotary(forward, forward.__globals__[ROTARY], details.rotary)
            if keywords.get("past_key_values") is not None:
                keywords["past_key_values"] = on_kiln(
                    keywords["past_key_values"], keywords.get("attention_mask")
                )
        return forward(_Projecting(self) if details.joins_projections else self, *arguments, **keywords)


class _Projecting:
    """Stands for an attention module in one call. Whichever projection comes first computes all three."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._input: Tensor | None = None
        self._results: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def q_proj(self, x: Tensor) -> Tensor:
        return self._project(0, x)

    def k_proj(self, x: Tensor) -> Tensor:
        return self._project(1, x)

    def v_proj(self, x: Tensor) -> Tensor:
        return self._project(2, x)

    def _project(self, index: int, x: Tensor) -> Any:
        if self._input is None:
            self._input = x
            self._results = _project_all(x, [getattr(self._module, name) for name in PROJECTIONS])
        if self._results is not None and x is self._input:
            return self._results[index]
        return getattr(self._module, PROJECTIONS[index])(x)


def _project_all(x: Tensor, layers: list[Any]) -> Any:
    """None where the layers must be called."""
    if not all(layer is not None and is_bare(layer, Linear) for layer in layers):
        return None
    weights, biases = [layer.matrix() for layer in layers], [layer.bias for layer in layers]
    if why_not_gemm(x, *weights, *biases) or not reads_joined_weights(x):
        return None
    if len({bias is None for bias in biases}) > 1:
        return None
    if any(
        w.shape[0] % JOINED_ROW_MULTIPLE != 0 or w.shape[1:] != x.shape[-1:] or w.stride(1) != 1
        for w in weights
    ):
        return None
    y = project_qkv(*autocast(x, *weights, *biases))
    # A model may clip these in place, which autograd refuses in the parts of an ordinary split.
    split = torch.split_with_sizes if is_compiling() or not y.requires_grad else torch.unsafe_split_with_sizes
    q, k, v = split(y, [w.shape[0] for w in weights], -1)
    # Attention saves v, and a view would keep q and k alive beside their rotations.
    return q, k, v.contiguous() if y.requires_grad else v


class _Scope(dict[str, Any]):
    """A function's globals, with some replaced. The others follow their module."""

    def __init__(self, others: dict[str, Any], **replaced: Any) -> None:
        super().__init__(replaced, __builtins__=others["__builtins__"])
        self.others = others

    def __missing__(self, name: str) -> Any:
        return self.others[name]


@cache
def _with_rotary(forward: Any, stock: Any, recognised: Any) -> Any:
    def apply(*tensors: Tensor, **keywords: Any) -> Any:
        if len(tensors) != 4 or keywords or not _can_rotate(*tensors):
            return stock(*tensors, **keywords)
        return rotate_halves(*tensors)

    if stock is not recognised:  # another library has replaced it since
        return forward
    scope = _Scope(forward.__globals__, **{ROTARY: apply})
    result = FunctionType(
        forward.__code__, scope, forward.__name__, forward.__defaults__, forward.__closure__
    )
    result.__kwdefaults__ = forward.__kwdefaults__
    return result


def _can_rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if (
        why_not(q, k, cos, sin)
        or needs_gradient(cos, sin)
        or q.dim() != 4
        or not q.dtype == k.dtype == cos.dtype
    ):
        return False
    batch, _, seq, dim = q.shape
    return (
        (*k.shape[:1], *k.shape[2:]) == (batch, seq, dim)
        and dim % 2 == 0
        and sin.shape == cos.shape in ((batch, seq, dim), (1, seq, dim))
    )
