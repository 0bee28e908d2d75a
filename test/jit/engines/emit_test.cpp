// Plan names, refusals, and the source and tables that engines emit.
#include "jit/engines/emit.h"

#include <doctest/doctest.h>

#include "test/support/attention_case.h"
#include "test/support/gemms.h"
#include "test/support/kernel_cases.h"
#include "test/support/rejection.h"

namespace kiln::test {

TEST_CASE("a plan's full name replays it") {
  const Graph graph = gemm_graph({512, 512, 512});
  const EmittedPlan first = emit_for(graph, " hopper_gemm[ n = 256, cluster_m=2 ] ");
  CHECK(first.variant.name.starts_with("hopper_gemm[m=128,n=256,k=64,stages=4,"));
  const EmittedPlan again = emit_for(graph, first.variant.name);
  CHECK(again.variant == first.variant);
  CHECK(again.sources[0].text == first.sources[0].text);
}

TEST_CASE("a malformed plan name says what is wrong") {
  const auto rejects = [](const std::string& name, std::string_view words) {
    check_rejects(ErrorCode::invalid_argument, words, [&] { emit_for(gemm_graph({64, 64, 64}), name); });
  };
  rejects("hoper_gemm", "did you mean \"hopper_gemm\"?");
  rejects("hopper_gemm[stage=3]", "did you mean \"stages\"?");
  rejects("hopper_gemm[n=100]", "n is 100, but it takes 16 to 256 in steps of 16");
  rejects("hopper_gemm[n=99999999999]", "knob=integer");
  rejects("hopper_gemm[n=128", "must end with");
  rejects(" ", "is not an engine");
  rejects("a\x1b[n=1]", R"("a\u001b" is not an engine)");
}

TEST_CASE("an engine that cannot serve a graph gives its reason") {
  const auto refuses = [](const Graph& graph, const std::string& name, std::string_view words,
                          const std::string& gpu = "h100") {
    check_rejects(ErrorCode::unsupported, words, [&] { emit_for(graph, name, gpu); });
  };
  const Graph plain = gemm_graph({64, 64, 64});
  refuses(plain, "hopper_gemm", "does not run on sm_80", "a100");
  refuses(plain, "hopper_gemm[n=256,stages=5]", "bytes of shared memory");
  refuses(plain, "hopper_gemm[m=256,n=256]", "accumulators");
  refuses(plain, "hopper_split[split=8,cluster_m=2]", "at most 8 blocks");
  refuses(plain, "hopper_gemm+pointwise", "the graph needs 1");
  refuses(plain, "pointwise", "another kind of op");
  refuses(gemm_graph({64, 64, 63, "rcr", DType::e4m3}), "hopper_gemm", "the first operand's alignment is 1");
  refuses(gemm_graph({64, 63, 64}), "hopper_gemm[buffers=2]", "use buffers=0");
  refuses(gemm_graph({64, 64, 64, "rrr"}), "hopper_gemm[n=96]", "not a multiple of 64");
  refuses(gemm_graph({64, 64, 64, "rcr", DType::f32}), "hopper_split", "whose precision is tf32");
  refuses(AttentionCase{.heads = 2, .head_gap = 4}.graph(), "hopper_attention",
          "strides of q must be multiples of 16 bytes");
  refuses(AttentionCase{.qk_size = 256, .v_size = 256}.graph(), "hopper_attention[n=128]", "registers");
  refuses(AttentionCase{.heads = 6}.graph(), "hopper_attention[pack=4]",
          "pack must divide the 6 query heads");
}

TEST_CASE("sizes, strides and names stay out of the source") {
  const auto source = [](const std::string& name, int n, int k, int pitch) {
    Graph graph(name);
    const Value x = graph.input(name + "_x", DType::bf16, {name, k}, {pitch, 1});
    const Value y = graph.matmul(x, graph.input(name + "_w", DType::bf16, {k, n}));
    graph.output(name + "_y", graph.add(y, graph.input(name + "_bias", DType::f32, {n})), DType::bf16);
    return emit_for(graph, "hopper_gemm").sources[0].text;
  };
  CHECK(source("first", 4096, 512, 512) == source("second", 768, 64, 4104));

  const auto attention = [](int batch, int heads, int gap) {
    return emit_for(AttentionCase{.batch = batch,
                                  .queries = 9,
                                  .keys = 9,
                                  .heads = heads,
                                  .kv_heads = heads,
                                  .token_gap = gap}
                        .graph(),
                    "hopper_attention")
        .sources[0]
        .text;
  };
  CHECK(attention(2, 4, 0) == attention(7, 3, 64));
}

TEST_CASE("an epilogue reads as its graph") {
  const Graph graph = gemm_graph({.m = 64, .n = 64, .k = 64, .epilogue = [](Graph& in, Value result) {
                                    return in.relu(in.sub(result, in.input("bias", DType::f16, {64})));
                                  }});
  const std::string text = emit_for(graph, "general_gemm").sources[0].text;
  CHECK(text.find("return View<f16, 8>{params.input0, 0, 1, params.rows, params.columns};") !=
        std::string::npos);
  CHECK(text.find(R"(
        const float t0 = ops::sub(accumulators[0][i], in0[i]);
        const float t1 = ops::relu(t0);
        results[0][i] = t1;
)") != std::string::npos);
}

TEST_CASE("the compiler catches a table or a shared-memory size that drifts from the kernel") {
  const EmittedPlan plan = emit_for(gemm_graph({64, 64, 64}), "general_gemm");
  const auto rejects = [&](std::string_view original, std::string_view changed, std::string_view words) {
    KernelSource source = plan.sources[0];
    source.text.replace(source.text.find(original), original.size(), changed);
    check_rejects(ErrorCode::compiler, words, [&] { compile(source); });
  };
  rejects("  i32 k;", "  i64 k;", "static assertion failed");
  rejects("shared_bytes = ", "shared_bytes = 1024 + ", "disagree on shared memory");
}

}  // namespace kiln::test
