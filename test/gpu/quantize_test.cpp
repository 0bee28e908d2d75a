// Block quantisation, alone and in a GEMM's epilogue, against the reference.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "kiln/session.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"
#include "test/support/quantized.h"

namespace kiln::test {
namespace {

using enum DType;

void check_on_each(const std::vector<QuantizedSpec>& specs, const std::vector<std::string>& plans = {""}) {
  std::vector<Graph> graphs;
  graphs.reserve(specs.size());
  for (const QuantizedSpec& spec : specs) graphs.push_back(quantized_graph(spec));
  check_on_gpu(on_each(graphs, plans));
}

void add_both_directions(Graph& graph, Value value) {
  for (const std::string name : {"row", "column"}) {
    const auto [data, scales] = graph.quantize(value, (name == "row" ? by_row : by_column).block, e4m3, e8m0);
    graph.output("by_" + name, data, e4m3);
    graph.output(name + "_scale", scales, e8m0);
  }
}

// Quantises both operands of a GEMM, and gives out the first one's scales.
Graph dynamic_gemm(const std::vector<std::int64_t>& block, DType scale_dtype) {
  Graph graph("dynamic GEMM");
  const auto quantized = [&](const char* name, const std::vector<Size>& shape,
                             const std::vector<std::int64_t>& extents) {
    const auto [data, scales] = graph.quantize(graph.input(name, bf16, shape), extents, e4m3, scale_dtype);
    return std::pair(graph.dequantize(data, scales, extents), scales);
  };
  const auto [x, x_scales] = quantized("x", {70, 256}, block);
  graph.output("y", graph.matmul(x, quantized("w", {256, 136}, {128, 128}).first), f32);
  graph.output("scales", x_scales, scale_dtype);
  return graph;
}

}  // namespace

TEST_SUITE("quantising" * needs_gpu()) {
  TEST_CASE("the common blocks are right in every layout, with partial last blocks") {
    std::vector<QuantizedSpec> specs;
    for (const std::vector<std::int64_t>& block : std::vector<std::vector<std::int64_t>>{
             {1, 32}, {1, 128}, {32, 1}, {128, 1}, {128, 128}, {1, 0}, {0, 1}, {0, 0}}) {
      specs.push_back({{300, 328}, {{block}}});
      specs.push_back({{272, 333}, {{block, f32, "cc", e5m2}}});
      specs.push_back({.shape = {261, 264},
                       .blocks = {{block, f32, "rc"}},
                       .dual = true,
                       .kept = true,
                       .epilogue = mixed_epilogue(261, 264)});
    }
    specs.push_back({{300, 328}, {by_row, by_column, {{0, 0}, f32}}});
    specs.push_back({{304, 328}, {{{1, 128}, f32}, {{128, 1}, f32, "cc"}}});
    specs.push_back({{48, 4096}, {{{1, 0}, f32, "cc"}}});
    for (const int columns : {4096, 14336, 20000}) specs.push_back({{5, columns}, {{{1, 0}, f32}}});
    check_on_each(specs);
  }

  TEST_CASE("seeded blocks of any shape are right at any rank") {
    std::mt19937 random(5);
    std::vector<QuantizedSpec> specs(40);
    for (QuantizedSpec& spec : specs) {
      const unsigned rank = 1 + random() % 4;
      BlockSpec one{{}, random() % 2 == 0 ? f32 : e8m0, rank > 1 && random() % 3 == 0 ? "cr" : "rr"};
      for (unsigned axis = 0; axis < rank; ++axis) {
        spec.shape.push_back(1 + static_cast<std::int64_t>(random() % (1U << 18 / rank)));
        one.block.push_back(std::array{0, 1, 1, 1, 2, 3, 8, 16, 24, 100}[random() % 10]);
      }
      spec.blocks = {one};
    }
    check_on_each(specs);
  }

  TEST_CASE("a block with no elements has a scale") {
    Graph graph("empty rows");
    const auto [data, scales] = graph.quantize(graph.input("x", bf16, {4, "n"}), {1, 0}, e4m3, f32);
    graph.output("data", data, e4m3);
    graph.output("scales", scales, f32);
    std::vector<KernelCase> cases;
    for (const int columns : {0, 48}) {
      graph.set_dims("n", {columns});
      cases.push_back({graph});
    }
    check_on_gpu(cases);
  }

  TEST_CASE("operands are quantised on their way into a GEMM") {
    check_on_gpu({{dynamic_gemm({1, 128}, f32)}, {dynamic_gemm({1, 0}, e8m0)}});
  }

  TEST_CASE("any op may come before or after a quantisation") {
    Graph graph("many uses");
    const Value x = graph.input("x", bf16, {3, 40, 2, 64});
    int outputs = 0;
    const auto quantized = [&](Value value, const std::vector<std::int64_t>& block) {
      const Quantized result = graph.quantize(value, block, e4m3, e8m0);
      graph.output("data" + std::to_string(++outputs), result.data, e4m3);
      graph.output("scales" + std::to_string(outputs), result.scales, e8m0);
      return result;
    };
    const Value attended = graph.sdpa(x, x, x).o;
    graph.output("attended", attended, bf16);
    quantized(attended, {1, 1, 1, 32});
    quantized(graph.reduce(x, Reduction::sum, {2}), {1, 8, 0});
    const auto [data, scales] = quantized(x, {1, 1, 1, 0});
    graph.output("again", scales, e8m0);
    graph.output("top", graph.reduce(scales, Reduction::max), f32);
    quantized(graph.mul(data, scales), {1, 32, 1, 1});
    Value long_chain = x;
    for (int i = 0; i < 25; ++i) long_chain = graph.pointwise("neg", {long_chain});
    quantized(long_chain, {1, 1, 0, 16});
    const Value sum = graph.add(x, graph.input("residual", f32, {3, 40, 2, 64}));
    graph.output("sum", sum, f32, {.alias = "residual"});
    quantized(sum, {0, 0, 0, 0});
    check_on_gpu({{graph}});
  }

  TEST_CASE("a block of zeros has a finite scale, and multiplies to exactly 0") {
    for (const DType scale_dtype : {f32, e8m0}) {
      const Graph graph = dynamic_gemm({1, 128}, scale_dtype);
      Trial trial(graph, {}, {.inputs = {{"x", {0}}}});
      const Verdict verdict = trial.check(Session().plan(graph));
      CHECK_MESSAGE(verdict.passed, verdict.message);
      const std::vector<double> scales = trial.read("scales");
      CHECK(std::all_of(scales.begin(), scales.end(),
                        [](double scale) { return std::isfinite(scale) && scale > 0; }));
      CHECK(trial.read("y") == std::vector<double>(70 * 136, 0));
    }
  }
}

TEST_SUITE("quantised GEMMs" * needs_gpu()) {
  TEST_CASE("both directions at once are right on every kernel, width and order") {
    check_on_each({{{2500, 2216}, {by_row, by_column}, 72},
                   {.shape = {203, 133},
                    .blocks = {by_row, {{32, 1}, f32, "cc", e5m2}},
                    .k = 72,
                    .kept = true,
                    .epilogue =
                        [](Graph& graph, Value gemm) {
                          return graph.add(graph.gelu(gemm), graph.input("bias", f32, {133}));
                        }}},
                  {"", "hopper_gemm[n=256,cluster_m=2]", "hopper_gemm[pingpong=1,drain=32,retire=1]",
                   "hopper_gemm[m=256,drain=128]", "hopper_gemm[m=64,n=96,buffers=0]",
                   "hopper_split[split=2]", "general_gemm"});
  }

  TEST_CASE("each block is right after a dual GEMM, in a batch and column-major") {
    std::vector<QuantizedSpec> specs;
    for (const auto& [rows, columns] :
         {std::pair{1, 8}, {1, 16}, {1, 32}, {1, 128}, {16, 1}, {32, 1}, {64, 1}, {128, 1}, {128, 128}}) {
      specs.push_back({.shape = {300, 328}, .blocks = {{{rows, columns}, f32, "rc"}}, .k = 64, .dual = true});
      specs.push_back({{3, 200, 264}, {{{1, rows, columns}, e8m0, "cr"}}, 64});
    }
    specs.push_back({{400, 392}, {{{1, 128}, f32}, {{128, 1}, f32, "cc"}}, 64});
    specs.push_back({{400, 392}, {by_column, {{64, 1}}, {{1, 0}}}, 64});
    specs.push_back({.shape = {400, 100}, .blocks = {{{1, 0}, f32}}, .k = 64, .kept = true});
    check_on_each(specs);
  }

  TEST_CASE("experts are quantised by row and by column") {
    Graph graph("quantised experts");
    const Value x = graph.input("x", bf16, {700, 64});
    const Value w = graph.input("w", bf16, {5, 64, 256}, {64 * 256, 1, 64});
    add_both_directions(graph, graph.grouped_matmul(x, w, graph.input("offsets", i32, {6})));
    check_on_gpu({{graph}, {graph, "general_gemm"}});
  }
}

}  // namespace kiln::test
