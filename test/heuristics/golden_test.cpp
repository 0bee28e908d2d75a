// The rules' first choices and a few rendered sources, against the files in golden/. After a change that is
// meant, run this with KILN_UPDATE_GOLDEN=1 and read the diff.
#include <doctest/doctest.h>

#include <fstream>

#include "jit/support/file.h"
#include "test/support/kernel_cases.h"

namespace kiln::test {
namespace {

Graph load_example(const std::string& name) {
  return Graph::from_file(KILN_SOURCE_DIR "/examples/graphs/" + name + ".json");
}

void check_golden(const std::string& name, const std::string& text) {
  const std::string path = KILN_SOURCE_DIR "/test/heuristics/golden/" + name;
  if (std::getenv("KILN_UPDATE_GOLDEN") != nullptr) std::ofstream(path) << text;
  CAPTURE(name);
  CHECK(text == read_file(path, 1 << 20));
}

}  // namespace

TEST_CASE("the first choices for the examples are as recorded") {
  std::string text;
  for (const char* gpu : {"h100", "a100", "l40s", "b200"}) {
    for (const char* name : {"linear", "swiglu", "fp8_block", "mxfp4", "experts", "attention_gqa",
                             "attention_paged", "attention_backward_packed", "rms_norm"}) {
      const Graph smallest = load_example(name);
      Graph largest = load_example(name);
      for (const auto& [symbol, values] : smallest.dims()) largest.set_dims(symbol, {values.back()});
      text += fmt::format("{} {}\n  {}\n  {}\n", gpu, name, ranked_plans(smallest, gpu).at(0),
                          ranked_plans(largest, gpu).at(0));
    }
  }
  check_golden("first_choices.txt", text);
}

TEST_CASE("rendered sources are as recorded") {
  const auto source = [](const std::string& example, const std::string& plan) {
    return emit_for(load_example(example), plan).sources.at(0).text;
  };
  check_golden("swiglu.txt", source("swiglu", "hopper_gemm[m=64,n=32]"));
  check_golden("attention_gqa.txt", source("attention_gqa", "mma_attention"));
  check_golden("rms_norm.txt", source("rms_norm", "row"));
}

}  // namespace kiln::test
