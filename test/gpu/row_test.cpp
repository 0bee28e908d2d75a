// The row engine against the reference, element by element.
#include <doctest/doctest.h>

#include "test/support/kernel_cases.h"
#include "test/support/needs_gpu.h"
#include "test/support/rows.h"

namespace kiln::test {

TEST_SUITE("rows" * needs_gpu()) {
  TEST_CASE("every plan that the rule offers is right, for rows of 1 to 262,144 elements") {
    std::vector<Graph> graphs = varied_row_graphs();
    for (const int columns : {2, 128, 1024, 5120, 16384, 50257, 128256, 262144}) {
      graphs.push_back(softmax_graph(70, columns));
      graphs.push_back(cross_entropy_graph(70, columns));
      graphs.push_back(norm_backward_graph(columns > 16384 ? 40 : 1500, columns));
    }
    std::vector<KernelCase> cases;
    for (const Graph& graph : graphs) {
      for (const std::string& plan : ranked_plans(graph)) cases.push_back({graph, plan});
    }
    for (const int columns : {768, 2880, 4480, 5760, 9001, 10432, 13312})
      cases.push_back({norm_backward_graph(700, columns)});
    check_on_gpu(cases);
  }
}

}  // namespace kiln::test
