// Graph files: what is accepted has a canonical form, which writing and reading again does not change.
#include "jit/graph/problem.h"
#include "test/fuzz/fuzzer.h"

void kiln::try_input(std::string_view input) {
  const auto problem_of = [](const Graph& graph) {
    return canonicalize(GraphAccess::def(graph)).problem.text();
  };
  const Graph graph = Graph::from_json(input);
  const std::string problem = problem_of(graph);
  expect_that("a stored graph keeps its problem",
              [&] { return problem_of(Graph::from_json(graph.to_json())) == problem; });
}
