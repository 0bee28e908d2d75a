"""Turns transformers' description of a mask into a diagonal, a window, lengths and starts."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from .._arguments import is_on_gpu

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


# A meta tensor has no values, so warming says which kind of padding it stands for.
meta_is_left_padded = False


@dataclass
class Layout:
    """A mask as Kiln's attention takes it."""

    causal: bool = False
    left: int = -1
    right: int = -1
    # The part of a static cache in use: as a number, or else for each row, on the device.
    key_count: int | None = None
    key_counts: Tensor | None = None
    key_starts: Tensor | None = None  # past each row's padding
    # For what else a mask says: either true where a key is seen, or added to the scores. It has four axes.
    matrix: Tensor | None = None
    # Where the rows hold several sequences, these divide all tokens.
    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None


@dataclass
class Description:
    """All that is known of a mask."""

    arguments: dict[str, Any]  # of transformers' mask functions
    layout: Layout | None  # None where only the whole matrix says it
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
        return self.built["matrix"]

    def as_layout(self) -> Layout:
        if "matrix" in self.built:
            return Layout(matrix=self.built["matrix"])
        if self.layout is None:
            whole = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            self.layout = Layout(matrix=masking_utils.sdpa_mask(**self.arguments | whole))
        return self.layout

    def separate_documents(self, position_ids: Tensor) -> None:
        """With a cache, transformers does not look for positions that restart. FlashAttention does."""
        starts = position_ids == 0
        if self.layout is not None and self.layout.query_offsets is not None:
            starts = starts | pad(position_ids.diff() != 1, (1, 0))  # where transformers has split it
        self.has_documents = not can_read(starts) or bool(starts[:, 1:].any())
        if self.has_documents:
            same_document = masking_utils.packed_sequence_mask_function(starts.cumsum(1))
            rule = masking_utils.and_masks(self.arguments["mask_function"], same_document)
            self.arguments = self.arguments | {"mask_function": rule, "allow_is_causal_skip": False}
            if self.layout is not None and self.layout.matrix is None:
                offsets = _split(starts.cumsum(1))
                self.layout = replace(self.layout, query_offsets=offsets, key_offsets=offsets)
            else:
                self.layout = None


def _additive(dtype: torch.dtype = torch.float32, **arguments: Any) -> Tensor | None:
    """transformers' eager_mask copies a number from the host, which a CUDA graph cannot capture."""
    seen: Tensor | None = masking_utils.sdpa_mask(**arguments | {"allow_is_causal_skip": False})
    return None if seen is None else as_additive(seen, dtype)


def as_additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)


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
    if is_plain or not torch.compiler.is_compiling():
        layout, sequence_ids = _read_rules(mask_function)
    else:
        layout, sequence_ids = _infer_rules(mask_function, attention_mask, **sizes)
    layout = None if layout is None else _translate(layout, sequence_ids, attention_mask, **sizes)
    mask.description = Description(
        sizes | {"mask_function": mask_function, "attention_mask": attention_mask}, layout, {}
    )
    return mask


def _translate(
    layout: Layout,
    sequence_ids: Tensor | None,
    padding: Tensor | None,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    device: torch.device | str = "cpu",
    **_: object,
) -> Layout | None:
    """The offsets are the positions of the first query and key. `padding` is true at real tokens."""
    if padding is not None and (
        padding.dim() != 2 or padding.dtype != torch.bool or sequence_ids is not None
    ):
        return None
    if layout.causal and layout.left >= kv_length - 1:
        layout.left = -1
    if sequence_ids is not None:
        layout.query_offsets = layout.key_offsets = _split(sequence_ids)
        return layout

    has_diagonal = layout.causal or layout.left >= 0
    end: int | Tensor
    if has_diagonal and isinstance(q_offset, Tensor):
        # The lookup fails on the device if the cache has no room.
        ends = torch.arange(q_length - kv_offset, kv_length + 1, dtype=torch.int32, device=device)
        layout.key_counts = ends[:, None].expand(-1, batch_size).index_select(0, q_offset.reshape(1))[0]
        end = layout.key_counts[:, None]
    else:
        count: Any = q_offset + (q_length - kv_offset) if has_diagonal else kv_length
        if not (q_length if has_diagonal else 0) <= count <= kv_length:
            return None
        if q_length == 1 and count > 1 and not torch.is_grad_enabled():
            # `generate` compiles its steps into CUDA graphs, and would record one for each value of a number.
            layout.key_counts = torch.full((batch_size,), count, dtype=torch.int32, device=device)
        elif count < kv_length:
            layout.key_count = count
        # A row that repeats one value has only real tokens, or none.
        if padding is not None and layout.causal and padding.stride(1) == 0 and padding.shape[1] == count > 1:
            return layout
        end = count
    if padding is not None:
        _add_padding(layout, pad(padding, (-kv_offset, kv_offset + kv_length - padding.shape[1])), end)
    return layout


