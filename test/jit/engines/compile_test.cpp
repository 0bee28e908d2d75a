// Every engine really compiles, for each of its architectures, with no warning and no spill.
#include <doctest/doctest.h>

#include "test/support/attention_case.h"
#include "test/support/backward_case.h"
#include "test/support/formats.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/quantized.h"

namespace kiln::test {

TEST_CASE("the general kernels compile for every architecture") {
  Graph graph = gemm_graph({.m = 70,
                            .n = 72,
                            .k = 33,
                            .layout = "crr",
                            .operands = DType::f32,
                            .epilogue = mixed_epilogue(70, 72)});
  const Value x = graph.input("x", DType::e4m3, {5, 4000, 40});
  graph.output("narrow", graph.cast(graph.silu(x), DType::e5m2), DType::e4m3);
  graph.output("total", graph.reduce(x, Reduction::sum, {0, 1}), DType::bf16);
  const auto part = [&](const std::string& name) -> MergedAttention {
    return {graph.input("o" + name, DType::f16, {9, 4, 72}), graph.input("lse" + name, DType::f32, {4, 9})};
  };
  graph.output("merged", graph.sdpa_merge(part("a"), part("b")).o, DType::f16);
  for (const char* gpu : {"a100", "l40s", "h100", "b200", "rtx5090"}) check_compiles({{graph}}, gpu);
}

TEST_CASE(
    "every tile that the rule offers compiles cleanly, with the heaviest epilogue that it is offered for") {
  const EpilogueMaker bias_and_gelu = [](std::int64_t, std::int64_t n) {
    return [n](Graph& graph, Value result) {
      return graph.gelu(graph.add(result, graph.input("bias", DType::f32, {n})));
    };
  };
  std::vector<KernelCase> cases;
  // What follows these knobs in a name does not bear on registers.
  std::set<std::string> tiles;
  for (const EpilogueMaker& epilogue : {EpilogueMaker(mixed_epilogue), bias_and_gelu, EpilogueMaker()}) {
    const Graph graph =
        gemm_graph({.m = 512, .n = 512, .k = 512, .epilogue = epilogue ? epilogue(512, 512) : nullptr});
    for (const std::string& plan : offered_gemms("rcr", epilogue)) {
      const std::string tile = plan.substr(0, std::min(plan.find(",cluster_m"), plan.find(",swap")));
      if (tiles.insert(tile).second) cases.push_back({graph, plan});
    }
  }
  check_compiles(cases);
}

TEST_CASE("dual GEMMs and reductions compile on every kernel") {
  const Graph graph = Graph::from_file(KILN_SOURCE_DIR "/examples/graphs/swiglu.json");
  check_compiles({{graph, "hopper_gemm[n=256,cluster_m=2]"},
                  {graph, "hopper_split[n=16,split=2]"},
                  {graph, "general_gemm"}});
}

TEST_CASE("GEMMs compile in the other layouts, dtypes and batches") {
  Graph batched("batched");
  const Value a = batched.input("a", DType::f16, {2, 1, 3, "m", 64});
  batched.output("c", batched.matmul(a, batched.input("b", DType::f16, {4, 1, 64, 64})), DType::e4m3);
  std::vector<KernelCase> cases;
  for (const char* plan : {"hopper_gemm[cluster_m=2,cluster_n=2]", "hopper_split[split=2]"}) {
    cases.push_back({gemm_graph({64, 64, 64, "crc", DType::f16, DType::f32}), plan});
    cases.push_back({batched, plan});
  }
  // Ragged edges leave the fewest registers beside a whole held tile.
  cases.push_back({gemm_graph({4000, 4104, 520}), "hopper_gemm[n=256,cluster_m=2,hold=4]"});
  check_compiles(cases);
}

TEST_CASE("block scales and every form of groups compile cleanly") {
  using Form = GroupedMatmulOp::Form;
  using namespace formats;
  const FactorSpec by_block{DType::e5m2, ScaleSpec{128, 128, DType::e8m0}};
  check_compiles({{scaled_graph({4096, 4096, 512, fp8_rows, by_block})},
                  {scaled_graph({16, 4096, 4096, fp8_rows, by_block})},
                  {scaled_graph({4096, 4096, 512, fp8_rows, by_block, Form::packed_rows, 8, true, true})},
                  {scaled_graph({512, 4096, 512, {}, {}, Form::masked_rows})},
                  {scaled_graph({512, 512, 4096, transposed({}), transposed({}), Form::packed_k})},
                  {scaled_graph({70, 72, 64, {}, swizzled(nvfp4), Form::packed_rows}), "general_gemm"}});
}

// docs/kernels.md says why these stay.
TEST_CASE("the plans that are known to spill on Blackwell spill little") {
  for (const auto& [name, gpu] : {std::pair("fp8_block", "rtx5090"), {"attention_mla", "b200"}}) {
    Graph graph = Graph::from_file(std::string(KILN_SOURCE_DIR "/examples/graphs/") + name + ".json");
    if (graph.name() == "fp8_block") graph.set_dims("m", {4096});
    const Compilation result = compile(emit_for(graph, "", gpu).sources.at(0));
    CHECK(result.warnings.empty());
    CHECK(result.kernel.spill_bytes <= 64);
  }
}

TEST_CASE("attention compiles cleanly at each common head size, plain and with every feature") {
  std::vector<KernelCase> cases;
  for (const auto& [qk_size, v_size] : {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}}) {
    AttentionCase one{.result = DType::bf16,
                      .batch = 4,
                      .queries = 4096,
                      .keys = 4096,
                      .heads = 32,
                      .kv_heads = 8,
                      .qk_size = qk_size,
                      .v_size = v_size,
                      .options = {.causal = Causal::bottom_right},
                      .amax = false};
    cases.push_back({one.graph()});
    one.dtype = qk_size == 192 ? DType::f16 : DType::e4m3;
    one.packed_q = one.sinks = one.amax = one.o_amax = true;
    one.page_size = one.pages = qk_size % 128 == 0 ? 16 : 3;
    one.options = {.causal = Causal::bottom_right, .window_left = 1000, .softcap = 30};
    cases.push_back({one.graph()});
    one.queries = 1;
    one.dtype = DType::bf16;
    one.amax = one.o_amax = false;
    cases.push_back({one.graph()});
  }
  check_compiles(cases);
}

