// The tiles that the rules for attention's forward pass choose.
#include <doctest/doctest.h>

#include "jit/engines/engine.h"
#include "kiln/session.h"
#include "test/support/attention_case.h"
#include "test/support/kernel_cases.h"
#include "test/support/knobs.h"

namespace kiln::test {
namespace {

AttentionCase prefill(int heads, int length, Causal causal = Causal::none) {
  return {.result = DType::bf16,
          .queries = length,
          .keys = length,
          .heads = heads,
          .kv_heads = heads,
          .qk_size = 128,
          .v_size = 128,
          .options = {.causal = causal},
          .amax = false};
}

}  // namespace

TEST_CASE("mma attention takes the shorter tile while SMs would idle, and a causal grid counts as half") {
  // An A100 holds 216 tiles of 128 rows, and a head has 8.
  CHECK(knob_of(first_choice(prefill(6, 1024).graph(), "a100"), "m") == 64);
  CHECK(knob_of(first_choice(prefill(26, 1024).graph(), "a100"), "m") == 128);
  CHECK(knob_of(first_choice(prefill(26, 1024, Causal::top_left).graph(), "a100"), "m") == 64);
  CHECK(knob_of(first_choice(prefill(54, 1024, Causal::top_left).graph(), "a100"), "m") == 128);
}

TEST_CASE("mma attention does not crowd a causal grid's longest tiles into one wave") {
  AttentionCase one = prefill(8, 4096, Causal::top_left);
  one.qk_size = 192;
  // On an H100, three blocks of 64 keys on each SM took 169 us, and two of 128 took 127.
  const Explanation ranking = Session({.gpu = "h100", .mode = Mode::fallback}).explain(one.graph());
  CHECK(ranking.plans.at(0).plan.starts_with("mma_attention[m=64,n=128,"));
}

TEST_CASE("at every head size, mma attention is offered only tiles that fit each profile") {
  for (const char* name : other_gpus) {
    const GpuProfile& gpu = gpu_named(name);
    for (int size = 8; size <= 256; size += 8) {
      for (const DType dtype : {DType::bf16, DType::e4m3}) {
        if (dtype == DType::e4m3 && (size % 16 != 0 || gpu.arch == Arch::sm80)) continue;
        AttentionCase one = prefill(32, 4096);
        one.dtype = dtype;
        one.qk_size = one.v_size = size;
        const Graph graph = one.graph();
        const Problem problem = problem_of(graph);
        const std::vector<std::string> plans = ranked_plans(graph, name);
        INFO(graph.name(), " on ", gpu.name);
        CHECK(!plans.empty());
        for (const std::string& plan : plans) {
          // The driver keeps 1 KiB for each block.
          const int bytes = emit_plan(problem, gpu, plan).variant.steps[0].shape.shared_bytes + 1024;
          CHECK_MESSAGE(knob_of(Choice::parse(plan), "resident") * bytes <= gpu.block_shared_bytes + 1024,
                        plan);
        }
      }
    }
  }
  AttentionCase widest = prefill(32, 4096);
  widest.qk_size = widest.v_size = 256;
  CHECK(ranked_plans(widest.graph(), "b200").size() == 4);
  CHECK(ranked_plans(widest.graph(), "rtx5090").size() == 1);
}

TEST_CASE("on Hopper, mma attention is the fallback, and takes what TMA cannot load") {
  AttentionCase one = prefill(4, 300);
  const auto first_plan = [&](Mode mode) {
    return Session({.gpu = "h100", .mode = mode}).explain(one.graph()).plans.at(0).plan;
  };
  CHECK(first_plan(Mode::own).starts_with("hopper_attention["));
  CHECK(first_plan(Mode::fallback).starts_with("mma_attention["));
  one.head_gap = 1;
  CHECK(first_plan(Mode::own).starts_with("mma_attention["));
}

TEST_CASE("Hopper's attention takes the tile that saves a wave") {
  // In 128 rows, these are 160 tiles for 132 SMs.
  CHECK(knob_of(first_choice(prefill(32, 576).graph(), "h100"), "m") == 192);
  CHECK(knob_of(first_choice(prefill(32, 512).graph(), "h100"), "m") == 128);
}

TEST_CASE(
    "every head size has a plan with an FP8 cache and all the functions, on the GPU with least shared "
    "memory") {
  for (int size = 16; size <= 256; size += 16) {
    AttentionCase crowded = prefill(1, 300);
    crowded.qk_size = crowded.v_size = size;
    crowded.fp8_cache = true;
    crowded.scores = {
        .bias = ScoreCase::of_each_score, .mask = ScoreCase::documents, .function = ScoreCase::alibi};
    CHECK_MESSAGE(!ranked_plans(crowded.graph(), "l40s").empty(), size);
  }
}

}  // namespace kiln::test
