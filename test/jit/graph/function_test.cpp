// Calls of device functions in the builder and in graph files.
#include "jit/graph/ops/function.h"

#include "test/jit/graph/helpers.h"
#include "test/support/functions.h"
#include "test/support/rejection.h"
#include "test/support/scratch_cache.h"

namespace kiln::test {
namespace {

std::string file_with(std::string_view definition, std::string_view called = "f") {
  return fmt::format(R"({{"functions": {{"f": {}}}, "inputs": {{"x": {{"dtype": "f32", "shape": [8]}}}},
    "ops": [{{"op": "call", "function": "{}", "in": ["x"], "out": ["y"]}}], "outputs": {{"y": {{"dtype": "f32"}}}}}})",
                     definition, called);
}

TEST_CASE("a call broadcasts all its operands") {
  Graph graph;
  const Value a = graph.input("a", DType::f32, {5}), b = graph.input("b", DType::f16, {"m", 1, 1});
  const Value c = graph.input("c", DType::bf16, {3, 1}), d = graph.input("d", DType::f32, {4, 1});
  const GraphDef& def = GraphAccess::def(graph);
  const Value y = graph.call({"f", "text"}, {a, b, graph.constant(1), c});
  CHECK(def.values[GraphAccess::id(def, y)].shape == Shape{Expr::variable(0), 3, 5});
  check_rejects(ErrorCode::invalid_graph, R"("c" [3, 1] and "d" [4, 1] do not broadcast)", [&] {
    graph.call({"g", "text"}, {c, a, d});
  });
}

TEST_CASE("a function that breaks a rule is refused, and the graph stays as it was") {
  Graph graph;
  const Value x = graph.input("x", DType::f32, {8});
  graph.call({"f", "text"}, {x});
  const auto refuses = [&](const DeviceFunction& function, std::string_view words, std::size_t operands = 1) {
    const std::string before = graph.to_json();
    check_rejects(ErrorCode::invalid_graph, words, [&] { graph.call(function, std::vector(operands, x)); });
    CHECK(graph.to_json() == before);
  };
  refuses({"", "text"}, "a name has 1 to");
  for (const char* name : {"a b", "1a", "a::b", "f(x);"}) refuses({name, "text"}, "is not a C identifier");
  refuses({"kiln_probe", "text"}, "start with kiln_");
  refuses({"g"}, "but has neither");
  refuses({"g", "text", "bytes"}, "but has both");
  refuses({"g", "caf\xe9"}, "is not UTF-8");
  refuses({"g", std::string("a\0b", 3)}, "no NUL");
  refuses({"g", "text"}, "takes 1 to 8 operands", 0);
  refuses({"g", "text"}, "takes 1 to 8 operands", 9);
  refuses({"f", "other"}, "already the name of another function");
  refuses({"f", "text"}, "2 operands here, but 1", 2);
  refuses({"g", std::string(max_function_bytes - 3, ' ')}, "over the limit of 128 KiB");
  for (std::size_t i = 1; i < max_functions; ++i) graph.call({fmt::format("f{}", i), "text"}, {x});
  refuses({"g", "text"}, "at most 16 functions");
}

TEST_CASE("functions come back from a graph file byte for byte") {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += static_cast<char>(byte);
  const std::vector<DeviceFunction> functions{{"text", "\n\"a\\n\"\r\n\t\u00e9\\\n\n"},
                                              {.name = "bytes", .lto_ir = bytes},
                                              {"largest", std::string(max_function_bytes - 300, '\1')}};
  const Graph graph = chain_of(functions);
  const Graph read = Graph::from_json(graph.to_json());
  const std::vector<CalledFunction> called = called_functions(GraphAccess::def(read));
  REQUIRE(called.size() == 3);
  CHECK(called[0].source == functions[0].source);
  CHECK(called[1].lto_ir == bytes);
  CHECK(text_of(read) == text_of(graph));
}

TEST_CASE("a function's code and form are part of the problem") {
  const std::string text = text_of(chain_of({DeviceFunction{"f", "one"}}));
  CHECK(text != text_of(chain_of({DeviceFunction{"f", "two"}})));
  CHECK(text != text_of(chain_of({DeviceFunction{.name = "f", .lto_ir = "one"}})));
}

TEST_CASE("a graph file may name files beside it, and is written without them") {
  const ScratchCache scratch;
  const std::string path = scratch.root + "/graph.json";
  set_file_bytes(scratch.root + "/f.code", "\x01\x7f");
  set_file_bytes(path, file_with(R"({"lto_ir_file": "f.code"})"));
  CHECK(mentions(Graph::from_file(path).to_json(), R"("f": {"lto_ir": "017f"})"));
  set_file_bytes(path, file_with(R"({"source_file": "f.code"})"));
  CHECK(mentions(Graph::from_file(path).to_json(), R"("f": {"source": "\u0001\u007f"})"));
  check_rejects(ErrorCode::invalid_graph, "give the code inline",
                [&] { Graph::from_json(file_bytes(path)); });

  set_file_bytes(scratch.root + "/f.code", std::string(2 * max_function_bytes, ' '));
  check_rejects(ErrorCode::invalid_graph, "source_file: it is over the limit",
                [&] { Graph::from_file(path); });
  set_file_bytes(path, file_with(R"({"source_file": "lost.cu"})"));
  check_rejects(ErrorCode::invalid_graph, "lost.cu: cannot read", [&] { Graph::from_file(path); });
}

TEST_CASE("a wrong definition in a graph file is refused with its place") {
  const auto refuses = [](const std::string& text, std::string_view words) {
    check_rejects(ErrorCode::invalid_graph, words, [&] { Graph::from_json(text); });
  };
  refuses(file_with("{}"), "functions: f: expected exactly one of");
  refuses(file_with(R"({"source": "a", "lto_ir": "00"})"), "expected exactly one of");
  refuses(file_with(R"({"lto_ir": "abc"})"), "two hexadecimal digits");
  refuses(file_with(R"({"lto_ir": "zz"})"), "two hexadecimal digits");
  refuses(file_with(R"({"source": "a"})", "g"), "ops[0] (call): function");
}

}  // namespace
}  // namespace kiln::test
