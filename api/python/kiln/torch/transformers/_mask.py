"""Turns transformers' description of a mask into a diagonal, a window and lengths."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

Rule = Callable[..., Any]

CAUSAL = masking_utils.causal_mask_function
EVERY_KEY = masking_utils.bidirectional_mask_function

# transformers composes other masks from closures. Their code says which rule each is, and their one cell
# holds its parameter.
ALL_OF = masking_utils.and_masks().__code__
WINDOW = masking_utils.sliding_window_overlay(1).__code__
TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
SAME_SEQUENCE = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__

ATTRIBUTES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn", "_base")
# What generation, checkpointing, hooks and torch.compile do with any argument. None of it needs the matrix.
PROPERTIES = (
    *(Tensor.size, Tensor.dim, Tensor.stride, Tensor.storage_offset, Tensor.is_inference),
    *(Tensor._is_view, Tensor.is_conj, Tensor.is_neg, Tensor.untyped_storage, Tensor.requires_grad.__set__),
    *(
        getattr(Tensor, name).__get__
        for name in dir(Tensor)
        if inspect.isgetsetdescriptor(getattr(Tensor, name))
        and (name.startswith("is_") or name in ATTRIBUTES)
    ),
)
KEEPS_VALUES = (Tensor.to, Tensor.detach)


@dataclass
class Packing:
    """How [batch, seq] tokens become packed sequences."""

    offsets: Tensor
    kept: Tensor | None = None  # [batch, seq]; None if all are
    order: tuple[Tensor, Tensor] | None = None  # the row and place of each packed token, the kept ones first


@dataclass
class Layout:
    """A mask as Kiln's attention takes it."""

    causal: bool = False
    left: int = -1
    right: int = -1
    # The part of a static cache in use: as a number, or else for each row, on the device.
    key_count: int | None = None
    key_counts: Tensor | None = None
    queries: Packing | None = None
    keys: Packing | None = None


@dataclass
class Description:
    """All that is known of a mask."""

    arguments: dict[str, Any]  # of transformers' mask functions
    layout: Layout | str  # or why there is none
    built: dict[str, Tensor | None]  # by implementation
    has_documents: bool | None = None  # until position_ids have been searched for them

    def for_implementation(self, name: str) -> Tensor | None:
        """A model that has had the matrix may have changed it in place."""
        if "matrix" in self.built:
            return self.built["matrix"]
        if name not in self.built:
            self.built[name] = (_additive if name == "eager" else masking_utils.sdpa_mask)(**self.arguments)
        return self.built[name]

    def matrix(self) -> Tensor | None:
        if "matrix" not in self.built:
            self.built["matrix"] = _additive(**self.arguments | {"allow_is_bidirectional_skip": False})
            self.layout = "the model computes with its mask"
        return self.built["matrix"]

    def separate_documents(self, position_ids: Tensor) -> None:
        """With a cache, transformers does not look for positions that restart. FlashAttention does."""
        starts = position_ids == 0
        self.has_documents = not can_read(starts) or bool(starts[:, 1:].any())
        if self.has_documents:
            same_document = masking_utils.packed_sequence_mask_function(starts.cumsum(1))
            rule = masking_utils.and_masks(self.arguments["mask_function"], same_document)
            self.arguments = self.arguments | {"mask_function": rule, "allow_is_causal_skip": False}
            if isinstance(self.layout, Layout):
                packing = _split(starts.cumsum(1))
                self.layout = replace(self.layout, queries=packing, keys=packing)


def _additive(dtype: torch.dtype = torch.float32, **arguments: Any) -> Tensor | None:
    """transformers' eager_mask copies a number from the host, which a CUDA graph cannot capture."""
    seen: Tensor | None = masking_utils.sdpa_mask(**arguments | {"allow_is_causal_skip": False})
    return (
        None
        if seen is None
        else torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)
    )


class Mask(Tensor):
    """The additive mask [batch, 1, queries, keys]. It is built only if something computes with it."""

    description: Description

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in PROPERTIES or func in KEEPS_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
                if func in PROPERTIES:
                    return result
                if isinstance(args[0], Mask) and (result.dtype, result.device) == (
                    args[0].dtype,
                    args[0].device,
                ):
                    return args[0]
        args, kwargs = tree_map_only(Mask, lambda mask: mask.description.matrix(), (args, kwargs))
        return func(*args, **kwargs)

    def contiguous(self, *_: Any, **__: Any) -> "Mask":
        return self


def make_mask(mask_function: Rule = CAUSAL, attention_mask: Tensor | None = None, **sizes: Any) -> Mask:
    # A static cache advances its offset in place.
    sizes = {name: value.clone() if isinstance(value, Tensor) else value for name, value in sizes.items()}
    shape = (sizes["batch_size"], 1, sizes["q_length"], sizes["kv_length"])
    mask = (
        torch.empty((), dtype=sizes.get("dtype"), device=sizes.get("device")).expand(shape).as_subclass(Mask)
    )
    is_plain = mask_function is CAUSAL or mask_function is EVERY_KEY
    layout = (_translate if is_plain else _translate_untraced)(mask_function, attention_mask, **sizes)
    mask.description = Description(
        sizes | {"mask_function": mask_function, "attention_mask": attention_mask}, layout, {}
    )
    return mask


