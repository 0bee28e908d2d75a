"""Importing this registers attn_implementation="kiln" with Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attend
from ._mask import make_mask

__all__: list[str] = []

AttentionInterface.register("kiln", attend)
# Without a mask function of the same name, transformers drops the mask.
AttentionMaskInterface.register("kiln", make_mask)
