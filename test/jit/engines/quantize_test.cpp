// Which kernel applies a quantisation, and the epilogue subtile that it takes.
#include <doctest/doctest.h>

#include "jit/engines/gemm/knobs.h"
#include "jit/engines/gemm/store_epilogue.h"
#include "jit/fusion/partition.h"
#include "jit/support/format.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/quantized.h"

namespace kiln::test {
namespace {

using enum DType;

std::string launches(const Graph& graph, const std::string& plan) {
  return join(emit_for(graph, plan).sources, " ",
              [](const KernelSource& source) { return source.entry.substr(source.entry.find('_') + 1); });
}

// The width, and the blocks in the order in which they are stored.
std::string subtile_of(const QuantizedSpec& spec, const std::string& plan = "hopper_gemm[n=256]") {
  const Problem problem = problem_of(quantized_graph(spec));
  const FusionGroup group = partition(problem).groups.at(0);
  Choice choice = Choice::parse(plan);
  if (const Unsupported reason = choice.resolve_knobs(group, gpu_named("h100"))) return *reason;
  const StoreEpilogue epilogue(group, StoreSettings::of(*choice.as<HopperGemmKnobs>()));
  return fmt::format("{}:{}", epilogue.columns(),
                     join(epilogue.quantizations(), "", [](const Quantization& one) {
                       return fmt::format(" {}", join(one.scales.block, "x"));
                     }));
}

}  // namespace

TEST_CASE("the epilogue subtile's width follows the blocks, the other tensors and the tile") {
  CHECK(subtile_of({{512, 512}, {by_row}, 64}) == "128: 1x32");
  CHECK(subtile_of({{512, 512}, {{{1, 128}}}, 64}) == "128: 1x128");
  CHECK(subtile_of({{512, 512}, {by_column}, 64}) == "128: 32x1");
  CHECK(subtile_of({{512, 512}, {by_column}, 64}, "hopper_gemm[n=96]") == "32: 32x1");
  CHECK(subtile_of({{512, 512}, {{{1, 16}}}, 64}, "hopper_gemm[n=48]") == "16: 1x16");
  CHECK(
      subtile_of({.shape = {512, 512}, .blocks = {by_row}, .k = 64, .epilogue = mixed_epilogue(512, 512)}) ==
      "32: 1x32");
  // Column-major data is the transposed GEMM's, whose rows are these columns.
  CHECK(subtile_of({{512, 512}, {{{128, 1}, f32, "cc"}}, 64}) == "128: 128x1");
}

TEST_CASE("blocks by column are stored first, unless the plan says otherwise") {
  for (const std::vector<BlockSpec>& blocks : {std::vector{by_row, by_column}, {by_column, by_row}}) {
    CHECK(subtile_of({{512, 512}, blocks, 64}) == "128: 32x1 1x32");
    CHECK(subtile_of({{512, 512}, blocks, 64}, "hopper_gemm[drain=32,retire=1]") == "32: 1x32 32x1");
  }
}

TEST_CASE("a tile that would cut a block is refused") {
  const auto reason = [](const BlockSpec& blocks, const char* plan) {
    return subtile_of({{512, 512}, {blocks}, 64}, plan);
  };
  CHECK(reason({{1, 128}}, "hopper_gemm[n=192]") ==
        "a tile has 192 columns of the result, which is no multiple of the subtile, 128");
  CHECK(reason(by_row, "hopper_gemm[drain=16]") ==
        "this epilogue's subtile (the knob drain) must be a power of two from 32 up");
  CHECK(reason({{128, 1}}, "hopper_gemm[pingpong=1]") ==
        "a block of 128 rows is taller than the 64 that are stored together");
}

TEST_CASE("what a GEMM's kernel cannot quantise, a later launch does") {
  const Graph dual = quantized_graph({{512, 512}, {by_row, by_column}, 64});
  CHECK(launches(dual, "hopper_gemm") == "hopper_gemm");
  CHECK(launches(dual, "hopper_split") == "hopper_split quantize");
  CHECK(launches(dual, "general_gemm") == "general_gemm quantize");
  CHECK(launches(quantized_graph({{512, 512}, {by_row, {{128, 128}}}, 64}), "hopper_gemm") ==
        "hopper_gemm quantize");
}

TEST_CASE("the general kernel takes one launch where a tile holds whole blocks") {
  for (const std::vector<std::int64_t>& block :
       {std::vector<std::int64_t>{1, 128}, {32, 1}, {128, 128}, {1, 0}})
    CHECK(launches(quantized_graph({.shape = {512, 7168}, .blocks = {{block}}, .dual = true, .kept = true}),
                   "quantize") == "quantize");
  for (const std::vector<std::int64_t>& block : {std::vector<std::int64_t>{1, 24}, {0, 0}})
    CHECK(launches(quantized_graph({{512, 7168}, {{block}}}), "quantize") == "pointwise quantize quantize");
}

TEST_CASE("the general kernel finds a tile for every block and layout") {
  const std::vector<std::int64_t> extents{0, 1, 3, 8, 32, 256, 2048, 16384};
  for (const std::int64_t columns : {7167, 20000}) {
    for (const std::int64_t down : extents) {
      for (const std::int64_t along : extents) {
        for (const char* layout : {"rr", "cc"})
          CHECK_NOTHROW(
              launches(quantized_graph({{600, columns}, {{{down, along}, f32, layout}}}), "quantize"));
      }
    }
  }
}

TEST_CASE("quantised operands reach a GEMM in their own dtypes, contiguous along K") {
  Graph graph;
  const auto quantized = [&](const char* name, const std::vector<std::int64_t>& block) {
    const auto [data, scales] = graph.quantize(graph.input(name, bf16, {256, 256}), block, e4m3, e8m0);
    return graph.dequantize(data, scales, block);
  };
  graph.output("y", graph.matmul(quantized("x", {1, 128}), quantized("w", {128, 128})), bf16);
  const Problem problem = problem_of(graph);
  const std::vector<FusionGroup> groups = partition(problem).groups;
  REQUIRE(groups.size() == 3);
  for (const int side : {0, 1}) {
    const Operand& factor = *groups.back().operands[side];
    CHECK(factor.dtype == e4m3);
    CHECK(factor.stride(-1 - side) == 1);
    CHECK(factor.scales.at(0).operand.dtype == e8m0);
  }
}

TEST_CASE("quantising kernels compile cleanly") {
  check_compiles(
      {{Graph::from_file(KILN_SOURCE_DIR "/examples/graphs/dual_quantize.json")},
       {quantized_graph({{4096, 4096}, {{{1, 128}, f32}, {{128, 1}, f32, "cc"}}, 512})},
       {quantized_graph({.shape = {4096, 4096}, .blocks = {{{1, 128}, f32}}, .k = 512, .dual = true})},
       {quantized_graph({.shape = {512, 512}, .blocks = {{{128, 128}, f32}}, .dual = true, .kept = true})}});
  check_compiles({{quantized_graph({{3, 40, 100}, {{{2, 0, 24}, e8m0, "cr", e5m2}}})}}, "a100");
}

}  // namespace kiln::test
