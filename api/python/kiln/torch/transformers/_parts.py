"""What all patched modules share: their class, their record, and the rule for which calls Kiln takes.

A module is patched by giving it a subclass of its own class. That keeps its parameters, their names and its
hooks, and leaves the stock code one `super()` away.
"""

from dataclasses import dataclass, field
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

from .._arguments import is_on_gpu
from .._attention_inputs import HALVES

# From PyTorch 2.11, a traced buffer has the type Buffer.
PLAIN_TYPES = (Tensor, nn.Parameter, nn.Buffer)


@dataclass
class Part:
    """The attribute `_kiln` of a module that `patch` has looked at."""

    name: str
    strict: bool = False
    refusal: str = ""  # why no call goes to Kiln
    details: Any = None  # what was recognised
    fallbacks: dict[str, None] = field(default_factory=dict)  # why calls went back to PyTorch

    def go_back(self, reason: str) -> None:
        if self.strict:
            raise NotImplementedError(f"kiln.torch: this {self.name} would run on PyTorch: {reason}")
        if not torch.compiler.is_compiling():
            self.fallbacks[reason] = None


class Patched:
    """The base of the classes that come before a module's own."""

    _kiln: Part

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()


@cache
def _subclass(patch: type, stock: type) -> type:
    # transformers and accelerate find layers by their class's name and module.
    return type(stock.__name__, (patch, stock), {"__module__": stock.__module__})


def _blank(patch: type, stock: type) -> Any:
    return object.__new__(_subclass(patch, stock))


def apply_patch(module: nn.Module, patch: type) -> None:
    _set_class(module, _subclass(patch, module.__class__))


def remove_patch(module: nn.Module) -> None:
    _set_class(module, _without_patch(type(module)))


def _without_patch(cls: type) -> type:
    """FSDP may have made a subclass of its own since."""
    if not issubclass(cls, Patched):
        return cls
    if Patched in cls.__bases__[0].__bases__:
        return cls.__bases__[1]
    return type(cls.__name__, tuple(map(_without_patch, cls.__bases__)), dict(vars(cls)))


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    is_wrapped = has_accelerate_hook(module)
    module.__class__ = cls
    if is_wrapped:
        vars(module)["_old_forward"] = MethodType(cls.forward, module)


def has_accelerate_hook(module: nn.Module) -> bool:
    """Such a hook replaces `forward`, and calls the one that the class had at the time."""
    return (
        "_hf_hook" in vars(module)
        and getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward
    )


def is_bare(module: nn.Module, patch: type | None = None) -> bool:
    """Whether Kiln may do a module's work without calling it. Hooks and adapters may come after the patch."""
    if patch is not None and type(module).__bases__[0] is not patch:
        return False
    hooks = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    return not (hooks or "forward" in module.__dict__ or all_modules._has_any_global_hook())


def why_not(*tensors: Tensor | None) -> str:
    """Why Kiln's ops do not take these operands, or "" if they do."""
    first = tensors[0]
    is_autocast = torch.is_autocast_enabled("cuda")
    for x in tensors:
        if x is None:
            continue
        if type(x) not in PLAIN_TYPES or x.layout != torch.strided or x.is_nested:
            return f"a tensor is a {type(x).__name__}, or is sparse or nested"
        if first is None or not is_on_gpu(x) or x.device != first.device:
            return f"a tensor is on {x.device}"
        if not (x.dtype in HALVES or is_autocast and x.dtype == torch.float32) or not (
            is_autocast or x.dtype == first.dtype
        ):
            return f"a tensor is {x.dtype}"
    return "forward-mode differentiation is on" if forward_ad._current_level >= 0 else _why_not_on(first)


def why_not_gemm(*tensors: Tensor | None) -> str:
    return why_not(*tensors) or _why_not_on(tensors[0], uses_tensor_cores=True)


# A meta tensor has no GPU, so warming says which it stands for.
meta_has_wgmma = True


def reads_joined_weights(x: Tensor) -> bool:
    """Only Hopper's GEMMs read several weights as one, without a copy."""
    return _generation(x.device) == 9 if x.is_cuda else meta_has_wgmma


def _why_not_on(x: Tensor | None, uses_tensor_cores: bool = False) -> str:
    major = _generation(x.device) if x is not None and x.is_cuda else 9
    if major not in (8, 9, 10, 12):
        return "Kiln has no kernels for this GPU"
    # By public reports, mma.sync reaches about 30% of what this GPU's own instructions do.
    return "PyTorch's kernels are faster on this GPU" if major == 10 and uses_tensor_cores else ""


_generations: dict[torch.device, int] = {}


@torch.compiler.assume_constant_result
def _generation(device: torch.device) -> int:
    if device not in _generations:
        _generations[device] = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
    return _generations[device]
