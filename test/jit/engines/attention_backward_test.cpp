// The backward engines' plans, as far as they can be checked without a GPU.
#include <doctest/doctest.h>

#include "jit/engines/engine.h"
#include "test/support/backward_case.h"
#include "test/support/kernel_cases.h"
#include "test/support/knobs.h"

namespace kiln::test {
namespace {

// Every tensor has these strides.
Graph packed_graph(const std::vector<Size>& stride) {
  Graph graph;
  const auto rows = [&](const char* name) {
    return graph.input(name, DType::bf16, {"tokens", 4, 128}, stride);
  };
  const Value q = rows("q"), k = rows("k"), v = rows("v"), o = rows("o"), d_o = rows("do");
  const Value lse = graph.input("lse", DType::f32, {4, "tokens"}),
              offsets = graph.input("cu", DType::i32, {9});
  const AttentionGradients gradients =
      graph.sdpa_backward(q, k, v, o, d_o, lse, {.cu_seqlens_q = offsets, .cu_seqlens_kv = offsets});
  for (const auto& [name, value] :
       {std::pair{"dq", gradients.dq}, {"dk", gradients.dk}, {"dv", gradients.dv}})
    graph.output(name, value, DType::bf16, {.stride = stride});
  graph.set_dims("tokens", {4096});
  return graph;
}

TEST_CASE("backward: a packed tensor's strides, given or left out, never reach the source") {
  for (const char* gpu : {"h100", "a100"}) {
    const auto sources = [&](const std::vector<Size>& stride) {
      std::string text;
      for (const KernelSource& source : emit_for(packed_graph(stride), "", gpu).sources) text += source.text;
      return text;
    };
    CHECK(sources({512, 128, 1}) == sources({}));
    CHECK(sources({1096, 136, 1}) == sources({}));
  }
}

TEST_CASE("backward: the workspace is linear in the tokens") {
  for (const char* gpu : {"h100", "a100"}) {
    const Graph graph = packed_graph({});
    const Problem problem = problem_of(graph);
    const Expr bytes = emit_for(graph, "", gpu).variant.workspace_bytes;
    const auto at = [&](std::int64_t tokens) {
      return bytes.evaluate(std::vector(problem.variable_count, tokens));
    };
    CHECK(at(1 << 20) <= 16 * at(1 << 16));
    CHECK(at(1 << 20) < (std::int64_t{5} * 4 * 128) << 20);
  }
}

TEST_CASE("backward: every head size has a plan that fits every GPU") {
  for (const char* gpu : {"a100", "l40s", "b200", "rtx5090"}) {
    for (int size = 8; size <= 256; size += 8) {
      const Graph graph =
          BackwardCase{
              .queries = 4096, .keys = 4096, .qk_size = size, .v_size = size, .deterministic = size % 16 == 8}
              .graph();
      for (const Step& step : emit_for(graph, "", gpu).variant.steps)
        CHECK(step.shape.shared_bytes <= gpu_named(gpu).block_shared_bytes);
    }
  }
}

TEST_CASE("backward: a cap on SMs leaves a plan where a key head's query heads are split") {
  Graph graph = BackwardCase{.queries = 1024, .keys = 1024, .heads = 8, .kv_heads = 2}.graph();
  graph.set_constraints({.max_sms = 32});
  for (const auto& [gpu, engine] : {std::pair("h100", "hopper_backward"), {"a100", "mma_backward"}}) {
    const Choice first = Choice::parse(ranked_plans(graph, gpu).at(0));
    CHECK(first.engine().name == engine);
    CHECK(knob_of(first, "split") > 1);
  }
}

TEST_CASE("backward: the mma.sync kernels compile cleanly for each architecture") {
  const auto large = [](BackwardCase one) {
    one.batch = one.heads = one.kv_heads = 8;
    one.queries = one.keys = 4096;
    return std::vector<KernelCase>{{one.graph()}};
  };
  check_compiles(
      large({.qk_size = 128, .v_size = 128, .packed = true, .options = {.causal = Causal::top_left}}),
      "a100");
  check_compiles(large({.dtype = DType::f16, .qk_size = 256, .v_size = 256, .options = {.softcap = 30}}),
                 "l40s");
  check_compiles(large({.qk_size = 192, .v_size = 128}), "b200");
  check_compiles(large({.sinks = true}), "rtx5090");
}

}  // namespace
}  // namespace kiln::test
