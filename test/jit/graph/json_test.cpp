// Graph files.
#include <filesystem>

#include "test/jit/graph/helpers.h"

namespace kiln {
namespace {

using enum DType;

constexpr std::string_view mlp = R"json({
  "name": "mlp",
  "dims": {"m": [1, 128]},
  "inputs": {
    "x": {"dtype": "bf16", "shape": ["m", 64]},
    "w": {"dtype": "bf16", "shape": [64, 32], "stride": [1, 64], "constant": true},
    "bias": {"dtype": "f32", "shape": [32], "align": 4}
  },
  "ops": [
    {"op": "matmul", "in": ["x", "w"], "out": ["t0"]},
    {"op": "add", "in": ["t0", "bias"], "out": ["t1"]},
    {"op": "mul", "in": ["t1", 0.1], "out": ["y"]},
    {"op": "reduce", "in": ["y"], "out": ["peak"], "kind": "amax", "axes": [1]}
  ],
  "outputs": {
    "y": {"dtype": "bf16"},
    "wide": {"dtype": "f32", "value": "y"},
    "peak": {"dtype": "f32"}
  }
}
)json";

Graph edited(std::string_view from, std::string_view to) {
  std::string text(mlp);
  return Graph::from_json(text.replace(text.find(from), from.size(), to), "mlp.json");
}

TEST_CASE("a file is written as it was read") { CHECK(Graph::from_json(mlp).to_json() == mlp); }

TEST_CASE("other spellings give the same graph") {
  CHECK(edited("{", "\xef\xbb\xbf{\r\n").to_json() == mlp);
  CHECK(edited("\"bf16\"", "\"torch.bfloat16\"").to_json() == mlp);
  CHECK(edited("[32]", "[32.0]").to_json() == mlp);
  CHECK(edited("[1]", "[-1]").to_json() == mlp);
  CHECK(edited("[1, 128]", "7").dims().at("m") == std::vector<std::int64_t>{7});
}

TEST_CASE("the examples load, and survive a round trip") {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(KILN_SOURCE_DIR "/examples/graphs")) {
    CAPTURE(file.path().string());
    check_round_trip(Graph::from_file(file.path()));
    ++count;
  }
  CHECK(count > 10);
}

TEST_CASE("awkward names, numbers and attributes survive a round trip") {
  Graph graph("\"a\"\\\n\x1b[2J \xc2\x9b é");
  const Value q = graph.input("t0", f16, {"b", "s", 4, 72});
  const Value sinks = graph.input("'); DROP TABLE plans; --", f32, {4});
  const AttentionResult near = graph.sdpa(
      q, q, q, {.window_left = 3, .window_right = 5, .softcap = 0.3, .lse_base2 = true, .sinks = sinks});
  const AttentionResult far =
      graph.sdpa(q, q, q, {.causal = Causal::top_left, .window_left = 0, .lse_base2 = true});
  const Value merged = graph.cast(graph.sdpa_merge({near.o, near.lse}, {far.o, far.lse}, true).o, e5m2);
  graph.output("t1", merged, f16);
  graph.output("copy", q, f32, {.stride = {"pitch", 512, 128, 1}, .align = 8});
  graph.output("amax", far.probability_amax, f32);
  graph.output("c", graph.relu(graph.input("in_place", f32, {3, 5}, {1, 8})), f32, {.alias = "in_place"});
  for (const double number : {-0.0, 0.0, 1e-45, 3.4e38, double{7.038531e-26F}}) {
    graph.output(std::to_string(graph.tensor_names().size()), graph.constant(number), f32);
  }
  check_round_trip(graph);
}