TEST_CASE("Hopper's backward pass compiles cleanly with every feature, in each of its forms") {
  std::vector<KernelCase> cases;
  for (const auto& [qk_size, v_size, deterministic] :
       {std::tuple{64, 64, false}, {64, 64, true}, {128, 128, false}, {192, 128, false}, {256, 256, false}}) {
    cases.push_back(
        {BackwardCase{.batch = 4,
                      .queries = 4096,
                      .keys = 4096,
                      .heads = 32,
                      .kv_heads = 8,
                      .qk_size = qk_size,
                      .v_size = v_size,
                      .packed = true,
                      .sinks = true,
                      .deterministic = deterministic,
                      .options = {.causal = Causal::bottom_right, .window_left = 1000, .softcap = 30}}
             .graph()});
  }
  check_compiles(cases);
}

TEST_CASE("Blackwell's own engines are left to the tuner, and compile cleanly at the sizes of real models") {
  using namespace formats;
  const auto attention = [](DType dtype, int qk_size) {
    return AttentionCase{.dtype = dtype,
                         .result = DType::bf16,
                         .queries = 4096,
                         .keys = 4096,
                         .heads = 32,
                         .kv_heads = 8,
                         .qk_size = qk_size,
                         .v_size = 128,
                         .options = {.causal = Causal::bottom_right}}
        .graph();
  };
  const Graph fp4_swiglu = scaled_graph(
      {.m = 4096, .n = 4096, .k = 4096, .a = swizzled(nvfp4), .b = swizzled(nvfp4), .dual = true});
  const Graph experts =
      scaled_graph({8192, 4096, 4096, mxfp8, mxfp8, GroupedMatmulOp::Form::packed_rows, 8, true});
  const std::pair<const char*, std::vector<Graph>> targets[] = {
      {"b200",
       {gemm_graph({.m = 4096, .n = 4096, .k = 4096, .epilogue = mixed_epilogue(4096, 4096)}),
        quantized_graph({{4096, 4096}, {by_row, by_column}, 4096}), fp4_swiglu, experts,
        attention(DType::bf16, 128), attention(DType::bf16, 192)}},
      {"rtx5090", {fp4_swiglu, experts, attention(DType::e4m3, 128)}}};
  for (const auto& [gpu, graphs] : targets) {
    std::vector<KernelCase> cases;
    for (const Graph& graph : graphs) {
      for (const std::string& plan : ranked_plans(graph, gpu))
        CHECK_FALSE(PlanSpec::parse(plan).is_unproven());
      const std::vector<std::string> plans = unproven_plans(graph, gpu);
      REQUIRE(plans.size() >= 2);
      for (const std::string& plan : {plans[0], plans[1]}) cases.push_back({graph, plan});
    }
    check_compiles(cases, gpu);
  }
}

}  // namespace kiln::test
