// The GEMMs on mma.sync against the reference, element by element.
#include <doctest/doctest.h>

#include <cmath>

#include "test/support/formats.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

using namespace formats;
using Form = GroupedMatmulOp::Form;
using Plans = std::vector<std::string>;

// Pairs that both kernels take.
const std::vector<std::pair<FactorSpec, FactorSpec>> pairs{{{}, mxfp4},
                                                           {{}, swizzled(mxfp4)},
                                                           {{}, nvfp4},
                                                           {half, swizzled(nvfp4)},
                                                           {{}, mxfp8},
                                                           {mxfp4, {}},
                                                           {mxfp8, mxfp4},
                                                           {swizzled(mxfp8), outer_major(mxfp8)},
                                                           {mxfp4, mxfp4},
                                                           {nvfp4, nvfp4},
                                                           {{}, fp8},
                                                           {half, wide_fp8},
                                                           {{}, fp8_blocks},
                                                           {fp8, wide_fp8},
                                                           {fp8_rows, fp8_rows},
                                                           {outer_major(fp8_rows), fp8_blocks}};

void check_each_with(const std::vector<Graph>& graphs, const Plans& plans, const TrialOptions& options = {}) {
  check_on_gpu(on_each(graphs, plans, options));
}

}  // namespace

TEST_SUITE("mma GEMMs" * needs_gpu()) {
  TEST_CASE("mma_gemm is right in every layout") {
    std::vector<Graph> graphs;
    for (const char* layout : {"rrr", "rcr", "rcc", "crr", "ccr"}) {
      graphs.push_back(gemm_graph({200, 328, 392, layout}));
      graphs.push_back(gemm_graph({203, 133, 71, layout, DType::f16, DType::f32, 8}));
    }
    check_each_with(graphs, {"mma_gemm[n=256]", "mma_gemm[m=64,n=64,k=32,warps_n=2,warps_k=2,stages=2]",
                             "mma_gemm[m=16,n=32]"});
  }

  TEST_CASE("mma_gemm is right in every format") {
    std::vector<Graph> graphs{scaled_graph({150, 200, 736, half, mxfp4}),
                              scaled_graph({150, 200, 722, {}, mxfp4}),
                              scaled_graph({150, 200, 723, transposed(fp8_rows), transposed(mxfp8)}),
                              scaled_graph({150, 200, 736, transposed({}), transposed(wide_fp8)}),
                              scaled_graph({150, 200, 736, {DType::e5m2, ScaleSpec{1, 64}}, nvfp4})};
    for (const auto& [a, b] : pairs) graphs.push_back(scaled_graph({150, 200, 736, a, b}));
    check_each_with(graphs, {"mma_gemm", "mma_gemm[m=32,n=32,widen=1]"});
  }

  TEST_CASE("mma_stream is right in every format") {
    std::vector<Graph> graphs{gemm_graph({19, 200, 1480}), gemm_graph({1, 77, 8, "rcr", DType::f16})};
    for (const auto& [a, b] : pairs) graphs.push_back(scaled_graph({19, 200, 1440, a, b}));
    graphs.push_back(gemm_graph({.m = 16, .n = 200, .k = 1480, .constant = true}));
    check_each_with(graphs,
                    {"mma_stream", "mma_stream[m=32,n=16,warps=2]", "mma_stream[m=8,n=16,warps=3,swap=1]"});
  }

  TEST_CASE("MXFP4 is right for small scales, which mma_stream folds, and over the range of e8m0") {
    const Graph graph = scaled_graph({.m = 9, .n = 48, .k = 640, .b = mxfp4, .result = DType::f32});
    for (const auto& [least, count] : {std::pair(-9, 11), {-100, 211}}) {
      // By block, and then by column. A column's scales are alike, so that each of them shows in its sums.
      std::vector<double> scales(20 * 48);
      for (int i = 0; i < std::ssize(scales); ++i)
        scales[i] = std::ldexp(1, least + (i % 48 * 9 + i / 48 % 3) % count);
      check_each_with({graph}, {"mma_stream[n=16]", "mma_gemm[m=16,n=32]", "hopper_widen[m=16,n=64]"},
                      {.inputs = {{"b_scales", scales}}});
    }
  }

  TEST_CASE("hopper_widen is right in every format") {
    std::vector<Graph> graphs;
    for (const auto& [a, b] : pairs) {
      if (!b.scales || b.scales->k != 128) graphs.push_back(scaled_graph({300, 328, 1440, a, b}));
    }
    graphs.push_back(
        scaled_graph({.m = 3001, .n = 3001, .k = 150, .b = mxfp4, .epilogue = mixed_epilogue(3001, 3001)}));
    check_each_with(graphs, {"hopper_widen", "hopper_widen[m=24,n=64,k=64]"});
    check_each_with(
        {scaled_graph({300, 328, 1440, {}, fp8_blocks}), scaled_graph({300, 328, 1440, {}, mxfp4})},
        {"hopper_widen[m=128,n=128]", "hopper_widen[m=96,n=64,cluster_n=2]"});
  }

  TEST_CASE("hopper_widen is right in groups, with a bias and as dual GEMMs") {
    std::vector<Graph> graphs;
    for (const Form form : {Form::packed_rows, Form::masked_rows}) {
      graphs.push_back(scaled_graph({700, 1160, 352, {}, mxfp4, form, 7, true, true}));
      graphs.push_back(scaled_graph({700, 136, 352, mxfp8, swizzled(mxfp4), form, 7, true}));
    }
    check_each_with(graphs, {"hopper_widen", "hopper_widen[m=16,n=128]"});
  }

  TEST_CASE("the mma GEMMs are right in groups, with a bias and as dual GEMMs") {
    std::vector<Graph> graphs;
    for (const Form form : {Form::packed_rows, Form::masked_rows}) {
      graphs.push_back(scaled_graph({.m = 150, .n = 136, .k = 264, .form = form, .bias = true}));
      graphs.push_back(scaled_graph({150, 136, 384, fp8_rows, fp8_blocks, form}));
      graphs.push_back(scaled_graph({150, 136, 352, {}, mxfp4, form, 7, true, true}));
    }
    check_each_with(graphs, {"mma_gemm[m=64]", "mma_stream"});
    const Graph gradient = scaled_graph({72, 136, 333, transposed({}), transposed({}), Form::packed_k});
    check_each_with({gradient}, {"mma_gemm"});
    check_each_with({gradient}, {"mma_gemm"}, {.inputs = {{"offsets", {5, 5, 200, 100, 900}}}});
    check_each_with({graphs[0]}, {"mma_gemm", "mma_stream"}, {.inputs = {{"offsets", {3, 3, 19, 19, 48}}}});
  }

  TEST_CASE("the mma GEMMs are right in batches, over many tiles and with K = 0") {
    Graph batched("batched");
    const Value a = batched.input("a", DType::bf16, {2, 1, 3, 40, 72});
    batched.output("c",
                   batched.matmul(a, batched.input("b", DType::bf16, {4, 1, 72, 80}, {5760, 5760, 1, 72})),
                   DType::bf16);
    check_each_with(
        {batched, gemm_graph({.m = 700, .n = 1000, .k = 136, .epilogue = mixed_epilogue(700, 1000)})},
        {"mma_gemm[m=16,n=32]", "mma_stream"});

    Graph empty("K = 0");
    const Value x = empty.input("a", DType::bf16, {24, "k"});
    empty.output("c", empty.matmul(x, empty.input("b", DType::bf16, {"k", 24})), DType::bf16);
    empty.set_dims("k", {0});
    check_each_with({empty}, {"mma_gemm"});
  }

  TEST_CASE("each profile's GEMM plans are right") {
    unsigned seed = 0;
    for (const char* gpu : other_gpus) {
      std::vector<KernelCase> cases{{gemm_graph({2000, 2200, 264})},
                                    {gemm_graph({13, 4104, 1096})},
                                    {scaled_graph({1500, 1600, 384, fp8_rows, fp8_blocks})},
                                    {scaled_graph({1500, 1600, 288, {}, mxfp4})},
                                    {scaled_graph({9, 2880, 2880, {}, mxfp4})}};
      for (int i = 0; i < 6; ++i) cases.push_back({random_epilogue_graph(seed++)});
      check_on_gpu(cases, gpu);
    }
  }
}

}  // namespace kiln::test
