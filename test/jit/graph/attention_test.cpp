// The rules of sdpa and sdpa_merge.
#include "test/jit/graph/helpers.h"

namespace kiln {
namespace {

using enum DType;

struct Attention {
  Sketch graph;
  Value q = graph.tensor(bf16, {"b", "s", 8, 64});
  Value kv = graph.tensor(bf16, {"b", "keys", 2, 64});
  Value packed = graph.tensor(bf16, {"tokens", 8, 64});

  AttentionOp op(const AttentionOptions& options) {
    graph.sdpa(q, kv, kv, options);
    return last_op<AttentionOp>(graph);
  }
};

TEST_CASE_FIXTURE(Attention, "dense, packed and paged attention have their shapes") {
  const AttentionResult dense = graph.sdpa(q, kv, graph.tensor(bf16, {"b", "keys", 2, 32}));
  CHECK(shape_of(graph, dense.o) == "b s 8 32");
  CHECK(shape_of(graph, dense.lse) == "b 8 s");
  CHECK(shape_of(graph, dense.probability_amax).empty());

  const Value offsets = graph.tensor(i32, {"bounds"});
  const Value pool = graph.tensor(bf16, {"pages", 16, 2, 64});
  const AttentionResult paged = graph.sdpa(packed, pool, pool,
                                           {.cu_seqlens_q = offsets,
                                            .seqlens_kv = graph.tensor(i32, {"b"}),
                                            .page_table = graph.tensor(i32, {"b", "most"})});
  CHECK(shape_of(graph, paged.o) == "tokens 8 64");
  CHECK(shape_of(graph, paged.lse) == "8 tokens");
  const AttentionResult own =
      graph.sdpa(packed, packed, packed, {.cu_seqlens_q = offsets, .cu_seqlens_kv = offsets});
  CHECK(shape_of(graph, graph.sdpa_merge({paged.o, paged.lse}, {own.o, own.lse}).lse) == "8 tokens");
}

TEST_CASE_FIXTURE(Attention, "a mask has one spelling") {
  CHECK(op_text(op({})) == "sdpa bf16 top_left window=-1,-1 scale=0.125 softcap=0");
  CHECK(op({.window_left = 4}).bottom_right);
  CHECK(op_text(op({.window_right = 0})) == op_text(op({.causal = Causal::bottom_right})));
  CHECK(op_text(op(
            {.causal = Causal::top_left, .window_left = 4, .window_right = 9, .scale = 2, .softcap = 30})) ==
        "sdpa bf16 top_left window=4,0 scale=2 softcap=30");
  CHECK(op_text(op({.window_left = INT32_MAX, .window_right = INT64_MAX})) == op_text(op({})));
  CHECK_REFUSED(op({.window_left = -2}), "-1 for unbounded");
  for (const double scale : {0.0, -1.0, 1e39, 1e-50})
    CHECK_REFUSED(op({.scale = scale}), "finite and positive");
  CHECK_REFUSED(op({.softcap = -1}), "softcap is -1");
}

TEST_CASE_FIXTURE(Attention, "heads and head sizes are checked") {
  const auto self = [&](DType dtype, const Size& heads, const Size& size) {
    const Value x = graph.tensor(dtype, {1, 4, heads, size});
    graph.sdpa(x, x, x);
  };
  CHECK_NOTHROW(self(f16, 1, 40));
  CHECK_REFUSED(self(f16, 1, 36), "multiples of 8 up to 256");
  CHECK_REFUSED(self(f16, 1, 264), "multiples of 8 up to 256");
  CHECK_REFUSED(self(e4m3, 1, 40), "multiples of 16");
  CHECK_REFUSED(self(f16, "h", 64), "head count");
  CHECK_REFUSED(self(f16, 0, 64), "head count");
  CHECK_REFUSED(self(f32, 1, 64), "supported: f16, bf16, e4m3");
  const Value three = graph.tensor(bf16, {"b", "keys", 3, 64});
  CHECK_REFUSED(graph.sdpa(q, three, three), "no multiple of the 3 heads");
  CHECK_REFUSED(graph.sdpa(q, kv, three), "all axes but the last");
  CHECK_REFUSED(graph.sdpa(q, graph.tensor(bf16, {"b", "keys", 2, 32}), kv), "same head size");
  CHECK_REFUSED(graph.sdpa(graph.tensor(bf16, {2, "s", 8, 64}), kv, kv), "same batch");
  const Value computed = graph.relu(graph.tensor(f32, {1, 4, 1, 64}));
  CHECK_REFUSED(graph.sdpa(computed, computed, computed), "cast them");
}

TEST_CASE_FIXTURE(Attention, "side inputs are checked") {
  const Value lengths = graph.tensor(i32, {"b"});
  const Value table = graph.tensor(i32, {"b", "most"});
  CHECK_REFUSED(graph.sdpa(packed, kv, kv), "without cu_seqlens_q");
  CHECK_REFUSED(op({.page_table = table}), "needs seqlens_kv");
  CHECK_REFUSED(op({.seqlens_kv = lengths, .page_table = table}), "page size");
  CHECK_REFUSED(op({.cu_seqlens_kv = lengths}), "needs a packed q");
  CHECK_REFUSED(op({.seqlens_kv = graph.tensor(f32, {"b"})}), "supported: i32");
  CHECK_REFUSED(op({.seqlens_kv = graph.tensor(i32, {"b"}, {2})}), "stride 1");
  CHECK_REFUSED(op({.seqlens_kv = graph.relu(lengths)}), "declared input");
  CHECK_REFUSED(op({.sinks = graph.tensor(f32, {2})}), "must be [8]");
  CHECK_REFUSED(op({.q_scale = graph.tensor(f32, {1})}), "for e4m3 operands");
  CHECK_REFUSED(graph.sdpa(packed, kv, kv, {.cu_seqlens_q = lengths}), "one longer");
  const Value four = graph.tensor(bf16, {4, "keys", 2, 64});
  CHECK_REFUSED(graph.sdpa(packed, four, four, {.cu_seqlens_q = graph.tensor(i32, {4})}), "one longer");
  CHECK_NOTHROW(graph.sdpa(packed, four, four, {.cu_seqlens_q = graph.tensor(i32, {5})}));
}

TEST_CASE_FIXTURE(Attention, "a log-sum-exp and a page table may have rows of any length") {
  const Value pool = graph.tensor(bf16, {"pages", 16, 2, 64});
  const Value table = graph.input("table", i32, {"b", "most"});
  const AttentionResult result =
      graph.sdpa(q, pool, pool, {.seqlens_kv = graph.tensor(i32, {"b"}), .page_table = table});
  graph.output("lse", result.lse, f32);
  graph.sdpa_merge({q, graph.input("loose", f32, {"b", 8, "s"})},
                   {q, graph.input("firm", f32, {"b", 8, "s"}, {}, {.align = 16})});
  for (const char* name : {"table", "lse", "loose"}) CHECK(align_of(graph, name) == 4);
  CHECK(align_of(graph, "firm") == 16);
}

TEST_CASE_FIXTURE(Attention, "a merge needs parts that agree") {
  const AttentionResult part = graph.sdpa(q, kv, kv);
  CHECK_REFUSED(graph.sdpa_merge({part.o, part.lse}, {kv, part.lse}), "same shape");
  CHECK_REFUSED(graph.sdpa_merge({part.o, part.lse}, {q, q}), "must be [b, 8, s]");
  CHECK_REFUSED(graph.sdpa_merge({part.o, part.lse}, {part.o, part.lse}, true), "other base");
}

TEST_CASE_FIXTURE(Attention, "unused results leave the problem, with their attributes") {
  Graph other = graph;
  graph.output("o", graph.sdpa(q, kv, kv).o, bf16);
  other.output("o", other.sdpa(q, kv, kv, {.lse_base2 = true}).o, bf16);
  CHECK(canonical(graph).problem.nodes[0].outputs == std::vector{2, no_value, no_value});
  CHECK(text_of(graph) == text_of(other));
}

}  // namespace
}  // namespace kiln
