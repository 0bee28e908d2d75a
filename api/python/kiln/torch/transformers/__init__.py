"""Importing this registers attn_implementation="kiln" with Hugging Face transformers."""

import transformers

OLDEST = (5, 17)

if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST:
    raise ImportError(
        f"kiln.torch needs transformers {OLDEST[0]}.{OLDEST[1]} or later, "
        f"but this is {transformers.__version__}"
    )

from ._attention import attend, attend_paged  # noqa: E402
from ._mask import make_mask  # noqa: E402

__all__: list[str] = []

transformers.AttentionInterface.register("kiln", attend)
transformers.AttentionInterface.register("paged|kiln", attend_paged)
# Without a mask function of the same name, transformers drops the mask.
transformers.AttentionMaskInterface.register("kiln", make_mask)
