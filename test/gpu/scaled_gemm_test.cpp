// FP8, block scales and groups on the Hopper and general kernels, against the reference.
#include <doctest/doctest.h>

#include <cmath>

#include "kiln/session.h"
#include "test/support/formats.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {
namespace {

using namespace formats;
using Form = GroupedMatmulOp::Form;
using enum DType;

const FactorSpec fp8_tensor{e4m3, ScaleSpec{0, 0}};

void check_scaled(const std::vector<ScaledSpec>& specs, const std::vector<std::string>& plans) {
  std::vector<Graph> graphs;
  graphs.reserve(specs.size());
  for (const ScaledSpec& spec : specs) graphs.push_back(scaled_graph(spec));
  check_on_gpu(on_each(graphs, plans));
}

}  // namespace

TEST_SUITE("scaled GEMMs" * needs_gpu()) {
  TEST_CASE("every FP8 recipe, on tiles that do and do not divide the blocks") {
    std::vector<ScaledSpec> specs;
    for (const auto& [a, b] :
         {std::pair(FactorSpec{e5m2}, fp8_tensor),
          {fp8, fp8},
          {fp8_rows, fp8_blocks},
          {outer_major(fp8_rows), fp8_rows},
          {FactorSpec{e4m3, ScaleSpec{1, 128, e8m0}}, FactorSpec{e5m2, ScaleSpec{128, 256, e8m0, true}}}}) {
      specs.push_back({333, 584, 1168, a, b});
    }
    check_scaled(specs, {"", "hopper_gemm[m=128,n=256,cluster_m=2]", "hopper_gemm[m=256,n=128,cluster_n=2]",
                         "hopper_gemm[m=128,n=176,k=256]", "hopper_gemm[m=64,n=80,k=256]",
                         "hopper_split[m=128,n=48,k=256,split=3]", "hopper_split[n=64,swap=0,cluster_m=2]",
                         "general_gemm"});
  }

  TEST_CASE("a block takes several tiles of FP8 under a cap on SMs") {
    std::vector<Graph> graphs{scaled_graph({700, 584, 384, fp8_rows, fp8_blocks}),
                              scaled_graph({700, 584, 1168, fp8, fp8})};
    for (Graph& graph : graphs) graph.set_constraints({.max_sms = 2});
    check_on_gpu(on_each(graphs, {"hopper_gemm[n=256,cluster_m=2]", "hopper_gemm[m=64,n=128,k=256]"}));
  }

  TEST_CASE("scaled GEMMs take epilogues and dual GEMMs, and any layout runs") {
    check_scaled({{.m = 200,
                   .n = 576,
                   .k = 2880,
                   .a = fp8_rows,
                   .b = fp8_blocks,
                   .epilogue = mixed_epilogue(200, 576)},
                  {.m = 9000, .n = 576, .k = 384, .a = fp8_rows, .b = fp8_blocks, .dual = true},
                  {.m = 16, .n = 320, .k = 1024, .a = fp8_rows, .b = fp8_blocks, .dual = true},
                  {.m = 70, .n = 320, .k = 256, .a = fp8, .b = fp8, .dual = true},
                  {70, 96, 256, fp8_tensor, {e4m3, ScaleSpec{128, 128}, true}}},
                 {""});
  }

  TEST_CASE("the general kernel reads the microscaling formats") {
    check_scaled({{20, 200, 352, {}, mxfp4},
                  {140, 200, 352, swizzled(mxfp8), swizzled(mxfp8)},
                  {140, 200, 352, swizzled(nvfp4), swizzled(nvfp4)}},
                 {"general_gemm"});
  }

  TEST_CASE("FP8 sums are promoted, so a large first term does not swallow the rest") {
    std::vector<double> line(4096, 1);
    line[0] = 256;
    const Graph graph = scaled_graph({.m = 1, .n = 1, .k = 4096, .a = {e4m3}, .b = {e4m3}, .result = f32});
    for (const char* plan : {"", "hopper_gemm", "hopper_split[k=256]"}) {
      Trial trial(graph, {}, {.inputs = {{"a", line}, {"b", line}}});
      trial.run(Session().plan(graph, {plan}));
      CHECK(std::abs(trial.read("c").at(0) - 69631) <= 128);
    }
  }
}

TEST_SUITE("grouped GEMMs" * needs_gpu()) {
  const std::vector<std::string> plans{"", "hopper_gemm[m=128,n=256,cluster_m=2]",
                                       "hopper_gemm[m=64,n=128,pingpong=1,cluster_n=2]", "general_gemm"};

  TEST_CASE("each form of groups, in 16 bits and with block scales") {
    check_scaled(
        {{.m = 5000, .n = 1160, .k = 200, .form = Form::packed_rows, .groups = 19, .bias = true},
         {.m = 300,
          .n = 264,
          .k = 200,
          .b = transposed({}),
          .form = Form::masked_rows,
          .groups = 40,
          .bias = true},
         {.m = 200,
          .n = 584,
          .k = 1500,
          .a = transposed({}),
          .b = transposed({}),
          .form = Form::packed_k,
          .groups = 40},
         {.m = 900,
          .n = 584,
          .k = 400,
          .a = fp8_rows,
          .b = fp8_blocks,
          .form = Form::packed_rows,
          .groups = 70},
         {.m = 900,
          .n = 256,
          .k = 256,
          .a = fp8,
          .b = fp8,
          .form = Form::packed_rows,
          .bias = true,
          .dual = true},
         {.m = 700, .n = 264, .k = 64, .form = Form::packed_rows, .epilogue = mixed_epilogue(700, 264)}},
        plans);
  }

  TEST_CASE("groups start anywhere along an operand's contiguous axis") {
    check_scaled({{.m = 248, .n = 128, .k = 56, .a = transposed({}), .form = Form::packed_rows, .groups = 9},
                  {.m = 207, .n = 128, .k = 1, .b = transposed({}), .form = Form::packed_rows, .groups = 9},
                  {.m = 248, .n = 1, .k = 56, .form = Form::packed_rows, .groups = 9},
                  {.m = 72, .n = 136, .k = 248, .form = Form::packed_k, .groups = 9},
                  {.m = 1, .n = 1, .k = 248, .form = Form::packed_k, .groups = 9}},
                 {""});
  }

  TEST_CASE("empty groups, spare rows, and offsets that fall or pass the end") {
    const Graph rows = scaled_graph({.m = 64, .n = 136, .k = 72, .form = Form::packed_rows, .bias = true});
    const Graph packed_k = scaled_graph({72, 136, 64, transposed({}), transposed({}), Form::packed_k});
    for (const std::vector<double>& offsets : std::vector<std::vector<double>>{{0, 16, 16, 21, 21},
                                                                               {0, 0, 0, 0, 0},
                                                                               {0, 7, 30, 31, 48},
                                                                               {5, 40, 20, 2e9, 50},
                                                                               {-9, -1, 64, 64, 3}}) {
      check_on_gpu(on_each({rows, packed_k}, plans, {.inputs = {{"offsets", offsets}}}));
    }
  }
}

}  // namespace kiln::test
