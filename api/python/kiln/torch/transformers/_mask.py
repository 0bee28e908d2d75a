"""Turns transformers' description of a mask into a diagonal, a window and lengths. No matrix is made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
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


@dataclass
class Packing:
    """How [batch, seq] tokens become packed sequences."""

    offsets: Tensor
    kept: Tensor | None = None  # [batch, seq]; None if all are
    order: tuple[Tensor, Tensor] | None = None  # the row and place of each packed token, the kept ones first


@dataclass
class Mask:
    """Not a tensor, so that a model that computes with its mask fails rather than misreads it."""

    causal: bool = False
    left: int = -1
    right: int = -1
    # The part of a static cache in use: as a number, or else for each row, on the device.
    key_count: int | None = None
    key_counts: Tensor | None = None
    queries: Packing | None = None
    keys: Packing | None = None

    # `generate` makes masks ahead of the model, which takes one of four axes as finished.
    ndim = 4

    def contiguous(self) -> "Mask":
        return self


def make_mask(
    mask_function: Rule = CAUSAL, attention_mask: Tensor | Mask | None = None, **sizes: Any
) -> Mask:
    if isinstance(attention_mask, Mask):
        return attention_mask
    is_plain = mask_function is CAUSAL or mask_function is EVERY_KEY
    return (_translate if is_plain else _translate_untraced)(mask_function, attention_mask, **sizes)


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
) -> Mask:
    """The offsets are the positions of the first query and key. `padding` is true at real tokens."""
    mask, sequence_ids = _read_rules(mask_function)
    if mask.causal and mask.left >= kv_length - 1:
        mask.left = -1
    if sequence_ids is not None:
        mask.queries = mask.keys = _split(sequence_ids)
        return mask

    has_diagonal = mask.causal or mask.left >= 0
    # A static cache advances its offset in place, so this must be a new tensor.
    end = q_offset + (q_length - kv_offset) if has_diagonal else kv_length
    kept = _kept_keys(padding, kv_length, kv_offset, end)
    if kept is None:
        if isinstance(end, Tensor):
            mask.key_counts = end.to(torch.int32).expand(batch_size).contiguous()
        elif q_length == 1 and end > 1 and not torch.is_grad_enabled():
            # `generate` compiles its steps into CUDA graphs, and would record one for each value of a number.
            mask.key_counts = torch.full((batch_size,), end, dtype=torch.int32, device=device)
        elif end < kv_length:
            mask.key_count = end
        return mask

    if mask.left >= 0:
        _refuse_gaps(kept)
    mask.keys = _drop_padding(kept)
    if mask.left >= 0 or (mask.causal and q_length > 1):
        mask.queries = _drop_padding(kept[:, torch.arange(-q_length, 0, device=device) + end])
    else:
        mask.queries = Packing(torch.arange(batch_size + 1, dtype=torch.int32, device=device) * q_length)
    return mask


_translate_untraced = torch.compiler.disable(_translate, reason="Kiln reads this mask's rule from closures")


def _read_rules(mask_function: Rule) -> tuple[Mask, Tensor | None]:
    """Also returns the number of each token's sequence within its row, if rows hold several."""
    mask, sequence_ids = Mask(), None
    for rule in _rules(mask_function):
        if rule is CAUSAL:
            mask.causal = True
        elif rule is EVERY_KEY:
            pass
        elif _is(rule, WINDOW) and mask.left < 0:
            mask.left = _parameter(rule) - 1
        elif _is(rule, TWO_SIDED_WINDOW) and mask.left < 0:
            mask.left = mask.right = _parameter(rule)
        elif _is(rule, SAME_SEQUENCE) and sequence_ids is None:
            sequence_ids = _parameter(rule)
        else:
            raise NotImplementedError(
                f"attention_mask: Kiln cannot express the rule {getattr(rule, '__qualname__', rule)}; "
                'use model.set_attn_implementation("sdpa")'
            )
    if mask.causal:
        mask.right = -1
    return mask, sequence_ids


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


def _can_read(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _kept_keys(padding: Tensor | None, kv_length: int, kv_offset: int, end: int | Tensor) -> Tensor | None:
    """[batch, kv_length], or None if no key before `end` is known to be padding."""
    if padding is None:
        return None
    if padding.dim() != 2:
        raise ValueError(f"attention_mask: the shape is {list(padding.shape)}, but must be [batch, keys]")
    padding = pad(padding, (-kv_offset, kv_offset + kv_length - padding.shape[1]))
    in_use = torch.arange(kv_length, device=padding.device) < end
    kept = padding & in_use
    return None if _can_read(kept) and (kept == in_use).all() else kept


def _refuse_gaps(kept: Tensor) -> None:
    """transformers counts padding in a window's width, which packing would change."""
    is_whole = ((kept & ~pad(kept, (1, -1))).sum(1) <= 1).all()
    message = "attention_mask: with a sliding window, Kiln needs padding to lie at the ends of a row"
    if not _can_read(kept):
        torch._assert_async(is_whole, message)
    elif not is_whole:
        raise NotImplementedError(message)


def _drop_padding(kept: Tensor) -> Packing:
    order = (~kept).flatten().argsort(stable=True)
    offsets = pad(kept.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
    return Packing(offsets, kept, (order // kept.shape[1], order % kept.shape[1]))


def _split(sequence_ids: Tensor) -> Packing:
    starts = pad(sequence_ids.diff() != 0, (1, 0), value=True)
    numbers = starts.flatten().cumsum(0)
    # Where the count cannot be read, there is room for a sequence of each token, and the spare are empty.
    count = int(numbers[-1]) if _can_read(numbers) else numbers.shape[0]
    bounds = torch.arange(count + 1, device=numbers.device)
    return Packing(torch.searchsorted(numbers, bounds, right=True, out_int32=True))