def declare_unpadded(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A hook. Given no mask, transformers searches its own positions for packing, and waits for the GPU."""
    tokens = arguments[0] if arguments else keywords.get("input_ids")
    tokens = keywords.get("inputs_embeds") if tokens is None else tokens
    is_bare = all(
        keywords.get(name) is None for name in ("attention_mask", "position_ids", "past_key_values")
    )
    if not is_bare or len(arguments) > 1 or model.config._attn_implementation != "kiln":
        return None
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.shape[1] < 2 or not is_on_gpu(tokens):
        return None
    real = torch.ones((1, 1), dtype=torch.bool, device=tokens.device).expand(tokens.shape[:2])
    return arguments, keywords | {"attention_mask": real}


def _infer_rules(
    mask_function: Rule,
    padding: Tensor | None,
    batch_size: int,
    q_length: int,
    kv_length: int,
    device: torch.device | str,
    **others: Any,
) -> tuple[Layout | None, Tensor | None]:
    """As `_read_rules`, for torch.compile, which cannot look into closures.

    With no rule of the model's own, transformers joins causality only with a window, chunks or packing.
    """
    size = others.get("local_size")
    is_chunked = size is not None and size == getattr(others.get("config"), "attention_chunk_size", None)
    is_causal = "allow_is_bidirectional_skip" not in others
    if others.get("use_vmap", True) or not _is(mask_function, ALL_OF) or is_chunked or not is_causal:
        return None, None
    layout = Layout(True, -1 if size is None else size - 1)
    has_cache = isinstance(others.get("q_offset"), Tensor) or q_length != kv_length
    if padding is not None or others.get("allow_is_causal_skip") or has_cache or q_length == 1:
        return layout, None
    rows, places = torch.arange(batch_size, device=device)[:, None], torch.arange(1, q_length, device=device)
    goes_on = mask_function(rows, 0, places, places - 1).expand(batch_size, -1)
    return layout, pad((~goes_on).cumsum(1), (1, 0))


def _read_rules(mask_function: Rule) -> tuple[Layout | None, Tensor | None]:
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
            return None, None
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


def _add_padding(layout: Layout, kept: Tensor, end: int | Tensor) -> None:
    """`kept` is [batch, keys], and counts only before `end`."""
    places = torch.arange(kept.shape[1], device=kept.device)
    in_use = places < end
    kept = kept & in_use
    counts = kept.sum(1, keepdim=True)
    starts = end - counts
    if can_read(kept):
        forms = (in_use, places < counts, in_use & (places >= starts))
        is_whole, is_right_padded, is_left_padded = torch.stack(
            [(kept == form).all() for form in forms]
        ).tolist()
    else:
        is_whole, is_right_padded, is_left_padded = False, False, kept.is_meta and meta_is_left_padded
    # Under a causal mask, no real token sees the padding after it.
    if is_whole or (is_right_padded and layout.causal):
        return
    if is_left_padded:
        layout.key_starts = starts.flatten().int()
    else:
        layout.matrix = kept[:, None, None, : layout.key_count]


def _split(sequence_ids: Tensor) -> Tensor:
    starts = pad(sequence_ids.diff() != 0, (1, 0), value=True)
    numbers = starts.flatten().cumsum(0)
    # Where the count cannot be read, there is room for a sequence of each token, and the spare are empty.
    count = int(numbers[-1]) if can_read(numbers) else numbers.shape[0]
    bounds = torch.arange(count + 1, device=numbers.device)
    return torch.searchsorted(numbers, bounds, right=True, out_int32=True)
