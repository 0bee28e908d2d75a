// Scaled, quantised and grouped ops, and constraints: their rules, their keys and their files.
#include "test/jit/graph/helpers.h"

namespace kiln {
namespace {

using enum DType;
using Block = std::vector<std::int64_t>;

TEST_CASE("equal scalings have equal keys") {
  const auto key = [](const Block& block) {
    Sketch graph;
    const Value data = graph.tensor(e4m3, {"m", 96});
    graph.output("y", graph.dequantize(data, graph.tensor(f32, {"m", 1}), block), bf16);
    CHECK(last_op<DequantizeOp>(graph).block == Block{1, 0});
    check_round_trip(graph);
    return text_of(graph);
  };
  for (const Block& block : {Block{1, 0}, Block{1, 96}, Block{1, 128}}) CHECK(key(block) == key({}));
}

TEST_CASE("scales of the wrong shape are refused with the shape expected") {
  Sketch graph;
  const Value w = graph.tensor(e4m3, {7168, 2112}), x = graph.tensor(e4m3, {"m", 256});
  const auto scale = [&](Value data, List<Size> shape, const Block& block,
                         ScaleLayout layout = ScaleLayout::linear) {
    return graph.dequantize(data, graph.tensor(f32, shape), block, layout);
  };
  CHECK(shape_of(graph, scale(w, {56, 17}, {128, 128})) == "7168 2112");
  CHECK_REFUSED(scale(w, {56, 16}, {128, 128}), "in blocks of [128, 128] must be [56, 17], but are");
  CHECK_REFUSED(scale(w, {17}, {128, 128}), "must be [56, 17]");
  CHECK_REFUSED(scale(w, {56, 17}, {128}), "an extent for each axis");
  CHECK_REFUSED(scale(w, {56, 17}, {128, -1}), "block[1] is -1");
  CHECK_REFUSED(scale(w, {56, 17}, {}), "must broadcast");
  CHECK_REFUSED(scale(x, {"other", 2}, {1, 128}), "must be [m, 2]");

  CHECK(shape_of(graph, scale(x, {"blocks", 2}, {128, 128})) == "m 256");
  CHECK_REFUSED(scale(x, {"m", 2}, {128, 128}), "[ceil_div(m, 128), 2], with a symbol of its own");
  CHECK_REFUSED(scale(x, {4, 2}, {128, 128}), "a symbol of its own");

  scale(w, {17, 56, 512}, {32, 1}, ScaleLayout::swizzled);
  scale(x, {"tiles", 2, 512}, {1, 32}, ScaleLayout::swizzled);
  CHECK_REFUSED(scale(w, {224, 2112}, {32, 1}, ScaleLayout::swizzled), "must be [17, 56, 512]");
  CHECK_REFUSED(scale(w, {56, 17}, {128, 128}, ScaleLayout::swizzled), "ends in [1, n] or [n, 1]");

  CHECK_REFUSED(scale(graph.relu(x), {}, {}), "is not a declared input");
  CHECK_REFUSED(scale(graph.tensor(bf16, {4}), {}, {}), "supported: e4m3, e5m2, e2m1");
  CHECK_REFUSED(graph.dequantize(x, graph.tensor(i32, {})), "supported: f32, f16, bf16, e8m0, e4m3");
}

TEST_CASE("scales may have rows of any length") {
  Sketch graph;
  const Value x = graph.tensor(e4m3, {"m", 512});
  graph.dequantize(x, graph.input("by_row", f32, {"m", 4}), {1, 128});
  const Value real = graph.dequantize(x, graph.input("by_column", f32, {"m", 4}, {1, "m"}), {1, 128});
  graph.output("out", graph.quantize(real, {32, 1}, e4m3, f32).scales, f32, {.stride = {1, "pitch"}});
  CHECK(align_of(graph, "by_row") == 16);
  CHECK(align_of(graph, "by_column") == 4);
  CHECK(align_of(graph, "out") == 4);
}

TEST_CASE("e2m1 packs along a fixed, even axis") {
  Sketch graph;
  graph.input("w", e2m1, {2880, "n"}, {1, 2880});
  graph.input("short", e2m1, {4, 6});
  CHECK(align_of(graph, "w") == 16);
  CHECK(align_of(graph, "short") == 1);
  CHECK_REFUSED(graph.tensor(e2m1, {4, 7}), "a fixed, even extent");
  CHECK_REFUSED(graph.tensor(e2m1, {4, "k"}), "a fixed, even extent");
  CHECK_REFUSED(graph.tensor(e2m1, {4, 6}, {7, 1}), "no multiple of the alignment");
}

TEST_CASE("the dtype of a GEMM follows from narrow operands") {
  Sketch graph;
  const auto bare = [&](DType dtype) { return graph.tensor(dtype, {64, 64}); };
  const auto scaled = [&](DType dtype) { return graph.dequantize(bare(dtype), graph.tensor(f32, {})); };
  const auto dtype = [&](Value a, Value b) {
    graph.matmul(a, b);
    return last_op<MatmulOp>(graph).operand_dtype;
  };
  CHECK(dtype(bare(e5m2), bare(e4m3)) == e5m2);
  CHECK(dtype(scaled(e4m3), scaled(e5m2)) == e4m3);
  CHECK(dtype(scaled(e4m3), graph.cast(bare(bf16), e5m2)) == e5m2);
  CHECK(dtype(graph.quantize(bare(bf16), {1, 32}, e4m3, f32).data, bare(e4m3)) == e4m3);
  CHECK(dtype(bare(f16), scaled(e2m1)) == f16);
  CHECK(dtype(scaled(e4m3), graph.relu(bare(f16))) == f16);
  CHECK(dtype(bare(e4m3), scaled(e2m1)) == bf16);
  CHECK(dtype(scaled(e2m1), scaled(e2m1)) == bf16);
  CHECK(dtype(graph.matmul(bare(bf16), scaled(e2m1)), scaled(e2m1)) == bf16);
  CHECK_REFUSED(dtype(bare(bf16), bare(e2m1)), "is e2m1");
}

TEST_CASE("the ranks choose the form of a grouped GEMM") {
  Sketch graph;
  const Value rows = graph.tensor(bf16, {"m", 64}), slabs = graph.tensor(bf16, {4, "m", 64});
  const Value w = graph.tensor(bf16, {4, 64, 32}), offsets = graph.tensor(i32, {5});
  const Value counts = graph.tensor(i32, {4}), bias = graph.tensor(f32, {4, 32});
  const Value columns = graph.tensor(bf16, {32, "m"}, {1, 32});
  graph.output("packed", graph.grouped_matmul(rows, w, offsets, bias), bf16);
  graph.output("masked", graph.grouped_matmul(slabs, w, counts), bf16);
  const Value gradient = graph.grouped_matmul(columns, rows, offsets);
  graph.output("gradient", gradient, f32);
  CHECK(shape_of(graph, gradient) == "4 32 64");
  CHECK(last_op<GroupedMatmulOp>(graph).form == GroupedMatmulOp::Form::packed_k);
  check_round_trip(graph);

  CHECK_REFUSED(graph.grouped_matmul(rows, w, counts), "must be [5] for 4 groups");
  CHECK_REFUSED(graph.grouped_matmul(slabs, w, offsets), "must be [4] for 4 groups");
  CHECK_REFUSED(graph.grouped_matmul(rows, w, graph.tensor(f32, {5})), "supported: i32");
  CHECK_REFUSED(graph.grouped_matmul(rows, w, graph.tensor(i32, {5}, {4})), "stride 1");
  CHECK_REFUSED(graph.grouped_matmul(rows, w, offsets, graph.tensor(f32, {32})), "must be [4, 32]");
  CHECK_REFUSED(graph.grouped_matmul(columns, rows, offsets, bias), "takes no bias");
  CHECK_REFUSED(graph.grouped_matmul(rows, graph.tensor(bf16, {"g", 64, 32}), offsets), "a fixed number");
  CHECK_REFUSED(graph.grouped_matmul(slabs, graph.tensor(bf16, {64, 32}), counts), "[g, m, k] and [g, k, n]");
}

TEST_CASE("a quantize takes its dtypes from its outputs") {
  const auto file = [](std::string_view attributes, std::string_view outputs) {
    return Graph::from_json(std::string(R"({"inputs": {"x": {"dtype": "bf16", "shape": ["m", 100]}},
      "ops": [{"op": "quantize", "in": ["x"], "out": ["q", "s"], "block": [32, 64])") +
                            std::string(attributes) + R"(}], "outputs": {)" + std::string(outputs) + "}}");
  };
  const Graph graph = file("", R"("q": {"dtype": "e5m2"}, "scales": {"dtype": "e8m0", "value": "s"})");
  CHECK(text_of(graph).find("e8m0 [ceil_div($0, 32),2]") != std::string::npos);
  CHECK(text_of(graph).find("quantize block=32,64 e5m2 e8m0") != std::string::npos);
  check_round_trip(graph);
  check_round_trip(file(R"(, "scale_dtype": "f32")", R"("q": {"dtype": "e4m3"})"));

  CHECK_REFUSED(file("", R"("q": {"dtype": "e4m3"})"), "ops[0] (quantize): needs \"scale_dtype\"");
  CHECK_REFUSED(file(R"(, "dtype": "e4m3", "scale_dtype": "f32")", R"("q": {"dtype": "e5m2"})"),
                "the dtype is e5m2, but quantize gives e4m3");
  CHECK_REFUSED(file("", R"("q": {"dtype": "e2m1"}, "s": {"dtype": "f32"})"), "supported: e4m3, e5m2");
}

TEST_CASE("constraints are part of the key and of the file") {
  Sketch graph;
  graph.output("y", graph.relu(graph.tensor(f32, {4})), f32);
  const std::string free = text_of(graph);
  for (const Constraints constraints : {Constraints{.max_sms = 100}, Constraints{.batch_invariant = true}}) {
    graph.set_constraints(constraints);
    CHECK(text_of(graph) != free);
    check_round_trip(graph);
  }
  CHECK_REFUSED(graph.set_constraints({.max_sms = -1}), "max_sms is -1");
  CHECK_REFUSED(Graph::from_json(R"({"constraints": {"max_sm": 4}, "inputs": {}, "outputs": {}})"),
                "did you mean \"max_sms\"");
}

}  // namespace
}  // namespace kiln
