// The GEMMs on mma.sync, and the one that widens weights for wgmma: what they compile to, and what they
// decline.
#include <doctest/doctest.h>

#include "test/support/formats.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/rejection.h"

namespace kiln::test {
namespace {

using namespace formats;
using Form = GroupedMatmulOp::Form;

}  // namespace

TEST_CASE("the rule's mma.sync GEMMs compile cleanly for each architecture") {
  check_compiles({{gemm_graph({.m = 4096, .n = 4096, .k = 4096, .epilogue = mixed_epilogue(4096, 4096)})},
                  {scaled_graph({16, 4096, 4096, fp8_rows, fp8_blocks})}},
                 "a100");
  check_compiles({{scaled_graph({4096, 4096, 4096, fp8_rows, fp8_blocks})},
                  {scaled_graph({4096, 4096, 4096, transposed({}), transposed({}), Form::packed_k})}},
                 "l40s");
  check_compiles({{scaled_graph({4096, 2880, 2880, {}, mxfp4, Form::packed_rows, 32, true, true})}}, "b200");
  check_compiles({{scaled_graph({128, 4096, 4096, nvfp4, swizzled(nvfp4)})}}, "rtx5090");
}

TEST_CASE("the rule's MXFP4 GEMMs compile cleanly for Hopper") {
  check_compiles({{scaled_graph({16, 5760, 2880, {}, mxfp4})},
                  {scaled_graph({16384, 2880, 2880, {}, mxfp4, Form::packed_rows, 32, true, true})}});
}

TEST_CASE("FP8 is multiplied as it is from Ada on, and widened before") {
  const Graph graph = scaled_graph({256, 256, 256, fp8_rows, fp8_blocks});
  CHECK(emit_for(graph, "mma_gemm", "l40s").variant.name.find("widen=0") != std::string::npos);
  CHECK(emit_for(graph, "mma_gemm", "a100").variant.name.find("widen=1") != std::string::npos);
  check_rejects(ErrorCode::unsupported, "needs sm_89", [&] { emit_for(graph, "mma_gemm[widen=0]", "a100"); });
}

TEST_CASE("hopper_widen takes a launch and a workspace for rows that are narrow too") {
  CHECK(emit_for(scaled_graph({256, 256, 512, {}, mxfp4}), "hopper_widen").variant.workspace_bytes == 0);
  const Variant both = emit_for(scaled_graph({256, 256, 512, mxfp8, mxfp4}), "hopper_widen").variant;
  CHECK(both.steps.size() == 2);
  CHECK(both.workspace_bytes == 256 * 512 * 2);
}

TEST_CASE("the widening engines say why they decline") {
  const auto declines = [](const ScaledSpec& spec, const char* name, const char* reason,
                           const char* gpu = "h100") {
    check_rejects(ErrorCode::unsupported, reason, [&] { emit_for(scaled_graph(spec), name, gpu); });
  };
  declines({64, 64, 256, {}, transposed(mxfp4)}, "mma_gemm", "along k for e2m1");
  declines({64, 64, 256, {}, {DType::e4m3, ScaleSpec{1, 48}}}, "mma_gemm", "a power of two");
  declines({64, 64, 256, {}, {}, Form::packed_k}, "mma_gemm", "groups divide k");
  declines({64, 64, 256}, "mma_gemm[n=256]", "shared memory", "l40s");
  declines({64, 64, 256}, "mma_gemm[m=256,n=256]", "registers");
  declines({64, 64, 256, {}, transposed({})}, "mma_gemm[n=48]", "a power of two from 16");
  declines({8, 64, 272, {}, mxfp4}, "mma_stream", "a multiple of 32");
  declines({8, 64, 256, half, mxfp4}, "mma_stream", "exactly in 16 bits");
  declines({64, 64, 256, half, mxfp4}, "hopper_widen", "exactly in 16 bits");
}

}  // namespace kiln::test
