// Graphs with views, against the reference.
#include "test/support/views.h"

#include <doctest/doctest.h>

#include "test/simulated/cases.h"
#include "test/support/needs_gpu.h"

namespace kiln::test {

TEST_CASE("graphs with views are right" * needs_gpu()) {
  const unsigned draws = number_in("KILN_SWEEP_DRAWS", present_gpu().has(Feature::wgmma) ? 24 : 0);
  std::vector<KernelCase> cases{{attention_layer_graph()}};
  for (unsigned seed = 0; seed < draws; ++seed) cases.push_back({random_view_graph(seed)});
  check_on_gpu(cases);
}

}  // namespace kiln::test
