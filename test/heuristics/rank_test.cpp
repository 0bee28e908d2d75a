// What the ranking rules choose. Speed is the benchmarks' business; these check the rules' reasons.
#include <doctest/doctest.h>

#include <random>

#include "heuristics/rank.h"
#include "jit/engines/emit.h"
#include "jit/engines/engine.h"
#include "jit/engines/gemm/knobs.h"
#include "kiln/session.h"
#include "test/support/attention_case.h"
#include "test/support/backward_case.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/knobs.h"

namespace kiln::test {
namespace {

// The distinct kernels that a graph with one symbol needs, up to this value of it.
std::size_t kernels_up_to(const Graph& graph, std::int64_t most) {
  const Problem problem = problem_of(graph);
  const GpuProfile& gpu = gpu_named("h100");
  const Buckets buckets(problem);
  std::set<BucketId> met;
  for (std::int64_t size = 1; size <= most; ++size) met.insert(buckets.locate({&size, 1}));
  std::set<std::string> sources;
  for (const BucketId bucket : met) {
    const std::string name =
        rank_plans(partition(problem), gpu, buckets.ranges(bucket), Mode::own).plans.at(0).name();
    for (const KernelSource& source : emit_plan(problem, gpu, name).sources) sources.insert(source.text);
  }
  return sources.size();
}

}  // namespace

TEST_CASE("a wide range of sizes needs few kernels") {
  Graph linear;
  const Value x = linear.input("x", DType::bf16, {"m", 4096});
  linear.output("y", linear.matmul(x, linear.input("w", DType::bf16, {4096, 6144}, {1, 4096})), DType::bf16);
  CHECK(kernels_up_to(linear, 8192) <= 24);

  Graph decode;
  const Value kv = decode.input("kv", DType::bf16, {1, "keys", 8, 128});
  decode.output("o", decode.sdpa(decode.input("q", DType::bf16, {1, 1, 32, 128}), kv, kv).o, DType::bf16);
  CHECK(kernels_up_to(decode, 2048) <= 3);
}

TEST_CASE("few rows take the narrowest swapped tile, and stream their weights") {
  for (const int m : {1, 16, 32}) {
    const Choice choice = first_choice(gemm_graph({m, 6144, 4096}));
    REQUIRE(choice.engine().name == "hopper_split");
    CHECK(knob_of(choice, "swap") == 1);
    CHECK(knob_of(choice, "n") == std::max(m, 8));
    CHECK(knob_of(choice, "once") == 1);
  }
}

TEST_CASE("few tiles split K, and many take the largest tile") {
  CHECK(knob_of(first_choice(gemm_graph({256, 256, 8192})), "split") >= 4);
  const Choice large = first_choice(gemm_graph({8192, 8192, 8192}));
  REQUIRE(large.engine().name == "hopper_gemm");
  CHECK(knob_of(large, "m") * knob_of(large, "n") >= 128 * 256);
  CHECK(knob_of(large, "cluster_m") * knob_of(large, "cluster_n") == 2);
}

TEST_CASE("a costly activation runs under the other warpgroup's main loop") {
  const auto gelu = [](Graph& graph, Value result) { return graph.gelu(result); };
  CHECK(knob_of(first_choice(gemm_graph({.m = 4096, .n = 14336, .k = 4096, .epilogue = gelu})), "pingpong") ==
        1);
}

TEST_CASE("the general kernel takes what TMA cannot, and the others say why") {
  const Session session({.gpu = "h100"});
  const Explanation odd = session.explain(gemm_graph({64, 64, 63}));
  REQUIRE(odd.plans.size() == 1);
  CHECK(odd.plans[0].plan.starts_with("general_gemm["));
  REQUIRE(odd.declined.size() == 2);
  for (const auto& declined : odd.declined)
    CHECK(declined.reason.find("multiples of 16 bytes") != std::string::npos);

  const Graph plain = gemm_graph({64, 64, 64});
  CHECK(first_choice(plain, "a100").engine().name == "mma_gemm");
  CHECK(Session({.gpu = "h100", .mode = Mode::fallback})
            .explain(plain)
            .plans.at(0)
            .plan.starts_with("mma_gemm["));
}

TEST_CASE("any GEMM that TMA can load is offered a Hopper plan that emits") {
  std::mt19937 random(3);
  const auto extent = [&] { return 2 + static_cast<std::int64_t>(random() % (2U << random() % 17)); };
  const auto order = [&] { return "rc"[random() % 2]; };
  for (int round = 0; round < 60; ++round) {
    const Graph graph =
        gemm_graph({extent(), extent(), extent(), {order(), order(), order()}, DType::f16, DType::f16, 8});
    CHECK_MESSAGE(first_choice(graph, round % 2 == 0 ? "h100" : "h100-pcie").engine().name != "general_gemm",
                  graph.name());
  }
}

TEST_CASE("decoding packs a key head's query heads, and splits keys only while SMs would idle") {
  const auto decode = [](int batch) {
    return first_choice(AttentionCase{.batch = batch,
                                      .keys = 32768,
                                      .heads = 40,
                                      .kv_heads = 8,
                                      .qk_size = 128,
                                      .v_size = 128,
                                      .amax = false}
                            .graph());
  };
  CHECK(knob_of(decode(1), "m") == 64);
  CHECK(knob_of(decode(1), "pack") == 5);
  CHECK(knob_of(decode(1), "split") == 16);
  CHECK(knob_of(decode(64), "split") == 1);
}

TEST_CASE("every head size has a plan for prefill and for decoding") {
  for (const DType dtype : {DType::bf16, DType::e4m3}) {
    for (int size = 16; size <= 256; size += 16) {
      for (const int queries : {1, 5000}) {
        const Graph graph = AttentionCase{.dtype = dtype,
                                          .queries = queries,
                                          .keys = 5000,
                                          .heads = 32,
                                          .kv_heads = 32,
                                          .qk_size = size,
                                          .v_size = size}
                                .graph();
        CHECK_MESSAGE((knob_of(first_choice(graph), "m") == 64) == (queries == 1), graph.name());
      }
    }
  }
}

TEST_CASE("Hopper's backward pass takes every head size, and adds to dQ only if any order will do") {
  for (int qk_size = 8; qk_size <= 256; qk_size += 24) {
    for (const int v_size : {8, qk_size, 128, 256}) {
      for (const bool deterministic : {false, true}) {
        const BackwardCase one{.queries = 2048,
                               .keys = 2048,
                               .qk_size = qk_size,
                               .v_size = v_size,
                               .deterministic = deterministic};
        const Choice choice = first_choice(one.graph());
        REQUIRE(choice.engine().name == "hopper_backward");
        CHECK(knob_of(choice, "add_dq") == (!deterministic && qk_size == 128 ? 1 : 0));
      }
    }
  }
}

TEST_CASE("the backward pass splits the query heads of a key head only to fill the GPU") {
  const auto parts = [](int batch) {
    return knob_of(
        first_choice(BackwardCase{.batch = batch, .queries = 512, .keys = 512, .heads = 12}.graph()),
        "split");
  };
  CHECK(parts(1) == 12);
  CHECK(parts(8) == 4);
  CHECK(parts(64) == 1);
}

TEST_CASE("no large GEMM is left to the general kernel for its alignment, or to a few of its blocks") {
  CHECK(first_choice(gemm_graph({4096, 4096, 4099}), "h100").engine().name == "hopper_gemm");
  CHECK(first_choice(gemm_graph({4096, 4096, 4099}), "a100").engine().name == "mma_gemm");

  GemmSpec spec{256, 256, 7168, "rcr", DType::f32, DType::f32};
  CHECK(first_choice(gemm_graph(spec), "h100").as<GeneralGemmKnobs>().value().split_k == 33);
  spec.m = spec.n = spec.k = 4096;
  CHECK(first_choice(gemm_graph(spec), "h100").as<GeneralGemmKnobs>().value().split_k == 1);
  spec.precision = Precision::tf32;
  CHECK(first_choice(gemm_graph(spec), "h100").engine().name == "hopper_gemm");
  spec.layout = "rrr";
  CHECK(first_choice(gemm_graph(spec), "h100").engine().name == "mma_gemm");
}

}  // namespace kiln::test
