"""The workload of each set in cases.csv."""

from collections.abc import Callable

from attention_backward import Backward, DeterministicBackward, MmaBackward
from workloads import (
    Attention,
    EagerLinear,
    Fp8Attention,
    Gelu,
    Gemm,
    PaddedAttention,
    PagedAttention,
    SwiGlu,
    Workload,
)

SETS: dict[str, Callable[[str], Workload]] = {
    "gemm_bf16": Gemm,
    "swiglu_bf16": SwiGlu,
    "gelu_bf16": Gelu,
    "sdpa_fwd": Attention,
    "sdpa_fwd_d64": Attention,
    "sdpa_decode": Attention,
    "sdpa_paged": PagedAttention,
    "sdpa_fp8": Fp8Attention,
    "sdpa_padded": PaddedAttention,
    "sdpa_bwd": Backward,
    "sdpa_bwd_det": DeterministicBackward,
    "sdpa_bwd_mma": MmaBackward,
    "host_linear": EagerLinear,
}
