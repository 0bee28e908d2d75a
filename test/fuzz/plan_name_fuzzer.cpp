// Plan names: what is accepted has a full spelling that names the same plan, and tables that can be stored.
#include <vector>

#include "cache/format/variant_text.h"
#include "jit/engines/emit.h"
#include "test/fuzz/fuzzer.h"

namespace kiln {
namespace {

std::vector<Problem> example_problems() {
  std::vector<Problem> problems;
  for (const char* name : {"linear", "attention_gqa", "attention_paged", "attention_fp8"}) {
    const Graph graph = Graph::from_file(fmt::format("{}/examples/graphs/{}.json", KILN_SOURCE_DIR, name));
    problems.push_back(canonicalize(GraphAccess::def(graph)).problem);
  }
  return problems;
}

}  // namespace

// The first byte picks the graph.
void try_input(std::string_view input) {
  static const std::vector<Problem> problems = example_problems();
  if (input.empty()) return;
  const Problem& problem = problems[static_cast<unsigned char>(input[0]) % problems.size()];
  const EmittedPlan plan = emit_plan(problem, gpu_named("h100"), input.substr(1));
  expect_that("a plan's full name gives the same tables", [&] {
    const Variant again = emit_plan(problem, gpu_named("h100"), plan.variant.name).variant;
    return decode_variant(encode_variant(again), std::ssize(plan.sources)) == plan.variant;
  });
}

}  // namespace kiln
