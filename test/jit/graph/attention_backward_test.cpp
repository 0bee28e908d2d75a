// The rules of sdpa_backward.
#include "test/jit/graph/helpers.h"

namespace kiln {
namespace {

using enum DType;

struct Backward {
  Sketch graph;
  Value q = graph.tensor(bf16, {"b", "s", 8, 192});
  Value k = graph.tensor(bf16, {"b", "keys", 2, 192});
  Value v = graph.tensor(bf16, {"b", "keys", 2, 128});
  Value o = graph.tensor(bf16, {"b", "s", 8, 128});
  Value lse = graph.input("lse", f32, {"b", 8, "s"});
  Value offsets = graph.tensor(i32, {"bounds"});

  AttentionGradients dense(const AttentionOptions& options = {}, bool deterministic = false) {
    return graph.sdpa_backward(q, k, v, o, o, lse, options, deterministic);
  }
  AttentionGradients packed(int heads, List<Size> stride, int align = 0) {
    const Value x = graph.tensor(bf16, {"tokens", heads, 64});
    const Value d_o = graph.input("do" + std::to_string(graph.tensor_names().size()), bf16,
                                  {"tokens", heads, 64}, stride, {align});
    return graph.sdpa_backward(x, x, x, x, d_o, graph.tensor(f32, {heads, "tokens"}),
                               {.cu_seqlens_q = offsets, .cu_seqlens_kv = offsets});
  }
};

TEST_CASE_FIXTURE(Backward, "gradients have the shapes of their tensors") {
  const AttentionGradients plain = dense();
  CHECK(shape_of(graph, plain.dq) == "b s 8 192");
  CHECK(shape_of(graph, plain.dk) == "b keys 2 192");
  CHECK(shape_of(graph, plain.dv) == "b keys 2 128");
  CHECK(shape_of(graph, plain.dsinks) == "0");
  CHECK(shape_of(graph, dense({.sinks = graph.tensor(f32, {8})}).dsinks) == "8");
  CHECK(align_of(graph, "lse") == 4);
}

TEST_CASE_FIXTURE(Backward, "what has no backward pass, or is not the forward's, is refused") {
  const Value lengths = graph.tensor(i32, {"b"});
  CHECK_REFUSED(dense({.seqlens_kv = lengths, .page_table = graph.tensor(i32, {"b", 4})}),
                "paged keys have no");
  CHECK_REFUSED(dense({.qv = o}), "qv has no");
  CHECK_REFUSED(dense({.cu_seqlens_q = offsets}), "or neither");
  const Value narrow = graph.tensor(e4m3, {"b", "s", 8, 128});
  CHECK_REFUSED(graph.sdpa_backward(narrow, narrow, narrow, narrow, narrow, lse), "FP8 attention has no");
  CHECK_REFUSED(graph.sdpa_backward(narrow, narrow, narrow, o, o, lse), "FP8 attention has no");
  CHECK_REFUSED(graph.sdpa_backward(q, k, v, q, o, lse), "must be [b, s, 8, 128]");
  CHECK_REFUSED(graph.sdpa_backward(q, k, v, o, graph.tensor(f16, {"b", "s", 8, 128}), lse),
                "share one dtype");
  CHECK_REFUSED(graph.sdpa_backward(q, k, v, o, o, graph.tensor(f32, {"b", "s", 8})), "must be [b, 8, s]");
  CHECK_REFUSED(graph.sdpa_backward(q, k, v, o, o, graph.tensor(bf16, {"b", 8, "s"})), "supported: f32");
  const AttentionResult forward = graph.sdpa(q, k, v, {.lse_base2 = true});
  CHECK_REFUSED(graph.sdpa_backward(q, k, v, forward.o, o, forward.lse), "other base");
}

TEST_CASE_FIXTURE(Backward, "a packed stride that breaks the rule is refused with the tensor's name") {
  CHECK_REFUSED(packed(4, {512, 56, 1}), "\"do7\" [tokens, 4, 64]: the head stride is 56 elements");
  CHECK_REFUSED(packed(4, {280, 72, 1}), "at least heads x head stride, 4 x 72");
  CHECK_REFUSED(packed(4, {64, "head", 1}), "at least heads x head stride, 4 x 64");
  CHECK_REFUSED(packed(4, {512, 68, 1}),
                "head stride is 68 elements, but a packed tensor's must be a multiple");
  CHECK_REFUSED(packed(4, {260, 64, 1}),
                "token stride is 260 elements, but a packed tensor's must be a multiple");
  CHECK_REFUSED(packed(4, {1024, 128, 2}), "element stride must be 1");
  CHECK_REFUSED(packed(4, {}, 8), "align is 8");
  CHECK_NOTHROW(packed(1, {64, 3, 1}));
  const Value dq = packed(4, {"token", "head", 1}).dq;
  CHECK_REFUSED(graph.output("dq", dq, bf16, {.stride = {280, 72, 1}}),
                "output \"dq\": the token stride is 280");
  CHECK_NOTHROW(graph.output("dq", dq, f32, {.stride = {276, 68, 1}}));
}

TEST_CASE_FIXTURE(Backward, "a file keeps every attribute, and determinism makes another problem") {
  const AttentionOptions options{.causal = Causal::top_left,
                                 .window_left = 7,
                                 .softcap = 30,
                                 .lse_base2 = true,
                                 .sinks = graph.tensor(f32, {8})};
  const auto with = [&](bool deterministic) {
    Backward copy = *this;
    const AttentionGradients gradients = copy.dense(options, deterministic);
    copy.graph.output("dk", gradients.dk, bf16);
    copy.graph.output("dsinks", gradients.dsinks, f32);
    return copy.graph;
  };
  check_round_trip(with(true));
  check_round_trip(with(false));
  CHECK(text_of(with(true)) != text_of(with(false)));
}

}  // namespace
}  // namespace kiln