def _translate(
    mask_function: Rule,
    padding: Tensor | None,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    device: torch.device | str = "cpu",
    **_: object,
) -> Layout | str:
    """The offsets are the positions of the first query and key. `padding` is true at real tokens."""
    layout, sequence_ids = _read_rules(mask_function)
    if isinstance(layout, str):
        return layout
    if padding is not None and (
        padding.dim() != 2 or padding.dtype != torch.bool or sequence_ids is not None
    ):
        return "its padding is no boolean [batch, keys], or comes with packed sequences"
    if layout.causal and layout.left >= kv_length - 1:
        layout.left = -1
    if sequence_ids is not None:
        layout.queries = layout.keys = _split(sequence_ids)
        return layout

    has_diagonal = layout.causal or layout.left >= 0
    end = q_offset + (q_length - kv_offset) if has_diagonal else kv_length
    if not isinstance(end, Tensor) and not (q_length if has_diagonal else 0) <= end <= kv_length:
        return "its diagonal leaves the keys"
    kept = _kept_keys(padding, kv_length, kv_offset, end)
    if kept is None:
        if isinstance(end, Tensor):
            layout.key_counts = end.to(torch.int32).expand(batch_size).contiguous()
        elif q_length == 1 and end > 1 and not torch.is_grad_enabled():
            # `generate` compiles its steps into CUDA graphs, and would record one for each value of a number.
            layout.key_counts = torch.full((batch_size,), end, dtype=torch.int32, device=device)
        elif end < kv_length:
            layout.key_count = end
        return layout

    if layout.left >= 0 and _has_gaps(kept):
        return "a sliding window spans padding within a row"
    layout.keys = _drop_padding(kept)
    if layout.left >= 0 or (layout.causal and q_length > 1):
        layout.queries = _drop_padding(kept[:, torch.arange(-q_length, 0, device=device) + end])
    else:
        layout.queries = Packing(torch.arange(batch_size + 1, dtype=torch.int32, device=device) * q_length)
    return layout


_translate_untraced = torch.compiler.disable(_translate, reason="Kiln reads this mask's rule from closures")


def _read_rules(mask_function: Rule) -> tuple[Layout | str, Tensor | None]:
    """Also returns the number of each token's sequence within its row, if rows hold several."""
    layout, sequence_ids = Layout(), None
    for rule in _rules(mask_function):
        if rule is CAUSAL:
            layout.causal = True
        elif rule is EVERY_KEY:
            pass
        elif _is(rule, WINDOW) and layout.left < 0:
            layout.left = _parameter(rule) - 1
        elif _is(rule, TWO_SIDED_WINDOW) and layout.left < 0:
            layout.left = layout.right = _parameter(rule)
        elif _is(rule, SAME_SEQUENCE) and sequence_ids is None:
            sequence_ids = _parameter(rule)
        else:
            return f"its mask has the rule {getattr(rule, '__qualname__', type(rule).__name__)}", None
    if layout.causal:
        layout.right = -1
    return layout, sequence_ids


def _rules(rule: Rule) -> Iterator[Rule]:
    if _is(rule, ALL_OF):
        for part in _parameter(rule):
            yield from _rules(part)
    else:
        yield rule


def _is(rule: Rule, code: object) -> bool:
    return getattr(rule, "__code__", None) is code


def _parameter(rule: Any) -> Any:
    (cell,) = rule.__closure__
    return cell.cell_contents


def can_read(tensor: Tensor) -> bool:
    is_captured = (
        tensor.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    )
    return not (torch.compiler.is_compiling() or tensor.is_meta or is_captured)


def _kept_keys(padding: Tensor | None, kv_length: int, kv_offset: int, end: int | Tensor) -> Tensor | None:
    """[batch, kv_length], or None if no key before `end` is known to be padding."""
    if padding is None:
        return None
    padding = pad(padding, (-kv_offset, kv_offset + kv_length - padding.shape[1]))
    in_use = torch.arange(kv_length, device=padding.device) < end
    kept = padding & in_use
    return None if can_read(kept) and (kept == in_use).all() else kept


def _has_gaps(kept: Tensor) -> bool:
    """Packing would take gaps out of a window's width. A mask that cannot be read may have some."""
    return not kept.is_meta and (not can_read(kept) or bool(((kept & ~pad(kept, (1, -1))).sum(1) > 1).any()))


def _drop_padding(kept: Tensor) -> Packing:
    order = (~kept).flatten().argsort(stable=True)
    offsets = pad(kept.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
    return Packing(offsets, kept, (order // kept.shape[1], order % kept.shape[1]))


def _split(sequence_ids: Tensor) -> Packing:
    starts = pad(sequence_ids.diff() != 0, (1, 0), value=True)
    numbers = starts.flatten().cumsum(0)
    # Where the count cannot be read, there is room for a sequence of each token, and the spare are empty.
    count = int(numbers[-1]) if can_read(numbers) else numbers.shape[0]
    bounds = torch.arange(count + 1, device=numbers.device)
    return Packing(torch.searchsorted(numbers, bounds, right=True, out_int32=True))
