// Tensors, layouts and the ops other than attention.
#include <limits>

#include "test/jit/graph/helpers.h"

namespace kiln {
namespace {

using enum DType;

TEST_CASE("dtypes are known by Kiln's and PyTorch's names") {
  CHECK(parse_dtype("bf16") == bf16);
  CHECK(parse_dtype("torch.bfloat16") == bf16);
  CHECK(parse_dtype("float8_e4m3fn") == e4m3);
  CHECK(dtype_bits(e2m1) == 4);
  for (const char* name : {"", "torch.", "float64", "float8_e4m3fnuz"})
    CHECK_REFUSED(parse_dtype(name), "is not a dtype");
  CHECK_REFUSED(dtype_name(static_cast<DType>(9)), "9 is not a dtype");
}

TEST_CASE("shapes are inferred") {
  Graph graph;
  const Value a = graph.input("a", f16, {"b", 1, "m", 64});
  const Value gemm = graph.matmul(a, graph.input("w", f16, {3, 64, "n"}));
  CHECK(shape_of(graph, gemm) == "b 3 m n");
  CHECK(shape_of(graph, graph.add(graph.input("bias", f32, {"m", 1}), gemm)) == "b 3 m n");
  CHECK(shape_of(graph, graph.reduce(gemm, Reduction::sum, {-1, 1})) == "b m");
  CHECK(last_op<ReduceOp>(graph).axes == std::vector{1, 3});
  CHECK(shape_of(graph, graph.reduce(gemm, Reduction::amax)).empty());
}

TEST_CASE("operands that do not fit are refused") {
  Graph graph;
  const Value x = graph.input("x", bf16, {"m", 64});
  CHECK_REFUSED(graph.matmul(x, x), R"(matmul: "x" [m, 64] has 64 columns, but "x" [m, 64] has m rows)");
  CHECK_REFUSED(graph.matmul(x, graph.input("row", bf16, {64})), "fewer than two axes");
  CHECK_REFUSED(graph.matmul(x, graph.input("half", f16, {64, 8})), "share one dtype");
  CHECK_REFUSED(graph.matmul(x, graph.input("byte", e4m3, {64, 8})), "cast or dequantize one of them");
  CHECK_REFUSED(graph.add(x, graph.input("other", f32, {"n", 64})), "m and n are not the same");
  CHECK_REFUSED(graph.add(graph.input("short", f32, {8}), x),
                R"("short" [8] and "x" [m, 64] do not broadcast: 8 and 64 are)");
  CHECK_REFUSED(graph.relu(graph.input("nibble", e2m1, {64})), "is e2m1");
  CHECK_REFUSED(graph.pointwise("rleu", {x}), "did you mean \"relu\"");
  CHECK_REFUSED(graph.pointwise("add", {x}), "two operands");
  CHECK_REFUSED(graph.cast(x, i32), "is i32");
  CHECK_REFUSED(graph.reduce(x, Reduction::sum, {2}), "no axis 2");
  CHECK_REFUSED(graph.reduce(x, Reduction::sum, {1, -1}), "twice");
  CHECK_REFUSED(graph.constant(1e39), "not a finite number");
  CHECK_REFUSED(graph.constant(std::numeric_limits<double>::quiet_NaN()), "not a finite number");
  CHECK(GraphAccess::def(graph).nodes.empty());
}

TEST_CASE("a computed operand takes its dtype from its partner, its cast or its sources") {
  Graph graph;
  const Value half = graph.input("half", f16, {8, 8});
  const Value brain = graph.input("brain", bf16, {8, 8});
  const auto dtype = [&](Value a, Value b) {
    graph.matmul(a, b);
    return last_op<MatmulOp>(graph).operand_dtype;
  };
  CHECK(dtype(graph.relu(half), brain) == bf16);
  CHECK(dtype(graph.cast(half, bf16), graph.relu(half)) == bf16);
  CHECK(dtype(graph.relu(half), graph.mul(half, graph.constant(2))) == f16);
  CHECK(dtype(graph.relu(half), graph.relu(brain)) == f32);
}

TEST_CASE("alignment follows the fixed strides") {
  Graph graph;
  graph.input("wide", bf16, {"m", 4096});
  graph.input("pitched", bf16, {"m", 4100});
  graph.input("odd", bf16, {"m", 50257});
  graph.input("symbolic", bf16, {"m", "k"});
  graph.input("one_row", bf16, {1, 7});
  graph.input("sliding", f32, {8, 8}, {1, 1});
  CHECK(align_of(graph, "wide") == 16);
  CHECK(align_of(graph, "pitched") == 8);
  CHECK(align_of(graph, "odd") == 2);
  CHECK(align_of(graph, "symbolic") == 16);
  CHECK(align_of(graph, "one_row") == 16);
  CHECK(align_of(graph, "sliding") == 4);
  for (const int align : {-16, 1, 12, 8192})
    CHECK_REFUSED(graph.input("x", bf16, {8}, {}, {.align = align}), "power of two");
  CHECK_REFUSED(graph.input("x", bf16, {4, 4100}, {}, {.align = 16}), "the stride of axis 0, 4100 elements");
}

TEST_CASE("an output's elements may not overlap") {
  Graph graph;
  const Value x = graph.input("x", f32, {"m", 3, 2}, {0, 2, 1});
  CHECK_REFUSED(graph.output("y", x, f32, {.stride = {0, 2, 1}}), "overlap along axis 0");
  CHECK_REFUSED(graph.output("y", x, f32, {.stride = {4, 2, 1}}), "overlap");
  CHECK_REFUSED(graph.output("y", x, f32, {.stride = {5, 2, 1}}), "overlap");
  CHECK_REFUSED(graph.output("y", x, f32, {.stride = {"pitch", 1, 1}}), "overlap");
  CHECK_REFUSED(graph.output("y", x, f32, {.stride = {6, -2, 1}}), "stride[1] is -2");
  CHECK_NOTHROW(graph.output("interleaved", x, f32, {.stride = {16, 2, 3}}));
  CHECK_NOTHROW(graph.output("empty", graph.input("none", f32, {4, 0}), f32));
}

TEST_CASE("an alias must match its input, and be safe") {
  Graph graph;
  const Value a = graph.input("a", f16, {"m", 64});
  const Value w = graph.input("w", f16, {64, 64}, {}, {.constant = true});
  const Value c = graph.input("c", f16, {"m", 64}, {128, 1}, {.align = 4});
  const Value sum = graph.add(graph.matmul(a, w), c);
  CHECK_REFUSED(graph.output("y", sum, f32, {.alias = "c"}), "but its alias \"c\" is f16");
  CHECK_REFUSED(graph.output("y", sum, f16, {.stride = {64, 1}, .alias = "c"}), "[128, 1]");
  CHECK_REFUSED(graph.output("y", graph.relu(w), f16, {.alias = "w"}), "declared constant");
  CHECK_REFUSED(graph.output("y", sum, f16, {.alias = "cc"}), "did you mean \"c\"");

  Graph unsafe = graph;
  unsafe.output("y", sum, f16, {.alias = "a"});
  CHECK_REFUSED(canonical(unsafe), "cannot overwrite \"a\", which matmul reads");

  graph.output("y", sum, f16, {.alias = "c"});
  graph.reduce(c, Reduction::sum);  // dead, so harmless
  CHECK(canonical(graph).problem.tensors.back().alias == 2);
  CHECK(align_of(graph, "y") == 4);
  CHECK_REFUSED(graph.output("z", sum, f16, {.alias = "c"}), "already overwrites");
  graph.output("z", graph.add(c, graph.input("layers", f16, {2, 1, 1})), f16);
  CHECK_REFUSED(canonical(graph), "which add broadcasts");
}

TEST_CASE("inputs bind before outputs, whenever they are declared") {
  Graph graph;
  graph.output("y", graph.input("x", f32, {4}), f32);
  graph.output("z", graph.input("late", f32, {8}), f32);
  CHECK(graph.tensor_names() == std::vector<std::string>{"x", "late", "y", "z"});
  CHECK(GraphAccess::def(graph).shape_of(1) == Shape{8});
}

TEST_CASE("a value belongs to its graph, and to copies made after it") {
  Graph graph;
  const Value shared = graph.input("x", f32, {4});
  Graph copy = graph;
  const Value own = graph.relu(shared);
  CHECK_NOTHROW(copy.gelu(shared));
  CHECK_REFUSED(copy.gelu(own), "another graph");
  CHECK_REFUSED(Graph().gelu(shared), "another graph");
}

TEST_CASE("a refusal leaves the graph as it was") {
  Graph graph;
  graph.input("x", f32, {"m"});
  const std::string before = graph.to_json();
  CHECK_REFUSED(graph.input("y", f32, {"n", -1}), "shape[1] is -1");
  CHECK_REFUSED(graph.set_dims("n", {1}), "not a symbol");
  CHECK_REFUSED(graph.set_dims("m", {1, -1}), "m is -1");
  CHECK_REFUSED(graph.input("x", f32, {4}), "another tensor has this name");
  CHECK(graph.to_json() == before);
}

TEST_CASE("limits") {
  Graph graph;
  CHECK_REFUSED(graph.input("", f32, {1}), "1 to 256 bytes");
  CHECK_REFUSED(graph.input(std::string(257, 'x'), f32, {1}), "1 to 256 bytes");
  CHECK_REFUSED(graph.input("\xff", f32, {1}), "UTF-8");
  CHECK_REFUSED(graph.input("x", f32, {"4096"}), "without quotes");
  CHECK_REFUSED(graph.input("x", f32, std::vector<Size>(9, 1)), "rank is 9");
  CHECK_REFUSED(graph.input("x", f32, {max_extent + 1}), "shape[0]");
  CHECK_REFUSED(graph.input("x", f32, std::vector<Size>(8, max_extent)), "2^48");
  CHECK_REFUSED(graph.input("x", f32, {max_extent}, {max_tensor_bytes}), "2^48");
  const Value column = graph.input("column", f32, {max_extent, 1});
  CHECK_REFUSED(graph.add(column, graph.input("row", f32, {max_extent})), "2^48");

  Value value = graph.input("x", f32, {"m", "n"});
  graph.set_dims("m", {max_extent});
  CHECK_REFUSED(graph.set_dims("n", {max_extent}), "2^48");
  graph.set_dims("m", std::vector<std::int64_t>(300, 1));
  CHECK_REFUSED(graph.set_dims("n", std::vector<std::int64_t>(300, 1)), "65536 combinations");

  for (int count = 0; count < max_ops; ++count) value = graph.relu(value);
  CHECK_REFUSED(graph.relu(value), "at most 1024 ops");
  for (int count = 2; count < max_symbols; count += 2) {
    const std::string name = "s" + std::to_string(count);
    graph.input(name, f32, {name, name + "b"});
  }
  CHECK_REFUSED(graph.input("more", f32, {"more"}), "at most 64 symbols");
  while (graph.tensor_names().size() < max_tensors)
    graph.input(std::to_string(graph.tensor_names().size()), f32, {});
  CHECK_REFUSED(graph.output("y", value, f32), "at most 64");
}

}  // namespace
}  // namespace kiln
