// The standard ops declare tensors as they lie, and share their keys with graph files.
#include <doctest/doctest.h>

#include "api/ops/attention.h"
#include "api/ops/linear.h"
#include "test/jit/graph/helpers.h"

using namespace kiln;
using namespace kiln::ops;

namespace {

Form form_at(std::uintptr_t address, List<std::int64_t> shape, List<std::int64_t> stride) {
  return form_of({reinterpret_cast<const void*>(address), DType::bf16, shape, stride});
}

}  // namespace

TEST_CASE("a form has the real unit axis and alignment") {
  CHECK(form_at(256, {4, 64}, {64, 1}) == Form{DType::bf16, 1, 16});
  CHECK(form_at(256, {64, 4}, {1, 64}) == Form{DType::bf16, 0, 16});
  CHECK(form_at(258, {4, 64}, {64, 1}) == Form{DType::bf16, 1, 2});
  CHECK(form_at(256, {4, 64}, {68, 1}) == Form{DType::bf16, 1, 8});
  CHECK(form_at(256, {4, 64}, {0, 1}) == Form{DType::bf16, 1, 16});
  CHECK(form_at(256, {4, 64}, {128, 2}) == Form{DType::bf16, Form::no_axis, 4});
}

TEST_CASE("the stride of an axis of one element decides nothing") {
  CHECK(form_at(256, {1, 64}, {3, 1}) == Form{DType::bf16, 1, 16});
  CHECK(form_at(256, {64, 1}, {1, 1}) == Form{DType::bf16, 0, 16});
  CHECK(form_at(256, {64, 1}, {8, 5}) == Form{DType::bf16, 1, 16});
}

TEST_CASE("a linear layer is the problem of the example file") {
  const Linear layer{.n = 6144,
                     .k = 4096,
                     .x = {DType::bf16, 1},
                     .w = {DType::bf16, 0},
                     .bias = Form{DType::bf16, 0},
                     .y = {DType::bf16, 1},
                     .activation = "relu",
                     .constant_weights = true};
  const Graph file = Graph::from_file(KILN_SOURCE_DIR "/examples/graphs/linear.json");
  CHECK(text_of(layer.graph()) == text_of(file));
}

TEST_CASE("a gated layer activates the GEMM of its first weights") {
  const Graph layer = Linear{.n = 256,
                             .k = 64,
                             .x = {DType::bf16, 1},
                             .w = {DType::bf16, 0},
                             .w_up = Form{DType::bf16, 1},
                             .y = {DType::bf16, 1},
                             .activation = "silu"}
                          .graph();
  CHECK(layer.tensor_names() == std::vector<std::string>{"x", "w_gate", "w_up", "out"});

  Graph by_hand("swiglu");
  const Value x = by_hand.input("x", DType::bf16, {"m", 64});
  const Value gate = by_hand.matmul(x, by_hand.input("w_gate", DType::bf16, {64, 256}, {1, 64}));
  const Value up = by_hand.matmul(x, by_hand.input("w_up", DType::bf16, {64, 256}));
  by_hand.output("y", by_hand.mul(by_hand.silu(gate), up), DType::bf16);
  CHECK(text_of(layer) == text_of(by_hand));
}

TEST_CASE("attention binds its tensors in the documented order, with no fixed length") {
  const Graph graph = Attention{.heads = 8,
                                .kv_heads = 2,
                                .qk_size = 64,
                                .v_size = 64,
                                .q = {DType::bf16, 2},
                                .k = {DType::bf16, 3},
                                .v = {DType::bf16, 3},
                                .o = {DType::bf16, 2},
                                .packed_queries = true,
                                .key_lengths = true,
                                .page_size = 16,
                                .sinks = DType::f32,
                                .lse = true}
                          .graph();
  CHECK(graph.tensor_names() == std::vector<std::string>{"q", "k", "v", "cu_seqlens_q", "seqlens_kv",
                                                         "page_table", "sinks", "out", "lse"});
  // Tokens, pages, bounds, batch and pages for each sequence.
  CHECK(canonical(graph).problem.size_count == 5);
}

TEST_CASE("attention's backward pass binds its tensors in the documented order") {
  const Form rows{DType::bf16, 2};
  const Attention forward{8, 2, 192, 128, rows, rows, rows, rows, true, true, false, {}, DType::f32};
  CHECK(AttentionBackward{forward}.graph().tensor_names() ==
        std::vector<std::string>{"q", "k", "v", "cu_seqlens_q", "cu_seqlens_kv", "sinks", "out", "d_out",
                                 "lse", "dq", "dk", "dv", "dsinks"});
}