TEST_CASE("an error gives the file, the place and the rule") {
  const char* const cases[][3] = {
      {R"("t0", "bias")", R"("t0", "bais")",
       R"(mlp.json: ops[1] (add): "bais" is not a tensor; did you mean "bias"?)"},
      {"[64, 32]", "[48, 32]", R"(mlp.json: ops[0] (matmul): "x" [m, 64] has 64 columns)"},
      {"\"stride\"", "\"strides\"", R"(mlp.json: input "w": unknown key "strides"; did you mean "stride"?)"},
      {"\"outputs\"", "\"output\"", R"(mlp.json: unknown key "output"; did you mean "outputs"?)"},
      {"\"matmul\"", "\"MatMul\"", R"(ops[0]: op: "MatMul" is unknown; did you mean "matmul"?)"},
      {"\"kind\"", R"("axes": [0], "kind")", R"(mlp.json: ops[3]: the key "axes" occurs twice)"},
      {"\"bias\":", "\"w\":", R"(mlp.json: inputs: the key "w" occurs twice)"},
      {R"("kind": "amax", )", "", R"(ops[3] (reduce): the key "kind" is missing)"},
      {"[32]", "[32.5]", R"(input "bias": shape[0]: expected a whole number, but found 32.5)"},
      {"[32]", "32", R"(input "bias": shape: expected a list, but found 32)"},
      {"[32]", "[18446744073709551648]", "is out of range"},
      {"[32]", "[1e999]", "number overflow"},
      {"[1]", "[4294967297]", "axes[0]: 4294967297 is out of range"},
      {"[1]", "[]", "mlp.json: ops[3] (reduce): axes: the list is empty; leave it out"},
      {"[1]", "[2]", "mlp.json: ops[3] (reduce): a computed [m, 32] has no axis 2"},
      {"\"f32\"", "32", R"(mlp.json: input "bias": dtype: expected a string)"},
      {"true", "\"true\"", R"(constant: expected true or false, but found "true")"},
      {"\"align\": 4", "\"align\": 0", "a power of two"},
      {"\"f32\"", "\"f64\"", R"(input "bias": dtype: "f64" is not a dtype)"},
      {R"(["x", "w"])", R"(["x"])", "ops[0] (matmul): takes a and b"},
      {R"(["x", "w"])", R"(["x", "y"])", R"("y" is read before ops[2] computes it)"},
      {R"(["t1"])", R"(["x"])", R"("x" is already the name of a tensor)"},
      {R"(["t1"])", R"(["t1", "t2"])", R"(has 1 result, but "out" lists 2)"},
      {"0.1", "1e60", "ops[2] (mul): 1e+60 is not a finite number in f32"},
      {"\"peak\": {", "\"peek\": {", R"(output "peek": "peek" is not a tensor)"},
      {R"("m": [1)", R"("M": [1)", R"(dims: "M" is not a symbol of any tensor; did you mean "m"?)"},
      {"128]", "128,]", "mlp.json: not JSON in UTF-8: parse error at line 3"},
      {R"("t0", "bias")", R"("t0", "\u001b[2J")", R"("\u001b[2J" is not a tensor)"},
  };
  for (const auto& edit : cases) CHECK_REFUSED(edited(edit[0], edit[1]), edit[2]);
  CHECK_REFUSED(Graph::from_json("[]"), "graph: expected an object, but found a list");
  CHECK_REFUSED(Graph::from_json(R"({"inputs": {}, "outputs": {}})"), "has no output");
  CHECK_REFUSED(Graph::from_json(std::string(mlp) + '\0' + "junk"), "is NUL");
  CHECK_REFUSED(Graph::from_file(KILN_SOURCE_DIR "/absent.json"), "absent.json: cannot read the file");
  CHECK_REFUSED(Graph::from_file(KILN_SOURCE_DIR), "Is a directory");
}

TEST_CASE("text past the limits is refused") {
  CHECK_REFUSED(Graph::from_json(std::string((1 << 20) + 1, ' ')), "1 MiB");
  CHECK_REFUSED(Graph::from_json(std::string(100000, '[')), "nesting");
  std::string ops = "\"ops\": [";
  for (int count = 0; count < 2000; ++count) ops += "{},";
  CHECK_REFUSED(edited("\"ops\": [", ops), "ops: there are more than the limit of 1024");
  std::string lists = "[";
  for (int count = 0; count < 1000; ++count) lists += "[{}, {}, {}, {}, {}, {}, {}, {}],";
  CHECK_REFUSED(Graph::from_json(lists), "8192 lists and objects");
}

TEST_CASE("a file with any one byte missing is read or refused, and nothing else") {
  int refused = 0;
  for (std::size_t position = 0; position < mlp.size(); ++position) {
    try {
      Graph::from_json(std::string(mlp).erase(position, 1));
    } catch (const Error& error) {
      CHECK(error.code() == ErrorCode::invalid_graph);
      ++refused;
    }
  }
  CHECK(refused > 400);
}

}  // namespace
}  // namespace kiln
