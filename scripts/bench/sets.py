"""The workload of each set of cases."""

from collections.abc import Callable

from attention import Attention, Fp8Attention, MmaAttention, PaddedAttention, PagedAttention
from attention_backward import Backward, DeterministicBackward, MmaBackward
from attention_features import Featured, LatentDecode, LeftPaddedDecode
from gemm import DrawnGemm, EagerLinear, F32Gemm, Gelu, Gemm, InputGradient, MmaGemm, SwiGlu, WeightGradient
from grouped import Grouped
from rows import LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward, Softmax, SoftmaxBackward
from scaled import BlockFp8Gemm, DualQuantize, Fp8Gemm, Fp8WeightsGemm, Mxfp4Gemm
from workloads import Workload

SETS: dict[str, Callable[[str], Workload]] = {
    "gemm_drawn": DrawnGemm,
    "gemm_dgrad": InputGradient,
    "gemm_wgrad": WeightGradient,
    "gemm_bf16": Gemm,
    "gemm_f32": F32Gemm,
    "gemm_unaligned": DrawnGemm,
    "gemm_mma": MmaGemm,
    "swiglu_bf16": SwiGlu,
    "gelu_bf16": Gelu,
    "gemm_fp8_tensor": Fp8Gemm,
    "gemm_fp8_block": BlockFp8Gemm,
    "gemm_mxfp4": Mxfp4Gemm,
    "gemm_fp8_weights": Fp8WeightsGemm,
    "dual_quantize": DualQuantize,
    "grouped_bf16": Grouped,
    "sdpa_fwd_drawn": Attention,
    "sdpa_fwd": Attention,
    "sdpa_fwd_d64": Attention,
    "sdpa_decode": Attention,
    "sdpa_paged": PagedAttention,
    "sdpa_fp8": Fp8Attention,
    "sdpa_padded": PaddedAttention,
    "sdpa_fwd_mma": MmaAttention,
    "sdpa_decode_mma": MmaAttention,
    "sdpa_flex": Featured,
    "sdpa_bias": Featured,
    "sdpa_dropout": Featured,
    "sdpa_mla": LatentDecode,
    "sdpa_left_padded": LeftPaddedDecode,
    "sdpa_bwd_drawn": Backward,
    "sdpa_bwd": Backward,
    "sdpa_bwd_det": DeterministicBackward,
    "sdpa_bwd_mma": MmaBackward,
    "rms_norm_drawn": RmsNorm,
    "rms_norm_bwd_drawn": RmsNormBackward,
    "layer_norm_drawn": LayerNorm,
    "layer_norm_bwd_drawn": LayerNormBackward,
    "softmax_drawn": Softmax,
    "softmax_bwd_drawn": SoftmaxBackward,
    "rms_norm": RmsNorm,
    "rms_norm_bwd": RmsNormBackward,
    "softmax": Softmax,
    "host_linear": EagerLinear,
}
